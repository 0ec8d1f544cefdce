"""The ops that move, copy or fill in values."""

from itertools import pairwise
from typing import Any

from torch import fx

from gpuq.importers.pytorch import internals
from gpuq.importers.pytorch.builder import TorchBuilder, rule, shape_of
from gpuq.importers.pytorch.guards import END, is_whole
from gpuq.importers.pytorch.symbols import is_fixed


@rule("contiguous", "clone", "detach", "alias", "lift_fresh_copy", "dropout", "feature_dropout")
def _identity(b: TorchBuilder, x: Any, *_: Any) -> Any:
    return b.values[x]


@rule("to", "_to_copy", "type_as")
def _cast(b: TorchBuilder, x: Any, *_: Any) -> Any:
    if x.meta["val"].dtype == b.node.meta["val"].dtype:
        return b.values[x]
    return _converted(b, x) if b.op == "type_as" else None


@rule("view", "reshape", "_unsafe_view", "unflatten", "view_as", "reshape_as")
def _reshape(b: TorchBuilder, x: Any, *_: Any) -> Any:
    if x.meta["val"].dtype != b.node.meta["val"].dtype:
        return None
    before, after = list(map(internals.expression, shape_of(x))), shape_of(b.node)
    moved = [
        i for i, n in enumerate(after) if not is_fixed(n) and [internals.expression(n)] != before[i : i + 1]
    ]
    shape = [
        b.size(n) if is_fixed(n) else None if i not in moved else -1 if len(moved) == 1 else b.size(n)
        for i, n in enumerate(after)
    ]
    return b.add("reshape", x, shape=shape)


@rule("flatten")
def _flatten(b: TorchBuilder, x: Any, start: int, end: int) -> Any:
    return b.add("flatten", x, start=start, end=end)


@rule("squeeze")
def _squeeze(b: TorchBuilder, x: Any, dims: Any = None) -> Any:
    dims = range(len(shape_of(x))) if dims is None else [dims] if isinstance(dims, int) else dims
    return b.add("squeeze", x, dims=[dim for dim in dims if internals.example(shape_of(x)[dim]) == 1])


@rule("unsqueeze")
def _unsqueeze(b: TorchBuilder, x: Any, dim: int) -> Any:
    return b.add("unsqueeze", x, dim=dim)


@rule("permute")
def _permute(b: TorchBuilder, x: Any, dims: Any) -> Any:
    return b.add("permute", x, dims=[dim % len(dims) for dim in dims])


@rule("transpose", "swapaxes")
def _transpose(b: TorchBuilder, x: Any, first: int, second: int) -> Any:
    dims = list(range(len(shape_of(x))))
    dims[first], dims[second] = dims[second], dims[first]
    return b.add("permute", x, dims=dims)


@rule("pixel_shuffle", "pixel_unshuffle")
def _pixel_shuffle(b: TorchBuilder, x: Any, factor: int) -> Any:
    name = "upscale_factor" if b.op == "pixel_shuffle" else "downscale_factor"
    return b.add(b.op, x, **{name: factor}) if len(shape_of(x)) == 4 else None


@rule("expand", "expand_as")
def _expand(b: TorchBuilder, x: Any, *_: Any) -> Any:
    return b.add("expand", x, shape=list(map(b.size, shape_of(b.node))))


@rule("full", "full_like", "new_full", "zeros_like", "new_zeros", "ones_like", "new_ones")
def _full(b: TorchBuilder, *_: Any) -> Any:
    """The tensor that gives only a type is not read, or it would have to be dequantized.

    A fill value that the model computes from its input becomes a broadcast.
    """
    value = b.arguments.get("fill_value", int("ones" in b.op))
    if isinstance(value, fx.Node) and value in b.values:
        return _expand(b, _converted(b, value))
    shape, dtype = list(map(b.size, shape_of(b.node))), b.node.meta["val"].dtype
    return b.aten("full.default", args=[shape, value], dtype=dtype)


@rule("copy")
def _copy(b: TorchBuilder, _: Any, source: Any, *__: Any) -> Any:
    """The values that an assignment writes. The op itself has no derivative, which calibration needs."""
    same_type = source.meta["val"].dtype == b.node.meta["val"].dtype
    value = b.values[source] if same_type else _converted(b, source)
    before, after = (list(map(internals.expression, shape_of(node))) for node in (source, b.node))
    return value if before == after else _expand(b, value)


def _converted(b: TorchBuilder, x: Any) -> str:
    return b.aten("_to_copy.default", x, dtype=b.node.meta["val"].dtype)


@rule("empty", "empty_like", "new_empty", "empty_strided", "empty_permuted")
def _empty(b: TorchBuilder, *_: Any) -> Any:
    """A tensor to assign to. A graph never exposes raw memory."""
    shape, dtype = list(map(b.size, shape_of(b.node))), b.node.meta["val"].dtype
    return b.aten("zeros.default", args=[shape], dtype=dtype)


@rule("slice_scatter")
def _slice_scatter(b: TorchBuilder, _: Any, source: Any, dim: int, start: Any, stop: Any, step: Any) -> Any:
    return b.values[source] if is_whole(start, stop) and step == 1 else None


@rule("slice")
def _slice(b: TorchBuilder, x: Any, dim: int, start: Any, stop: Any, step: Any) -> Any:
    if is_whole(start, stop) and step == 1:
        return b.values[x]
    if isinstance(stop, int) and stop >= END:
        stop = None
    return b.add("slice", x, dim=dim % len(shape_of(x)), start=start, stop=stop, step=step)


@rule("select")
def _select(b: TorchBuilder, x: Any, dim: int, index: Any) -> Any:
    if not isinstance(index, int):
        return None
    return b.add("squeeze", _slice(b, x, dim, index, index + 1 or None, 1), dims=[dim])


@rule("chunk", "split", "split_with_sizes")
def _split(b: TorchBuilder, x: Any, _: Any, dim: int) -> Any:
    lengths = [part.shape[dim] for part in b.node.meta["val"]]
    if not all(map(is_fixed, lengths)):
        return None
    ends = [sum(map(internals.example, lengths[:count])) for count in range(len(lengths) + 1)]
    return [_slice(b, x, dim, start, stop, 1) for start, stop in pairwise(ends)]
