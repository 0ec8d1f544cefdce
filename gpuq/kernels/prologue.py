"""What a 1x1 layer can do to its input as it loads it: squeeze-excite's multiply, or an affine."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels import formulas
from gpuq.kernels.arithmetic import centered
from gpuq.kernels.rounding import add_bytes, low_byte, packed_int8


class Gate(NamedTuple):
    factors: tl.tensor  # (images, channels)
    pitch: tl.tensor
    pixels: tl.tensor  # of one image
    # For each channel, and padded to whole steps.
    x_zero_points: tl.tensor
    factor_zero_points: tl.tensor
    multipliers: tl.tensor
    y_zero_point: tl.tensor


class InputAffine(NamedTuple):
    # For each channel. The first four are padded to whole steps.
    x_scales: tl.tensor
    x_zero_points: tl.tensor
    y_scales: tl.tensor
    reciprocals: tl.tensor
    weight: tl.tensor
    bias: tl.tensor
    y_zero_point: tl.tensor
    low: tl.tensor
    high: tl.tensor


@triton.jit
def with_affine(
    x: tl.tensor, a: InputAffine, channel: tl.tensor, CHANNELS: tl.constexpr, OPTIONS: tl.constexpr
) -> tl.tensor:
    weight, bias = (
        tl.load(a.weight + channel, channel < CHANNELS),
        tl.load(a.bias + channel, channel < CHANNELS),
    )
    values = (x, tl.load(a.x_scales + channel), tl.load(a.x_zero_points + channel), weight, bias)
    y = (tl.load(a.y_scales + channel), a.y_zero_point, a.low, a.high, tl.zeros((), tl.float32))
    return formulas.affine_by(values + y, tl.load(a.reciprocals + channel), OPTIONS)


@triton.jit
def gated(
    x: tl.tensor, gate: Gate, pixel: tl.tensor, channel: tl.tensor, inside: tl.tensor, PACKED: tl.constexpr
) -> tl.tensor:
    """As `formulas.mul` under ONNX Runtime's numerics, on int8."""
    factors = tl.load(gate.factors + pixel // gate.pixels * gate.pitch + channel, inside)
    x_zero_point, zero_point = (
        tl.load(gate.x_zero_points + channel),
        tl.load(gate.factor_zero_points + channel),
    )
    if PACKED:
        product = add_bytes(x, -x_zero_point, zero_point) * add_bytes(factors, -zero_point, zero_point)
    else:
        product = centered(x, x_zero_point) * centered(factors, zero_point)
    value = product.to(tl.float32) * tl.load(gate.multipliers + channel) + gate.y_zero_point.to(tl.float32)
    if PACKED:
        return packed_int8(value)
    else:
        lowest = tl.full((), -128, tl.int32)
        return low_byte(value, lowest, lowest + 255).to(tl.int8)
