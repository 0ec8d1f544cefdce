"""A first layer and its max pool of stride 2, in one launch.

The epilogue never makes a larger sum a smaller result, so the sums are pooled before they are rounded. A
block walks down some columns of the pooled image, two rows of the convolution at a step, which share loads.
Windows of 3x3 overlap: their first row is carried over from the step before, and their first column is the
neighbour's last. So an image has one more step, and one more column, in front.

The weights are the left operand. A thread then has few channels, and both columns of a run of windows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import clip
from gpuq.kernels.dependent import prefetch, wait_for_inputs
from gpuq.kernels.epilogue import EpilogueArgs, load_constants, load_offset, round_tile
from gpuq.kernels.window import unravel

_LOWEST = tl.constexpr(-(2**31))
# The tensor cores deal a product's pairs of columns out to this many threads in turn.
_RUNS = tl.constexpr(4)


class Pooled(NamedTuple):
    overlap: int  # of neighbouring windows: 1 for 3x3, and 0 for 2x2
    before: tuple[int, int]  # the pool's padding
    ragged: bool  # a window has a row outside the image, other than the one that is carried over
    rows: int  # of taps
    depth: int
    weight_pitch: int
    out_pitch: int
    block_m: int  # windows
    block_n: int
    block_k: int  # holds a row of taps
    index_type: tl.dtype


@triton.jit
def conv_max_pool(
    x: tl.tensor,
    weights: tl.tensor,
    epilogue: EpilogueArgs,
    out: tl.tensor,
    images: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    pooled_size: tl.tuple,
    P: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> None:
    """`x` is dense, and needs no padding. The blocks share the steps of all the tiles evenly."""
    prefetch(weights, E.channels * P.weight_pitch)
    wait_for_inputs()
    channel_tiles: tl.constexpr = (E.channels + P.block_n - 1) // P.block_n
    channel = (tl.program_id(0) % channel_tiles * P.block_n + tl.arange(0, P.block_n))[:, None]
    kept = _weights(weights, channel, P, S, E)
    offset, constants = load_offset(epilogue, channel, E), load_constants(epilogue, channel, E)

    height, width = pooled_size[0] + P.overlap, pooled_size[1] + P.overlap
    steps = tl.cdiv(images.to(P.index_type) * width, P.block_m - P.overlap) * height
    share = tl.cdiv(steps, tl.num_programs(0) // channel_tiles)
    first = tl.program_id(0) // channel_tiles * share
    above = tl.zeros((P.block_n, 2 * P.block_m), tl.int32)
    for step in range(tl.maximum(first - P.overlap, 0), tl.minimum(first + share, steps)):
        tile, rows = unravel(tl.cast(step, P.index_type), (height,))
        start, top = tile * (P.block_m - P.overlap), 2 * rows[0] - (P.overlap + P.before[0])
        inputs = _inputs(x, start, top, width, images, in_size, out_size, P, S)
        largest = _sums(kept, inputs[: P.rows])
        if P.ragged:
            largest = tl.where((top >= 0) & (top < out_size[0]), largest, _LOWEST)
        if P.overlap:
            largest = tl.maximum(largest, above)
        lower = _sums(kept, inputs[len(inputs) - P.rows :])
        if P.ragged:
            lower = tl.where(top + 1 < out_size[0], lower, _LOWEST)
        above = tl.where(top + 1 >= 0, lower, _LOWEST)
        result = round_tile(_across(tl.maximum(largest, lower), P) + offset, 0, constants, epilogue, E)

        window = tl.arange(0, P.block_m)[None, :]
        image, columns = unravel(start + window, (width,))
        live = (image < images) & (channel < E.channels)
        if P.overlap:
            live = live & (window > 0) & (columns[0] > 0) & (rows[0] > 0) & (step >= first)
        pixel = (image * pooled_size[0] + rows[0] - P.overlap) * pooled_size[1] + columns[0] - P.overlap
        tl.store(out + pixel * P.out_pitch + channel, result, live)


@triton.jit
def _weights(
    weights: tl.tensor, channel: tl.tensor, P: tl.constexpr, S: tl.constexpr, E: tl.constexpr
) -> tl.tuple:
    """A tile for each row of taps."""
    lane = tl.arange(0, P.block_k)[None, :]
    first = weights + channel * P.weight_pitch + lane
    exists = (channel < E.channels) & (lane < S.kernel[1] * P.depth)
    tiles = ()
    for row in tl.static_range(P.rows):
        tiles = tiles + (tl.load(first + row * S.kernel[1] * P.depth, exists, other=0),)
    return tiles


@triton.jit
def _inputs(
    x: tl.tensor,
    start: tl.tensor,
    top: tl.tensor,
    width: tl.tensor,
    images: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    P: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """A tile for each input row under the convolution's rows `top` and `top + 1`."""
    place, lane = tl.arange(0, 2 * P.block_m)[None, :], tl.arange(0, P.block_k)[:, None]
    window = place // 2 % _RUNS * (P.block_m // _RUNS) + place // (2 * _RUNS)
    image, columns = unravel(start + window, (width,))
    # A column past the edge repeats the nearest one, which is in the same window.
    column = clip(2 * columns[0] + place % 2 - (P.overlap + P.before[1]), 0, out_size[1] - 1)
    pixel = tl.minimum(image, images - 1) * in_size[0] * in_size[1] + column * S.stride[1]
    tiles = ()
    for row in tl.static_range(P.rows + S.stride[0]):
        source = clip(top * S.stride[0] + row, 0, in_size[0] - 1).to(P.index_type)
        pointers = x + (pixel * P.depth + lane) + source * in_size[1] * P.depth
        tiles = tiles + (tl.load(pointers, lane < S.kernel[1] * P.depth, other=0),)
    return tiles


@triton.jit
def _sums(weights: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    """Of one row of the convolution."""
    total = tl.dot(weights[0], inputs[0], out_dtype=tl.int32)
    for row in tl.static_range(1, len(weights)):
        total = tl.dot(weights[row], inputs[row], total, out_dtype=tl.int32)
    return total


@triton.jit
def _across(columns: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The largest of each window's columns, with the windows in their order."""
    left, right = tl.split(columns.reshape(P.block_n, P.block_m // _RUNS, _RUNS, 2).permute(0, 2, 1, 3))
    largest = tl.maximum(left, right)
    if P.overlap:
        largest = tl.maximum(largest, _neighbours(right))
    return largest.reshape(P.block_n, P.block_m)


@triton.jit
def _neighbours(runs: tl.tensor) -> tl.tensor:
    """The value before each one. Only the first of a run comes from another thread."""
    if runs.shape[2] == 1:
        # Not `tl.gather`, whose layout would spread to the whole tile and take it through shared memory.
        run, before = tl.arange(0, _RUNS)[None, :, None], runs
        for source in tl.static_range(_RUNS - 1):
            last = tl.sum(tl.where(run == source, runs, 0), 1, keep_dims=True)
            before = tl.where(run == source + 1, last, before)
        return before
    else:
        even, odd = tl.split(runs.reshape(runs.shape[0], _RUNS, runs.shape[2] // 2, 2))
        return tl.join(_neighbours(odd), even).reshape(runs.shape)
