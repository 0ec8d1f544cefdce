"""An inverted residual block in one launch, so that its expanded tensor never leaves the registers.

It is a depthwise chain that computes the inputs under its patches, where the plain one loads them. Each place
under a patch is a product of its own, so a thread gets the same patches and channels from all of them.
Neighbouring patches both compute the halo between them, which pays only at a stride of 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import read
from gpuq.kernels.bytes import select_bytes
from gpuq.kernels.chain import Link, add_chunk, finish_patches, stacked
from gpuq.kernels.dependent import prefetch, wait_for_inputs
from gpuq.kernels.depthwise import Window, add_terms, load_input, patch_origin, words_of
from gpuq.kernels.epilogue import Constants, EpilogueArgs, load_constants, load_offset, round_tile
from gpuq.kernels.gemm import signed
from gpuq.kernels.window import contains, corner_of


class Halo(NamedTuple):
    inputs: int  # channels
    block_k: int  # holds them all
    # For each row and column under a patch, whether an output can meet padding there.
    edge_rows: tuple[bool, ...]
    edge_columns: tuple[bool, ...]


class _Expansion(NamedTuple):
    """What turns the inputs under a tile's patches into one step's channels."""

    weights: tl.tensor
    offset: tl.tensor
    constants: Constants
    args: EpilogueArgs
    padding: tl.tensor


@triton.jit
def halo_chain(
    x: tl.tensor,
    expand: Link,
    weights: tl.tensor,
    x_zero_point: tl.tensor,
    epilogue: EpilogueArgs,
    narrow: Link,
    wide: Link,
    patches: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    H: tl.constexpr,
    C: tl.constexpr,
    D: tl.constexpr,
    S: tl.constexpr,
    EXPAND: tl.constexpr,
    E: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """As `depthwise_chain`, but `x` is the input of `expand`, whose result has `x_zero_point`."""
    prefetch(narrow.weights, C.whole * E.channels)
    wait_for_inputs()
    depth: tl.constexpr = (E.channels + D.block_n - 1) // D.block_n * D.block_n
    first_patch = tl.program_id(0).to(D.index_type) * D.block_m
    patch, lane = (first_patch + tl.arange(0, D.block_m))[:, None], tl.arange(0, H.block_k)[None, :]
    image, origin = patch_origin(patch, out_size, D)
    corner, no_shifts = corner_of(origin, S), (tl.zeros((), tl.int32),) * 2
    bounds = (tl.where((patch < patches) & (lane < H.inputs), in_size[0], 0), in_size[1])
    window = Window(x + lane, image, corner, in_size, bounds, tl.zeros((), x.dtype.element_ty))
    inputs = ()
    for column in tl.static_range(len(D.columns)):
        for row in tl.static_range(len(D.rows)):
            down, right = tl.cast(row, tl.int32), tl.cast(column, tl.int32)
            inputs = inputs + (signed(load_input(window, no_shifts, down, right, D, S)),)

    channel = tl.arange(0, C.whole)[None, :]
    total = load_offset(narrow.epilogue, channel, NARROW).broadcast_to(C.block_m, C.whole)
    for first in tl.range(0, depth, D.block_n, num_stages=1):
        source = first + tl.arange(0, D.block_n)[None, :]
        expansion = _Expansion(
            tl.load(expand.weights + source * H.block_k + tl.arange(0, H.block_k)[:, None]),
            load_offset(expand.epilogue, source, EXPAND).broadcast_to(D.block_m, D.block_n),
            load_constants(expand.epilogue, source, EXPAND),
            expand.epilogue,
            read(x_zero_point, source, source < E.channels, D.zero_point_per_channel).to(EXPAND.dtype),
        )
        tile = _depthwise(inputs, window, expansion, weights, epilogue, source, H, D, S, EXPAND, E)
        total = add_chunk(total, tile, narrow, first, depth)
    finish_patches(total, narrow, wide, first_patch, patches, out_size, C, D, NARROW, WIDE)


@triton.jit
def _depthwise(
    inputs: tl.tuple,
    window: Window,
    expansion: _Expansion,
    weights: tl.tensor,
    args: EpilogueArgs,
    channel: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    S: tl.constexpr,
    EXPAND: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    """One step's rounded outputs, stacked. It goes column by column, so that few are live at once."""
    planes: tl.constexpr = D.weight_words * (2 if D.wide_weights else 1)
    loaded = ()
    for plane in tl.static_range(D.column_taps * planes):
        loaded = loaded + (tl.load(weights + channel + plane * E.folded_pitch),)
    offset, constants = load_offset(args, channel, E), load_constants(args, channel, E)
    words, by_column = _expanded(inputs, window, expansion, 0, H, D, S, EXPAND), ()
    for right in tl.static_range(D.width):
        sums = (offset,) * D.height
        for tap in tl.static_range(D.column_taps):
            if tap > 0:  # a window's first column is the last of the one before
                words = _expanded(inputs, window, expansion, 2 * right + tap, H, D, S, EXPAND)
            taps, updated = loaded[tap * planes : (tap + 1) * planes], ()
            for down in tl.static_range(D.height):
                updated = updated + (add_terms(sums[down], words, taps, down, EXPAND.dtype == tl.int8, D),)
            sums = updated
        for down in tl.static_range(D.height):
            by_column = by_column + (round_tile(sums[down], 0, constants, args, E),)
    by_row = ()
    for output in tl.static_range(D.height * D.width):
        by_row = by_row + (by_column[output % D.width * D.height + output // D.width],)
    return stacked(by_row)


@triton.jit
def _expanded(
    inputs: tl.tuple,
    window: Window,
    e: _Expansion,
    COLUMN: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> tl.tuple:
    """The words of one column under the patches."""
    rows = ()
    for row in tl.static_range(len(D.rows)):
        sums = tl.dot(inputs[COLUMN * len(D.rows) + row], e.weights, e.offset, out_dtype=tl.int32)
        tile = round_tile(sums, 0, e.constants, e.args, E)
        if H.edge_rows[row] or H.edge_columns[COLUMN]:
            shifts = (tl.cast(row, tl.int32), tl.cast(COLUMN, tl.int32))
            tile = select_bytes(contains(window.corner, shifts, window.size, S), tile, e.padding)
        rows = rows + (tile,)
    return words_of(rows, D)
