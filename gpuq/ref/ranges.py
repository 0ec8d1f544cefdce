"""The formulas of the systems that describe values by a range. Each bound is a float32 array."""

from collections.abc import Callable

import numpy as np

from gpuq.ref.arithmetic import round_half_away, saturate
from gpuq.ref.values import Array

_INT32 = np.dtype(np.int32)


def _reach(low: Array, high: Array) -> Array:
    return np.maximum(np.abs(low), np.abs(high))


def ngraph_scale(low: Array, high: Array, steps: Array) -> Array:
    return _reach(low, high) / steps


def ngraph_quantize_scale(low: Array, high: Array, steps: Array) -> Array:
    """The range is first widened to hold zero, and to span at least 0.01."""
    below = np.minimum(low, 0)
    above = np.maximum(np.maximum(high, 0), below + np.maximum(_reach(low, high), 1) / 100)
    return np.maximum(-below, above) / steps


def ngraph_conv_multiplier(
    x_low: Array, x_high: Array, w_low: Array, w_high: Array, y_low: Array, y_high: Array, steps: Array
) -> Array:
    return np.abs(((x_high - x_low) / 255) * ((w_high - w_low) / 255)) / _reach(y_low, y_high) * steps


def ngraph_bias_scale(x_low: Array, x_high: Array, w_low: Array, w_high: Array) -> Array:
    return _reach(x_low, x_high) * _reach(w_low, w_high) / (255 * 127)


def ngraph_residual_multiplier(low: Array, high: Array, y_low: Array, y_high: Array, factor: Array) -> Array:
    return _reach(low, high) / _reach(y_low, y_high) * factor


def tflite_scale(low: Array, high: Array) -> Array:
    return (high - low) / 255


def tflite_zero_point(low: Array, high: Array, lowest: Array) -> Array:
    steps = np.fmin(np.fmax(-low / tflite_scale(low, high), 0), 255)
    return (round_half_away(steps) + lowest).astype(np.int32)


def tf_sum_bound(x_low: Array, x_high: Array, y_low: Array, y_high: Array, sign: Array) -> Array:
    return _reach(np.minimum(x_low, y_low), np.maximum(x_high, y_high)) * 2**14 * sign


def tf_quantize(x: Array, low: Array, high: Array) -> Array:
    return _tf_stored(x.astype(np.float32), low, high, np.dtype(np.uint8))


def tf_dequantize(q: Array, low: Array, high: Array) -> Array:
    limits = np.iinfo(q.dtype)
    step = _tf_span(low, high, limits.bits) / 2**limits.bits
    start = round_half_away(low / step.astype(np.float32)) * step.astype(np.float32)
    return np.where(low == high, low, (start + (q.astype(np.float64) - limits.min) * step).astype(np.float32))


def tf_add(x: Array, y: Array, x_low: Array, x_high: Array, y_low: Array, y_high: Array) -> Array:
    limit = tf_sum_bound(x_low, x_high, y_low, y_high, 1)

    def widened(q: Array, low: Array, high: Array, exactly: bool) -> Array:
        """An operand in the result's range: exactly, or along the line through its values 0 and 1."""
        if exactly:
            return _tf_stored(tf_dequantize(q, low, high), -limit, limit, _INT32)
        zero, one = (widened(np.full_like(low, value, np.uint8), low, high, True) for value in (0, 1))
        return zero + q * (one - zero)

    return widened(x, x_low, x_high, x.size == 1) + widened(y, y_low, y_high, y.size == 1 and x.size != 1)


def tf_requantize(q: Array, low: Array, high: Array, y_low: Array, y_high: Array, lowest: Array) -> Array:
    """In fixed point with 16 fraction bits."""
    y_span = (y_high - y_low).astype(np.float64)
    slope = _whole(255 * 2**16 * (high - low).astype(np.float64) / y_span)
    middle = _whole((low + high) / 2 * (255 / y_span).astype(np.float32) * 2**16)
    start = _whole(round_half_away(y_low.astype(np.float64) * 255 * 2**16 / y_span))
    wide = q.astype(np.int64)
    scaled = wide * (slope >> 32) + (wide * (slope & 0xFFFFFFFF) >> 32)  # the product has up to 92 bits
    return np.clip((scaled + middle - start + 2**15) >> 16, 0, 255) + lowest.astype(np.int64)


def _whole(value: Array) -> Array:
    return np.fmin(np.fmax(value, -(2.0**61)), 2.0**61).astype(np.int64)


def _tf_span(low: Array, high: Array, bits: int) -> Array:
    """The range with one more step: what `2**bits` steps cover."""
    return (high - low).astype(np.float64) * (2**bits / (2**bits - 1))


def _tf_stored(x: Array, low: Array, high: Array, dtype: np.dtype) -> Array:
    limits = np.iinfo(dtype)
    steps_in_one = np.where(low == high, 0, 2**limits.bits / _tf_span(low, high, limits.bits))
    steps = round_half_away(x * steps_in_one) - round_half_away(low * steps_in_one)
    return saturate(steps + limits.min, np.zeros_like(low), dtype)


FORMULAS: dict[str, Callable[..., Array]] = {
    formula.__name__: formula  # type: ignore[misc]
    for formula in (
        ngraph_scale,
        ngraph_quantize_scale,
        ngraph_conv_multiplier,
        ngraph_bias_scale,
        ngraph_residual_multiplier,
        tflite_scale,
        tflite_zero_point,
        tf_sum_bound,
        tf_quantize,
        tf_dequantize,
        tf_add,
        tf_requantize,
    )
}
