"""Convolution as an implicit GEMM on the int8 tensor cores.

Rows are output pixels, columns are output channels, and K runs over (tap, input channel), so that one
step may span several taps. Weights are (output channels, K), zero past the last tap.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.dependent import prefetch, wait_for_inputs
from gpuq.kernels.epilogue import (
    EpilogueArgs,
    load_constants,
    load_offset,
    load_residual,
    round_tile,
    store_tile,
)
from gpuq.kernels.float_input import FloatInput, quantized
from gpuq.kernels.folding import PADDING
from gpuq.kernels.formulas import Options
from gpuq.kernels.prologue import Gate, InputAffine, gated, with_affine
from gpuq.kernels.window import corner_of, locate, ravel, tap_shifts, unravel

# Weights with a zero point are followed by this many rows, the first of which is 1 at each real input.
ONES_ROWS = tl.constexpr(16)
# Of a split sum, the parts whose loads are in flight together.
PARTS_AT_ONCE = tl.constexpr(4)


class Scatter(NamedTuple):
    """One phase of a transposed convolution fills every n-th pixel of the result."""

    size: tl.tuple
    step: tl.tuple
    start: tl.tuple


class Gemm(NamedTuple):
    depth: int  # input channels per group
    width: int  # output channels per group
    groups: int
    x_pitch: int
    x_alignment: int  # of each tap's channels, in bytes
    weight_pitch: int
    pointwise: bool  # each output pixel reads just the input pixel of the same number
    padding: str  # "none", "zero" (a masked load) or "row" (loaded from the folded constants)
    block_m: int
    block_n: int
    block_k: int
    steps: int  # of one split
    splits: int
    hides_inputs: bool  # from Triton's prefetching
    index_type: tl.dtype
    affine: Options | None  # of the one that is applied to the input
    pins_affine: bool  # to the layout of the load


class Operands(NamedTuple):
    """What a main loop reads."""

    x: tl.tensor
    weights: tl.tensor
    in_size: tl.tuple
    steps: tl.tensor  # `Gemm.steps`, which is compiled in only if the loop is to be unrolled
    gate: Gate | None
    affine: InputAffine | None
    float_input: FloatInput | None = None


class Split(NamedTuple):
    """Where the blocks that share a sum meet."""

    partial_sums: tl.tensor  # (pixels, splits, channels)
    arrivals: tl.tensor  # a count for each tile, which is 0 before the launch and after it


class Shortcut(NamedTuple):
    """A 1x1 layer whose result is another's residual."""

    operands: Operands
    epilogue: EpilogueArgs


@triton.jit
def conv_gemm(
    operands: Operands,
    weight_zero_points: tl.tensor,
    split: Split,
    shortcut: Shortcut,
    epilogue: EpilogueArgs,
    pixels: tl.tensor,
    out_size: tl.tuple,
    scatter: Scatter,
    G: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
    SHORTCUT_G: tl.constexpr,
    SHORTCUT_S: tl.constexpr,
    SHORTCUT_E: tl.constexpr,
) -> None:
    """One tile per block. Neighbouring blocks share their pixels, so that those come from L2."""
    prefetch(operands.weights, G.groups * G.width * G.weight_pitch)
    wait_for_inputs()
    tile, group, column, channel = columns_of(G)
    pixel = rows_of(tile, G)
    if SHORTCUT_G is not None:  # first, while no accumulator takes registers
        residual = shortcut_tile(
            shortcut, pixel, pixels, column, out_size, SHORTCUT_G, SHORTCUT_S, SHORTCUT_E
        )
    accumulator = sum_tile(
        operands, weight_zero_points, epilogue, pixel, pixels, group, column, out_size, G, S, E
    )
    mask = mask_of(pixel, pixels, column, G)
    if G.splits > 1:
        _finish_split(accumulator, split, epilogue, pixel, channel, mask, G, E)
    else:
        if scatter is not None:
            pixel = _scattered(pixel, out_size, scatter)
        if SHORTCUT_G is None:
            residual = load_residual(epilogue, pixel, channel, mask, E)
        store_tile(
            accumulator, residual, load_constants(epilogue, channel, E), epilogue, pixel, channel, mask, E
        )


