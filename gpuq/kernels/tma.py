"""The 2-D convolution of stride 1 whose operands come through the tensor memory accelerator (sm90 on).

A tile is a box of (images, rows, columns), and each tap loads that box, shifted. TMA fills what lies
outside the image with 0, and a table corrects the sums at the borders when the zero point is not 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import read
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.epilogue import EpilogueArgs, load_constants, load_offset, load_residual, store_tile
from gpuq.kernels.window import tap_shifts


class Boxes(NamedTuple):
    depth: int
    box: tuple[int, int, int]
    block_m: int
    block_n: int
    block_k: int
    # For each axis, how many different counts of taps can fall before the image, and how many after it.
    cuts: tuple[tuple[int, int], tuple[int, int]]
    index_type: tl.dtype


@triton.jit
def conv_tma(
    x: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    border_sums: tl.tensor,
    x_zero_point: tl.tensor,
    epilogue: EpilogueArgs,
    images: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    B: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> None:
    wait_for_inputs()
    column_tiles: tl.constexpr = (E.channels + B.block_n - 1) // B.block_n
    block = tl.program_id(0)
    first_channel = block % column_tiles * B.block_n
    block = block // column_tiles
    left = block % tl.cdiv(out_size[1], B.box[2]) * B.box[2]
    block = block // tl.cdiv(out_size[1], B.box[2])
    top = block % tl.cdiv(out_size[0], B.box[1]) * B.box[1]
    first_image = block // tl.cdiv(out_size[0], B.box[1]) * B.box[0]

    accumulator = tl.zeros((B.block_m, B.block_n), tl.int32)
    steps_per_tap: tl.constexpr = (B.depth + B.block_k - 1) // B.block_k
    for step in range(S.taps * steps_per_tap):
        tap = tl.cast(step, tl.int32) // steps_per_tap
        k = step % steps_per_tap * B.block_k
        down, right = tap_shifts(tap, S.kernel, S.dilation)
        # Channels past the last load as 0, so the next tap's weights, which they meet, add nothing.
        inputs = x.load([first_image, top + down - S.before[0], left + right - S.before[1], k])
        step_weights = weights.load([first_channel, tap * B.depth + k])
        accumulator = tl.dot(
            inputs.reshape(B.block_m, B.block_k), step_weights.T, accumulator, out_dtype=tl.int32
        )

    place = tl.arange(0, B.block_m)[:, None]
    image = first_image + place // (B.box[1] * B.box[2])
    row = top + place // B.box[2] % B.box[1]
    column = left + place % B.box[2]
    channel = (first_channel + tl.arange(0, B.block_n))[None, :]
    mask = (image < images) & (row < out_size[0]) & (column < out_size[1]) & (channel < E.channels)
    accumulator += load_offset(epilogue, channel, E)
    if border_sums is not None:
        border = _cut(row, in_size[0], 0, B, S) * (B.cuts[1][0] * B.cuts[1][1]) + _cut(
            column, in_size[1], 1, B, S
        )
        missed = tl.load(border_sums + border * E.folded_pitch + channel)
        accumulator += read(x_zero_point, None, None, False) * missed
    pixel = (image.to(B.index_type) * out_size[0] + row) * out_size[1] + column
    residual = load_residual(epilogue, pixel, channel, mask, E)
    store_tile(accumulator, residual, load_constants(epilogue, channel, E), epilogue, pixel, channel, mask, E)


@triton.jit
def _cut(
    position: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, B: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Numbers the pair: how many of this window's taps fall before the image, and how many after it."""
    first = position - S.before[AXIS]
    last = first + (S.kernel[AXIS] - 1) * S.dilation[AXIS]
    before = tl.minimum(tl.cdiv(tl.maximum(-first, 0), S.dilation[AXIS]), B.cuts[AXIS][0] - 1)
    after = tl.minimum(tl.cdiv(tl.maximum(last + 1 - size, 0), S.dilation[AXIS]), B.cuts[AXIS][1] - 1)
    return before * B.cuts[AXIS][1] + after
