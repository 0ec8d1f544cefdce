"""Softmax. A value's exponential depends only on its gap to its row's maximum, so there are 256 of them."""

from functools import reduce

import numpy as np

from gpuq.ref.arithmetic import fixed_point, saturate
from gpuq.ref.values import Array, Params, Quantized

# The constants of gemmlowp's fixed-point functions. Qm has m integer bits in an int32.
EXP_MINUS_EIGHTH, THIRD = 1895147668, 715827883  # Q0
EXP_OF_BITS = (
    1672461947,
    1302514674,
    790015084,
    290630308,
    39332535,
    720401,
    242,
)  # Q0: exp(-1/4) to exp(-16)
NEWTON_START, NEWTON_SLOPE = 1515870810, -1010580540  # Q2: 48/17 and -32/17


def headroom(n: int) -> float:
    """What ONNX Runtime adds to each exponent, so that a sum of `n` terms nearly fills float32."""
    return float(np.float32(np.log(float(np.finfo(np.float32).max / np.float32(n))))) - 5


def softmax(x: Quantized, y: Params, dim: int, beta: float) -> Array:
    """ONNX Runtime's QLinearSoftmax."""
    scale = (x.scale * np.float32(beta)).astype(np.float64)
    exponents = (headroom(x.data.shape[dim]) / scale - np.arange(256, like=x.data)) * scale
    terms = np.exp(exponents).astype(np.float32)[_gaps(x.data, dim)]
    total = np.expand_dims(reduce(np.add, np.moveaxis(terms, dim, 0)), dim)  # in order
    return saturate(np.rint(terms.astype(np.float64) * np.floor(1 / y.scale) / total), y.zero_point, y.dtype)


def fixed_softmax(x: Quantized, y: Params, dim: int, beta: float) -> Array:
    """TFLite's, in 256ths from the lowest value of the result's type."""
    multiplier = np.minimum(x.scale.astype(np.float64) * beta * 2**26, 2**31 - 1)
    significand, exponent = fixed_point(np.maximum(multiplier, 1))
    shifted = np.arange(256, like=x.data) << exponent
    table = np.where(shifted <= 31 << 26, _exp(_multiply(-np.minimum(shifted, 31 << 26), significand)), 0)
    terms = table[_gaps(x.data, dim)]
    total = _shift_rounding(terms, 12).sum(dim, keepdims=True)  # Q12, and at least 1
    length = np.frexp(total.astype(np.float64))[1].astype(np.int64)
    inverse = _reciprocal(np.where(length > 32, total >> (length - 32), total << (32 - length)))
    return saturate(_shift_rounding(_multiply(inverse, terms), length + 3), y.zero_point, y.dtype)


def _gaps(data: Array, dim: int) -> Array:
    return data.max(dim, keepdims=True).astype(np.int16) - data


def _multiply(a: Array, b: Array) -> Array:
    return (a * b + 2**30) >> 31


def _shift_rounding(x: Array, bits: Array) -> Array:
    return np.sign(x) * ((np.abs(x) + (1 << (bits - 1))) >> bits)


def _exp(a: Array) -> Array:
    """Q5, not positive, to Q0: a Taylor series on the last quarter, and a factor for each bit above it."""
    quarter = (a & (2**24 - 1)) - 2**24
    x = quarter * 32 + 2**28
    square = _multiply(x, x)
    high_terms = _shift_rounding(_multiply(square, square), 2) + _multiply(square, x)
    series = x + _shift_rounding(_multiply(high_terms, THIRD) + square, 1)
    result = EXP_MINUS_EIGHTH + _multiply(series, EXP_MINUS_EIGHTH)
    for bit, factor in enumerate(EXP_OF_BITS, 24):
        result = np.where((quarter - a) >> bit & 1, _multiply(result, factor), result)
    return np.where(a == 0, 2**31 - 1, result)


def _reciprocal(a: Array) -> Array:
    """Of a value in [1, 2) with 31 fraction bits, as Q0, by three steps of Newton's method."""
    half = a >> 1
    x = NEWTON_START + _multiply(half, NEWTON_SLOPE)
    for _ in range(3):
        x = x + 4 * _multiply(x, 2**29 - _multiply(half, x))
    return np.minimum(2 * x, 2**31 - 1)