@triton.jit
def sum_tile(
    operands: Operands,
    weight_zero_points: tl.tensor,
    epilogue: EpilogueArgs,
    pixel: tl.tensor,
    pixels: tl.tensor,
    group: tl.tensor,
    column: tl.tensor,
    out_size: tl.tuple,
    G: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    """The main loop. Unless the sum is split, the accumulator includes the offset."""
    channel = group * G.width + column
    image, corner = _windows(pixel, pixels, out_size, G, S)
    weight_rows = weight_rows_of(operands.weights, group, column, G)
    ones_rows = (G.groups * G.width + tl.arange(0, ONES_ROWS))[None, :].to(G.index_type) * G.weight_pitch
    lane = tl.arange(0, G.block_k)[:, None]

    accumulator = tl.zeros((G.block_m, G.block_n), tl.int32)
    if G.splits == 1 and weight_zero_points is None:
        # Every partial sum is then the true result for some input, so none can saturate.
        accumulator += load_offset(epilogue, channel, E)
    input_sums = tl.zeros((G.block_m, ONES_ROWS), tl.int32)
    first_step = 0 if G.splits == 1 else tl.program_id(1) * G.steps
    for step in range(operands.steps):
        k = (first_step + step) * G.block_k
        inputs = input_tile(operands, epilogue, group, image, corner, k, G, S, E)
        if G.hides_inputs:
            # On sm8x, Triton 3.8 would carry the next operands round the loop at a register for each byte,
            # and spill. Its prefetching stops at an operation with two operands, and ptxas drops this one.
            inputs = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r,r", [inputs, inputs], tl.int8, True, 4
            )
        accumulator = tl.dot(inputs, tl.load(weight_rows + (k + lane)), accumulator, out_dtype=tl.int32)
        if weight_zero_points is not None:
            ones = tl.load(operands.weights + ones_rows + (k + lane))
            input_sums = tl.dot(inputs, ones, input_sums, out_dtype=tl.int32)
    if weight_zero_points is not None:
        accumulator -= tl.sum(input_sums, 1)[:, None] * tl.load(weight_zero_points + channel)
        if G.splits == 1:
            accumulator += load_offset(epilogue, channel, E)
    return accumulator


