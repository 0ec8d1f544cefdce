"""TMA fills what lies outside an image with 0. Where the zero point is not 0, a table corrects the sums."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import read


class Borders(NamedTuple):
    sums: tl.tensor  # of the weights that fall on padding: a row for each way in which a window is cut
    zero_point: tl.tensor
    in_size: tl.tuple


@triton.jit
def correction(
    borders: Borders,
    row: tl.tensor,
    column: tl.tensor,
    channel: tl.tensor,
    PITCH: tl.constexpr,
    CUTS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """`CUTS` has, for each axis, how many counts of taps can fall before the image, and how many after it."""
    case = _cut(row, borders.in_size[0], 0, CUTS, S) * (CUTS[1][0] * CUTS[1][1])
    case += _cut(column, borders.in_size[1], 1, CUTS, S)
    missed = tl.load(borders.sums + case * PITCH + channel, case != 0, other=0)
    return read(borders.zero_point, None, None, False) * missed


@triton.jit
def _cut(
    position: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, CUTS: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Numbers the pair: how many of this window's taps fall before the image, and how many after it."""
    dilation: tl.constexpr = S.dilation[AXIS]
    first = position * S.stride[AXIS] - S.before[AXIS]
    last = first + (S.kernel[AXIS] - 1) * dilation
    before = tl.minimum(tl.maximum(dilation - 1 - first, 0) // dilation, CUTS[AXIS][0] - 1)
    after = tl.minimum(tl.maximum(last + dilation - size, 0) // dilation, CUTS[AXIS][1] - 1)
    return before * CUTS[AXIS][1] + after
