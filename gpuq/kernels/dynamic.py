"""The parameters of dynamic quantization: blocks find their own extremes, and then one combines them."""

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import clip, divide, round_whole

_LARGEST = tl.constexpr(2.0**128 - 2.0**104)


@triton.jit
def extremes(found: tl.tensor, x: tl.tensor, count: tl.tensor, T: tl.constexpr) -> None:
    """Each block takes every so many tiles of the dense `x`, and stores its lowest and highest value."""
    lanes = tl.arange(0, T.columns)
    whole_tiles = count // T.columns
    # The last, partial tile is apart, so that the others need no mask and get wide loads.
    tail = whole_tiles * T.columns + lanes
    low = _finite(tl.load(x + tail, (tail < count) & (tl.program_id(0) == 0), other=0))
    high = low
    for tile in range(tl.program_id(0), whole_tiles, tl.num_programs(0)):
        values = _finite(tl.load(x + tl.cast(tile, T.index_type) * T.columns + lanes))
        low, high = tl.minimum(low, values), tl.maximum(high, values)
    tl.store(found + 2 * tl.program_id(0), tl.min(low, 0))
    tl.store(found + 2 * tl.program_id(0) + 1, tl.max(high, 0))


@triton.jit
def dynamic_params(
    out: tl.tensor, found: tl.tensor, count: tl.tensor, lowest: tl.tensor, BLOCK: tl.constexpr
) -> None:
    lanes = tl.arange(0, BLOCK)
    values = tl.load(found + lanes, lanes < count, other=0)
    low, high = tl.minimum(tl.min(values, 0), 0.0), tl.maximum(tl.max(values, 0), 0.0)
    scale = divide(tl.minimum(high - low, _LARGEST), 255.0)
    scale = tl.where(scale == 0, 1.0, scale)
    tl.store(out, scale.to(tl.int32, bitcast=True))
    tl.store(out + 1, round_whole(clip(divide(-low, scale), 0.0, 255.0), "half_even").to(tl.int32) + lowest)


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    wide = values.to(tl.float32)
    return tl.where(tl.abs(wide) <= _LARGEST, wide, 0.0)
