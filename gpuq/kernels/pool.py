"""Pooling over channels-last pixels."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import divide, fixed_point, read, scale_fixed
from gpuq.kernels.bytes import larger_of
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.rounding import Output, finish_whole, low_byte, round_steps
from gpuq.kernels.window import corner_of, locate, tap_shifts, unravel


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


@triton.jit
def pool_windows(
    x: tl.tensor,
    out: tl.tensor,
    params: Parameters,
    pixels: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    counted: tl.tuple,
    P: tl.constexpr,
    S: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """`counted` is the (start, stop) on each axis of what an average counts, or None for adaptive windows."""
    wait_for_inputs()
    tile, channel = pool_tile(P)
    pixel = (tile * P.block_m + tl.arange(0, P.block_m))[:, None]
    live = (pixel < pixels) & (channel < P.channels)
    image, coordinates = unravel(pixel, out_size)
    values = _read_params(params, channel, P)

    count = 1
    if counted is None:
        corner, extent = (), ()
        for axis in tl.static_range(len(in_size)):
            position = coordinates[axis].to(tl.int64)
            corner = corner + ((position * in_size[axis] // out_size[axis]).to(tl.int32),)
            extent = extent + (
                tl.cdiv((position + 1) * in_size[axis], out_size[axis]).to(tl.int32) - corner[axis],
            )
            count = count * extent[axis]
    else:
        corner = corner_of(coordinates, S)
        for axis in tl.static_range(len(in_size)):
            stop = tl.minimum(corner[axis] + S.kernel[axis], counted[axis][1])
            count = count * tl.maximum(stop - tl.maximum(corner[axis], counted[axis][0]), 0)

    if P.formula == "max":
        total = tl.zeros((P.block_m, P.block_n), tl.int16)  # above the type's lowest value
    else:
        total = tl.zeros((P.block_m, P.block_n), P.sum_type)
    for tap in tl.range(S.taps, loop_unroll_factor=UNROLL):
        shifts = tap_shifts(tl.cast(tap, tl.int32), S.kernel, S.dilation)
        offset, inside = locate(image, corner, shifts, in_size, P.x_pitch, S)
        if counted is None:
            for axis in tl.static_range(len(in_size)):
                inside = inside & (shifts[axis] < extent[axis])
        source, mask = x + (offset + channel), live & inside
        if P.formula == "max":
            # Not `other=-128`: Triton sign-extends a negative constant into the three bytes beside it.
            flips = tl.where(inside, -P.lowest, 0).to(tl.uint8)
            total = larger_of(total, tl.load(source, mask, other=0), flips)
        else:
            data = (
                tl.load(source, mask, other=values.x_zero_point.to(x.dtype.element_ty)).to(tl.int32)
                - values.x_zero_point
            )
            total += data.to(tl.float32) * values.x_scale if P.formula == "float" else data
    if P.formula == "max":
        total += P.lowest
    else:
        total = _average(total, tl.maximum(count, 1), values, P) - P.lift
    tl.store(out + pixel * P.out_pitch + channel, total.to(out.dtype.element_ty), live)


@triton.jit
def pool_images(x: tl.tensor, out: tl.tensor, params: Parameters, count: tl.tensor, P: tl.constexpr) -> None:
    """The average of all `count` pixels of each image. Integer sums may be taken in any order."""
    wait_for_inputs()
    image, channel = pool_tile(P)
    total = tl.zeros((P.block_m, P.block_n), P.sum_type)
    for first in range(0, count, P.block_m):
        pixel = (first + tl.arange(0, P.block_m))[:, None]
        mask = (pixel < count) & (channel < P.channels)
        total += tl.load(x + (image * count + pixel) * P.x_pitch + channel, mask, other=0).to(tl.int32)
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
        return low_byte(divide(divide(total, count), y_scale) + y_zero_point.to(tl.float32), y.low, y.high)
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
