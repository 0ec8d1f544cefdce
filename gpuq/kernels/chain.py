"""A convolution and the 1x1 layers after it, in one launch.

A tile that holds all of a layer's channels is rounded in registers, and is the next layer's left operand.
A layer with too many channels for that is walked in chunks, each of which is one step of the next one's sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.dependent import prefetch, wait_for_inputs
from gpuq.kernels.depthwise import output_pixel, patch_origin, sum_patch
from gpuq.kernels.epilogue import EpilogueArgs, load_constants, load_offset, load_residual, store_tile
from gpuq.kernels.gemm import Operands, Shortcut, all_inputs, one_step_tile, rows_of, signed, sum_tile


class Link(NamedTuple):
    """A 1x1 layer. Its weights are (channels, inputs), padded with zeros to whole tiles both ways."""

    weights: tl.tensor
    epilogue: EpilogueArgs


class Chain(NamedTuple):
    block_m: int  # pixels
    whole: int  # the channels of the tile that feeds the wide layer
    chunk: int  # of the wide layer's channels
    wide: int  # all of those, in whole chunks
    narrow: int  # the channels of the tile that the wide layer feeds
    stages: int


@triton.jit
def conv_chain(
    operands: Operands,
    epilogue: EpilogueArgs,
    wide: Link,
    narrow: Link,
    shortcut: Shortcut,
    pixels: tl.tensor,
    out_size: tl.tuple,
    C: tl.constexpr,
    G: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    SHORTCUT_G: tl.constexpr,
    SHORTCUT_S: tl.constexpr,
    SHORTCUT_E: tl.constexpr,
) -> None:
    """A dense layer, a wide one that may have a shortcut, and perhaps a narrow one."""
    prefetch(operands.weights, G.groups * G.width * G.weight_pitch)
    prefetch(wide.weights, C.wide * C.whole)
    wait_for_inputs()
    pixel, channel = rows_of(tl.program_id(0), G), tl.arange(0, G.block_n)[None, :]
    accumulator = sum_tile(operands, None, epilogue, pixel, pixels, 0, channel, out_size, G, S, E)
    live = pixel < pixels
    tile = _finish(accumulator, epilogue, pixel, channel, live, E)

    if SHORTCUT_G is not None:
        other = all_inputs(shortcut, pixel, pixels, out_size, SHORTCUT_G, SHORTCUT_S, SHORTCUT_E)
    if C.narrow > 0:
        channel = tl.arange(0, C.narrow)[None, :]
        total = load_offset(narrow.epilogue, channel, NARROW).broadcast_to(C.block_m, C.narrow)
    for first in tl.range(0, C.wide, C.chunk, num_stages=C.stages):
        column = first + tl.arange(0, C.chunk)[None, :]
        if SHORTCUT_G is None:
            residual = _residual(wide.epilogue, pixel, column, live, WIDE)
        else:
            residual = one_step_tile(shortcut, other, column, SHORTCUT_G, SHORTCUT_E)
        chunk = _wide_chunk(tile, residual, wide, pixel, column, live, C, WIDE)
        if C.narrow > 0:
            total = add_chunk(total, chunk, narrow, first, C.wide)
    if C.narrow > 0:
        _finish(total, narrow.epilogue, pixel, channel, live, NARROW)


@triton.jit
def depthwise_chain(
    x: tl.tensor,
    weights: tl.tensor,
    x_zero_point: tl.tensor,
    epilogue: EpilogueArgs,
    narrow: Link,
    wide: Link,
    patches: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    C: tl.constexpr,
    D: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A depthwise layer, a narrow one, and perhaps a wide one. Only the last two are stored."""
    prefetch(narrow.weights, C.whole * E.channels)
    wait_for_inputs()
    outputs: tl.constexpr = D.height * D.width
    depth: tl.constexpr = (E.channels + D.block_n - 1) // D.block_n * D.block_n
    first_patch = tl.program_id(0).to(D.index_type) * D.block_m
    patch = (first_patch + tl.arange(0, D.block_m))[:, None]
    image, origin = patch_origin(patch, out_size, D)
    channel = tl.arange(0, C.whole)[None, :]
    total = load_offset(narrow.epilogue, channel, NARROW).broadcast_to(C.block_m, C.whole)
    for first in tl.range(0, depth, D.block_n, num_stages=1):
        source = first + tl.arange(0, D.block_n)[None, :]
        exists = (patch < patches) & (source < E.channels)
        source = source.broadcast_to(D.block_m, D.block_n)
        sums = sum_patch(x, weights, x_zero_point, epilogue, image, origin, source, exists, in_size, D, S, E)
        constants, rounded = load_constants(epilogue, source, E), ()
        for output in tl.static_range(outputs):
            rounded = rounded + (store_tile(sums[output], 0, constants, epilogue, 0, 0, None, E),)
        total = add_chunk(total, stacked(rounded), narrow, first, depth)
    finish_patches(total, narrow, wide, first_patch, patches, out_size, C, D, NARROW, WIDE)


