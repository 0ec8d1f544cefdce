"""Convolution where each output channel reads one input channel. It runs on the integer units.

A thread computes a patch of outputs for a few channels, and loads each input under the patch once. It
gathers four rows of a channel into one word, so that one dp4a sums up to four taps of a column.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import read
from gpuq.kernels.bytes import dot_bytes, dot_shorts, pair_of, word_of
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.epilogue import EpilogueArgs, load_constants, load_offset, load_residual, store_tile
from gpuq.kernels.window import contains, corner_of, locate, ravel, tap_shifts, unravel


class Patch(NamedTuple):
    """Rows run along the first spatial axis, and columns along the last, if there are two or more."""

    height: int
    width: int
    block_m: int  # patches in a tile
    block_n: int
    multiplier: int  # output channels per input channel
    x_pitch: int
    zero_point_per_channel: bool
    rows: tuple[int, ...]  # the input rows under a patch, from its corner
    words: tuple[int, ...]  # the four of those that each word holds, word after word
    # Each output row sums as many terms, each a word of inputs by a word of weights.
    term_inputs: tuple[int, ...]
    term_weights: tuple[int, ...]
    weight_words: int  # for each column of taps
    columns: tuple[int, ...]  # the input columns under a patch
    column_taps: int  # how many are unrolled
    rolled: tuple[int, ...]  # on each axis, the taps that a loop goes through
    rolled_taps: int
    wide_weights: bool  # they take 16 bits, and so two words for each word of inputs
    index_type: tl.dtype


class Window(NamedTuple):
    """What lies under a tile's patches."""

    x: tl.tensor  # at the tile's channels
    image: tl.tensor
    corner: tl.tuple
    size: tl.tuple
    bounds: tl.tuple
    padding: tl.tensor


