"""Pooling over channels-last pixels."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import divide, fixed_point, in_steps, quotient, read, scale_fixed
from gpuq.kernels.bytes import larger_of, larger_short
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.rounding import Output, add_bytes, finish_whole, low_byte, round_steps
from gpuq.kernels.window import corner_of, locate, ravel, tap_shifts, unravel


class Parameters(NamedTuple):
    x_scale: tl.tensor
    x_zero_point: tl.tensor
    y_scale: tl.tensor
    y_zero_point: tl.tensor


class Pooling(NamedTuple):
    formula: str  # "max", or one of the averages in `gpuq.ref.pool`
    channels: int
    x_pitch: int
    out_pitch: int
    per_channel: tuple[bool, ...]  # for each of `Parameters`
    lowest: int  # of the result's type
    lift: int  # added to every stored integer while rounding: 128 where int8 stands for uint8
    block_m: int
    block_n: int
    index_type: tl.dtype
    sum_type: tl.dtype
    moderate: bool  # both scales are, as `quotient` needs them


class Strip(NamedTuple):
    """A thread's outputs follow one another along the first spatial axis, and share their rows."""

    outputs: int
    rows: int  # of a window. `Slide.kernel` then has 1 on that axis. If this is 1, it has the whole window
    unroll: int  # of the loop over `Slide`'s taps


class _Windows(NamedTuple):
    x: tl.tensor  # at the tile's channels
    image: tl.tensor
    corner: tl.tuple
    size: tl.tuple
    extent: tl.tuple  # of adaptive windows. It is empty for others
    live: tl.tensor