@triton.jit
def finish_patches(
    total: tl.tensor,
    narrow: Link,
    wide: Link,
    first_patch: tl.tensor,
    patches: tl.tensor,
    out_size: tl.tuple,
    C: tl.constexpr,
    D: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Rounds the narrow layer's sums, and runs any wide layer on them."""
    row, channel = tl.arange(0, C.block_m)[:, None], tl.arange(0, C.whole)[None, :]
    patch = first_patch + row % D.block_m
    image, origin = patch_origin(patch, out_size, D)
    pixel, inside = output_pixel(
        image, origin, row // D.block_m // D.width, row // D.block_m % D.width, out_size
    )
    live = inside & (patch < patches)
    tile = _finish(total, narrow.epilogue, pixel, channel, live, NARROW)
    if C.wide > 0:
        for first in tl.range(0, C.wide, C.chunk, num_stages=C.stages):
            column = first + tl.arange(0, C.chunk)[None, :]
            _wide_chunk(
                tile, _residual(wide.epilogue, pixel, column, live, WIDE), wide, pixel, column, live, C, WIDE
            )


@triton.jit
def _finish(
    accumulator: tl.tensor,
    args: EpilogueArgs,
    pixel: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    E: tl.constexpr,
) -> tl.tensor:
    residual, constants = _residual(args, pixel, channel, live, E), load_constants(args, channel, E)
    return store_tile(accumulator, residual, constants, args, pixel, channel, _mask(channel, live, E), E)


@triton.jit
def _wide_chunk(
    tile: tl.tensor,
    residual: tl.tensor,
    link: Link,
    pixel: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    args = link.epilogue
    weights = tl.load(link.weights + column * C.whole + tl.arange(0, C.whole)[:, None])
    offset = load_offset(args, column, E).broadcast_to(C.block_m, C.chunk)
    accumulator = tl.dot(signed(tile), weights, offset, out_dtype=tl.int32)
    constants = load_constants(args, column, E)
    return store_tile(accumulator, residual, constants, args, pixel, column, _mask(column, live, E), E)


@triton.jit
def add_chunk(
    total: tl.tensor, chunk: tl.tensor, link: Link, first: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    rows = link.weights + tl.arange(0, total.shape[1])[None, :] * DEPTH
    weights = tl.load(rows + (first + tl.arange(0, chunk.shape[1]))[:, None])
    return tl.dot(signed(chunk), weights, total, out_dtype=tl.int32)


@triton.jit
def _residual(
    args: EpilogueArgs, pixel: tl.tensor, channel: tl.tensor, live: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    return load_residual(args, pixel, channel, _mask(channel, live, E), E)


@triton.jit
def _mask(channel: tl.tensor, live: tl.tensor, E: tl.constexpr) -> tl.tensor:
    if tl.constexpr(E.channels) % channel.shape[1] == 0:
        return live
    else:
        return live & (channel < E.channels)


@triton.jit
def stacked(tiles: tl.tuple) -> tl.tensor:
    """One below the other. Their count is a power of two."""
    if len(tiles) == 1:
        return tiles[0]
    else:
        upper, lower = stacked(tiles[: len(tiles) // 2]), stacked(tiles[len(tiles) // 2 :])
        return tl.join(upper, lower).permute(2, 0, 1).reshape(2 * upper.shape[0], upper.shape[1])
