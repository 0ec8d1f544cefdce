"""Activation, rounding, zero point and clamp, for all kernels. Values are in steps of the result's scale."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels import INTERPRETED
from gpuq.kernels.arithmetic import at_least, clip, divide, fma, round_whole, saturate
from gpuq.ref import epilogue as reference

_INTERPRETED = tl.constexpr(INTERPRETED)
# Adding it to a small float rounds that to a whole number, ties to even, and leaves it in the low bits.
_ROUNDER, _ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)

# Triton refuses packed PTX for a tensor of fewer values, as a broadcast operand may be.
PACKED = tl.constexpr(4)
# Four floats to four bytes, with saturation. From sm86 on, ptxas makes one F2IP of each pair.
_PACK = """{{
.reg .s32 q<4>; .reg .b32 upper;
cvt.rni.s32.f32 q0, $1; cvt.rni.s32.f32 q1, $2; cvt.rni.s32.f32 q2, $3; cvt.rni.s32.f32 q3, $4;
cvt.pack.sat.{0}.s32.b32 upper, q3, q2, 0; cvt.pack.sat.{0}.s32.b32 $0, q1, q0, upper;
xor.b32 $0, $0, {1};
}}"""
# By whether the bytes saturate as unsigned, and whether their top bits are then flipped.
_PACKS = tl.constexpr(
    tuple(_PACK.format(kind, mask) for kind in ("s8", "u8") for mask in ("0", "0x80808080"))
)
_UNPACKS = tl.constexpr(
    tuple(
        "{.reg .b32 w; mov.b32 w, $4;"
        + "".join(f"dp4a.{kind}.u32 ${i}, w, {256**i}, ${5 + i};" for i in range(4))
        + "}"
        for kind in ("s32", "u32")
    )
)
_SILU_TAIL, _GELU_TAIL = tl.constexpr(reference.SILU_TAIL), tl.constexpr(reference.GELU_TAIL)
_SILU_REACH, _GELU_REACH = tl.constexpr(reference.SILU_REACH), tl.constexpr(reference.GELU_REACH)


class Rounding(NamedTuple):
    """What the host knows of a result's parameters, which spares the packed rounding some steps."""

    zero_point: str  # "lowest" or "middle" of the type, or "any"
    bounded_low: bool  # the bound may be tighter than the type's, or a value may be NaN
    bounded_high: bool
    residual_is_positive: bool  # its zero point is its type's lowest value


class Output(NamedTuple):
    """How a result is stored."""

    scale: tl.tensor
    zero_point: tl.tensor
    low: tl.tensor  # the clamp
    high: tl.tensor
    slope: tl.tensor  # of a leaky ReLU


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Eigen's rational function, which ONNX Runtime uses."""
    x = clip(x, -18.0, 18.0)
    square = x * x
    p = fma(square, tl.cast(4.37031012579801e-11, tl.float32), 1.15627324459942e-07)
    p = fma(
        fma(fma(p, square, 6.08574864600143e-05), square, 8.51377133304701e-03), square, 0.248287947061529
    )
    q = fma(square, tl.cast(6.10247389755681e-13, tl.float32), 5.76102136993427e-09)
    q = fma(fma(q, square, 6.29106785017040e-06), square, 1.70198817374094e-03)
    q = fma(fma(q, square, 1.16817656904453e-01), square, 9.93151921023180e-01)
    return clip(divide(p * x, q) + 0.5, 0.0, 1.0)


@triton.jit
def hardsigmoid(x: tl.tensor) -> tl.tensor:
    return saturate(x * (1 / 6) + 0.5)


