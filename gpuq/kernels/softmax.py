"""Softmax: a table of the 256 possible exponentials, then each row's sum, then the elementwise kernel."""

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import clip, divide, fixed_point, read
from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.tiles import address, row_index
from gpuq.ref import softmax as constants

_EXP_MINUS_EIGHTH, _THIRD = tl.constexpr(constants.EXP_MINUS_EIGHTH), tl.constexpr(constants.THIRD)
_EXP_OF_BITS = tl.constexpr(constants.EXP_OF_BITS)
_NEWTON_START, _NEWTON_SLOPE = tl.constexpr(constants.NEWTON_START), tl.constexpr(constants.NEWTON_SLOPE)
# Adding it to a small float64 rounds that to a whole number, ties to even, and leaves it in the low bits.
_ROUNDER = tl.constexpr(2.0**52)
# How many terms of an ordered sum are loaded together.
_UNROLL = tl.constexpr(16)


@triton.jit
def softmax_table(table: tl.tensor, x_scale: tl.tensor, beta: tl.tensor, headroom: tl.tensor) -> None:
    """A float32 table is ONNX Runtime's, and an int32 one TFLite's."""
    gap = tl.arange(0, 256)
    scale = read(x_scale, None, None, False)
    if table.dtype.element_ty == tl.float32:
        step = (scale * beta).to(tl.float64)
        tl.store(
            table + gap, tl.exp((headroom.to(tl.float64) / step - gap.to(tl.float64)) * step).to(tl.float32)
        )
    else:
        multiplier = scale.to(tl.float64) * beta.to(tl.float64) * 2**26
        significand, exponent = fixed_point(clip(multiplier, 1.0, tl.full((), 2**31 - 1, tl.float64)))
        shifted = gap.to(tl.int64) << exponent.to(tl.int64)
        value = _exp(_multiply(-tl.minimum(shifted, 31 << 26), significand))
        tl.store(table + gap, tl.where(shifted <= 31 << 26, value, 0).to(tl.int32))


@triton.jit
def softmax_sums(
    tops: tl.tensor,
    totals: tl.tensor,
    sizes: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    table: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Each row's largest value, and the sum of its exponentials. Rows run along the last of `sizes`."""
    wait_for_inputs()
    n, step = sizes[len(sizes) - 1], x_strides[len(sizes) - 1]
    index, exists = row_index(tl.program_id(0), sizes, T)
    source = address(x, x_strides, index)
    row = tl.program_id(0).to(T.index_type) * T.rows + tl.arange(0, T.rows)

    largest = tl.full((T.rows, T.columns), -128, tl.int32)
    for first in range(0, n, T.columns):
        column = (first + tl.arange(0, T.columns)).to(T.index_type)[None, :]
        mask = exists[:, None] & (column < n)
        data = tl.load(source[:, None] + column * step, mask).to(tl.int32)
        largest = tl.where(mask, tl.maximum(largest, data), largest)
    tl.store(tops + row, tl.max(largest, 1), exists)
    # Read back, the maxima have the layout of the loop below, which would otherwise convert at each term.
    tl.debug_barrier()
    top = tl.load(tops + row, exists)

    # A float sum depends on its order, so each thread adds one row's terms one by one.
    total = tl.zeros((T.rows,), totals.dtype.element_ty)
    for first in range(0, n, min(_UNROLL, T.columns)):
        for offset in tl.static_range(min(_UNROLL, T.columns)):
            inside = exists & (first + offset < n)
            term = tl.load(table + (top - tl.load(source, inside).to(tl.int32)), inside, other=0)
            total += term if term.dtype == tl.float32 else ((term >> 11) + 1) >> 1
            source += step
    tl.store(totals + row, total if total.dtype == tl.float32 else _reciprocal(total), exists)


@triton.jit
def softmax(values: tl.tuple, OPTIONS: tl.constexpr) -> tl.tensor:
    """The elementwise kernel's formula for the result."""
    x, top, total, table, scale, zero_point, low, high, _ = values
    term = tl.load(table + ((top - x.to(tl.int32)) & 255))  # masked lanes hold any value
    if term.dtype == tl.float32:
        steps_in_one = tl.floor(divide(1.0, scale)).to(tl.float64)
        share = term.to(tl.float64) * steps_in_one / total.to(tl.float64)
        whole = (clip(share, 0.0, 512.0) + _ROUNDER).to(tl.int64, bitcast=True)
    else:
        whole = _shift_rounding(_multiply(total >> 6, term), (total & 63) + 3)
    return clip(whole.to(tl.int32) + zero_point.to(tl.int32), low, high)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a * tl.cast(b, tl.int64) + 2**30) >> 31


@triton.jit
def _shift_rounding(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Ties go away from zero."""
    return ((x + (x >> 63) >> (bits - 1)) + 1) >> 1


@triton.jit
def _exp(a: tl.tensor) -> tl.tensor:
    quarter = (a & (2**24 - 1)) - 2**24
    x = quarter * 32 + 2**28
    square = _multiply(x, x)
    high_terms = _shift_rounding(_multiply(square, square), 2) + _multiply(square, x)
    series = x + _shift_rounding(_multiply(high_terms, _THIRD) + square, 1)
    result = _multiply(series, _EXP_MINUS_EIGHTH) + _EXP_MINUS_EIGHTH
    for bit in tl.static_range(7):
        result = tl.where(
            ((quarter - a) >> (24 + bit)) & 1 == 1, _multiply(result, _EXP_OF_BITS[bit]), result
        )
    return tl.where(a == 0, 2**31 - 1, result)


@triton.jit
def _reciprocal(total: tl.tensor) -> tl.tensor:
    """The reciprocal of the sum's leading bits, above six bits that hold how many bits the sum has."""
    bits = total.to(tl.float64).to(tl.int64, bitcast=True)
    half = ((bits & (2**52 - 1)) + 2**52) >> 22
    x = _multiply(half, _NEWTON_SLOPE) + _NEWTON_START
    for _ in tl.static_range(3):
        x += 4 * _multiply(x, 2**29 - _multiply(half, x))
    return (tl.minimum(2 * x, 2**31 - 1) << 6) + ((bits >> 52) - 1022)
