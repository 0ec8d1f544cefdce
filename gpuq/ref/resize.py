"""Nearest and bilinear resizing, on (batch, channels, *spatial) data."""

from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from gpuq.ref.convert import quantize, requantize
from gpuq.ref.values import Array, Params, Quantized

# The fixed-point forms place samples in 1024ths of a pixel.
ONE = 1024


class Axis(NamedTuple):
    """Output `i` of `length` lies at `(i + before) * times / over - after` in the input, in float32."""

    length: int
    before: float
    times: float
    over: float
    after: float

    def positions(self, like: Array) -> Array:
        index = np.arange(self.length, like=like).astype(np.float32)
        return (index + self.before) * self.times / self.over - self.after


class FixedAxis(NamedTuple):
    """Output `i` of `length` lies at `(first + i * step) / 1024` in the input."""

    length: int
    first: int
    step: int


def nearest(x: Quantized, y: Params | None, axes: tuple[Axis, ...], threshold: float) -> Array:
    """A position whose fraction is above `threshold` takes the next pixel."""
    data = x.data
    for dim, axis in enumerate(axes, 2):
        position = np.clip(axis.positions(data), 0, data.shape[dim] - 1)
        index = np.floor(position) + (position - np.floor(position) > threshold)
        data = np.take(data, index.astype(np.int64), dim)
    return data if y is None else requantize(x._replace(data=data), y)


def bilinear(x: Quantized, y: Params, axes: tuple[Axis | FixedAxis, ...], formula: str) -> Array:
    """Every formula but "real" blends the stored integers, and so keeps the input's parameters."""
    rows, columns = (_taps(axis, n, formula, x.data) for axis, n in zip(axes, x.data.shape[2:]))
    values = x.real() if formula == "real" else x.data

    def corner(row: tuple[Array, Array], column: tuple[Array, Array]) -> Array:
        picked = np.take(np.take(values, row[0], 2), column[0], 3)
        if formula == "float_half_up":
            return picked * row[1][:, None] * column[1]
        return picked * (row[1][:, None] * column[1])

    pairs = list(product(rows, columns))
    if formula == "float_half_up":  # TFLite adds down the columns
        pairs[1], pairs[2] = pairs[2], pairs[1]
    total = reduce(np.add, (corner(*pair) for pair in pairs))
    match formula:
        case "real":  # ONNX Runtime between DequantizeLinear and QuantizeLinear
            return quantize(total, y)
        case "float_truncated":  # ONNX Runtime on NCHW integers
            whole = np.trunc(total)
        case "fixed_truncated":  # ONNX Runtime on NHWC integers
            whole = np.sign(total) * (np.abs(total) // ONE**2)
        case "float_half_up":  # TFLite on uint8
            whole = np.trunc(total + 0.5)
        case "fixed_half_away":  # TFLite on int8
            whole = np.sign(total) * ((np.abs(total) + ONE**2 // 2) // ONE**2)
    return whole.astype(y.dtype)


def _taps(axis: Axis | FixedAxis, n: int, formula: str, like: Array) -> list[tuple[Array, Array]]:
    """The two neighbours of each output along one axis of `n` inputs, as (index, weight)."""
    if isinstance(axis, FixedAxis):
        return _fixed_taps(axis.first + np.arange(axis.length, like=like) * axis.step, n)
    position = axis.positions(like)
    if formula == "float_half_up":
        low, high = np.clip(np.floor(position), 0, n - 1), np.clip(np.ceil(position), 0, n - 1)
        return [(low.astype(np.int64), 1 - (position - low)), (high.astype(np.int64), position - low)]
    position = np.clip(position, 0, n - 1)
    if formula == "fixed_truncated":
        return _fixed_taps((position * ONE).astype(np.int64), n)
    low = np.floor(position)
    high = np.minimum(low + 1, n - 1)
    weights = (np.where(low == high, np.float32(0.5), w) for w in (high - position, position - low))
    return list(zip((low.astype(np.int64), high.astype(np.int64)), weights))


def _fixed_taps(position: Array, n: int) -> list[tuple[Array, Array]]:
    position = np.clip(position, 0, (n - 1) * ONE)
    low, fraction = position // ONE, (position % ONE).astype(np.int32)
    return [(low, ONE - fraction), (np.minimum(low + 1, n - 1), fraction)]
