"""Prepares a first layer's image, which has too few channels to fill a load.

One pass quantizes it if it is float, pads it, and moves each block of up to 2x2 pixels into the channels of
one, with four int8 to a source pixel. The convolution then has wide loads, and no border.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import divide, read
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.rounding import Output, round_steps
from gpuq.kernels.window import unravel


class SpaceToDepth(NamedTuple):
    channels: int
    block: tuple[int, int]
    before: tuple[int, int]  # padding
    scale_per_channel: bool
    lowest: int  # of the image's integer type
    per_program: int
    index_type: tl.dtype


@triton.jit
def space_to_depth(
    x: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    strides: tl.tuple,
    in_size: tl.tuple,
    out_size: tl.tuple,
    C: tl.constexpr,
) -> None:
    wait_for_inputs()
    target = tl.program_id(0).to(C.index_type) * C.per_program + tl.arange(0, C.per_program)
    image, coordinates = unravel(target, out_size)
    zero = read(zero_point, None, None, False)
    lowest = tl.full((), C.lowest, tl.int32)

    count: tl.constexpr = C.block[0] * C.block[1]
    words = ()
    for place in tl.static_range(count):
        row = coordinates[0] * C.block[0] + (place // C.block[1] - C.before[0])
        column = coordinates[1] * C.block[1] + (place % C.block[1] - C.before[1])
        inside = (target < pixels) & (row >= 0) & (row < in_size[0]) & (column >= 0) & (column < in_size[1])
        pixel = (
            x + image * strides[0] + row.to(C.index_type) * strides[2] + column.to(C.index_type) * strides[3]
        )
        word = tl.zeros((C.per_program,), tl.int32)
        for channel in tl.static_range(C.channels):
            value = tl.load(pixel + tl.cast(channel, C.index_type) * strides[1], inside, other=0)
            if value.dtype.is_floating():
                step = read(scale + channel if C.scale_per_channel else scale, None, None, False)
                stored = round_steps(divide(value, step), Output(step, zero, lowest, lowest + 255, 0.0), None)
            else:
                stored = tl.where(inside, value.to(tl.int32), zero)
            word |= ((stored - (C.lowest + 128)) & 0xFF) << (8 * channel)
        words = words + (word,)

    if count == 1:
        joined = words[0][:, None]
    elif count == 2:
        joined = tl.join(words[0], words[1])
    else:
        joined = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3])).reshape(C.per_program, 4)
    pointers = out.to(tl.pointer_type(tl.int32)) + target[:, None] * count + tl.arange(0, count)[None, :]
    tl.store(pointers, joined, (target < pixels)[:, None])
