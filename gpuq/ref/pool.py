"""Pooling, on (batch, channels, *spatial) data."""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import product

import numpy as np

from gpuq.ref.arithmetic import fixed_point, round_half_away, saturate, scale_fixed
from gpuq.ref.values import Array, Params, Quantized
from gpuq.ref.window import Window, taps


def max_pool(x: Quantized, size: tuple[int, ...], window: Window) -> Array:
    views = taps(np.moveaxis(x.data, 1, -1), window, size, fill=np.iinfo(x.data.dtype).min)
    return np.moveaxis(reduce(np.maximum, views), -1, 1)


def avg_pool(
    x: Quantized, y: Params, size: tuple[int, ...], window: Window, count_padding: bool, formula: str
) -> Array:
    """The formulas are those of `_average`. What `ceil_mode` adds past the padding never counts."""
    counted, counted_window = x.data.shape[2:], window
    if count_padding:
        counted = [before + n + after for (before, after), n in zip(window.padding, counted)]
        counted_window = window._replace(padding=((0, 0),) * len(size))
    ones = np.ones_like(x.data, np.int32, shape=(1, *counted, 1))
    count = np.moveaxis(_in_order(taps(ones, counted_window, size)), -1, 1)
    total = _in_order(taps(np.moveaxis(_terms(x, formula), 1, -1), window, size))
    return _average(np.moveaxis(total, -1, 1), np.maximum(count, 1), x, y, formula)


def adaptive_avg_pool(x: Quantized, y: Params, size: tuple[int, ...], formula: str) -> Array:
    terms = _terms(x, formula)
    total: Array = np.zeros_like(terms, shape=(*terms.shape[:2], *size))
    count = np.zeros_like(terms, np.int64, shape=size)
    for index, values in _adaptive_windows(terms, size):
        total[:, :, *index] = _in_order(np.moveaxis(values, -1, 0)) if formula == "float" else values.sum(-1)
        count[*index] = values.shape[-1]
    return _average(total, count, x, y, formula)


def adaptive_max_pool(x: Quantized, size: tuple[int, ...]) -> Array:
    largest: Array = np.zeros_like(x.data, shape=(*x.data.shape[:2], *size))
    for index, values in _adaptive_windows(x.data, size):
        largest[:, :, *index] = values.max(-1)
    return largest


def _adaptive_windows(x: Array, size: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Output `i` of `n` covers the inputs from `floor(i * length / n)` to `ceil((i + 1) * length / n)`."""
    for index in product(*map(range, size)):
        part = [slice(i * m // n, -(-(i + 1) * m // n)) for i, n, m in zip(index, size, x.shape[2:])]
        yield index, x[:, :, *part].reshape(*x.shape[:2], -1)


def _terms(x: Quantized, formula: str) -> Array:
    return x.real() if formula == "float" else x.centered()


def _in_order(terms: Iterable[Array]) -> Array:
    return reduce(np.add, terms)


def _average(total: Array, count: Array, x: Quantized, y: Params, formula: str) -> Array:
    match formula:
        case "float":  # ONNX Runtime's windowed pool
            steps = total / count.astype(np.float32) / y.scale + y.zero_point.astype(np.float32)
            whole = np.rint(steps) - y.zero_point
        case "whole_image":  # ONNX Runtime's global pool
            whole = np.rint(total.astype(np.float32) * (x.scale / (y.scale * count.astype(np.float32))))
        case "stored_half_away":  # TFLite's pool, which keeps the input's parameters
            whole = round_half_away((total + count * x.zero_point) / count) - x.zero_point
        case "stored_half_even":  # nGraph's, likewise
            whole = np.rint((total + count * x.zero_point) / count) - x.zero_point
        case "fixed_point":  # TFLite's mean, which folds the division into the multiplier
            significand, exponent = fixed_point(x.scale.astype(np.float64) / y.scale)
            shift = np.minimum(np.frexp(count.astype(np.float64))[1] - 1, 31 + exponent)
            whole = scale_fixed(total, (significand << shift) // count, exponent - shift)
        case "xnnpack_mean":
            zeros = count * x.zero_point
            multiplier = (x.scale / y.scale) * (1 / count.astype(np.float32))
            offset = y.zero_point.astype(np.float32) - zeros.astype(np.float32) * multiplier
            whole = np.rint((total + zeros).astype(np.float32) * multiplier + offset) - y.zero_point
    return saturate(whole, y.zero_point, y.dtype)
