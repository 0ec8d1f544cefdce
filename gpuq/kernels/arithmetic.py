"""Arithmetic that gives the same bits on a GPU as in the interpreter."""

import triton
import triton.language as tl

from gpuq.kernels import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def read(parameter: tl.tensor, channel: tl.tensor, mask: tl.tensor, PER_CHANNEL: tl.constexpr) -> tl.tensor:
    """A scale or zero point, which is a number, a pointer to one, or a pointer to one per channel."""
    if PER_CHANNEL:
        value = tl.load(parameter + channel, mask, other=1)
    elif parameter.dtype.is_ptr():
        value = tl.load(parameter)
    else:
        value = parameter
    return widen(value)


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """Any float as float32, and any integer as int32."""
    if value.dtype.is_floating():
        return value.to(tl.float32)
    else:
        return value.to(tl.int32)


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Floats round to nearest, and integers keep their low bits."""
    if _INTERPRETED and (tl.bfloat16 == DTYPE and value.dtype == tl.float32):  # it would cut the bits off
        bits = value.to(tl.int32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(DTYPE)


@triton.jit
def centered(data: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    if data.dtype == tl.int32:
        return data.to(tl.int64) - zero_point
    else:
        return data.to(tl.int32) - zero_point


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A true float32 division. `/` compiles to an approximate one."""
    numerator, denominator = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    return tl.div_rn(numerator, denominator)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c` in float32, rounded once."""
    addend = tl.cast(c, tl.float32)
    if _INTERPRETED:
        # Its `tl.fma` rounds twice. A float64 sum whose inexact results are made odd rounds as one step.
        product = a.to(tl.float64) * b.to(tl.float64)
        total = product + addend.to(tl.float64)
        from_addend = total - product
        dropped = ((product - (total - from_addend)) + (addend.to(tl.float64) - from_addend)) * total
        bits = total.to(tl.int64, bitcast=True)
        odd = tl.where(dropped > 0, bits | 1, tl.where(dropped < 0, (bits - 1) | 1, bits))
        return odd.to(tl.float64, bitcast=True).to(tl.float32)
    else:
        return tl.fma(a, b, addend)


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """`divide(a, b)` in three instructions, given `divide(1, b)`, if nothing overflows or underflows.

    One correction by the remainder rounds it correctly (Markstein's theorem).
    """
    estimate = a * reciprocal
    return fma(fma(-estimate, b, a), reciprocal, estimate)


@triton.jit
def in_steps(real: tl.tensor, scale: tl.tensor, reciprocal: tl.tensor, MODERATE: tl.constexpr) -> tl.tensor:
    """Rounds to the same byte as `divide(real, scale)`. `MODERATE` says that the scale is far from overflow.

    Minus infinity becomes NaN, which rounds to the lowest value too.
    """
    if MODERATE:
        return quotient(tl.minimum(real.to(tl.float32), 512 * scale, tl.PropagateNan.ALL), scale, reciprocal)
    else:
        return divide(real, scale)


@triton.jit
def at_least(value: tl.tensor, low: tl.tensor) -> tl.tensor:
    """NaN gives `low`."""
    if _INTERPRETED:
        value = tl.where(value == value, value, low)  # its maximum keeps NaN, where a GPU's drops it
    return tl.maximum(value, low)


@triton.jit
def clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(at_least(value, low), high)


@triton.jit
def saturate(value: tl.tensor) -> tl.tensor:
    """Clipped to [0, 1], which on a GPU is a flag of the instruction before."""
    if _INTERPRETED:
        return clip(value, 0.0, 1.0)
    else:
        return tl.inline_asm_elementwise("cvt.sat.f32.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1)


@triton.jit
def round_whole(value: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """Floats of any size, rounded to whole ones. The fraction of the magnitude is exact."""
    magnitude = tl.abs(value)
    whole = tl.floor(magnitude)
    fraction = magnitude - whole
    if MODE == "away" or MODE == "half_away":
        outward = fraction >= 0
    elif MODE == "up" or MODE == "half_up":
        outward = value > 0
    elif MODE == "down" or MODE == "half_down":
        outward = value < 0
    elif MODE == "half_even":
        outward = tl.floor(whole * 0.5) * 2 != whole
    else:
        outward = fraction < 0
    if MODE == "away" or MODE == "up" or MODE == "down" or MODE == "toward_zero":
        outward = outward & (fraction > 0)
    else:
        outward = (fraction > 0.5) | (outward & (fraction == 0.5))
    whole = tl.where(outward, whole + 1, whole)
    return tl.where(value < 0, -whole, whole)


@triton.jit
def fixed_point(multiplier: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """TFLite's form of a positive multiplier: `significand * 2**(exponent - 31)`, both int32."""
    bits = multiplier.to(tl.float64).to(tl.int64, bitcast=True)
    significand = ((bits & (2**52 - 1)) + (2**52 + 2**21)) >> 22
    carried = significand >> 31
    exponent = (((bits >> 52) & 0x7FF) - 1022 + carried).to(tl.int32)
    significand = tl.where(exponent < -31, 0, significand >> carried).to(tl.int32)
    if not _INTERPRETED:  # or LLVM keeps it in 64 bits, and each product with it takes three multiplies
        significand = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [significand], tl.int32, True, 1)
    return significand, tl.minimum(tl.maximum(exponent, -31), 31)


@triton.jit
def scale_fixed(x: tl.tensor, significand: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """TFLite's product of integers and a fixed-point multiplier, which rounds twice."""
    left, right = tl.maximum(exponent, 0), tl.maximum(-exponent, 0)
    top = tl.cast(2**31 - 1, tl.int32)
    # Saturating before the shift keeps the work in 32 bits, up to the one wide product.
    raised = tl.where(x > top >> left, top, tl.maximum(x, (-top - 1) >> left).to(tl.int32) << left)
    high = ((raised.to(tl.int64) * significand.to(tl.int64) + 2**30) >> 31).to(tl.int32)
    remainder_mask = top >> (31 - right)
    half = (remainder_mask >> 1) + (high < 0).to(tl.int32)
    return (high >> right) + ((high & remainder_mask) > half).to(tl.int32)


@triton.jit
def scale_down(x: tl.tensor, significand: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`scale_fixed` for a negative exponent, where both roundings join the wide product's addend."""
    halves = (tl.cast(2**30, tl.int64) << -exponent.to(tl.int64)) + 2**30
    # Ties go away from zero. A negative `x` whose first rounding gives 0 ends at 0 either way.
    addend = (x.to(tl.uint32, bitcast=True) >> 31).to(tl.int32).to(tl.int64) * -(2**31) + halves
    return ((x.to(tl.int64) * significand.to(tl.int64) + addend) >> 32).to(tl.int32) >> (-1 - exponent)


@triton.jit
def scale_by(x: tl.tensor, multiplier: tl.tensor) -> tl.tensor:
    significand, exponent = fixed_point(multiplier)
    return scale_fixed(x, significand, exponent)
