"""The implicit GEMM whose tile has a few rows of outputs, which share their loads across the rows of taps.

A patch is `ROWS` outputs below one another, and a block has `G.block_m` patches. K runs over one row of taps.
"""

import triton
import triton.language as tl

from gpuq.kernels.dependent import prefetch, wait_for_inputs
from gpuq.kernels.epilogue import EpilogueArgs, load_constants, load_offset, load_residual, store_tile
from gpuq.kernels.gemm import Operands, columns_of, input_tile, mask_of, rows_of, weight_rows_of
from gpuq.kernels.window import corner_of, ravel, unravel


@triton.jit
def conv_gemm_reuse(
    operands: Operands,
    epilogue: EpilogueArgs,
    patches: tl.tensor,
    out_size: tl.tuple,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    G: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> None:
    """`S` is the window of one row of taps, and there are `HEIGHT` of those."""
    prefetch(operands.weights, G.groups * G.width * G.weight_pitch)
    wait_for_inputs()
    tile, group, column, channel = columns_of(G)
    patch = rows_of(tile, G)
    image, at = unravel(tl.minimum(patch, patches - 1), (tl.cdiv(out_size[0], ROWS), out_size[1]))
    top, left = corner_of((at[0] * ROWS, at[1]), S)
    weight_rows = weight_rows_of(operands.weights, group, column, G) + tl.arange(0, G.block_k)[:, None]

    sums = ()
    for _ in tl.static_range(ROWS):
        sums = sums + (load_offset(epilogue, channel, E).broadcast_to(G.block_m, G.block_n),)
    for step in range(operands.steps):
        k, weights = step * G.block_k, ()
        for tap in tl.static_range(HEIGHT):
            weights = weights + (tl.load(weight_rows + (tap * S.taps * G.depth + k)),)
        for down in tl.static_range((ROWS - 1) * S.stride[0] + (HEIGHT - 1) * S.dilation[0] + 1):
            inputs = input_tile(operands, epilogue, group, image, (top + down, left), k, G, S, E)
            sums = _with_row(sums, inputs, weights, down, S)

    constants, live = load_constants(epilogue, channel, E), mask_of(patch, patches, column, G)
    for row in tl.static_range(ROWS):
        pixel = ravel(image, (at[0] * ROWS + row, at[1]), out_size)
        mask = live & (at[0] * ROWS + row < out_size[0])
        residual = load_residual(epilogue, pixel, channel, mask, E)
        store_tile(sums[row], residual, constants, epilogue, pixel, channel, mask, E)


@triton.jit
def _with_row(
    sums: tl.tuple, inputs: tl.tensor, weights: tl.tuple, DOWN: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Adds one row of inputs to each row of outputs that has a tap on it."""
    added = ()
    for row in tl.static_range(len(sums)):
        total = sums[row]
        for tap in tl.static_range(len(weights)):
            if row * S.stride[0] + tap * S.dilation[0] == DOWN:
                total = tl.dot(inputs, weights[tap], total, out_dtype=tl.int32)
        added = added + (total,)
    return added
