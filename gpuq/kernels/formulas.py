"""What the elementwise kernel computes for each pointwise op.

A quantized operand is three values: data, scale and zero point. The five of the result's `Output` come last.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import (
    centered,
    clip,
    divide,
    fixed_point,
    fma,
    in_steps,
    round_whole,
    scale_by,
    scale_down,
    scale_fixed,
    widen,
)
from gpuq.kernels.rounding import (
    PACKED,
    Output,
    Rounding,
    add_bytes,
    bounds,
    curve,
    finish,
    finish_packed,
    finish_whole,
    low_byte,
    round_steps,
)


class Options(NamedTuple):
    numerics: str = "onnx"
    activation: str | None = None
    curved: bool = False
    rounding: str = "half_even"
    signs: tuple[int, int] = (1, 1)
    to_int32: bool = False
    scales_down: bool = False  # the last fixed-point multiplier is known to be below one half
    moderate: bool = False  # the result's scale is, as `in_steps` needs it
    packed: Rounding | None = None  # None for the portable rounding
    dtype: tl.dtype | None = None  # of the result


class MulAdd(NamedTuple):
    mul: Options  # with the product's `dtype`
    add: Options
    as_uint8: tuple[bool, bool]  # of each
    place: int  # of the product's data, among the add's values


@triton.jit
def _operand(values: tl.tuple, FIRST: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return values[FIRST], widen(values[FIRST + 1]), widen(values[FIRST + 2])


@triton.jit
def _result(values: tl.tuple) -> Output:
    at: tl.constexpr = len(values) - 5
    return Output(
        widen(values[at]), widen(values[at + 1]), values[at + 2], values[at + 3], widen(values[at + 4])
    )


@triton.jit
def copy(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    return values[0]


@triton.jit
def dequantize(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    data, scale, zero_point = _operand(values, 0)
    return centered(data, zero_point).to(tl.float32) * scale


@triton.jit
def quantize(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    y = _result(values)
    if OPTIONS.numerics == "xnnpack":
        steps = values[0].to(tl.float32) * divide(1.0, y.scale)
    else:
        steps = divide(values[0], y.scale)
    return _round(steps, y, OPTIONS)


@triton.jit
def requantize(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    data, scale, zero_point = _operand(values, 0)
    y = _result(values)
    if OPTIONS.numerics != "onnx":
        whole = scale_by(centered(data, zero_point), scale.to(tl.float64) / y.scale.to(tl.float64))
        if OPTIONS.numerics == "xnnpack":
            ratio = divide(scale, y.scale)
            factor = round_whole(tl.minimum(256 * ratio, 2.0**15), "half_even").to(tl.int32)
            coarse = (centered(data, zero_point) * factor + 128) >> 8
            whole = tl.where((ratio >= 2.0**-8) & (ratio <= 2.0**7), coarse, whole)
        return clip(whole.to(tl.int64) + y.zero_point, y.low, y.high)
    else:
        return _round(divide(dequantize(values, OPTIONS), y.scale), y, OPTIONS)


@triton.jit
def _round(steps: tl.tensor, y: Output, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.to_int32:
        stored = round_whole(steps, OPTIONS.rounding).to(tl.float64) + y.zero_point.to(tl.float64)
        return clip(stored, y.low.to(tl.float64), y.high.to(tl.float64))
    elif OPTIONS.rounding == "half_even":
        return round_steps(steps, y, None)
    else:
        return round_steps(round_whole(steps, OPTIONS.rounding), y, None)


@triton.jit
def concatenate(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    data, scale, zero_point = _operand(values, 0)
    y = _result(values)
    if OPTIONS.numerics == "onnx":
        steps = divide(dequantize(values, OPTIONS), y.scale)
    else:
        ratio = scale * divide(1.0, y.scale)
        steps = round_whole(data.to(tl.float32) * ratio + (-zero_point).to(tl.float32) * ratio, "half_away")
    copied = (scale == y.scale) & (zero_point == y.zero_point)
    return round_steps(tl.where(copied, centered(data, zero_point).to(tl.float32), steps), y, None)


@triton.jit
def add(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    a, a_scale, a_zero = _operand(values, 0)
    b, b_scale, b_zero = _operand(values, 3)
    y = _result(values)
    if OPTIONS.numerics == "tflite" and not OPTIONS.curved:
        common = 2 * tl.maximum(a_scale, b_scale).to(tl.float64)
        a_part = _term(_centered(a, a_zero), a_scale.to(tl.float64) / common)
        b_part = _term(_centered(b, b_zero), b_scale.to(tl.float64) / common)
        total = OPTIONS.signs[0] * a_part + OPTIONS.signs[1] * b_part
        significand, exponent = fixed_point(common / (y.scale * 2**20).to(tl.float64))
        if OPTIONS.scales_down:
            whole = scale_down(total, significand, exponent)
        else:
            whole = scale_fixed(total, significand, exponent)
        return finish_whole(whole, y, OPTIONS.activation, "half_away")
    else:
        a_ratio = divide(OPTIONS.signs[0] * a_scale, y.scale)
        b_ratio = divide(OPTIONS.signs[1] * b_scale, y.scale)
        if OPTIONS.numerics == "xnnpack" and not OPTIONS.curved:
            a_ratio, b_ratio = clip(a_ratio, -(2.0**100), 2.0**100), clip(b_ratio, -(2.0**100), 2.0**100)
            largest = tl.maximum(tl.abs(a_ratio), tl.abs(b_ratio))
            shift = tl.minimum(147 - (largest.to(tl.int32, bitcast=True) >> 23), 30)
            unit = ((127 + shift) << 23).to(tl.float32, bitcast=True)
            a_factor = round_whole(a_ratio * unit, "half_even").to(tl.int32)
            b_factor = round_whole(b_ratio * unit, "half_even").to(tl.int32)
            right, left = tl.maximum(shift, 0), clip(-shift, 0, 9)  # left only past XNNPACK's own ratios
            offset = ((1 << right) >> 1) - a_zero * a_factor - b_zero * b_factor
            total = a.to(tl.int32) * a_factor + (b.to(tl.int32) * b_factor + offset)
            return finish_whole(clip(total >> right, -512, 512) << left, y, OPTIONS.activation, "half_even")
        else:
            offset = y.zero_point.to(tl.float32) - fma(
                a_ratio, a_zero.to(tl.float32), b_ratio * b_zero.to(tl.float32)
            )
            value = fma(a.to(tl.float32), a_ratio, fma(b.to(tl.float32), b_ratio, offset))
            return _round_stored(value, y, OPTIONS)


@triton.jit
def _term(x: tl.tensor, multiplier: tl.tensor) -> tl.tensor:
    """`scale_by(x << 20, multiplier)` in 32 bits, for a difference of bytes and a multiplier up to 1/2."""
    significand, exponent = fixed_point(multiplier)
    # 1/2 alone needs no shift. Its product is exact, and so is half of twice that.
    right = tl.maximum(-exponent, 1)
    upper, lower = significand >> 11 << (right + exponent), significand & 0x7FF
    product = x * upper + ((x * lower + 0x400) >> 11)
    return (product + (1 << (right - 1)) + (x >> 31)) >> right


@triton.jit
def mul(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    a, a_scale, a_zero = _operand(values, 0)
    b, b_scale, b_zero = _operand(values, 3)
    y = _result(values)
    product = _centered(a, a_zero) * _centered(b, b_zero)
    multiplier = divide(a_scale * b_scale, y.scale)
    if OPTIONS.numerics == "tflite" and not OPTIONS.curved:
        exact = a_scale.to(tl.float64) * b_scale.to(tl.float64) / y.scale.to(tl.float64)
        return finish_whole(scale_by(product, exact), y, OPTIONS.activation, "half_away")
    elif OPTIONS.numerics == "xnnpack":
        return finish(product.to(tl.float32) * multiplier, y, OPTIONS.activation)
    else:
        return _round_stored(product.to(tl.float32) * multiplier + y.zero_point.to(tl.float32), y, OPTIONS)


@triton.jit
def add_as_uint8(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    return add(_as_uint8(values), OPTIONS) - 128


@triton.jit
def mul_as_uint8(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    return mul(_as_uint8(values), OPTIONS) - 128


@triton.jit
def mul_add(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    """The eleven values of a multiply, and then those of the add of its rounded result."""
    factors, terms = values[:11], values[11:]
    product = mul_as_uint8(factors, OPTIONS.mul) if OPTIONS.as_uint8[0] else mul(factors, OPTIONS.mul)
    terms = terms[: OPTIONS.place] + (product.to(OPTIONS.mul.dtype),) + terms[OPTIONS.place :]
    return add_as_uint8(terms, OPTIONS.add) if OPTIONS.as_uint8[1] else add(terms, OPTIONS.add)


@triton.jit
def _as_uint8(values: tl.tuple) -> tl.tuple:
    """Two int8 operands and a result, as the uint8 ones with the same real values."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point, low, high, slope = values
    a, b = a.to(tl.uint8, bitcast=True) ^ 0x80, b.to(tl.uint8, bitcast=True) ^ 0x80
    operands = (a, a_scale, widen(a_zero) + 128, b, b_scale, widen(b_zero) + 128)
    return operands + (scale, widen(zero_point) + 128, low + 128, high + 128, slope)


