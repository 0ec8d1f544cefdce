"""Arithmetic on single values and on broadcast pairs."""

import numpy as np

from gpuq.ref.arithmetic import fma, scale_by
from gpuq.ref.epilogue import Finish, curve, limit, round_and_limit
from gpuq.ref.values import Array, Params, Quantized


def add(
    a: Quantized, b: Quantized, y: Params, signs: tuple[int, int], finish: Finish, numerics: str
) -> Array:
    """`signs[0] * a + signs[1] * b`. Under "onnx" the order of the operands can change the last bit."""
    if numerics == "tflite" and not finish.curved:
        common = 2 * np.maximum(a.scale, b.scale).astype(np.float64)
        total = sum(sign * scale_by(x.centered() << 20, x.scale / common) for sign, x in zip(signs, (a, b)))
        return limit(scale_by(total, common / (2**20 * y.scale)), y, finish, numerics)
    a_ratio, b_ratio = signs[0] * a.scale / y.scale, signs[1] * b.scale / y.scale
    if numerics == "xnnpack" and not finish.curved:
        ratios = [np.clip(ratio, -(2.0**100), 2.0**100) for ratio in (a_ratio, b_ratio)]
        shift = np.minimum(21 - np.frexp(np.maximum(*map(np.abs, ratios)))[1], 30)
        a_factor, b_factor = (np.rint(np.ldexp(ratio, shift)).astype(np.int64) for ratio in ratios)
        total = a.centered() * a_factor + b.centered() * b_factor
        return limit(np.floor(np.ldexp(total.astype(np.float64), -shift) + 0.5), y, finish)
    a_zero, b_zero, y_zero = (v.zero_point.astype(np.float32) for v in (a, b, y))
    offset = y_zero - fma(a_ratio, a_zero, b_ratio * b_zero)
    return _round_stored(fma(a.data, a_ratio, fma(b.data, b_ratio, offset)), y, finish)


def mul(a: Quantized, b: Quantized, y: Params, finish: Finish, numerics: str) -> Array:
    product = a.centered(np.int32) * b.centered(np.int32)
    if numerics == "tflite" and not finish.curved:
        return limit(scale_by(product, a.scale.astype(np.float64) * b.scale / y.scale), y, finish, numerics)
    steps = product.astype(np.float32) * (a.scale * b.scale / y.scale)
    if numerics == "xnnpack":
        return round_and_limit(steps, y, finish)
    return _round_stored(steps + y.zero_point.astype(np.float32), y, finish)


def affine(x: Quantized, weight: Array | None, bias: Array | None, y: Params, finish: Finish) -> Array:
    """Dequantize, scale and shift each channel (axis 1), apply the activation, and quantize."""
    real = x.real()
    channels = (-1, *[1] * (real.ndim - 2))
    if weight is not None:
        real = real * weight.astype(np.float32).reshape(channels)
    if bias is not None:
        real = real + bias.astype(np.float32).reshape(channels)
    return limit(np.rint(curve(real, np.float32(1), finish) / y.scale), y, finish)


def lookup(x: Quantized, table: Array) -> Array:
    """The table's 256 entries run from the input type's lowest value to its highest."""
    return table[x.data.astype(np.int32) - np.iinfo(x.data.dtype).min]


def _round_stored(value: Array, y: Params, finish: Finish) -> Array:
    """ONNX Runtime's add and mul round a value that already includes the zero point."""
    zero_point = y.zero_point.astype(np.float32)
    if finish.curved:
        return round_and_limit(value - zero_point, y, finish)
    return limit(np.rint(value) - zero_point, y, finish)
