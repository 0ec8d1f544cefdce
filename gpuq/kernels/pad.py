"""Padding and cropping along any axes, in one pass over the result."""

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import divide
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.rounding import Output, round_steps
from gpuq.kernels.tiles import address, read_params, tile_index


@triton.jit
def pad(
    out: tl.tensor,
    out_strides: tl.tuple,
    sizes: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    x_sizes: tl.tuple,
    before: tl.tuple,
    value: tl.tensor,
    params: Output,
    PADDED: tl.constexpr,
    MODE: tl.constexpr,
    CHANNEL_AXIS: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    T: tl.constexpr,
) -> None:
    wait_for_inputs()
    index, mask = tile_index(sizes, T)
    source, inside = (), mask
    for axis in tl.static_range(len(sizes)):
        at = index[axis]
        if PADDED[axis]:
            at = at - before[axis]
            if MODE == "constant":
                inside = inside & (at >= 0) & (at < x_sizes[axis])
            else:
                at = _fold(at, x_sizes[axis].to(T.index_type), MODE)
        source = source + (at,)
    data = tl.load(address(x, x_strides, source), inside)
    if MODE == "constant":
        y = read_params(params, index[CHANNEL_AXIS], sizes[CHANNEL_AXIS], PER_CHANNEL)
        data = tl.where(inside, data, round_steps(divide(value, y.scale), y, None).to(data.dtype))
    tl.store(address(out, out_strides, index), data, mask)


@triton.jit
def _fold(at: tl.tensor, n: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """Bring positions from either side into an axis of `n` values."""
    if MODE == "replicate":
        return tl.minimum(tl.maximum(at, 0), n - 1)
    elif MODE == "circular":
        return tl.where(at < 0, n - 1 - (-1 - at) % n, at % n)
    else:
        # Past the far mirror, a position counts back from the end of a period that may not fit int32.
        edge: tl.constexpr = 1 if MODE == "symmetric" else 0
        at = tl.where(at < 0, -edge - at, at)
        half_period = tl.maximum(n - 1 + edge, 1)
        rest = at % half_period
        return tl.where((at // half_period) % 2 == 1, n - 1 - rest, rest)
