"""How a layer is cut up, and what the producer and the consumers share.

A strip is 64 output pixels: the same columns of one row, in a few images. A tile is a few strips. If they lie
below one another, each strip of input that is loaded serves several rows of taps.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gpuq.kernels.hopper.ring import Ring
from gpuq.kernels.hopper.versions import tma_load
from gpuq.kernels.window import unravel


class Tiles(NamedTuple):
    """What is compiled in. A step is one chunk of channels, under `taps` taps of one column."""

    images: int  # of a strip
    columns: int
    strips: int  # of a tile
    block_n: int
    block_k: int
    depth: int
    taps: int  # the kernel's height if the strips share their inputs, else 1
    inputs: int  # the strips that a tile loads for a step
    steps: int
    stages: int
    together: int  # 2 if both consumers take each step, and share its weights. 1 if they take turns
    resident: bool  # the weights are loaded once
    sums_inputs: bool  # for weights with a zero point
    pointwise: bool  # the pixels count as one row of one image
    cuts: tuple[tuple[int, int], ...]
    index_type: tl.dtype


class Work(NamedTuple):
    """A block keeps to one tile of channels. Of the rounds, it takes every `walkers`-th."""

    images: gl.tensor
    out_size: gl.tuple
    strips_down: gl.tensor  # of an image, with those that only complete a tile
    strips_across: gl.tensor
    rounds: gl.tensor  # each is `together` tiles
    walkers: gl.tensor


class Stages(NamedTuple):
    ring: Ring
    inputs: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor  # the weights that sum the inputs


@gluon.jit
def start_of(T: gl.constexpr, CHANNELS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """This block's first round and first channel."""
    across: gl.constexpr = (CHANNELS + T.block_n - 1) // T.block_n
    return gl.program_id(0) // across, gl.program_id(0) % across * T.block_n


@gluon.jit
def corners(tile: gl.tensor, work: Work, T: gl.constexpr) -> gl.tuple:
    """Each strip's first (image, row, column). Triton 3.6 would drop the names of a record within a tuple.

    Strips are numbered down each image first. Those past the last image load as zeros.
    """
    found, zero = (), gl.to_tensor(0)
    for strip in gl.static_range(T.strips):
        if T.pointwise:
            corner = (zero, zero, (tile * T.strips + strip) * T.columns)
        elif strip > 0 and T.taps > 1:
            corner = (found[0][0], found[0][1] + strip, found[0][2])
        else:
            images, at = unravel(tile * T.strips + strip, (work.strips_across, work.strips_down))
            corner = (images * T.images, at[1], at[0] * T.columns)
        found = found + (corner,)
    return found


@gluon.jit
def pixels_of(corner: gl.tuple, place: gl.tensor, work: Work, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The numbers of a strip's pixels, and whether each exists."""
    image, row, column = corner
    image, column = image + place // T.columns, column + place % T.columns
    height, width = work.out_size
    if T.pointwise:
        return column.to(T.index_type), column < width
    else:
        live = (image < work.images) & (row < height) & (column < width)
        return (image.to(T.index_type) * height + row) * width + column, live


@gluon.jit
def load_strip(
    x: gl.tensor, at: gl.tuple, full: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor
) -> None:
    """`at` is the first image, row, column and channel."""
    tma_load(x, [at[0], at[1], at[2], at[3]], full, target._reinterpret(gl.int8, x.block_shape, x.layout))
