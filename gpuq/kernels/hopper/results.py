"""The shared epilogue, on one part of one strip. `pixels` holds the strip's numbers, and which exist."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gpuq.kernels.epilogue import (
    Constants,
    EpilogueArgs,
    load_constants,
    load_offset,
    load_residual,
    store_tile,
)
from gpuq.kernels.hopper.layouts import PART, channels, from_parts


@gluon.jit
def offsets(args: EpilogueArgs, first: gl.tensor, COLUMNS: gl.constexpr, E: gl.constexpr) -> gl.tensor:
    """An accumulator that starts from them."""
    parts = ()
    for part in gl.static_range(COLUMNS // PART):
        parts = parts + (load_offset(args, channels(first + part * PART), E),)
    return from_parts(parts)


@gluon.jit
def residual_of(args: EpilogueArgs, pixels: gl.tuple, first: gl.tensor, E: gl.constexpr) -> gl.tensor:
    return load_residual(args, pixels[0], channels(first), _mask(pixels, first, E), E)


@gluon.jit
def finish(
    sums: gl.tensor,
    residual: gl.tensor,
    constants: Constants,
    args: EpilogueArgs,
    pixels: gl.tuple,
    first: gl.tensor,
    E: gl.constexpr,
) -> gl.tensor:
    """Returns the part as it is stored."""
    return store_tile(sums, residual, constants, args, pixels[0], channels(first), _mask(pixels, first, E), E)


@gluon.jit
def finish_part(
    strips: gl.tuple,
    INDEX: gl.constexpr,
    args: EpilogueArgs,
    pixels: gl.tuple,
    first_of_tile: gl.tensor,
    E: gl.constexpr,
) -> gl.tuple:
    """The same part of all a tile's strips, which share its constants."""
    first, residuals, rounded = first_of_tile + INDEX * PART, (), ()
    # No load can pass a store, so all residuals load first, unless the sums still fill the registers.
    is_full: gl.constexpr = len(strips) * (len(strips[0]) - INDEX) > 4
    constants = load_constants(args, channels(first), E)
    for strip in gl.static_range(len(strips)):
        for ahead in gl.static_range(len(residuals), strip + 1 if is_full else len(strips)):
            residuals = residuals + (residual_of(args, pixels[ahead], first, E),)
        sums = strips[strip][INDEX]
        rounded = rounded + (finish(sums, residuals[strip], constants, args, pixels[strip], first, E),)
    return rounded


@gluon.jit
def _mask(pixels: gl.tuple, first: gl.tensor, E: gl.constexpr) -> gl.tensor:
    if gl.constexpr(E.channels) % PART == 0:
        return pixels[1] & (first < E.channels)
    else:
        return pixels[1] & (channels(first) < E.channels)
