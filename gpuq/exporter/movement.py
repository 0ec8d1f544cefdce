"""Rules for the ops that only move values."""

from typing import Any

import numpy as np

from gpuq.exporter.arithmetic import promoted
from gpuq.exporter.conversions import length
from gpuq.exporter.writer import Writer, rule
from gpuq.graph.ir import Node, Ref

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_FAR = np.iinfo(np.int64).max


@rule("identity")
def identity(w: Writer, node: Node, x: str) -> str:
    return x


@rule("reshape")
def reshape(w: Writer, node: Node, x: str, *, shape: Any) -> str | None:
    """In ONNX it is 0 that keeps an axis's size."""
    return None if 0 in shape else w.add("Reshape", x, w.vector([0 if n is None else n for n in shape]))


@rule("flatten")
def flatten(w: Writer, node: Node, x: str, *, start: int = 1, end: int = -1) -> str:
    rank = max(w.rank(node.x), 1)
    start, later = start % rank, range(end % rank + 1, rank)
    if start == 1 and not later:
        return w.add("Flatten", x)
    shape = w.vector([*[0] * start, -1])
    if later:
        shape = w.add("Concat", shape, length(w, w.stored(node.x), *later), axis=0)
    return w.add("Reshape", x, shape)


@rule("squeeze")
def squeeze(w: Writer, node: Node, x: str, *, dims: Any) -> str:
    dims = [dim for dim in dims if w.values[node.x].shape[dim] == 1]
    return w.add("Squeeze", x, w.vector(dims)) if dims else x


@rule("unsqueeze")
def unsqueeze(w: Writer, node: Node, x: str, *, dim: int) -> str:
    return w.add("Unsqueeze", x, w.vector([dim]))


@rule("permute")
def permute(w: Writer, node: Node, x: str, *, dims: Any) -> str:
    return w.add("Transpose", x, perm=[dim % len(dims) for dim in dims])


@rule("expand")
def expand(w: Writer, node: Node, x: str, *, shape: Any) -> str:
    return w.add("Expand", x, w.vector([1 if n == -1 else n for n in shape]))


@rule("slice")
def slice_(
    w: Writer, node: Node, x: str, *, dim: int, start: Any = None, stop: Any = None, step: Any = 1
) -> str:
    forwards = isinstance(step, Ref) or step > 0
    start = (0 if forwards else -1) if start is None else start
    stop = (_FAR if forwards else -_FAR) if stop is None else stop
    return w.add("Slice", x, *map(w.number, (start, stop, dim, step)))


@rule("gather")
def gather(w: Writer, node: Node, x: str, index: str, *, dim: int) -> str:
    return w.add("Gather", x, index, axis=dim)


@rule("aten")
def unbind(w: Writer, node: Node, x: str, *, target: str, args: Any = (), kwargs: Any = None) -> Any:
    """PyTorch's exporter writes this with a sequence of tensors, which few readers of ONNX take."""
    if node.function != "unbind":
        return None
    dim = args[0] if args else (kwargs or {}).get("dim", 0)
    return [w.add("Gather", x, np.int64(index), axis=dim) for index in range(len(w.values[node.name]))]


@rule("cat")
def cat(w: Writer, node: Node, *parts: str, dim: int = 0) -> str:
    return w.add("Concat", *[promoted(w, node, name, x) for name, x in zip(node.reads, parts)], axis=dim)


@rule("pad")
def pad(w: Writer, node: Node, x: str, *, pad: Any, mode: str = "constant", value: Any = 0.0) -> str | None:
    shape = w.values[node.x].shape
    amounts = [*pad, *[0] * (2 * len(shape) - len(pad))]
    pads = [*amounts[-2::-2], *amounts[::-2]]
    if mode == "constant":
        return w.add("Pad", x, w.vector(pads), w.like(node.x, value) if value else None)
    # ONNX crops before it pads, and mirrors only once.
    numbers = [w.values[n.name] if isinstance(n, Ref) else n for n in pads]
    is_plain = mode in _PAD_MODES and all(0 <= n < max(size, 1) for n, size in zip(numbers, 2 * tuple(shape)))
    if is_plain:
        return w.add("Pad", x, w.vector(pads), mode=_PAD_MODES[mode])
    if mode not in ("reflect", "symmetric"):
        return None
    for axis, sides in enumerate(zip(pads, pads[len(shape) :])):
        x = _mirrored(w, x, axis, sides, int(mode == "symmetric")) if any(sides) else x
    return x


def _mirrored(w: Writer, x: str, axis: int, sides: Any, repeats_edge: int) -> str:
    """Position `i` reads `min(i mod p, (-i - repeats_edge) mod p)`, where `p` is the mirror's period."""
    n, (before, after) = length(w, x, axis), map(w.number, sides)
    ends = (w.add("Neg", before), w.add("Add", n, after))
    index = w.add("Range", *[w.add("Squeeze", end) for end in ends], np.int64(1))
    period = w.add("Max", w.add("Sub", w.add("Add", n, n), np.int64(2 - 2 * repeats_edge)), np.int64(1))
    both = (w.add("Mod", i, period) for i in (index, w.add("Sub", np.int64(-repeats_edge), index)))
    return w.add("Gather", x, w.add("Min", *both), axis=axis)


@rule("pixel_shuffle")
def pixel_shuffle(w: Writer, node: Node, x: str, *, upscale_factor: int, mode: str = "CRD") -> str:
    return w.add("DepthToSpace", x, blocksize=upscale_factor, mode=mode)


@rule("pixel_unshuffle")
def pixel_unshuffle(w: Writer, node: Node, x: str, *, downscale_factor: int, mode: str = "CRD") -> str | None:
    """SpaceToDepth has only the order "DCR"."""
    if mode == "CRD" and w.sizes.varies(node.x, 1):
        return None
    y = w.add("SpaceToDepth", x, blocksize=downscale_factor)
    order = np.arange(w.values[node.name].shape[1]).reshape(downscale_factor**2, -1).T.ravel()
    return y if mode == "DCR" else w.add("Gather", w.rounded_as(y, node.name), order, axis=1)