@triton.jit
def _round_stored(value: tl.tensor, y: Output, OPTIONS: tl.constexpr) -> tl.tensor:
    """ONNX Runtime's add and mul round a value that already includes the zero point."""
    if OPTIONS.curved:
        return finish(value - y.zero_point.to(tl.float32), y, OPTIONS.activation)
    else:
        low, high = bounds(y, OPTIONS.activation, "half_even")
        return low_byte(value, low, high)


@triton.jit
def affine(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    return affine_by(values, divide(1.0, _result(values).scale), OPTIONS)


@triton.jit
def affine_by(values: tl.tuple, reciprocal: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    """Given the reciprocal of the result's scale."""
    data, scale, zero_point = _operand(values, 0)
    y = _result(values)
    real = _centered(data, zero_point).to(tl.float32) * scale * widen(values[3]) + widen(values[4])
    real = curve(real, tl.full((), 1.0, tl.float32), y.slope, OPTIONS.activation)
    steps = in_steps(real, y.scale, reciprocal, OPTIONS.moderate)
    if OPTIONS.packed is None or steps.numel < PACKED:
        return round_steps(steps, y, OPTIONS.activation).to(OPTIONS.dtype)
    else:
        return finish_packed(
            steps, y, None if OPTIONS.curved else OPTIONS.activation, OPTIONS.packed, OPTIONS.dtype
        )


@triton.jit
def _centered(data: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    if data.dtype == tl.int32:
        return centered(data, zero_point)
    else:
        return add_bytes(data, -zero_point, zero_point)


@triton.jit
def lookup(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    data, table, step = values
    return tl.load(table + (data.to(tl.int32) + (128 if data.dtype == tl.int8 else 0)) * step)
