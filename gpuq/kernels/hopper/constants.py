"""A layer's offsets and multipliers in shared memory, for a loop that would wait for them at every part."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gpuq.kernels.epilogue import Constants, EpilogueArgs, load_constants
from gpuq.kernels.folding import MULTIPLIER, OFFSET
from gpuq.kernels.hopper.layouts import PART, channels, from_parts, part_layout


@gluon.jit
def stage_constants(args: EpilogueArgs, PARTS: gl.constexpr, E: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each part's offsets, and then its multipliers. `PARTS` is a power of two.

    The four threads that share a pixel take turns with four channels, so that they meet in no bank.
    """
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    place = gl.arange(0, 2 * PARTS * PART, gl.BlockedLayout([1], [32], [4], [0]))
    channel = place // (2 * PART) * PART + place // 4 % 4 * 16 + place // 16 % 4 * 4 + place % 4
    row = gl.where(place // PART % 2 == 0, OFFSET, MULTIPLIER)
    values = gl.load(args.folded + row * E.folded_pitch + channel, channel < E.channels, other=0)
    whole = gl.allocate_shared_memory(gl.int32, [2 * PARTS * PART], layout, values)
    return whole._reinterpret(gl.int32, [2 * PARTS, PART], layout)


@gluon.jit
def staged_offsets(staged: gl.shared_memory_descriptor, part: gl.tensor) -> gl.tensor:
    """An accumulator that starts from them."""
    return from_parts((_row(staged, 2 * part),))


@gluon.jit
def staged_constants(
    staged: gl.shared_memory_descriptor, part: gl.tensor, args: EpilogueArgs, E: gl.constexpr
) -> Constants:
    """Few layers have any other for each channel, so those stay in global memory."""
    c = load_constants(args, channels(part * PART), E)
    return Constants(_row(staged, 2 * part + 1), c.multiplier_2, c.residual_ratio, c.residual_zero_point, c.y)


@gluon.jit
def _row(staged: gl.shared_memory_descriptor, index: gl.tensor) -> gl.tensor:
    fours = staged.index(index).load(gl.SliceLayout(0, gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])))
    row = fours.reshape(4, 4, 4).permute(1, 0, 2).reshape(PART)
    return gl.convert_layout(row, gl.SliceLayout(0, part_layout()), assert_trivial=True)[None, :]
