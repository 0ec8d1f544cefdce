"""The operators that only move values. Most become views."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gpuq.core.checks import dimension
from gpuq.graph import limits
from gpuq.importers.sizes import example
from gpuq.importers.tflite.builder import TfliteBuilder, Value, rule
from gpuq.importers.tflite.file import Operator, schema
from gpuq.importers.tflite.pointwise import fused_activation


@rule("SHAPE")
def shape_of(b: TfliteBuilder) -> Value:
    return b.shape_tensor(b.shape(b.input()), b.result.dtype)


@rule("RESHAPE")
def reshape(b: TfliteBuilder) -> Value:
    if b.has(1) and b.array(1).ndim == 1:
        return b.reshape(b.input(), b.numbers(1))
    shape = b.op.option("NewShapeAsNumpy").tolist() if b.op.option("NewShapeLength") else []
    return b.reshape(b.input(), [] if shape == [0] else shape)


@rule("SQUEEZE")
def squeeze(b: TfliteBuilder) -> Value:
    x = b.input()
    named = b.op.option("SqueezeDimsAsNumpy").tolist() if b.op.option("SqueezeDimsLength") else []
    axes = [dimension("axis", axis, x.rank) for axis in named] or [
        axis for axis, n in enumerate(x.shape) if n == 1
    ]
    return b.reshape(x, [n for axis, n in enumerate(b.shape(x)) if axis not in axes])


@rule("EXPAND_DIMS")
def expand_dims(b: TfliteBuilder) -> Value:
    return _with_axis(b, b.input(), b.integers(1)[0])


def _with_axis(b: TfliteBuilder, x: Value, axis: int) -> Value:
    shape = b.shape(x)
    shape.insert(dimension("axis", axis, x.rank + 1), 1)
    return b.reshape(x, shape)


@rule("TRANSPOSE")
def transpose(b: TfliteBuilder) -> Value:
    x, order = b.input(), b.integers(1)
    if sorted(axis % max(x.rank, 1) for axis in order) != list(range(x.rank)):
        raise ValueError(f"{order} is no order of the axes of shape {x.shape}")
    order = [axis % x.rank for axis in order]
    if order and order[0] and x.batched:
        b.pin_batch()
    return replace(b.permute(x, [x.dim(axis) for axis in order]), nchw=False)


def _slice(b: TfliteBuilder, x: Value, axis: int, part: slice) -> Value:
    fixed = axis == 0 or not b.any_size
    if part == slice(None) or (fixed and _at_example(part).indices(x.shape[axis]) == (0, x.shape[axis], 1)):
        return x
    return b.add(
        "slice", x, dim=x.dim(b.axis(x, axis)), start=part.start, stop=part.stop, step=part.step or 1
    )


def _at_example(part: slice) -> slice:
    return slice(*map(example, (part.start, part.stop, part.step)))


def _index(b: TfliteBuilder, x: Value, index: Sequence[Any]) -> Value:
    """`x[index]`, for integers, slices, None and an ellipsis."""
    index = list(index) if ... in index else [*index, ...]
    spare, at = x.rank - sum(item is not None and item is not ... for item in index), index.index(...)
    if spare < 0 or index.count(...) > 1:
        raise ValueError(f"its slice does not fit shape {x.shape}")
    index[at : at + 1] = [slice(None)] * spare
    for axis, item in enumerate(item for item in index if item is not None):
        if isinstance(item, int) and not -x.shape[axis] <= item < x.shape[axis]:
            raise ValueError(f"index {item} is out of range for axis {axis} of shape {x.shape}")
        x = _slice(b, x, axis, item if isinstance(item, slice) else slice(item, item + 1 or None))
    if all(isinstance(item, slice) for item in index):
        return x
    sizes = iter(b.shape(x))
    shape = [1 if item is None else next(sizes) for item in index]
    return b.reshape(x, [n for n, item in zip(shape, index) if not isinstance(item, int)])


def _strided_index(op: Operator, begin: Any, end: Any, strides: Any) -> list[Any]:
    """STRIDED_SLICE's operands as a NumPy index."""
    if not len(begin) == len(end) == len(strides) <= limits.MAX_RANK or 0 in strides:
        raise ValueError(f"begin {begin}, end {end} and strides {strides} do not make a slice")
    masks = [op.option(f"{name}Mask") for name in ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")]
    index: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides)):
        ellipsis, new, shrunk, from_start, to_end = (mask >> position & 1 for mask in masks)
        if ellipsis or new:
            index.append(... if ellipsis else None)
        elif shrunk:
            index.append(0 if from_start else int(start))
        else:
            stop = start + stop if op.option("Offset") else stop
            index.append(slice(None if from_start else start, None if to_end else stop, step))
    return index