@triton.jit
def _relu_less_tail(steps: tl.tensor, unit: tl.tensor, REACH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """As `gpuq.ref.epilogue.relu_less_tail`."""
    size = tl.abs(steps)
    near = saturate(fma(size, unit * (-1 / REACH), 1.0))
    root = fma(fma(fma(near, tl.cast(TAIL[0], tl.float32), TAIL[1]), near, TAIL[2]), near, TAIL[3]) * near
    square = root * root
    return fma(-size, square * square, at_least(steps, 0.0))


@triton.jit
def curve(steps: tl.tensor, unit: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The curved activation, if any, of the real values `steps * unit`, again in steps of `unit`."""
    if ACTIVATION == "leaky_relu":
        steps = tl.where(steps < 0, steps * slope, steps)
    elif ACTIVATION == "hardswish":
        steps = steps * hardsigmoid(steps * unit)
    elif ACTIVATION == "silu":
        steps = steps * sigmoid(steps * unit)
    elif ACTIVATION == "fast_silu":
        steps = _relu_less_tail(steps, unit, _SILU_REACH, _SILU_TAIL)
    elif ACTIVATION == "gelu":
        steps = _relu_less_tail(steps, unit, _GELU_REACH, _GELU_TAIL)
    elif ACTIVATION == "hardsigmoid":
        steps = divide(hardsigmoid(steps * unit), unit)
    elif ACTIVATION == "sigmoid":
        steps = divide(sigmoid(steps * unit), unit)
    return steps


@triton.jit
def activate(steps: tl.tensor, unit: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Any activation in float, for when more arithmetic comes before the rounding."""
    if ACTIVATION == "relu":
        steps = at_least(steps, 0.0)
    elif ACTIVATION == "relu6":
        steps = clip(steps, 0.0, divide(6.0, unit))
    return curve(steps, unit, slope, ACTIVATION)


@triton.jit
def steps_to_six(scale: tl.tensor, TIES: tl.constexpr) -> tl.tensor:
    return round_whole(clip(divide(6.0, scale), 0.0, 512.0), TIES).to(tl.int32)


@triton.jit
def bounds(y: Output, ACTIVATION: tl.constexpr, TIES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The lowest and highest stored integers that ReLU, ReLU6 and the clamp allow."""
    scale, zero_point, low, high = y.scale, y.zero_point, y.low, y.high
    if ACTIVATION == "relu6":
        high = clip(zero_point + steps_to_six(scale, TIES), low, high)
    if ACTIVATION == "xnnpack_relu6":
        six = clip(divide(6.0, scale) + zero_point.to(tl.float32), low.to(tl.float32), high.to(tl.float32))
        high = round_whole(six, "half_even").to(tl.int32)
    if ACTIVATION == "relu" or (ACTIVATION == "relu6" or ACTIVATION == "xnnpack_relu6"):
        low = clip(zero_point, low, high)
    return low, high


@triton.jit
def rounded_bits(value: tl.tensor) -> tl.tensor:
    """An int32 whose low byte is the small float `value`, rounded."""
    return (value + _ROUNDER).to(tl.int32, bitcast=True)


@triton.jit
def low_byte(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """An int32 whose low byte is the float `value`, clipped and rounded."""
    return rounded_bits(clip(value, low.to(tl.float32), high.to(tl.float32)))


@triton.jit
def round_steps(steps: tl.tensor, y: Output, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Bound and round floats that need no curve."""
    low, high = bounds(y, ACTIVATION, "half_even")
    # The bits of positive floats are ordered as the floats are, and sm90 adds and bounds them in one step.
    bits = rounded_bits(at_least(steps, (low - y.zero_point).to(tl.float32)))
    return tl.minimum(bits + (y.zero_point - _ROUNDER_BITS), high)


@triton.jit
def finish(steps: tl.tensor, y: Output, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation, then the one rounding."""
    return round_steps(curve(steps, y.scale, y.slope, ACTIVATION), y, ACTIVATION)


@triton.jit
def finish_whole(whole: tl.tensor, y: Output, ACTIVATION: tl.constexpr, TIES: tl.constexpr) -> tl.tensor:
    """Bound integers that fixed-point arithmetic has rounded."""
    low, high = bounds(y, ACTIVATION, TIES)
    return clip(whole, low - y.zero_point, high - y.zero_point) + y.zero_point


@triton.jit
def add_bytes(data: tl.tensor, start: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`start + data`. One dp4a unpacks a byte and adds it.

    The int32 `like` is not read. It makes Triton bring the bytes to its layout, and not the sums.
    """
    if _INTERPRETED or data.numel < PACKED:
        return start + data.to(tl.int32)
    else:
        code: tl.constexpr = _UNPACKS[1 * (data.dtype == tl.uint8)]
        return tl.inline_asm_elementwise(
            code, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r", [data, start, like], tl.int32, True, 4
        )


@triton.jit
def packed_int8(value: tl.tensor) -> tl.tensor:
    """Rounded to even and saturated, in inline PTX. NaN becomes the lowest value."""
    return tl.inline_asm_elementwise(_PACKS[0], "=r,f,f,f,f", [tl.maximum(value, -128.0)], tl.int8, True, 4)


@triton.jit
def scaled_bytes(
    data: tl.tensor, zero_point: tl.tensor, ratio: tl.tensor, like: tl.tensor, POSITIVE: tl.constexpr
) -> tl.tensor:
    """`float(data - zero_point) * ratio`."""
    # A positive difference goes straight into the bits of 2**23, whose product is exact and cancels.
    whole = add_bytes(data, (0x4B000000 if POSITIVE else 0) - zero_point, like)
    if POSITIVE:
        return fma(whole.to(tl.float32, bitcast=True), ratio, ratio * -(2.0**23))
    else:
        return whole.to(tl.float32) * ratio


@triton.jit
def finish_packed(
    steps: tl.tensor, y: Output, ACTIVATION: tl.constexpr, R: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`finish` in inline PTX, whose conversions saturate."""
    steps = curve(steps, y.scale, y.slope, ACTIVATION)
    low, high = bounds(y, ACTIVATION, "half_even")
    if R.bounded_low:
        steps = tl.maximum(steps, (low - y.zero_point).to(tl.float32))
    if R.bounded_high:
        steps = tl.minimum(steps, (high - y.zero_point).to(tl.float32))
    if R.zero_point == "any":
        # Rounding comes first, or an odd zero point would move the ties. Both sums are then exact.
        steps = (steps + _ROUNDER) + (y.zero_point.to(tl.float32) - _ROUNDER)
    is_unsigned: tl.constexpr = tl.uint8 == DTYPE
    as_unsigned: tl.constexpr = is_unsigned if R.zero_point == "any" else R.zero_point == "lowest"
    code: tl.constexpr = _PACKS[2 * as_unsigned + (as_unsigned != is_unsigned)]
    return tl.inline_asm_elementwise(
        code, "=r,f,f,f,f", [steps], tl.uint8 if is_unsigned else tl.int8, True, 4
    )
