"""The 2-D convolution of stride 1 whose operands come through the tensor memory accelerator (sm90 on).

A tile is a box of (images, rows, columns), and each tap loads that box, shifted.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.borders import Borders, correction
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.epilogue import EpilogueArgs, load_constants, load_offset, load_residual, store_tile
from gpuq.kernels.window import tap_shifts


class Boxes(NamedTuple):
    depth: int
    box: tuple[int, int, int]
    block_m: int
    block_n: int
    block_k: int
    cuts: tuple[tuple[int, int], ...]
    index_type: tl.dtype


@triton.jit
def conv_tma(
    x: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    borders: Borders,
    epilogue: EpilogueArgs,
    images: tl.tensor,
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
    if borders is not None:
        accumulator += correction(borders, row, column, channel, E.folded_pitch, B.cuts, S)
    pixel = (image.to(B.index_type) * out_size[0] + row) * out_size[1] + column
    residual = load_residual(epilogue, pixel, channel, mask, E)
    store_tile(accumulator, residual, load_constants(epilogue, channel, E), epilogue, pixel, channel, mask, E)