@rule("STRIDED_SLICE")
def strided_slice(b: TfliteBuilder) -> Value:
    return _index(b, b.input(), _strided_index(b.op, b.numbers(1), b.numbers(2), b.integers(3)))


@rule("SLICE")
def slice_(b: TfliteBuilder) -> Value:
    bounds = zip(b.numbers(1), b.numbers(2), strict=True)
    return _index(b, b.input(), [slice(start, None if n == -1 else start + n) for start, n in bounds])


@rule("SPLIT", "SPLIT_V")
def split(b: TfliteBuilder) -> list[Value]:
    even, count = b.op.kind == "SPLIT", len(b.op.outputs)
    x = b.input(1 if even else 0)
    axis = b.axis(x, b.integers(0 if even else 2)[0])
    length = x.shape[axis]
    parts = [length // count] * count if even else b.integers(1)
    if parts.count(-1) == 1:
        parts[parts.index(-1)] = length - sum(parts) - 1
    if len(parts) != count or sum(parts) != length or min(parts) < 0:
        raise ValueError(f"axis {axis} of shape {x.shape} does not split into {count} parts of {parts[:8]}")
    edges = list(accumulate(parts, initial=0))
    if b.any_size and x.batched and axis not in (0, x.rank - 1):
        raise ValueError("it splits an axis whose size is open: convert the model at a fixed size")
    return [_slice(b, x, axis, slice(*part)) for part in pairwise(edges)]


@rule("UNPACK")
def unpack(b: TfliteBuilder) -> list[Value]:
    x = b.input()
    axis = dimension("axis", b.op.option("Axis"), x.rank)
    if x.shape[axis] != len(b.op.outputs):
        raise ValueError(f"axis {axis} of shape {x.shape} does not give {len(b.op.outputs)} results")
    return [_index(b, x, [*[slice(None)] * axis, i]) for i in range(x.shape[axis])]


@rule("REVERSE_V2")
def reverse(b: TfliteBuilder) -> Value:
    x = b.input()
    for axis in b.integers(1):
        x = _slice(b, x, dimension("axis", axis, x.rank), slice(None, None, -1))
    return x


@rule("CONCATENATION")
def concatenation(b: TfliteBuilder) -> Value:
    if fused_activation(b):
        raise ValueError("it has a fused activation, which LiteRT refuses too")
    return _join(b, [b.input(i) for i in range(len(b.op.inputs))], b.op.option("Axis"))


@rule("PACK")
def pack(b: TfliteBuilder) -> Value:
    axis = b.op.option("Axis")
    return _join(b, [_with_axis(b, b.input(i), axis) for i in range(len(b.op.inputs))], axis)


def _join(b: TfliteBuilder, parts: list[Value], axis: int) -> Value:
    first = max(parts, key=lambda x: x.batched)
    if len(parts) == 1 and first.qparams == b.result.qparams:
        return first
    axis, nchw = b.axis(first, axis), any(x.nchw for x in parts)
    parts = [
        b.layout(x if x.batched == first.batched or not axis else _per_sample(b, x, first), nchw)
        for x in parts
    ]
    return b.add("cat", *parts, dim=parts[0].dim(axis), **b.rounding(first))


def _per_sample(b: TfliteBuilder, constant: Value, x: Value) -> Value:
    """A constant, repeated for each sample of `x`."""
    if constant.shape[0] != 1:
        b.pin_batch()
        return constant
    return b.add("expand", constant, shape=[b.size(x, 0), *[-1] * (constant.rank - 1)])


def _repeat(b: TfliteBuilder, x: Value, counts: Sequence[int]) -> Value:
    if len(counts) != x.rank or min(counts, default=1) < 1:
        raise ValueError(f"shape {x.shape} cannot be repeated {counts} times")
    for axis, count in enumerate(counts):
        if count > 1:
            dim = x.dim(b.axis(x, axis))
            copies = [count if i == dim else -1 for i in range(x.rank + 1)]
            x = b.add("expand", b.add("unsqueeze", x, dim=dim), shape=copies)
            x = b.add("flatten", x, start=dim, end=dim + 1)
    return x


@rule("TILE")
def tile(b: TfliteBuilder) -> Value:
    return _repeat(b, b.layout(b.input(), nchw=False), b.integers(1))


@rule("BROADCAST_TO")
def broadcast_to(b: TfliteBuilder) -> Value:
    x, shape = b.input(), b.integers(1)
    x = b.reshape(x, [1] * (len(shape) - x.rank) + b.shape(x))
    if np.broadcast_shapes(x.shape, shape) != tuple(shape):
        raise ValueError(f"shape {x.shape} does not broadcast to {shape}")
    return _repeat(b, x, [new // old for new, old in zip(shape, x.shape)])


@rule("PAD", "PADV2", "MIRROR_PAD")
def pad(b: TfliteBuilder) -> Value:
    x, sides = b.input(), b.numbers(1)
    if b.op.kind == "MIRROR_PAD":
        reflects = b.op.option("Mode") == schema.MirrorPadMode.REFLECT
        return _pad(b, x, sides, mode="reflect" if reflects else "symmetric")
    if not b.has(2):
        return _pad(b, x, sides)
    if (fill := b.file.tensors[b.index(2)].data) is None:
        raise ValueError("its fill value must be a constant")
    value = (fill.item() - x.qparams.zero_point) * x.qparams.scale if x.qparams else fill.item()
    return _pad(b, x, sides, value=float(value))


def _pad(b: TfliteBuilder, x: Value, sides: list[Any], **options: Any) -> Value:
    """`sides` holds (before, after) for each of the file's axes."""
    if len(sides) != 2 * x.rank or min(map(example, sides), default=0) < 0:
        raise ValueError(f"padding {sides} does not fit shape {x.shape}")
    x = b.layout(x, nchw=x.rank == 4)
    pairs = {
        x.dim(b.axis(x, i)): sides[2 * i : 2 * i + 2] for i in range(x.rank) if any(sides[2 * i : 2 * i + 2])
    }
    return b.pad(x, pairs, **options) if pairs else x


def _rearranged(b: TfliteBuilder, x: Value, split: list[Any], order: list[int], shape: list[Any]) -> Value:
    return b.reshape(b.permute(b.reshape(x, split), order), shape)


@rule("DEPTH_TO_SPACE")
def depth_to_space(b: TfliteBuilder) -> Value:
    x = b.layout(b.input(), nchw=True)
    return b.add("pixel_shuffle", x, upscale_factor=b.op.option("BlockSize"), mode="DCR")


@rule("SPACE_TO_DEPTH")
def space_to_depth(b: TfliteBuilder) -> Value:
    x = b.layout(b.input(), nchw=True)
    return b.add("pixel_unshuffle", x, downscale_factor=b.op.option("BlockSize"), mode="DCR")


def _blocks(b: TfliteBuilder) -> tuple[Value, int, int, list[Any]]:
    """The input as an image, the block's height and width, and the padding or crop of all four axes."""
    x, block, sides = b.input(), b.integers(1), b.numbers(2)
    if x.rank not in (3, 4) or len(block) != x.rank - 2 or len(sides) != 2 * len(block):
        raise ValueError(f"block {block} and sides {sides} do not fit shape {x.shape}")
    if b.batch > 1:  # the file interleaves its samples along axis 0
        b.pin_batch()
    if x.rank == 3:
        x, block, sides = _with_axis(b, x, 2), [*block, 1], [*sides, 0, 0]
    return x, block[0], block[1], [0, 0, *sides, 0, 0]


@rule("SPACE_TO_BATCH_ND")
def space_to_batch(b: TfliteBuilder) -> Value:
    x, rows, columns, sides = _blocks(b)
    x = _pad(b, x, sides)
    n, h, w, c = b.shape(x)
    h, w = h // rows, w // columns
    shape = [-1, h, w, c] if b.input().rank == 4 else [-1, h, c]
    return _rearranged(b, x, [1, n, h, rows, w, columns, c], [0, 3, 5, 1, 2, 4, 6], shape)


@rule("BATCH_TO_SPACE_ND")
def batch_to_space(b: TfliteBuilder) -> Value:
    x, rows, columns, sides = _blocks(b)
    _, h, w, c = b.shape(x)
    x = _rearranged(
        b, x, [1, rows, columns, -1, h, w, c], [0, 3, 4, 1, 5, 2, 6], [-1, h * rows, w * columns, c]
    )
    crop = [slice(None), slice(sides[2], h * rows - sides[3]), slice(sides[4], w * columns - sides[5])]
    return _index(b, x, crop if b.input().rank == 4 else [*crop[:2], 0])
