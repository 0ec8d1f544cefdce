"""Quantizes a layer's float input as its main loop loads it."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import clip, quotient
from gpuq.kernels.rounding import rounded_bits


class FloatInput(NamedTuple):
    """The int8 parameters that the input is quantized to. For uint8, the zero point is less 128."""

    scale: tl.tensor
    reciprocal: tl.tensor  # of the scale, correctly rounded
    zero_point: tl.tensor
    low: tl.tensor  # the real values of -128 and 127
    high: tl.tensor


@triton.jit
def quantized(values: tl.tensor, q: FloatInput) -> tl.tensor:
    """Padding is loaded as 0, and so becomes the zero point."""
    steps = quotient(clip(values.to(tl.float32), q.low, q.high), q.scale, q.reciprocal)
    return (rounded_bits(steps) + q.zero_point).to(tl.int8)
