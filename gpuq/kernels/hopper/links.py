"""The 1x1 layers of a chain: a wide one, which may have a shortcut, and perhaps a narrow one.

A rounded tile goes to shared memory, as the next layer's left operand. Were it to stay in registers, ptxas
before 13.3 could reuse them under a `wgmma` in flight. Each part of the wide layer is one step of the narrow
one's sum. All operands here are blocks of 64 by 64.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from gpuq.kernels.epilogue import Epilogue, EpilogueArgs
from gpuq.kernels.gemm import signed
from gpuq.kernels.hopper.constants import stage_constants, staged_constants, staged_offsets
from gpuq.kernels.hopper.layouts import PART, PIXELS, pinned, swizzled, to_parts
from gpuq.kernels.hopper.results import finish, finish_part, offsets, residual_of
from gpuq.kernels.hopper.ring import Ring, give_back, make_ring, wait_until_empty, wait_until_full
from gpuq.kernels.hopper.tiles import load_strip
from gpuq.kernels.hopper.versions import barrier, tma_load


class Chain(NamedTuple):
    """What is compiled in."""

    parts: int  # of the first layer
    wide_parts: int
    staged_parts: int  # as a power of two
    narrow_columns: int  # 0 if there is no such layer
    shortcut_parts: int  # of its input
    shortcut_stride: int  # down the image. Its tensor map has the stride along a row
    slots: int  # if there is one for each wide part, the weights are loaded once
    wide: Epilogue
    narrow: Epilogue | None
    shortcut: Epilogue | None


class LinkMaps(NamedTuple):
    """The tensor maps of each layer's weights, and of the shortcut's input."""

    wide: gl.tensor
    narrow: gl.tensor
    shortcut: gl.tensor
    shortcut_input: gl.tensor


class LinkArgs(NamedTuple):
    wide: EpilogueArgs
    narrow: gl.tuple  # the same, or None
    shortcut: gl.tuple


class LinkStages(NamedTuple):
    ring: Ring  # of the weights, by the wide layer's parts
    weights: gl.shared_memory_descriptor  # the wide layer's, and then the shortcut's
    narrow_weights: gl.shared_memory_descriptor
    tiles: gl.shared_memory_descriptor  # the first layer's results
    chunks: gl.shared_memory_descriptor  # the wide layer's, one for each consumer
    shortcut_ring: Ring
    shortcut_inputs: gl.shared_memory_descriptor
    constants: gl.shared_memory_descriptor  # the wide layer's
    shortcut_constants: gl.shared_memory_descriptor


@gluon.jit
def _blocks(COUNT: gl.constexpr, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    if COUNT * ROWS == 0:
        return 0
    else:
        return gl.allocate_shared_memory(gl.int8, [COUNT, ROWS, PART], swizzled(PART))


@gluon.jit
def link_stages(args: LinkArgs, C: gl.constexpr, T: gl.constexpr) -> LinkStages:
    return LinkStages(
        make_ring(C.slots, 2),
        _blocks(C.slots * (C.parts + C.shortcut_parts), PART),
        _blocks(C.slots, C.narrow_columns),
        _blocks(2 * T.strips * C.parts, PIXELS),
        _blocks(2 * (C.narrow_columns > 0), PIXELS),
        make_ring(1, 2),
        _blocks(2 * T.strips * C.shortcut_parts, PIXELS),
        stage_constants(args.wide, C.staged_parts, C.wide),
        stage_constants(args.shortcut, C.staged_parts, C.shortcut) if C.shortcut_parts > 0 else 0,
    )


@gluon.jit
def load_links(
    maps: LinkMaps, stages: LinkStages, tiles: gl.tuple, index: gl.tensor, C: gl.constexpr, T: gl.constexpr
) -> None:
    """The producer's work for a block's round of this `index`."""
    if C.shortcut_parts > 0:
        _load_shortcut(maps.shortcut_input, stages, tiles, index, C, T)
    blocks: gl.constexpr = C.parts + C.shortcut_parts
    if C.slots < C.wide_parts or index == 0:
        for chunk in range(C.wide_parts):
            slot = wait_until_empty(stages.ring, index * C.wide_parts + chunk)
            full = stages.ring.full.index(slot)
            mbarrier.expect(full, (blocks * PART + C.narrow_columns) * PART)
            for part in gl.static_range(blocks):
                target = stages.weights.index(slot * blocks + part)
                if part < C.parts:
                    tma_load(maps.wide, [chunk * PART, part * PART], full, target)
                else:
                    tma_load(maps.shortcut, [chunk * PART, (part - C.parts) * PART], full, target)
            if C.narrow_columns > 0:
                tma_load(maps.narrow, [0, chunk * PART], full, stages.narrow_weights.index(slot))


@gluon.jit
def _load_shortcut(
    x: gl.tensor, stages: LinkStages, tiles: gl.tuple, index: gl.tensor, C: gl.constexpr, T: gl.constexpr
) -> None:
    full = stages.shortcut_ring.full.index(wait_until_empty(stages.shortcut_ring, index))
    mbarrier.expect(full, 2 * T.strips * C.shortcut_parts * PIXELS * PART)
    for strip in gl.static_range(2 * T.strips):
        image, row, column = tiles[strip // T.strips][strip % T.strips]
        for part in gl.static_range(C.shortcut_parts):
            target = stages.shortcut_inputs.index(strip * C.shortcut_parts + part)
            load_strip(x, (image, row * C.shortcut_stride, column, part * PART), full, target)


@gluon.jit
def keep(rounded: gl.tuple, part: gl.tensor, stages: LinkStages, group: gl.tensor, C: gl.constexpr) -> None:
    """One part of the first layer's strips."""
    for strip in gl.static_range(len(rounded)):
        stages.tiles.index((group * len(rounded) + strip) * C.parts + part).store(signed(rounded[strip]))


