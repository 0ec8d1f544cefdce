"""A persistent convolution: one warp loads, and two groups of four warps multiply and round.

The groups take turns at the tensor cores, so that one's epilogue runs under the other's `wgmma`. Where L2
could not feed them apart, they take each step together and share its weights.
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

from gpuq.kernels.borders import Borders, correction
from gpuq.kernels.dependent import prefetch_lines, wait_for_inputs
from gpuq.kernels.epilogue import EpilogueArgs, load_offset
from gpuq.kernels.gemm import ONES_ROWS
from gpuq.kernels.hopper.layouts import (
    PART,
    PIXELS,
    accumulator_layout,
    channels,
    from_parts,
    part_layout,
    pinned,
    places,
    swizzled,
    to_parts,
)
from gpuq.kernels.hopper.links import LinkArgs, LinkMaps, LinkStages, keep, link_stages, run_links
from gpuq.kernels.hopper.producer import produce
from gpuq.kernels.hopper.results import finish_part
from gpuq.kernels.hopper.ring import barriers, give_back, make_ring, wait_until_full
from gpuq.kernels.hopper.tiles import Stages, Work, corners, pixels_of, start_of

# Three groups of 128 threads share 65,536 registers. The producer's warp is padded to a group.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


class Head(NamedTuple):
    """What the consumers read for the first layer."""

    epilogue: EpilogueArgs
    borders: Borders | None
    weight_zero_points: gl.tensor


@gluon.jit
def conv_hopper(
    x: gl.tuple,
    weights: gl.tensor,
    matrix: gl.tensor,
    head: Head,
    link_maps: LinkMaps,
    link_args: LinkArgs,
    work: Work,
    T: gl.constexpr,
    S: gl.constexpr,
    E: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """`x` has a tensor map for each phase of the stride along a row. `weights` is that of `matrix`."""
    stages = _stages(T)
    turns = barriers(2, 1)
    lanes = gl.arange(0, 256, gl.BlockedLayout([1], [32], [4], [0]))
    prefetch_lines(matrix, E.channels * S.taps * T.depth, lanes)
    wait_for_inputs()
    links = 0 if C is None else link_stages(link_args, C, T)
    fence_async_shared()
    args = head.epilogue if C is None else link_args.wide
    gl.warp_specialize(
        [
            (_consume, (gl.constexpr(0), head, link_args, stages, links, turns, work, T, S, E, C)),
            (_consume, (gl.constexpr(1), head, link_args, stages, links, turns, work, T, S, E, C)),
            (produce, (x, weights, link_maps, args, stages, links, work, T, S, E, C)),
        ],
        [4, 1],
        [_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
    )


@gluon.jit
def _stages(T: gl.constexpr) -> Stages:
    layout: gl.constexpr = swizzled(T.block_k)
    inputs: gl.constexpr = T.stages * T.together * T.inputs
    kept: gl.constexpr = (T.steps if T.resident else T.stages) * T.taps
    ones = 0
    if T.sums_inputs:
        filled = gl.full([ONES_ROWS, T.block_k], 1, gl.int8, gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
        ones = gl.allocate_shared_memory(gl.int8, [ONES_ROWS, T.block_k], layout, filled)
    return Stages(
        make_ring(T.stages, T.together),
        gl.allocate_shared_memory(gl.int8, [inputs, PIXELS, T.block_k], layout),
        gl.allocate_shared_memory(gl.int8, [kept, T.block_n, T.block_k], layout),
        ones,
    )


@gluon.jit
def _consume(
    GROUP: gl.constexpr,
    head: Head,
    link_args: LinkArgs,
    stages: Stages,
    links: LinkStages,
    turns: gl.shared_memory_descriptor,
    work: Work,
    T: gl.constexpr,
    S: gl.constexpr,
    E: gl.constexpr,
    C: gl.constexpr,
) -> None:
    wait_for_inputs()  # the first warps have, but no barrier is said to pass that on
    first_round = start_of(T, E.channels)[0]
    # As tensors, so that Triton's front end builds what follows only once. They still fold to constants.
    group, member = gl.to_tensor(GROUP), gl.to_tensor(GROUP if T.together == 2 else 0)
    index = group - member
    while first_round + index * work.walkers < work.rounds:
        tile, first_channel = _place(index, member, work, T, E)
        sums = ()
        for strip in gl.static_range(T.strips):
            sums = sums + (warpgroup_mma_init(_start(tile[strip], first_channel, head, T, S, E)),)
        for _ in gl.static_range(T.strips * T.sums_inputs):
            zeros = gl.full([PIXELS, ONES_ROWS], 0, gl.int32, accumulator_layout(ONES_ROWS))
            sums = sums + (warpgroup_mma_init(zeros),)

        if T.together == 1:
            mbarrier.wait(turns.index(GROUP), (index // 2 + 1 - GROUP) & 1)
        for step in range(T.steps):
            sums = _step(sums, stages, index * T.steps + step, step, member, T, S)
        if T.together == 1:
            mbarrier.arrive(turns.index(1 - GROUP))

        if T.strips * T.block_n > 256:  # beside the largest sums, no register is free to keep these
            tile, first_channel = _place(pinned(index), member, work, T, E)
        strips, pixels = (), ()
        for strip in gl.static_range(T.strips):
            strips = strips + (_ended(sums, strip, head.weight_zero_points, first_channel, T),)
            pixels = pixels + (pixels_of(tile[strip], places(), work, T),)
        give_back(stages.ring, index * T.steps + T.steps - 1, True)
        for part in gl.static_range(T.block_n // PART):
            rounded = finish_part(strips, part, head.epilogue, pixels, first_channel, E)
            if C is not None:
                keep(rounded, gl.to_tensor(part), links, group, C)
        if C is not None:
            run_links(link_args, links, pixels, first_channel, index, group, C)
        index += 2 // T.together


@gluon.jit
def _place(
    index: gl.tensor, member: gl.tensor, work: Work, T: gl.constexpr, E: gl.constexpr
) -> tuple[gl.tuple, gl.tensor]:
    """A tile's corners and its first channel, which stays a known multiple, for wide stores."""
    first_round, first_channel = start_of(T, E.channels)
    tile = corners((first_round + index * work.walkers) * T.together + member, work, T)
    return tile, pinned(first_channel // T.block_n) * T.block_n


@gluon.jit
def _start(
    corner: gl.tuple,
    first_channel: gl.tensor,
    head: Head,
    T: gl.constexpr,
    S: gl.constexpr,
    E: gl.constexpr,
) -> gl.tensor:
    """The constant terms of a strip's sums. `wgmma` wraps around, so their order does not matter."""
    _, row, first_column = corner
    parts = ()
    for part in gl.static_range(T.block_n // PART):
        channel = channels(first_channel + part * PART)
        start = load_offset(head.epilogue, channel, E)
        if head.borders is not None:
            column = first_column + places() % T.columns
            start = start + correction(head.borders, row, column, channel, E.folded_pitch, T.cuts, S)
        parts = parts + (start,)
    return from_parts(parts)


@gluon.jit
def _step(
    sums: gl.tuple,
    stages: Stages,
    use: gl.tensor,
    step: gl.tensor,
    member: gl.tensor,
    T: gl.constexpr,
    S: gl.constexpr,
) -> gl.tuple:
    slot = wait_until_full(stages.ring, use)
    for tap in gl.static_range(T.taps):
        weights = stages.weights.index((step if T.resident else slot) * T.taps + tap).permute((1, 0))
        added = ()
        for which in gl.static_range(len(sums)):
            strip = which % T.strips
            row = strip if T.taps == 1 else strip * S.stride[0] + tap * S.dilation[0]
            inputs = stages.inputs.index((slot * T.together + member) * T.inputs + row)
            right = weights if which < T.strips else stages.ones.permute((1, 0))
            added = added + (warpgroup_mma(inputs, right, sums[which], is_async=True),)
        sums = added
        if tap == 0:  # with these in flight, the step before has ended
            warpgroup_mma_wait(len(sums), deps=(places(),))  # it must name a tensor
            give_back(stages.ring, use - 1, step > 0)
    return sums


@gluon.jit
def _ended(
    sums: gl.tuple, STRIP: gl.constexpr, zero_points: gl.tensor, first_channel: gl.tensor, T: gl.constexpr
) -> gl.tuple:
    """A strip's parts, once its products are all in."""
    parts = to_parts(warpgroup_mma_wait(0, deps=(sums[STRIP],)))
    if T.sums_inputs:
        copies = warpgroup_mma_wait(0, deps=(sums[T.strips + STRIP],))
        input_sums = gl.convert_layout(gl.max(copies, 1), gl.SliceLayout(1, part_layout()))[:, None]
        centered = ()
        for part in gl.static_range(len(parts)):
            zero_point = gl.load(zero_points + channels(first_channel + part * PART))
            centered = centered + (parts[part] - input_sums * zero_point,)
        parts = centered
    return parts
