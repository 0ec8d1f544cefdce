"""Rounding, saturation, fused multiply-add and TFLite's fixed point."""

from collections.abc import Callable

import numpy as np

from gpuq.ref.values import Array


def _nearest(break_tie: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda v: np.where(np.abs(v - np.trunc(v)) == 0.5, break_tie(v), np.rint(v))


def _away(v: Array) -> Array:
    return np.copysign(np.ceil(np.abs(v)), v)


ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "half_even": np.rint,
    "half_away": _nearest(_away),
    "half_toward_zero": _nearest(np.trunc),
    "half_up": _nearest(np.ceil),
    "half_down": _nearest(np.floor),
    "away": _away,
    "toward_zero": np.trunc,
    "up": np.ceil,
    "down": np.floor,
}
round_half_away = ROUNDINGS["half_away"]


def saturate(whole: Array, zero_point: Array, dtype: np.dtype) -> Array:
    """`whole + zero_point`, limited to the type's range. NaN gives its minimum."""
    limits = np.iinfo(dtype)
    exact = np.float32 if limits.bits == 8 else np.float64
    total = whole.astype(exact, copy=False) + zero_point.astype(exact)
    return np.fmin(np.fmax(total, limits.min), limits.max).astype(dtype)


def fma(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` in float32, rounded once."""
    product = a.astype(np.float64) * b  # exact: two 24-bit significands
    total = product + c
    bits = total.view(np.int64)
    if np.any(bits & 0x1FFFFFFF == 0x10000000):
        # The float64 sum landed on a float32 tie. What it dropped says which side is nearer.
        from_c = total - product
        dropped = (product - (total - from_c)) + (c - from_c)
        step = np.sign(dropped * total) * (bits & 1 == 0)
        total = (bits + np.nan_to_num(step).astype(np.int64)).view(np.float64)
    return total.astype(np.float32)


def fixed_point(multiplier: Array) -> tuple[Array, Array]:
    """TFLite's form of a multiplier: `significand * 2**(exponent - 31)`."""
    fraction, exponent = np.frexp(multiplier.astype(np.float64))
    significand = round_half_away(fraction * 2**31).astype(np.int64)
    carried = significand >> 31
    exponent = exponent + carried
    return np.where(exponent < -31, 0, significand >> carried), np.clip(exponent, -31, 31)


def scale_fixed(x: Array, significand: Array, exponent: Array) -> Array:
    """TFLite's product of integers and a fixed-point multiplier, which rounds twice."""
    raised = np.clip(x.astype(np.int64) << np.maximum(exponent, 0), -(2**31), 2**31 - 1)
    high = (raised * significand + 2**30) >> 31
    shift = np.maximum(-exponent, 0)
    return np.sign(high) * ((np.abs(high) + ((1 << shift) >> 1)) >> shift)


def scale_by(x: Array, multiplier: Array) -> Array:
    return scale_fixed(x, *fixed_point(multiplier))
