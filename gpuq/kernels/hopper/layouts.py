"""Where a strip's values lie, in registers and in shared memory.

`wgmma` gives a thread two neighbouring columns in every eight. The host orders the weights' rows so that
those are 16 neighbouring channels, which load and store as one vector and never pass through shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

PIXELS = gl.constexpr(64)  # of a strip, which are the rows of one `wgmma`
PART = gl.constexpr(64)  # the channels that the epilogue takes at a time


@gluon.constexpr_function
def swizzled(depth: int, rank: int = 2) -> gl.NVMMASharedLayout:
    """Of rows of `depth` bytes."""
    return gl.NVMMASharedLayout(min(depth, 128), 8, rank=rank)


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Triton refuses an int8 instruction with 256 columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(columns, 128), 32])


@gluon.constexpr_function
def part_layout() -> gl.DistributedLinearLayout:
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]],
        lane_bases=[[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 64],
    )


@gluon.jit
def pinned(value: gl.tensor) -> gl.tensor:
    """LLVM computes nothing from it earlier than here. What it hoists out of a partition, ptxas spills."""
    own: gl.constexpr = "l" if value.dtype == gl.int64 else "r"
    bits: gl.constexpr = "64" if value.dtype == gl.int64 else "32"
    return gl.inline_asm_elementwise(
        "mov.b" + bits + " $0, $1;", "=" + own + "," + own, [value], value.dtype, False, 1
    )


@gluon.jit
def places() -> gl.tensor:
    """Of a strip's pixels."""
    return gl.arange(0, PIXELS, gl.SliceLayout(1, part_layout()))[:, None]


@gluon.jit
def channels(first: gl.tensor) -> gl.tensor:
    """Of a part."""
    return first + gl.arange(0, PART, gl.SliceLayout(0, part_layout()))[None, :]


@gluon.jit
def to_parts(accumulator: gl.tensor) -> gl.tuple:
    """A strip's sums, in the order of their channels. No value moves."""
    columns: gl.constexpr = accumulator.shape[1]
    if columns == PART:
        ordered = accumulator.reshape(PIXELS, 8, 4, 2).permute(0, 2, 1, 3).reshape(PIXELS, PART)
        return (gl.convert_layout(ordered, part_layout(), assert_trivial=True),)
    else:
        left, right = accumulator.reshape(PIXELS, 2, columns // 2).permute(0, 2, 1).split()
        return to_parts(left) + to_parts(right)


@gluon.jit
def from_parts(parts: gl.tuple) -> gl.tensor:
    """The inverse."""
    columns: gl.constexpr = PART * len(parts)
    if len(parts) == 1:
        whole = parts[0].broadcast_to(PIXELS, PART).reshape(PIXELS, 4, 8, 2).permute(0, 2, 1, 3)
    else:
        left, right = from_parts(parts[: len(parts) // 2]), from_parts(parts[len(parts) // 2 :])
        whole = gl.join(left, right).permute(0, 2, 1)
    return gl.convert_layout(whole.reshape(PIXELS, columns), accumulator_layout(columns), assert_trivial=True)