@triton.jit
def conv_depthwise(
    x: tl.tensor,
    weights: tl.tensor,
    x_zero_point: tl.tensor,
    epilogue: EpilogueArgs,
    patches: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    D: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> None:
    wait_for_inputs()
    channel_tiles: tl.constexpr = (E.channels + D.block_n - 1) // D.block_n
    channel = (tl.program_id(0) % channel_tiles * D.block_n + tl.arange(0, D.block_n))[None, :]
    first = (tl.program_id(0) // channel_tiles).to(D.index_type) * D.block_m
    patch = (first + tl.arange(0, D.block_m))[:, None]
    image, origin = patch_origin(patch, out_size, D)
    live = (patch < patches) & (channel < E.channels)
    # As wide as the tile, so that the constants load straight into its layout.
    channel = channel.broadcast_to(D.block_m, D.block_n)
    accumulators = sum_patch(
        x, weights, x_zero_point, epilogue, image, origin, channel, live, in_size, D, S, E
    )
    constants = load_constants(epilogue, channel, E)
    for output in tl.static_range(D.height * D.width):
        pixel, inside = output_pixel(image, origin, output // D.width, output % D.width, out_size)
        residual = load_residual(epilogue, pixel, channel, live & inside, E)
        store_tile(accumulators[output], residual, constants, epilogue, pixel, channel, live & inside, E)


@triton.jit
def patch_origin(patch: tl.tensor, out_size: tl.tuple, D: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """The image of each numbered patch, and the coordinates of its first output."""
    counts = ()
    for axis in tl.static_range(len(out_size)):
        counts = counts + (tl.cdiv(out_size[axis], _on_axis(axis, len(out_size), D.height, D.width, 1)),)
    image, places = unravel(patch, counts)
    origin = ()
    for axis in tl.static_range(len(out_size)):
        origin = origin + (places[axis] * _on_axis(axis, len(out_size), D.height, D.width, 1),)
    return image, origin


@triton.jit
def output_pixel(
    image: tl.tensor, origin: tl.tuple, down: tl.tensor, right: tl.tensor, out_size: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """The number of a patch's output, and whether the image has it."""
    last: tl.constexpr = len(out_size) - 1
    shifts = _moved(_zeros(out_size), down, right)
    inside = (origin[0] + down < out_size[0]) & (origin[last] + right < out_size[last])
    return ravel(image, origin, out_size) + ravel(tl.zeros((), image.dtype), shifts, out_size), inside


@triton.jit
def sum_patch(
    x: tl.tensor,
    weights: tl.tensor,
    x_zero_point: tl.tensor,
    epilogue: EpilogueArgs,
    image: tl.tensor,
    origin: tl.tuple,
    channel: tl.tensor,
    live: tl.tensor,
    in_size: tl.tuple,
    D: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> tl.tuple:
    """The accumulator of each of a patch's outputs, row by row."""
    source = channel if D.multiplier == 1 else channel // D.multiplier
    zero_point = read(x_zero_point, source, channel < E.channels, D.zero_point_per_channel)
    # A patch that does not exist sees an image without rows, which spares each load a comparison.
    bounds = (tl.where(live, in_size[0], 0),) + in_size[1:]
    window = Window(
        x + source, image, corner_of(origin, S), in_size, bounds, zero_point.to(x.dtype.element_ty)
    )
    accumulators = (load_offset(epilogue, channel, E),) * (D.height * D.width)
    if D.rolled_taps == 1:
        return _add_step(accumulators, window, weights + channel, 0, D, S, E)
    else:
        for step in range(D.rolled_taps):
            accumulators = _add_step(accumulators, window, weights + channel, step, D, S, E)
        return accumulators


@triton.jit
def _add_step(
    accumulators: tl.tuple,
    window: Window,
    weights: tl.tensor,
    step: tl.tensor,
    D: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
) -> tl.tuple:
    """All the taps that are unrolled."""
    last: tl.constexpr = len(S.kernel) - 1
    planes: tl.constexpr = D.weight_words * (2 if D.wide_weights else 1)
    signed: tl.constexpr = window.padding.dtype == tl.int8
    shifts = tap_shifts(tl.cast(step, tl.int32), D.rolled, S.dilation)
    weights += step * (D.column_taps * planes * E.folded_pitch)
    loaded = ()
    for plane in tl.static_range(D.column_taps * planes):
        loaded = loaded + (tl.load(weights + plane * E.folded_pitch),)
    words = ()
    for column in tl.static_range(len(D.columns)):
        words = words + (_load_words(window, shifts, tl.cast(D.columns[column], tl.int32), D, S),)
    updated = ()
    for output in tl.static_range(D.height * D.width):
        total = accumulators[output]
        for tap in tl.static_range(D.column_taps):
            under = words[_position(D.columns, output % D.width * S.stride[last] + tap * S.dilation[last])]  # type: ignore[var-annotated]
            total = add_terms(
                total, under, loaded[tap * planes : (tap + 1) * planes], output // D.width, signed, D
            )
        updated = updated + (total,)
    return updated


@triton.jit
def _load_words(
    window: Window, shifts: tl.tuple, right: tl.tensor, D: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """One input column."""
    rows = ()
    for row in tl.static_range(len(D.rows)):
        rows = rows + (load_input(window, shifts, tl.cast(D.rows[row], tl.int32), right, D, S),)
    return words_of(rows, D)


@triton.jit
def words_of(rows: tl.tuple, D: tl.constexpr) -> tl.tuple:
    """Words that overlap share their pairs, which the compiler works out once."""
    words = ()
    for i in tl.static_range(0, len(D.words), 4):
        low = pair_of(rows[D.words[i]], rows[D.words[i + 1]])
        words = words + (word_of(low, pair_of(rows[D.words[i + 2]], rows[D.words[i + 3]])),)
    return words


@triton.jit
def load_input(
    window: Window, shifts: tl.tuple, down: tl.tensor, right: tl.tensor, D: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    moved = _moved(shifts, down, right)
    if S.spread:
        pointer = window.x + locate(window.image, window.corner, moved, window.size, D.x_pitch, S)[0]
    else:
        # In this order, the columns of a row differ only in the constant of their load instruction.
        pointer = window.x + ravel(window.image, window.corner, window.size) * D.x_pitch
        pointer += ravel(tl.zeros((), D.index_type), _moved(shifts, down, 0), window.size) * D.x_pitch
        pointer += right.to(D.index_type) * D.x_pitch
    return tl.load(pointer, contains(window.corner, moved, window.bounds, S), other=window.padding)


@triton.jit
def add_terms(
    total: tl.tensor,
    words: tl.tuple,
    weights: tl.tuple,
    ROW: tl.constexpr,
    SIGNED: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    count: tl.constexpr = len(D.term_inputs) // D.height
    for i in tl.static_range(ROW * count, (ROW + 1) * count):
        word = words[D.term_inputs[i]]
        if D.wide_weights:
            total = dot_shorts(
                word, weights[2 * D.term_weights[i]], weights[2 * D.term_weights[i] + 1], total, SIGNED
            )
        else:
            total = dot_bytes(word, weights[D.term_weights[i]], total, SIGNED)
    return total


@triton.constexpr_function
def _position(values: tuple[int, ...], value: int) -> int:
    return [*values].index(value)


@triton.constexpr_function
def _on_axis(axis: int, rank: int, first: int, last: int, other: int) -> int:
    return first if axis == 0 else last if axis == rank - 1 else other


@triton.jit
def _zeros(like: tl.tuple) -> tl.tuple:
    return (tl.zeros((), tl.int32),) * len(like)


@triton.jit
def _moved(shifts: tl.tuple, down: tl.tensor, right: tl.tensor) -> tl.tuple:
    moved = (shifts[0] + down,)
    for axis in tl.static_range(1, len(shifts)):
        moved = moved + (shifts[axis] + right if axis == len(shifts) - 1 else shifts[axis],)
    return moved
