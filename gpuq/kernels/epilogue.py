"""The epilogue of every kernel with weights: from a tile's int32 accumulator to the stored result."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels import formulas
from gpuq.kernels.arithmetic import (
    centered,
    clip,
    divide,
    fma,
    narrow,
    read,
    round_whole,
    scale_down,
    scale_fixed,
)
from gpuq.kernels.folding import MULTIPLIER, MULTIPLIER_2, OFFSET, RESIDUAL_RATIO, SIX
from gpuq.kernels.rounding import (
    Output,
    Rounding,
    activate,
    finish,
    finish_packed,
    finish_whole,
    scaled_bytes,
)


class Shuffle(NamedTuple):
    """A pixel shuffle or unshuffle of the result, in which each pixel of a block is a run of channels."""

    factor: int
    enlarges: bool
    depth: int  # the channels after it


class Epilogue(NamedTuple):
    """What is compiled in."""

    formula: str  # "exact" (the accumulator itself), "float32", or TFLite's "fixed_point" or "float64"
    activation: str | None
    dtype: tl.dtype
    has_residual: bool
    channels: int
    out_pitch: int
    residual_pitch: int
    folded_pitch: int  # covers the last tile, so that constants load without a mask
    scale_per_channel: bool
    zero_point_per_channel: bool
    residual_ratio_per_channel: bool
    residual_zero_point_per_channel: bool
    rounding: Rounding | None  # None for the portable form
    float_bias: bool  # the bias is added after the multiplier, and is no part of the accumulator
    late_residual: bool  # added after the gain and the shift, and not before the activation
    scales_down: bool  # every fixed-point multiplier is known to be below one half
    # What a model does next to the rounded tile: None, "lookup", "add" or "add_as_uint8".
    follower: str | None = None
    follower_options: formulas.Options | None = None
    comes_first: bool = True  # among an add's terms. The other one is loaded as a residual is
    slope_per_channel: bool = False
    float_result: bool = False  # its scale is 1, and it is not rounded to whole steps
    shuffle: Shuffle | None = None


class EpilogueArgs(NamedTuple):
    """What is passed at run time."""

    out: tl.tensor  # or None, if only the next layer of a chain reads the result
    residual: tl.tensor  # or None
    folded: tl.tensor
    scale: tl.tensor
    zero_point: tl.tensor
    residual_zero_point: tl.tensor
    low: tl.tensor
    high: tl.tensor
    slope: tl.tensor  # a number, or a pointer to PReLU's
    gain: tl.tensor  # with `shift`, a linear function after the activation, or None
    shift: tl.tensor
    follower: tl.tuple = None  # its formula's values but the terms. Each is a single one
    size: tl.tuple = None  # of the result before its shuffle


class Constants(NamedTuple):
    """What the epilogue needs for a tile's channels, whatever its pixels."""

    multiplier: tl.tensor
    multiplier_2: tl.tensor
    residual_ratio: tl.tensor
    residual_zero_point: tl.tensor
    y: Output