@triton.jit
def shortcut_tile(
    shortcut: Shortcut,
    pixel: tl.tensor,
    pixels: tl.tensor,
    column: tl.tensor,
    out_size: tl.tuple,
    G: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    args = shortcut.epilogue
    accumulator = sum_tile(shortcut.operands, None, args, pixel, pixels, 0, column, out_size, G, S, E)
    return round_tile(accumulator, 0, load_constants(args, column, E), args, E)


@triton.jit
def all_inputs(
    shortcut: Shortcut,
    pixel: tl.tensor,
    pixels: tl.tensor,
    out_size: tl.tuple,
    G: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    """Of a shortcut whose sum is one step."""
    image, corner = _windows(pixel, pixels, out_size, G, S)
    return input_tile(shortcut.operands, shortcut.epilogue, 0, image, corner, 0, G, S, E)


@triton.jit
def one_step_tile(
    shortcut: Shortcut, inputs: tl.tensor, column: tl.tensor, G: tl.constexpr, E: tl.constexpr
) -> tl.tensor:
    """As `shortcut_tile`, from `all_inputs`."""
    args = shortcut.epilogue
    weights = tl.load(
        weight_rows_of(shortcut.operands.weights, 0, column, G) + tl.arange(0, G.block_k)[:, None]
    )
    offset = load_offset(args, column, E).broadcast_to(G.block_m, G.block_n)
    accumulator = tl.dot(inputs, weights, offset, out_dtype=tl.int32)
    return round_tile(accumulator, 0, load_constants(args, column, E), args, E)


@triton.jit
def _finish_split(
    own: tl.tensor,
    split: Split,
    epilogue: EpilogueArgs,
    pixel: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    G: tl.constexpr,
    E: tl.constexpr,
) -> None:
    """The block that arrives last adds up the tile's parts. None waits, and integers add in any order."""
    parts = split.partial_sums + pixel * (G.splits * E.channels) + channel
    tl.store(parts + tl.program_id(1) * E.channels, own, mask)
    tl.debug_barrier()  # one thread's release then covers the whole block's stores
    arrivals = split.arrivals + tl.program_id(0)
    if tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == G.splits - 1:
        tl.store(arrivals, 0)
        residual = load_residual(epilogue, pixel, channel, mask, E)
        total = load_offset(epilogue, channel, E).broadcast_to(G.block_m, G.block_n)
        for part in tl.range(G.splits, num_stages=1, loop_unroll_factor=min(G.splits, PARTS_AT_ONCE)):
            total += tl.load(parts + part * E.channels, mask, cache_modifier=".cg")
        store_tile(total, residual, load_constants(epilogue, channel, E), epilogue, pixel, channel, mask, E)


@triton.jit
def conv_gemm_persistent(
    operands: Operands,
    epilogue: EpilogueArgs,
    pixels: tl.tensor,
    out_size: tl.tuple,
    G: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> None:
    """For a short K: a block keeps its weights, and loads later tiles of pixels while it stores this one."""
    prefetch(operands.weights, G.groups * G.width * G.weight_pitch)
    wait_for_inputs()
    first_tile, group, column, channel = columns_of(G)
    weight_rows = weight_rows_of(operands.weights, group, column, G)
    kept = ()
    for step in tl.static_range(G.steps):
        kept = kept + (tl.load(weight_rows + (step * G.block_k + tl.arange(0, G.block_k)[:, None])),)
    offset, constants = load_offset(epilogue, channel, E), load_constants(epilogue, channel, E)
    walkers = tl.num_programs(0) // (G.groups * tl.cdiv(G.width, G.block_n))
    for tile in range(first_tile, tl.cdiv(pixels, G.block_m), walkers):
        pixel = rows_of(tile, G)
        image, corner = _windows(pixel, pixels, out_size, G, S)
        mask = mask_of(pixel, pixels, column, G)
        residual = load_residual(epilogue, pixel, channel, mask, E)
        accumulator = offset.broadcast_to(G.block_m, G.block_n)
        for step in tl.static_range(G.steps):
            inputs = input_tile(operands, epilogue, group, image, corner, step * G.block_k, G, S, E)
            accumulator = tl.dot(inputs, kept[step], accumulator, out_dtype=tl.int32)
        store_tile(accumulator, residual, constants, epilogue, pixel, channel, mask, E)


@triton.jit
def columns_of(G: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This block's tile of pixels, its group, and its output channels within the group and overall."""
    per_group: tl.constexpr = (G.width + G.block_n - 1) // G.block_n
    block = tl.program_id(0)
    group = 0 if G.groups == 1 else block // per_group % G.groups
    column = (block % per_group * G.block_n + tl.arange(0, G.block_n))[None, :]
    return block // (per_group * G.groups), group, column, group * G.width + column


@triton.jit
def rows_of(tile: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return (tl.cast(tile, G.index_type) * G.block_m + tl.arange(0, G.block_m))[:, None]


@triton.jit
def mask_of(pixel: tl.tensor, pixels: tl.tensor, column: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.width % G.block_n == 0:
        return pixel < pixels
    else:
        return (pixel < pixels) & (column < G.width)


@triton.jit
def weight_rows_of(weights: tl.tensor, group: tl.tensor, column: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.width % G.block_n != 0:
        column = tl.minimum(column, G.width - 1)
    return weights + (group * G.width + column).to(G.index_type) * G.weight_pitch


@triton.jit
def _windows(
    pixel: tl.tensor, pixels: tl.tensor, out_size: tl.tuple, G: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    # Rows past the end repeat the last pixel, which spares the main loop a mask.
    pixel = tl.minimum(pixel, pixels - 1)
    if G.pointwise:
        return pixel, (pixel,)
    else:
        image, coordinates = unravel(pixel, out_size)
        return image, corner_of(coordinates, S)


@triton.jit
def input_tile(
    operands: Operands,
    epilogue: EpilogueArgs,
    group: tl.tensor,
    image: tl.tensor,
    corner: tl.tuple,
    first_k: tl.tensor,
    G: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    """A (pixels, K) tile of the im2col matrix, as int8."""
    x, in_size = operands.x + group * G.depth, operands.in_size
    lane = tl.arange(0, G.block_k)[None, :]
    if G.pointwise:
        pointers = x + image * G.x_pitch + (first_k + lane)
        inside = tl.full((), True, tl.int1)
    else:
        if G.depth % G.block_k == 0:
            tap = tl.cast(first_k, tl.int32) // G.depth
            channel = tl.multiple_of(first_k - tap * G.depth, G.block_k) + lane
        else:
            tap = (first_k + lane) // G.depth
            channel = (first_k + lane) % G.depth
        offset, inside = locate(image, corner, tap_shifts(tap, S.kernel, S.dilation), in_size, G.x_pitch, S)
        pointers = x + (offset + channel)
        if G.padding == "row":
            padding = (epilogue.folded + PADDING * E.folded_pitch).to(x.dtype)
            pointers = tl.where(inside, pointers, padding + lane)
            pointers = tl.max_contiguous(tl.multiple_of(pointers, [1, G.x_alignment]), [1, G.x_alignment])
    if G.padding != "zero":
        inside = tl.full((), True, tl.int1)
    if G.splits * G.steps * G.block_k > S.taps * G.depth:
        inside = inside & (first_k + lane < S.taps * G.depth)
    inputs = tl.load(pointers, inside, other=0)
    if operands.float_input is not None:
        inputs = quantized(inputs, operands.float_input)
    if operands.gate is not None:
        inputs = gated(inputs, operands.gate, image, first_k + lane, inside, E.rounding is not None)
    if G.affine is not None:
        inputs = with_affine(inputs, operands.affine, first_k + lane, G.depth, G.affine)
    if G.pins_affine:
        # Triton would move the affine to the product's operand, where each warp that shares a row repeats it,
        # and spills. It moves nothing past an operation with side effects, and ptxas drops this one.
        inputs = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [inputs], inputs.dtype, False, 4)
    return signed(inputs)


@triton.jit
def signed(values: tl.tensor) -> tl.tensor:
    """The tensor cores get uint8 less 128."""
    if values.dtype == tl.uint8:
        return (values ^ 0x80).to(tl.int8, bitcast=True)
    else:
        return values


@triton.jit
def _scattered(pixel: tl.tensor, size: tl.tuple, scatter: Scatter) -> tl.tensor:
    image, coordinates = unravel(pixel, size)
    spread = ()
    for axis in tl.static_range(len(size)):
        spread = spread + (coordinates[axis] * scatter.step[axis] + scatter.start[axis],)
    return ravel(image, spread, scatter.size)
