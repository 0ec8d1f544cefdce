"""TFLite's 8-bit activations, as tables of all 256 inputs.

`x` and `y` are the parameters of the input and the result. Their scales are float32 values, and
arithmetic on them is float64 unless the code says otherwise.
"""

from collections.abc import Callable
from math import inf

import numpy as np
import torch

from gpuq.quant import RANGES, QParams, QTensor
from gpuq.ref.arithmetic import fixed_point, round_half_away, saturate, scale_by, scale_fixed
from gpuq.ref.values import Array

f32 = np.float32


def bounds(low: float, high: float, y: QParams) -> tuple[int, int]:
    """Real bounds as stored integers."""
    least, most = _stored(round_half_away(np.array([low, high], f32) / f32(y.scale)), y).data.tolist()
    return least, most


def clip(x: QParams, y: QParams, low: float = -inf, high: float = inf) -> QTensor:
    rescaled = _stored(scale_by(_centered(x), np.array(x.scale / y.scale)), y)
    return QTensor(rescaled.data.clamp(*bounds(low, high, y)), y)


def leaky_relu(x: QParams, y: QParams, slope: float) -> QTensor:
    steps = _centered(x)
    slopes = np.where(steps < 0, slope, 1.0)
    return _stored(np.sign(slopes) * scale_by(steps, x.scale * np.abs(slopes) / y.scale), y)


def absolute(x: QParams, y: QParams) -> QTensor:
    return _stored(scale_by(np.abs(_centered(x)), np.array(x.scale / y.scale)), y)


def square_root(x: QParams, y: QParams) -> QTensor:
    return _stored(np.trunc(np.sqrt(np.maximum(_real(x), 0)) / f32(y.scale)), y)


def inverse_square_root(x: QParams, y: QParams) -> QTensor:
    steps = _centered(x)
    significand, exponent = fixed_point(np.array(1 / (x.scale**0.5 * y.scale)))
    whole = scale_fixed(_inverse_root20(np.maximum(steps, 1)), significand, exponent - 20)
    return _stored(np.where(steps > 0, whole, 256), y)


def _inverse_root20(n: Array) -> Array:
    """`2**20 / sqrt(n)`, by five of Newton's steps on numbers with 28 fractional bits."""
    pairs = (31 - np.frexp(n)[1]) // 2 - 1
    half, root = n << (2 * pairs - 2), np.full_like(n, 2**28)
    for _ in range(5):
        cube = _high_product(_high_product(root, root), root) << 6
        root = (_high_product(3 << 27, root) - _high_product(half, cube)) << 3
    significand = _high_product(root, round(2**30.5))
    return np.where(n > 1, scale_fixed(np.ones_like(n), significand, pairs + 9), 2**20)


def squared_difference(a: QParams, b: QParams, y: QParams) -> QTensor:
    """A table of 256 rows, one for each value of `a`."""
    common = np.array(2 * max(a.scale, b.scale))
    first, second = (scale_by(_centered(x) << 7, x.scale / common) for x in (a, b))
    return _stored(scale_by((first[:, None] - second) ** 2, common**2 / (2**14 * y.scale)), y)


def hard_swish(x: QParams, y: QParams) -> QTensor:
    """In 16-bit fixed point: the input at the result's scale, times a gate that rises from -3 to 3."""
    fine, unit = _centered(x) << 7, f32(x.scale) / 128
    significand, exponent = _fixed_point16(unit / f32(y.scale))
    if exponent > 0:
        raise ValueError(f"its input's scale {x.scale} is 128 times its result's, {y.scale}, or more")
    linear = (fine * significand + 2**14) >> 15
    gate_significand, gate_exponent = _fixed_point16(unit / f32(3 / 2**15))
    gate = (_int16(fine << max(gate_exponent - 1, 0)) * gate_significand + 2**14) >> 15
    gate = _int16(2 * gate) if gate_exponent > 0 else round_half_away(gate * 2.0**gate_exponent)
    product = np.trunc((gate + 2**15) // 2 * linear / 2**15)
    return _stored(round_half_away(product * 2.0**exponent), y)


def curve(x: QParams, y: QParams, function: Callable[[torch.Tensor], torch.Tensor]) -> QTensor:
    """`function` runs in float64, so that the table is the same with any maths library."""
    real = function(torch.from_numpy(_real(x)).double()).float().numpy()
    return _stored(round_half_away(real * (1 / f32(y.scale))), y)


def logistic(real: torch.Tensor) -> torch.Tensor:
    return 1 / (1 + torch.exp(-real).float())


def _centered(x: QParams) -> Array:
    low, high = RANGES[x.dtype]
    return np.arange(low, high + 1) - x.zero_point


def _real(x: QParams) -> Array:
    return _centered(x).astype(f32) * f32(x.scale)


def _stored(whole: Array, y: QParams) -> QTensor:
    dtype = np.dtype(np.int8 if y.dtype.is_signed else np.uint8)
    return QTensor(torch.from_numpy(saturate(whole, np.array(y.zero_point), dtype)), y)


def _fixed_point16(multiplier: Array) -> tuple[int, int]:
    significand, exponent = fixed_point(multiplier)
    return min((int(significand) + 2**15) >> 16, 2**15 - 1), int(exponent)


def _high_product(a: Array, b: Array) -> Array:
    return (a * b + 2**30) >> 31


def _int16(values: Array) -> Array:
    return np.clip(values, -(2**15), 2**15 - 1)