@triton.jit
def pool_windows(
    x: tl.tensor,
    out: tl.tensor,
    params: Parameters,
    strips: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    counted: tl.tuple,
    P: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`counted` is the (start, stop) on each axis of what an average counts, or None for adaptive windows."""
    wait_for_inputs()
    tile, channel = pool_tile(P)
    strip = (tile * P.block_m + tl.arange(0, P.block_m))[:, None]
    live = (strip < strips) & (channel < P.channels)
    image, coordinates = unravel(strip, (tl.cdiv(out_size[0], T.outputs),) + out_size[1:])
    coordinates = (coordinates[0] * T.outputs,) + coordinates[1:]
    values = _read_params(params, channel, P)

    corner, extent = (), ()
    if counted is None:
        for axis in tl.static_range(len(in_size)):
            position = coordinates[axis].to(tl.int64)
            corner = corner + ((position * in_size[axis] // out_size[axis]).to(tl.int32),)
            stop = tl.cdiv((position + 1) * in_size[axis], out_size[axis]).to(tl.int32)
            extent = extent + (stop - corner[axis],)
    else:
        corner = corner_of(coordinates, S)
    windows = _Windows(x + channel, image, corner, in_size, extent, live)

    # A largest value counts from the type's lowest.
    totals = (tl.zeros((P.block_m, P.block_n), tl.int16 if P.formula == "max" else P.sum_type),) * T.outputs
    for row in tl.static_range((T.outputs - 1) * S.stride[0] + T.rows):
        if P.formula == "max":
            totals = _with_largest(totals, windows, row, P, S, T)
        else:
            totals = _with_terms(totals, windows, values, row, P, S, T)

    for output in tl.static_range(T.outputs):
        if P.formula == "max":
            result = totals[output].to(tl.uint8) ^ -P.lowest
        else:
            result = _average(totals[output], _count(windows, counted, output, S, T), values, P) - P.lift
        pixel = ravel(image, (coordinates[0] + output,) + coordinates[1:], out_size)
        exists = live & (coordinates[0] + output < out_size[0])
        tl.store(out + pixel * P.out_pitch + channel, result.to(out.dtype.element_ty), exists)


@triton.constexpr_function
def _readers(row: int, stride: int, rows: int, outputs: int) -> int:
    """The outputs of a strip whose windows have this row, as bits."""
    return sum(1 << output for output in range(outputs) if 0 <= row - output * stride < rows)


@triton.jit
def _tap(
    windows: _Windows, tap: tl.tensor, ROW: tl.constexpr, P: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where it reads, and whether the image has that pixel."""
    shifts = tap_shifts(tl.cast(tap, tl.int32), S.kernel, S.dilation)
    shifts = (shifts[0] + ROW,) + shifts[1:]
    offset, inside = locate(windows.image, windows.corner, shifts, windows.size, P.x_pitch, S)
    for axis in tl.static_range(len(windows.extent)):
        inside = inside & (shifts[axis] < windows.extent[axis])
    return windows.x + offset, inside


@triton.jit
def _with_largest(
    totals: tl.tuple, windows: _Windows, ROW: tl.constexpr, P: tl.constexpr, S: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    readers: tl.constexpr = _readers(ROW, S.stride[0], T.rows, T.outputs)
    largest = tl.zeros((P.block_m, P.block_n), tl.int16)
    for output in tl.static_range(T.outputs):
        if readers == 1 << output:
            largest = totals[output]
    for tap in tl.range(S.taps, loop_unroll_factor=T.unroll):
        source, inside = _tap(windows, tap, ROW, P, S)
        # Not `other=-128`: Triton sign-extends a negative constant into the three bytes beside it.
        flips = tl.where(inside, -P.lowest, 0).to(tl.uint8)
        largest = larger_of(largest, tl.load(source, windows.live & inside, other=0), flips)
    updated = ()
    for output in tl.static_range(T.outputs):
        if readers >> output & 1 == 0:
            updated = updated + (totals[output],)
        elif readers == 1 << output or output * S.stride[0] == ROW:
            updated = updated + (largest,)
        else:
            updated = updated + (larger_short(totals[output], largest),)
    return updated


@triton.jit
def _with_terms(
    totals: tl.tuple,
    windows: _Windows,
    values: Parameters,
    ROW: tl.constexpr,
    P: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Each output gets its terms one by one, since the order decides a float sum's bits."""
    readers: tl.constexpr = _readers(ROW, S.stride[0], T.rows, T.outputs)
    zero_point = values.x_zero_point
    for tap in tl.range(S.taps, loop_unroll_factor=T.unroll):
        source, inside = _tap(windows, tap, ROW, P, S)
        data = tl.load(source, windows.live & inside, other=zero_point.to(source.dtype.element_ty))
        term = add_bytes(data, -zero_point, zero_point)
        if P.formula == "float":
            term = term.to(tl.float32) * values.x_scale
        updated = ()
        for output in tl.static_range(T.outputs):
            updated = updated + (totals[output] + term if readers >> output & 1 else totals[output],)
        totals = updated
    return totals


@triton.jit
def _count(
    windows: _Windows, counted: tl.tuple, OUTPUT: tl.constexpr, S: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    count = 1
    for axis in tl.static_range(len(windows.size)):
        if len(windows.extent) > 0:
            count = count * windows.extent[axis]
        else:
            start = windows.corner[axis] + (OUTPUT * S.stride[0] if axis == 0 else 0)
            stop = tl.minimum(start + S.kernel[axis] * (T.rows if axis == 0 else 1), counted[axis][1])
            count = count * tl.maximum(stop - tl.maximum(start, counted[axis][0]), 0)
    return tl.maximum(count, 1)


@triton.jit
def pool_images(x: tl.tensor, out: tl.tensor, params: Parameters, count: tl.tensor, P: tl.constexpr) -> None:
    """The average of all `count` pixels of each image. Integer sums may be taken in any order."""
    wait_for_inputs()
    image, channel = pool_tile(P)
    total = tl.zeros((P.block_m, P.block_n), P.sum_type)
    for first in range(0, count, P.block_m):
        pixel = (first + tl.arange(0, P.block_m))[:, None]
        mask = (pixel < count) & (channel < P.channels)
        data = tl.load(x + (image * count + pixel) * P.x_pitch + channel, mask, other=0)
        total = add_bytes(data, total, total) if P.sum_type == tl.int32 else total + data
    store_mean(total, count, out, params, image, channel, P)


@triton.jit
def store_mean(
    total: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    params: Parameters,
    image: tl.tensor,
    channel: tl.tensor,
    P: tl.constexpr,
) -> None:
    """The rows of `total` add up to the sum of an image's `count` stored integers."""
    values = _read_params(params, channel, P)
    centered = tl.sum(total, 0)[None, :] - count.to(P.sum_type) * values.x_zero_point
    result = (_average(centered, count, values, P) - P.lift).to(out.dtype.element_ty)
    tl.store(out + image * P.out_pitch + channel, result, channel < P.channels)


@triton.jit
def pool_tile(P: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    channel_tiles: tl.constexpr = (P.channels + P.block_n - 1) // P.block_n
    channel = (tl.program_id(0) % channel_tiles * P.block_n + tl.arange(0, P.block_n))[None, :]
    return (tl.program_id(0) // channel_tiles).to(P.index_type), channel


@triton.jit
def _read_params(params: Parameters, channel: tl.tensor, P: tl.constexpr) -> Parameters:
    values = ()
    for i in tl.static_range(4):
        values = values + (read(params[i], channel, channel < P.channels, P.per_channel[i]),)
    return Parameters(*values)  # type: ignore[call-arg]


@triton.jit
def _average(total: tl.tensor, count: tl.tensor, values: Parameters, P: tl.constexpr) -> tl.tensor:
    x_scale, x_zero_point, y_scale, y_zero_point = values
    x_zero_point, y_zero_point = x_zero_point + P.lift, y_zero_point + P.lift
    lowest = tl.full((), P.lowest + P.lift, tl.int32)
    y = Output(y_scale, y_zero_point, lowest, lowest + 255, 0.0)
    if P.formula == "float":
        mean = (
            quotient(total, count.to(tl.float32), divide(1.0, count)) if P.moderate else divide(total, count)
        )
        steps = in_steps(mean, y_scale, divide(1.0, y_scale), P.moderate)
        return low_byte(steps + y_zero_point.to(tl.float32), y.low, y.high)
    elif P.formula == "whole_image":
        return round_steps(total.to(tl.float32) * divide(x_scale, y_scale * count.to(tl.float32)), y, None)
    elif P.formula == "xnnpack_mean":
        zeros = count.to(P.sum_type) * x_zero_point
        multiplier = divide(x_scale, y_scale) * divide(1.0, count)
        offset = y_zero_point.to(tl.float32) - zeros.to(tl.float32) * multiplier
        return low_byte((total + zeros).to(tl.float32) * multiplier + offset, y.low, y.high)
    elif P.formula == "fixed_point":
        significand, exponent = fixed_point(x_scale.to(tl.float64) / y_scale.to(tl.float64))
        count_bits = ((count.to(tl.float64).to(tl.int64, bitcast=True) >> 52) - 1023).to(tl.int32)
        shift = tl.minimum(count_bits, 31 + exponent)
        significand = ((significand.to(tl.int64) << shift.to(tl.int64)) // count).to(tl.int32)
        return finish_whole(scale_fixed(total, significand, exponent - shift), y, None, "half_away")
    else:
        stored = total + count.to(P.sum_type) * x_zero_point
        whole = tl.abs(stored) // count
        twice_remainder = 2 * (tl.abs(stored) - whole * count)
        tie_outward = whole >= 0 if P.formula == "stored_half_away" else whole % 2 == 1
        whole += ((twice_remainder > count) | ((twice_remainder == count) & tie_outward)).to(P.sum_type)
        return finish_whole(
            tl.where(stored < 0, -whole, whole).to(tl.int32) - x_zero_point, y, None, "half_away"
        )
