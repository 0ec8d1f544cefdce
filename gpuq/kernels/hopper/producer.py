"""The warp that loads by TMA, as far ahead of the consumers as the ring allows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gpuq.kernels.dependent import LINE, prefetch_at, wait_for_inputs
from gpuq.kernels.epilogue import EpilogueArgs
from gpuq.kernels.hopper.layouts import PIXELS, pinned
from gpuq.kernels.hopper.links import LinkMaps, LinkStages, load_links
from gpuq.kernels.hopper.ring import wait_until_empty
from gpuq.kernels.hopper.tiles import Stages, Work, corners, load_strip, pixels_of, start_of
from gpuq.kernels.hopper.versions import tma_load


@gluon.jit
def produce(
    x: gl.tuple,
    weights: gl.tensor,
    link_maps: LinkMaps,
    args: EpilogueArgs,
    stages: Stages,
    links: LinkStages,
    work: Work,
    T: gl.constexpr,
    S: gl.constexpr,
    E: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """`args` are those of the layer with the residual, which in a chain is the wide one."""
    wait_for_inputs()
    first_round, first_channel = start_of(T, E.channels)
    index = gl.to_tensor(0)
    while first_round + index * work.walkers < work.rounds:
        tiles = ()
        for member in gl.static_range(T.together):
            tiles = tiles + (corners((first_round + index * work.walkers) * T.together + member, work, T),)
        for step in range(T.steps):
            _load_step(x, weights, stages, tiles, first_channel, index * T.steps + step, step, T, S)
        if C is None:
            _prefetch(args.residual, tiles, first_channel, work, T, T.block_n, E)
        else:
            _prefetch(args.residual, tiles, 0, work, T, C.wide.channels, C.wide)
            load_links(link_maps, links, tiles, index, C, T)
        index += 1


@gluon.jit
def _load_step(
    x: gl.tuple,
    weights: gl.tensor,
    stages: Stages,
    tiles: gl.tuple,
    first_channel: gl.tensor,
    use: gl.tensor,
    step: gl.tensor,
    T: gl.constexpr,
    S: gl.constexpr,
) -> None:
    chunks: gl.constexpr = (T.depth + T.block_k - 1) // T.block_k
    input_bytes: gl.constexpr = T.together * T.inputs * PIXELS * T.block_k
    tap, k = step // chunks, step % chunks * T.block_k
    slot = wait_until_empty(stages.ring, use)
    full = stages.ring.full.index(slot)
    if not T.resident or use < T.steps:
        mbarrier.expect(full, input_bytes + T.taps * T.block_n * T.block_k)
        for row in gl.static_range(T.taps):
            # Inputs past the last channel load as 0, so the next tap's weights, which they meet, add nothing.
            target = stages.weights.index((step if T.resident else slot) * T.taps + row)
            tma_load(weights, [first_channel, (tap + row * S.kernel[1]) * T.depth + k], full, target)
    else:
        mbarrier.expect(full, input_bytes)

    down = tap // S.kernel[1] * S.dilation[0] - S.before[0]
    right = tap % S.kernel[1] * S.dilation[1] - S.before[1]
    for phase in gl.static_range(len(x)):  # at a stride of 2, the even columns or the odd ones
        if len(x) == 1 or right & 1 == phase:
            _load_inputs(x[phase], stages, slot, tiles, down, right >> (S.stride[1] - 1), k, T, S)


@gluon.jit
def _load_inputs(
    x: gl.tensor,
    stages: Stages,
    slot: gl.tensor,
    tiles: gl.tuple,
    down: gl.tensor,
    right: gl.tensor,
    k: gl.tensor,
    T: gl.constexpr,
    S: gl.constexpr,
) -> None:
    for member in gl.static_range(T.together):
        for index in gl.static_range(T.inputs):
            image, row, column = tiles[member][index if T.taps == 1 else 0]
            row = row * S.stride[0] + down + (0 if T.taps == 1 else index)
            target = stages.inputs.index((slot * T.together + member) * T.inputs + index)
            load_strip(x, (image, row, column + right, k), stages.ring.full.index(slot), target)


@gluon.jit
def _prefetch(
    residual: gl.tensor,
    tiles: gl.tuple,
    first: gl.tensor,
    work: Work,
    T: gl.constexpr,
    COUNT: gl.constexpr,
    E: gl.constexpr,
) -> None:
    """A consumer has no registers to spare for a residual until it adds it, so that waits in L2."""
    if residual is not None:
        place = pinned(gl.arange(0, PIXELS, gl.BlockedLayout([1], [32], [1], [0])))
        for strip in gl.static_range(T.together * T.strips):
            pixel, live = pixels_of(tiles[strip // T.strips][strip % T.strips], place, work, T)
            row = residual + gl.where(live, pixel, 0) * E.residual_pitch
            for line in gl.static_range(0, COUNT, 8 * LINE // residual.dtype.element_ty.primitive_bitwidth):
                prefetch_at(row + gl.minimum(first + line, E.channels - 1))
