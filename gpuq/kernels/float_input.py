"""Quantizes a layer's float input as its main loop loads it."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import clip, fma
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
    real = clip(values.to(tl.float32), q.low, q.high)
    # One correction by the remainder gives the true quotient, in half the instructions of a division.
    estimate = real * q.reciprocal
    steps = fma(fma(-estimate, q.scale, real), q.reciprocal, estimate)
    return (rounded_bits(steps) + q.zero_point).to(tl.int8)