@gluon.jit
def run_links(
    args: LinkArgs,
    stages: LinkStages,
    pixels: gl.tuple,
    zero: gl.tensor,
    index: gl.tensor,
    group: gl.tensor,
    C: gl.constexpr,
) -> None:
    """`zero` is the first channel, which the compiler must not take for a constant."""
    strips: gl.constexpr = len(pixels)
    streams: gl.constexpr = C.slots < C.wide_parts
    totals = ()
    for _ in gl.static_range(strips * (C.narrow_columns > 0)):
        totals = totals + (warpgroup_mma_init(offsets(args.narrow, zero, C.narrow_columns, C.narrow)),)
    _publish()
    if C.shortcut_parts > 0:
        wait_until_full(stages.shortcut_ring, index)
    for chunk in range(C.wide_parts):
        use = index * C.wide_parts * streams + chunk
        slot, added = wait_until_full(stages.ring, use), ()
        for strip in gl.static_range(strips):
            own = (pinned(pixels[strip][0]), pixels[strip][1])
            rounded = _wide_part(args, stages, own, zero + chunk, slot, group * strips + strip, C)
            if streams and strip == 0:  # that waited for all products of the part before
                give_back(stages.ring, use - 1, chunk > 0)
            if C.narrow_columns > 0:
                inputs, weights = (
                    stages.chunks.index(group),
                    stages.narrow_weights.index(slot).permute((1, 0)),
                )
                inputs.store(signed(rounded))
                _publish()
                added = added + (warpgroup_mma(inputs, weights, totals[strip], is_async=True),)
        totals = added

    narrow = ()
    for strip in gl.static_range(len(totals)):
        narrow = narrow + (to_parts(warpgroup_mma_wait(0, deps=(totals[strip],))),)
    if streams:
        give_back(stages.ring, index * C.wide_parts + C.wide_parts - 1, True)
    if C.shortcut_parts > 0:
        give_back(stages.shortcut_ring, index, True)
    for part in gl.static_range(C.narrow_columns // PART):
        finish_part(narrow, part, args.narrow, pixels, zero, C.narrow)


@gluon.jit
def _publish() -> None:
    """Makes this group's stores to shared memory visible to its `wgmma`."""
    fence_async_shared()
    barrier()


@gluon.jit
def _wide_part(
    args: LinkArgs,
    stages: LinkStages,
    pixels: gl.tuple,
    part: gl.tensor,
    slot: gl.tensor,
    strip: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    weights, first = slot * (C.parts + C.shortcut_parts), part * PART
    if C.shortcut_parts > 0:
        start = staged_offsets(stages.shortcut_constants, part)
        other = _product(
            start, stages.shortcut_inputs, strip, stages.weights, weights + C.parts, C.shortcut_parts
        )
        constants = staged_constants(stages.shortcut_constants, part, args.shortcut, C.shortcut)
        residual = finish(other, 0, constants, args.shortcut, pixels, first, C.shortcut)
    else:
        residual = residual_of(args.wide, pixels, first, C.wide)
    sums = _product(
        staged_offsets(stages.constants, part), stages.tiles, strip, stages.weights, weights, C.parts
    )
    return finish(
        sums,
        residual,
        staged_constants(stages.constants, part, args.wide, C.wide),
        args.wide,
        pixels,
        first,
        C.wide,
    )


@gluon.jit
def _product(
    sums: gl.tensor,
    inputs: gl.shared_memory_descriptor,
    strip: gl.tensor,
    weights: gl.shared_memory_descriptor,
    first_block: gl.tensor,
    PARTS: gl.constexpr,
) -> gl.tensor:
    for part in gl.static_range(PARTS):
        right = weights.index(first_block + part).permute((1, 0))
        sums = warpgroup_mma(inputs.index(strip * PARTS + part), right, sums, is_async=True)
    return to_parts(warpgroup_mma_wait(0, deps=(sums,)))[0]