@triton.jit
def load_offset(args: EpilogueArgs, channel: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The integer bias and the input zero point's term, which an accumulator must include."""
    return tl.load(args.folded + channel + OFFSET * E.folded_pitch)


@triton.jit
def load_constants(args: EpilogueArgs, channel: tl.tensor, E: tl.constexpr) -> Constants:
    """Unused loads compile away."""
    row = args.folded + channel
    real = channel < E.channels
    scale = read(args.scale, channel, real, E.scale_per_channel)
    zero_point = read(args.zero_point, channel, real, E.zero_point_per_channel)
    high = args.high
    if E.activation == "relu6" and args.gain is None:
        six = tl.load((row if E.scale_per_channel else args.folded) + SIX * E.folded_pitch)
        high = clip(zero_point + six, args.low, high)
    ratio = tl.load((row if E.residual_ratio_per_channel else args.folded) + RESIDUAL_RATIO * E.folded_pitch)
    return Constants(
        tl.load(row + MULTIPLIER * E.folded_pitch),
        tl.load(row + MULTIPLIER_2 * E.folded_pitch),
        ratio.to(tl.float32, bitcast=True),
        read(args.residual_zero_point, channel, real, E.residual_zero_point_per_channel),
        Output(scale, zero_point, args.low, high, read(args.slope, channel, real, E.slope_per_channel)),
    )


@triton.jit
def load_residual(
    args: EpilogueArgs, pixel: tl.tensor, channel: tl.tensor, mask: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """Apart from the rest, so that a kernel can start this load before its main loop."""
    if args.residual is None:
        return 0
    else:
        return tl.load(args.residual + pixel * E.residual_pitch + channel, mask)


@triton.jit
def round_tile(
    accumulator: tl.tensor, residual: tl.tensor, c: Constants, args: EpilogueArgs, E: tl.constexpr
) -> tl.tensor:
    """The tile as it would be stored."""
    y = c.y
    # ReLU6's upper bound is in `y.high`, and an activation with a gain after it is applied in float.
    activation: tl.constexpr = (
        None if args.gain is not None else "relu" if E.activation == "relu6" else E.activation
    )
    result = accumulator
    if E.formula == "fixed_point":
        if E.scales_down:
            result = scale_down(result, c.multiplier, c.multiplier_2)
        else:
            result = scale_fixed(result, c.multiplier, c.multiplier_2)
        result = finish_whole(result, y, activation, "half_away")
    elif E.formula == "float64":
        bits = (c.multiplier.to(tl.int64) << 32) | (c.multiplier_2.to(tl.int64) & 0xFFFFFFFF)
        whole = round_whole(result.to(tl.float64) * bits.to(tl.float64, bitcast=True), "half_away")
        whole = tl.minimum(tl.maximum(whole, -512), 512).to(tl.int32)
        result = finish_whole(whole, y, activation, "half_away")
    elif E.formula == "float32":
        factor = c.multiplier.to(tl.float32, bitcast=True)
        if E.float_bias:
            steps = fma(result.to(tl.float32), factor, c.multiplier_2.to(tl.float32, bitcast=True))
        else:
            steps = result.to(tl.float32) * factor
        if E.has_residual:
            if residual.dtype.is_floating():
                shortcut = residual.to(tl.float32)
                if not E.float_result:
                    shortcut *= c.residual_ratio
            elif E.rounding is None:
                shortcut = centered(residual, c.residual_zero_point).to(tl.float32) * c.residual_ratio
            else:
                shortcut = scaled_bytes(
                    residual,
                    c.residual_zero_point,
                    c.residual_ratio,
                    accumulator,
                    E.rounding.residual_is_positive,
                )
            if not E.late_residual:
                steps += shortcut
        if args.gain is not None:
            steps = fma(
                activate(steps, y.scale, y.slope, E.activation), args.gain, divide(args.shift, y.scale)
            )
        elif E.float_result:
            steps = activate(steps, y.scale, y.slope, E.activation)
        if E.late_residual:
            steps += shortcut
        if E.float_result:
            result = narrow(steps, E.dtype)
        elif E.rounding is not None:
            result = finish_packed(steps, y, activation, E.rounding, E.dtype)
        else:
            result = finish(steps, y, activation)
    return _followed(result.to(E.dtype), residual, args.follower, E)


@triton.jit
def _followed(tile: tl.tensor, other: tl.tensor, values: tl.tuple, E: tl.constexpr) -> tl.tensor:
    """A second op, with a rounding of its own, as ONNX and TFLite files have it."""
    if E.follower is None:
        return tile
    elif E.follower == "lookup":
        return formulas.lookup((tile,) + values, None)
    else:
        first, second = (tile, other) if E.comes_first else (other, tile)
        terms = (first,) + values[:2] + (second,) + values[2:]
        options: tl.constexpr = E.follower_options
        if E.follower == "add":
            return formulas.add(terms, options).to(E.dtype)
        else:
            return formulas.add_as_uint8(terms, options).to(E.dtype)


@triton.jit
def store_tile(
    accumulator: tl.tensor,
    residual: tl.tensor,
    constants: Constants,
    args: EpilogueArgs,
    pixel: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    E: tl.constexpr,
) -> tl.tensor:
    tile = round_tile(accumulator, residual, constants, args, E)
    if args.out is not None:
        if E.shuffle is None:
            tl.store(args.out + pixel * E.out_pitch + channel, tile, mask)
        else:
            tl.store(_shuffled(args.out, pixel, channel, args.size, E), tile, mask)
    return tile


@triton.jit
def _shuffled(
    out: tl.tensor, pixel: tl.tensor, channel: tl.tensor, size: tl.tuple, E: tl.constexpr
) -> tl.tensor:
    """Each address is still one term for the pixel and one for the channel."""
    factor: tl.constexpr = E.shuffle.factor
    width = size[len(size) - 1].to(pixel.dtype)
    row = pixel // width
    if E.shuffle.enlarges:
        depth: tl.constexpr = E.shuffle.depth
        step: tl.constexpr = factor * E.out_pitch
        across = channel % (factor * depth)
        if E.out_pitch != depth:
            across = across // depth * E.out_pitch + across % depth
        # In the large image: the block's first row, and the rows from there to this channel's.
        top, down = row, channel // (factor * depth)
        if len(size) > 1:
            top = row * factor
        if len(size) > 2:
            height = size[1].to(pixel.dtype)
            top += row // height * height * (factor * (factor - 1))
            down = down // factor * height * factor + down % factor
        return out + (pixel + (top - row) * width) * step + (down * width * step + across)
    else:
        column = pixel - row * width
        block = row // factor * (width // factor) + column // factor
        return out + (block * E.out_pitch + (row % factor * factor + column % factor) * E.channels) + channel
