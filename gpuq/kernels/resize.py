"""Nearest and bilinear resizing. A tile's rows are output pixels, and its columns channels."""

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import centered, clip, divide
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.rounding import Output, round_steps
from gpuq.kernels.tiles import address, read_params, tile_index


@triton.jit
def resize(
    out: tl.tensor,
    out_strides: tl.tuple,
    sizes: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    x_sizes: tl.tuple,
    axes: tl.tuple,
    threshold: tl.tensor,
    x_params: Output,
    y_params: Output,
    FORMULA: tl.constexpr,
    REAL: tl.constexpr,
    X_PER_CHANNEL: tl.constexpr,
    Y_PER_CHANNEL: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`axes` holds each spatial axis's sampling. `REAL` dequantizes the input and quantizes the result."""
    wait_for_inputs()
    index, mask = tile_index(sizes, T)
    last: tl.constexpr = len(sizes) - 1
    if REAL:
        q = read_params(x_params, index[last], sizes[last], X_PER_CHANNEL)
    else:
        q = None
    if FORMULA == "nearest":
        source = (index[0],)
        for axis in tl.static_range(1, last):
            position = _within(_position(index[axis], axes[axis - 1]), x_sizes[axis])
            low = tl.floor(position)
            source = source + (tl.where(position - low > threshold, low + 1, low).to(T.index_type),)
        result = _load(address(x, x_strides, source + (index[last],)), mask, q)
    else:
        top, bottom, above, below = _taps(index[1], axes[0], x_sizes[1], FORMULA)
        left, right, before, after = _taps(index[2], axes[1], x_sizes[2], FORMULA)
        a = _load(address(x, x_strides, (index[0], top, left, index[3])), mask, q)
        b = _load(address(x, x_strides, (index[0], top, right, index[3])), mask, q)
        c = _load(address(x, x_strides, (index[0], bottom, left, index[3])), mask, q)
        d = _load(address(x, x_strides, (index[0], bottom, right, index[3])), mask, q)
        a, b, c, d = a.to(above.dtype), b.to(above.dtype), c.to(above.dtype), d.to(above.dtype)
        if FORMULA == "float_half_up":
            result = a * above * before + c * below * before + b * above * after + d * below * after + 0.5
        else:
            result = a * (above * before) + b * (above * after) + c * (below * before) + d * (below * after)
        if FORMULA == "fixed_truncated":
            result = (result + tl.where(result < 0, 2**20 - 1, 0)) >> 20
        elif FORMULA == "fixed_half_away":
            result = (result + 2**19 + (result >> 31)) >> 20
        elif not REAL:
            result = result.to(tl.int32)
    if REAL:
        y = read_params(y_params, index[last], sizes[last], Y_PER_CHANNEL)
        result = round_steps(divide(result, y.scale), y, None)
    tl.store(address(out, out_strides, index), result.to(out.dtype.element_ty), mask)


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor, q: Output) -> tl.tensor:
    data = tl.load(pointer, mask)
    if q is None:
        return data
    else:
        return centered(data, q.zero_point).to(tl.float32) * q.scale


@triton.jit
def _position(index: tl.tensor, axis: tl.tuple) -> tl.tensor:
    before, times, over, after = axis
    return divide((index.to(tl.float32) + before) * times, over) - after


@triton.jit
def _within(position: tl.tensor, n: tl.tensor) -> tl.tensor:
    return clip(position, 0.0, (n - 1).to(tl.float32))


@triton.jit
def _taps(index: tl.tensor, axis: tl.tuple, n: tl.tensor, FORMULA: tl.constexpr) -> tl.tuple:
    """The two neighbours along an axis of `n` inputs, and then their weights."""
    if FORMULA == "float_half_up":
        position = _position(index, axis)
        low, high = _within(tl.floor(position), n), _within(tl.ceil(position), n)
        high_weight = position - low
        low_weight = 1 - high_weight
    elif FORMULA == "fixed_half_away" or FORMULA == "fixed_truncated":
        if FORMULA == "fixed_half_away":
            position = clip(axis[0] + index.to(tl.int32) * axis[1], 0, (n - 1) * 1024)
        else:
            position = (_within(_position(index, axis), n) * 1024).to(tl.int32)
        low = position >> 10
        high = tl.minimum(low + 1, n - 1)
        high_weight = position & 1023
        low_weight = 1024 - high_weight
    else:
        position = _within(_position(index, axis), n)
        low = tl.floor(position)
        high = _within(low + 1, n)
        low_weight = tl.where(low == high, 0.5, high - position)
        high_weight = tl.where(low == high, 0.5, position - low)
    return low.to(index.dtype), high.to(index.dtype), low_weight, high_weight
