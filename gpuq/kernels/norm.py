"""Group and layer norm, over rows of channels. `gpuq.ref.norm` defines their arithmetic."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import divide, fma, read
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.rounding import Output, Rounding, activate, finish, finish_packed

# Loads that a thread has under way at once, where registers allow.
UNROLL = tl.constexpr(4)


class Terms(NamedTuple):
    """Each is a number, a pointer to one, or a pointer to one for each channel."""

    x_scale: tl.tensor
    x_zero_point: tl.tensor
    weight: tl.tensor
    bias: tl.tensor
    y_scale: tl.tensor
    y_zero_point: tl.tensor
    slope: tl.tensor
    residual_scale: tl.tensor
    residual_zero_point: tl.tensor


class Norm(NamedTuple):
    """What is compiled in. A tile is `rows` by `columns`."""

    channels: int
    width: int  # of a row: the channels, or those of several pixels if they are few
    x_pitch: int
    out_pitch: int
    rows: int
    columns: int
    varies: Terms  # whether each term is per channel
    activation: str | None
    rounding: Rounding | None  # None for the portable form
    index_type: tl.dtype
    unroll: int = 1  # the tiles that `group_normalize` has under way at once
    residual_pitch: int = 0
    late_residual: bool = False


class Groups(NamedTuple):
    """The `count` groups of `size` channels are worked on in tiles of `rows` groups by `columns` channels."""

    count: int
    size: int
    rows: int
    columns: int


@triton.jit
def group_statistics(
    x: tl.tensor,
    counters: tl.tensor,
    lines: tl.tensor,
    terms: Terms,
    rows: tl.tensor,
    span: tl.tensor,
    eps: tl.tensor,
    one: tl.tensor,
    N: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Each block adds `span` of an image's `rows` to its channels' sums, which start as `counters`.

    The image's last block then writes `lines`: each channel's center, gain and shift. `one` is the
    fixed-point form of 1.
    """
    wait_for_inputs()
    image, start, column, blocks = _place(rows, span, N)
    first, second = tl.zeros((N.rows, N.columns), tl.int32), tl.zeros((N.rows, N.columns), tl.int32)
    for step in range(start, tl.minimum(start + span, rows), UNROLL * N.rows):
        for part in tl.static_range(UNROLL):
            row = step + part * N.rows + tl.arange(0, N.rows)[:, None]
            source = x + (image * rows + row) * N.x_pitch + column[None, :]
            data = tl.load(source, (row < rows) & (column[None, :] < N.width), other=0).to(tl.int32)
            first += data
            second += data * data

    totals = counters.to(tl.pointer_type(tl.int64)) + image * (2 * N.channels + 1)
    _add_to(totals, tl.sum(first, 0), column, N)
    _add_to(totals + N.channels, tl.sum(second, 0), column, N)
    tl.debug_barrier()  # so that one thread's release covers the whole block's sums
    if tl.atomic_add(totals + 2 * N.channels, 1, sem="acq_rel") == blocks - 1:
        pixels = rows.to(tl.int64) * (N.width // N.channels)
        for group in range(0, G.count, G.rows):
            _write_lines(totals, lines + image * (3 * N.channels), terms, group, pixels, eps, one, N, G)
        tl.debug_barrier()
        for offset in range(0, 2 * N.channels + 1, 256):
            place = offset + tl.arange(0, 256)
            tl.store(totals + place, 0, place <= 2 * N.channels)


@triton.jit
def group_normalize(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    terms: Terms,
    clamp: tl.tuple,
    rows: tl.tensor,
    span: tl.tensor,
    N: tl.constexpr,
) -> None:
    wait_for_inputs()
    image, start, column, _ = _place(rows, span, N)
    column = column[None, :]
    real = column < N.width
    channel = column if N.width == N.channels else column % N.channels
    line = lines + image * (3 * N.channels) + channel
    center, gain = tl.load(line, real), tl.load(line + N.channels, real)
    shift = tl.load(line + 2 * N.channels, real)
    y = _output(terms, clamp, channel, real, N)
    ratio = divide(read(terms.residual_scale, channel, real, N.varies.residual_scale), y.scale)
    zero_point = read(terms.residual_zero_point, channel, real, N.varies.residual_zero_point).to(tl.float32)
    for step in range(start, tl.minimum(start + span, rows), N.unroll * N.rows):
        row = step + tl.arange(0, N.unroll * N.rows)[:, None]
        mask, pixel = (row < rows) & real, image * rows + row
        data = tl.load(x + pixel * N.x_pitch + column, mask)
        steps = fma(data.to(tl.float32) - center, gain, shift)
        if residual is not None:
            added = tl.load(residual + pixel * N.residual_pitch + column, mask).to(tl.float32) - zero_point
            if N.late_residual:
                steps = activate(steps, y.scale, y.slope, N.activation)
            steps += added * ratio
        _store(out + pixel * N.out_pitch + column, steps, y, mask, N)


@triton.jit
def _place(rows: tl.tensor, span: tl.tensor, N: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This block's image, first row and columns, and how many blocks share the image."""
    column_tiles: tl.constexpr = (N.width + N.columns - 1) // N.columns
    blocks = tl.cdiv(rows, span) * column_tiles
    image, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    column = block % column_tiles * N.columns + tl.arange(0, N.columns)
    return image.to(N.index_type), (block // column_tiles).to(N.index_type) * span, column, blocks


@triton.jit
def _add_to(totals: tl.tensor, sums: tl.tensor, column: tl.tensor, N: tl.constexpr) -> None:
    wide = sums.to(tl.int64)
    if N.width > N.channels:
        wide = tl.sum(wide.reshape(N.width // N.channels, N.channels), 0)
        tl.atomic_add(totals + tl.arange(0, N.channels), wide, sem="relaxed")
    else:
        tl.atomic_add(totals + column, wide, column < N.channels, sem="relaxed")


@triton.jit
def _write_lines(
    totals: tl.tensor,
    lines: tl.tensor,
    terms: Terms,
    first_group: tl.tensor,
    pixels: tl.tensor,
    eps: tl.tensor,
    one: tl.tensor,
    N: tl.constexpr,
    G: tl.constexpr,
) -> None:
    group = first_group + tl.arange(0, G.rows)[:, None]
    largest = tl.zeros((G.rows, G.columns), tl.float32)
    for start in range(0, G.size, G.columns):
        channel, real, scale, zero_point = _members(terms, group, start, N, G)
        largest = tl.maximum(largest, tl.where(real | (group >= G.count), scale, 0.0))
    unit = tl.max(largest, 1)[:, None].to(tl.float64)

    first, second = tl.zeros((G.rows, G.columns), tl.int64), tl.zeros((G.rows, G.columns), tl.int64)
    for start in range(0, G.size, G.columns):
        channel, real, scale, zero_point = _members(terms, group, start, N, G)
        ratio = scale.to(tl.float64) / unit
        stored = tl.load(totals + channel, real, cache_modifier=".cg")  # L1 does not see other blocks' sums
        squares = tl.load(totals + N.channels + channel, real, cache_modifier=".cg")
        centered = tl.where(real, stored - pixels * zero_point, 0)
        squares = tl.where(real, squares - zero_point * (stored + centered), 0)
        first += (centered.to(tl.float64) * (ratio * one.to(tl.float64))).to(tl.int64)
        second += (squares.to(tl.float64) * (ratio * ratio * one.to(tl.float64))).to(tl.int64)
    count = (pixels * G.size).to(tl.float64) * one.to(tl.float64)
    mean, inverse = _moments(tl.sum(first, 1)[:, None], tl.sum(second, 1)[:, None], count, unit, eps)

    for start in range(0, G.size, G.columns):
        channel, real, scale, zero_point = _members(terms, group, start, N, G)
        ratio = scale.to(tl.float64) / unit
        gain, shift = _in_steps(terms, channel, real, N)
        tl.store(lines + channel, (mean / ratio + zero_point.to(tl.float64)).to(tl.float32), real)
        tl.store(lines + N.channels + channel, inverse * ratio.to(tl.float32) * gain, real)
        tl.store(lines + 2 * N.channels + channel, shift, real)


@triton.jit
def _members(
    terms: Terms, group: tl.tensor, start: tl.tensor, N: tl.constexpr, G: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Some channels of each group, whether they exist, and their scales and zero points."""
    member = start + tl.arange(0, G.columns)[None, :]
    channel, real = group * G.size + member, (group < G.count) & (member < G.size)
    scale = read(terms.x_scale, channel, real, N.varies.x_scale)
    return channel, real, scale, read(terms.x_zero_point, channel, real, N.varies.x_zero_point)


@triton.jit
def layer_norm(
    x: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    terms: Terms,
    clamp: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    eps: tl.tensor,
    one: tl.tensor,
    N: tl.constexpr,
) -> None:
    """A block sums `span` columns of its rows, and reads them again, from the cache, to normalize them.

    Long rows take two launches. The first has no `out`, and leaves `partial_sums` for the second.
    """
    wait_for_inputs()
    row = tl.program_id(0).to(N.index_type) * N.rows + tl.arange(0, N.rows)
    begin = tl.program_id(1) * span
    end = tl.minimum(begin + span, width)
    source, live = x + row[:, None] * N.x_pitch, row[:, None] < rows
    largest = _largest_scale(terms, width, N)
    if partial_sums is not None:
        own_sums = partial_sums + 2 * row * tl.num_programs(1)

    first, second = tl.zeros((N.rows,), tl.int64), tl.zeros((N.rows,), tl.int64)
    if partial_sums is None or out is None:
        for start in range(begin, end, N.columns):
            column = start + tl.arange(0, N.columns)[None, :]
            zero_point, multiplier = _to_units(terms, column, column < width, largest, one, N)
            # The tile is loaded last, since Triton gives arithmetic the layout of its latest load.
            data = tl.load(source + column, live & (column < width), other=0)
            whole = data.to(tl.int32) - zero_point
            if N.varies.x_scale:  # otherwise a tile's sums fit int32
                whole = (whole * multiplier.to(tl.int32)).to(tl.int64)
            first += tl.sum(whole, 1)
            second += tl.sum(whole * whole, 1)
    else:
        for start in range(0, tl.num_programs(1), N.columns):
            part = start + tl.arange(0, N.columns)[None, :]
            pair, mask = own_sums[:, None] + 2 * part, live & (part < tl.num_programs(1))
            first += tl.sum(tl.load(pair, mask, other=0), 1)
            second += tl.sum(tl.load(pair + 1, mask, other=0), 1)

    if out is None:
        tl.store(own_sums + 2 * tl.program_id(1), first, row < rows)
        tl.store(own_sums + 2 * tl.program_id(1) + 1, second, row < rows)
    else:
        unit = (largest.to(tl.float64) / one.to(tl.float64)) if N.varies.x_scale else largest.to(tl.float64)
        mean, inverse = _moments(first, second, width.to(tl.float64), unit, eps)
        center = mean.to(tl.float32)[:, None]
        for start in range(begin, end, N.columns):
            column = start + tl.arange(0, N.columns)[None, :]
            real = column < width
            zero_point, multiplier = _to_units(terms, column, real, largest, one, N)
            gain, shift = _in_steps(terms, column, real, N)
            y = _output(terms, clamp, column, real, N)
            centered = tl.load(source + column, live & real).to(tl.float32) - zero_point.to(tl.float32)
            steps = fma(fma(centered, multiplier, -center) * inverse[:, None], gain, shift)
            _store(out + row[:, None] * N.out_pitch + column, steps, y, live & real, N)


@triton.jit
def _largest_scale(terms: Terms, width: tl.tensor, N: tl.constexpr) -> tl.tensor:
    if N.varies.x_scale:
        largest = tl.zeros((N.columns,), tl.float32)
        for start in range(0, width, N.columns):
            column = start + tl.arange(0, N.columns)
            largest = tl.maximum(
                largest, tl.load(terms.x_scale + column, column < width, other=0).to(tl.float32)
            )
        return tl.max(largest, 0)
    else:
        return read(terms.x_scale, None, None, False)


@triton.jit
def _to_units(
    terms: Terms, column: tl.tensor, real: tl.tensor, largest: tl.tensor, one: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The zero points, which are 0 past the last column, and how many units each scale is."""
    zero_point = tl.where(real, read(terms.x_zero_point, column, real, N.varies.x_zero_point), 0)
    if N.varies.x_scale:
        ratio = tl.where(real, divide(read(terms.x_scale, column, real, True), largest), 0.0)
        return zero_point, (ratio * one + 2.0**23) - 2.0**23  # rounded to a whole number
    else:
        return zero_point, tl.full((), 1, tl.float32)


@triton.jit
def _moments(
    first: tl.tensor, second: tl.tensor, count: tl.tensor, unit: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and the inverse of the deviation. In float64, `/` is exact."""
    share = tl.full((), 1, tl.float64) / count
    mean = first.to(tl.float64) * share
    variance = tl.maximum(second.to(tl.float64) * share - mean * mean, 0) + eps.to(tl.float64) / (unit * unit)
    return mean, divide(1.0, tl.sqrt_rn(variance.to(tl.float32)))


@triton.jit
def _in_steps(
    terms: Terms, channel: tl.tensor, real: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight and the bias, in steps of the result's scale."""
    scale = read(terms.y_scale, channel, real, N.varies.y_scale)
    weight = read(terms.weight, channel, real, N.varies.weight)
    return divide(weight, scale), divide(read(terms.bias, channel, real, N.varies.bias), scale)


@triton.jit
def _output(terms: Terms, clamp: tl.tuple, channel: tl.tensor, real: tl.tensor, N: tl.constexpr) -> Output:
    scale = read(terms.y_scale, channel, real, N.varies.y_scale)
    zero_point = read(terms.y_zero_point, channel, real, N.varies.y_zero_point)
    return Output(scale, zero_point, clamp[0], clamp[1], read(terms.slope, channel, real, N.varies.slope))


@triton.jit
def _store(target: tl.tensor, steps: tl.tensor, y: Output, mask: tl.tensor, N: tl.constexpr) -> None:
    activation: tl.constexpr = None if N.late_residual else N.activation
    if N.rounding is None:
        tl.store(target, finish(steps, y, activation).to(target.dtype.element_ty), mask)
    else:
        tl.store(target, finish_packed(steps, y, activation, N.rounding, target.dtype.element_ty), mask)
