"""Prepares a first layer's image, which has too few channels to fill a load.

One pass quantizes it, pads it, and moves each block of pixels into the channels of one. The convolution then
has wide loads, and no border. Floats are divided by the scale, and bytes may go through a table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import divide, in_steps, read
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.formulas import lookup
from gpuq.kernels.rounding import Output, round_steps
from gpuq.kernels.window import unravel


class SpaceToDepth(NamedTuple):
    channels: tuple[int, ...]  # the image's channel for each of the layer's
    depth: int  # bytes for each of the image's pixels. The layer's weights are zero under the spare ones
    block: tuple[int, int]
    words: int  # of a block
    before: tuple[int, int]  # padding
    scale_per_channel: bool
    scale_is_moderate: bool  # as `in_steps` needs it
    lowest: int  # of the quantized image's type
    rows: int  # of blocks, for each thread
    threads: int
    index_type: tl.dtype


@triton.jit
def space_to_depth(
    x: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    strides: tl.tuple,
    in_size: tl.tuple,
    out_size: tl.tuple,
    C: tl.constexpr,
) -> None:
    """`count` threads have work. `table` is None, or has 256 entries for each of the layer's channels."""
    wait_for_inputs()
    thread = tl.program_id(0).to(C.index_type) * C.threads + tl.arange(0, C.threads)
    image, place = unravel(thread, (tl.cdiv(out_size[0], C.rows), out_size[1]))
    first_row, column = place[0] * C.rows, place[1]
    top, left = first_row * C.block[0] - C.before[0], column * C.block[1] - C.before[1]
    corner = x + (image * strides[0] + top.to(C.index_type) * strides[2] + left.to(C.index_type) * strides[3])
    # A thread without work sees an image without rows.
    height = tl.where(thread < count, in_size[0], 0)
    zero_point = read(zero_point, None, None, False) - C.lowest

    words = ()
    for row in tl.static_range(C.rows * C.block[0]):
        has_row = (top + row).to(tl.uint32) < height.to(tl.uint32)  # negatives compare as large
        for first in tl.static_range(0, C.block[1] * C.depth, 4):
            word = tl.zeros((C.threads,), tl.int32)
            for byte in tl.static_range(first, first + 4):
                if byte % C.depth < len(C.channels):
                    inside = has_row & ((left + byte // C.depth).to(tl.uint32) < in_size[1].to(tl.uint32))
                    channel = tl.cast(C.channels[byte % C.depth], C.index_type)
                    pointer = corner + (tl.cast(row, C.index_type) * strides[2] + channel * strides[1])
                    pointer += tl.cast(byte // C.depth, C.index_type) * strides[3]
                    value = _unsigned(pointer, inside, table, scale, zero_point, byte % C.depth, C)
                    word += value << (8 * (byte - first))
            words = words + (word ^ -0x7F7F7F80,)  # each byte less 128

    blocks = (
        out.to(tl.pointer_type(tl.int32))
        + ((image * out_size[0] + first_row) * out_size[1] + column) * C.words
    )
    for row in tl.static_range(C.rows):
        live = (thread < count) & (first_row + row < out_size[0])
        _store(blocks + row * out_size[1] * C.words, words[row * C.words : (row + 1) * C.words], live)


@triton.jit
def _unsigned(
    pointer: tl.tensor,
    inside: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    CHANNEL: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """A quantized value, counted from the lowest of its type, as `zero_point` is."""
    value = tl.load(pointer, inside, other=0)
    if value.dtype.is_floating():
        scale = read(scale + CHANNEL if C.scale_per_channel else scale, None, None, False)
        steps = in_steps(value, scale, divide(1.0, scale), C.scale_is_moderate)
        lowest = tl.zeros((), tl.int32)
        return round_steps(steps, Output(scale, zero_point, lowest, lowest + 255, 0.0), None)
    else:
        if table is not None:
            value = lookup((value, table + 256 * CHANNEL, 1), None)
        return tl.where(inside, value.to(tl.int32) - C.lowest, zero_point)


@triton.jit
def _store(pointer: tl.tensor, words: tl.tuple, live: tl.tensor) -> None:
    if len(words) == 4:
        joined = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3])).reshape(live.shape[0], 4)
        tl.store(pointer[:, None] + tl.arange(0, 4)[None, :], joined, live[:, None])
    elif len(words) == 2:
        tl.store(pointer[:, None] + tl.arange(0, 2)[None, :], tl.join(words[0], words[1]), live[:, None])
    else:
        for i in tl.static_range(len(words)):
            tl.store(pointer + i, words[i], live)
