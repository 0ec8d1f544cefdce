"""Convolution and linear layers: exact sums, then one rounding.

A residual may be a float array. If `y` has a float type, its scale is 1 and the result is not rounded.
"""

from itertools import islice, product

import numpy as np

from gpuq.ref.arithmetic import fma, round_half_away, scale_by
from gpuq.ref.epilogue import Finish, limit, round_and_limit, unrounded
from gpuq.ref.values import Array, Params, Quantized
from gpuq.ref.window import Window, taps

# Taps are gathered until a matrix product is this deep, which is where BLAS reaches its speed.
_GEMM_DEPTH = 256
# As "onnx", but a float bias is added in float, where the other numerics round it into the sums.
FLOAT_BIAS = "onnx:float_bias"


def conv(
    x: Quantized,
    weight: Quantized,
    bias: Array | None,
    residual: Quantized | Array | None,
    y: Params | None,
    size: tuple[int, ...],
    window: Window,
    input_dilation: tuple[int, ...],
    groups: int,
    finish: Finish,
    numerics: str,
) -> Array:
    """`x` is (batch, channels, *spatial), `weight` (out, in / groups, *kernel), `size` the result's."""
    image, filters = _exact_floats(x, weight, summed_axis=1)
    image = _spread(np.moveaxis(image, 1, -1), input_dilation)
    out_channels, depth = filters.shape[:2]
    filters = filters.reshape(groups, out_channels // groups, depth, -1)
    sums = np.zeros_like(image, shape=(len(image), *size, out_channels), order="C")
    views = taps(image, window, size)
    if depth == 1 and groups > 1:
        for tap, view in enumerate(views):
            sums += (view[..., None] * filters[:, :, 0, tap].copy()).reshape(sums.shape)
    else:
        together = -(-_GEMM_DEPTH // depth)
        for first in range(0, filters.shape[-1], together):
            rows = np.stack([v.reshape(-1, groups, depth) for v in islice(views, together)], axis=2)
            rows = rows.reshape(len(rows), groups, -1).transpose(1, 0, 2)
            columns = filters[..., first : first + together].transpose(0, 1, 3, 2)
            columns = columns.reshape(groups, out_channels // groups, -1).transpose(0, 2, 1)
            sums += (rows @ columns).transpose(1, 0, 2).reshape(sums.shape)
    return _requantize(np.moveaxis(sums, -1, 1), 1, x, weight, bias, residual, y, finish, numerics)


def conv_transpose(
    x: Quantized,
    weight: Quantized,
    bias: Array | None,
    residual: Quantized | Array | None,
    y: Params | None,
    size: tuple[int, ...],
    window: Window,
    groups: int,
    finish: Finish,
    numerics: str,
) -> Array:
    """Each input pixel adds a copy of the (in, out / groups, *kernel) weight. Padding crops the result."""
    image, filters = _exact_floats(x, weight, summed_axis=0)
    batch, channels, *spatial = image.shape
    rows = np.moveaxis(image, 1, -1).reshape(-1, groups, channels // groups).transpose(1, 0, 2)
    filters = filters.reshape(groups, channels // groups, *filters.shape[1:])
    uncropped = [before + n + after for (before, after), n in zip(window.padding, size)]
    sums = np.zeros_like(image, shape=(batch, *uncropped, groups * filters.shape[2]), order="C")
    for tap in product(*map(range, window.kernel)):
        reached = [
            slice(t * dilation, t * dilation + (n - 1) * stride + 1, stride)
            for t, n, stride, dilation in zip(tap, spatial, window.stride, window.dilation)
        ]
        added = rows @ filters[..., *tap].copy()
        sums[:, *reached] += added.transpose(1, 0, 2).reshape(batch, *spatial, -1)
    sums = sums[:, *(slice(before, before + n) for (before, _), n in zip(window.padding, size))]
    weight = weight._replace(scale=np.tile(weight.scale.reshape(-1), groups if weight.scale.size > 1 else 1))
    return _requantize(np.moveaxis(sums, -1, 1), 1, x, weight, bias, residual, y, finish, numerics)


def linear(
    x: Quantized,
    weight: Quantized,
    bias: Array | None,
    residual: Quantized | Array | None,
    y: Params | None,
    finish: Finish,
    numerics: str,
) -> Array:
    """`x` is (..., in) and `weight` (out, in)."""
    rows, filters = _exact_floats(x, weight, summed_axis=1)
    return _requantize(rows @ filters.T, -1, x, weight, bias, residual, y, finish, numerics, dense=True)


def _exact_floats(x: Quantized, weight: Quantized, summed_axis: int) -> tuple[Array, Array]:
    """Both operands, centered, in a float type that holds every partial sum exactly."""
    filters = weight.centered(np.int16)
    largest = 255 * int(np.abs(filters).sum(axis=(summed_axis, *range(2, filters.ndim))).max())
    dtype = np.float32 if largest <= 2**24 else np.float64
    return x.centered(dtype), filters.astype(dtype)


def _spread(image: Array, dilation: tuple[int, ...]) -> Array:
    """Put `dilation - 1` real zeros between neighbouring pixels."""
    if max(dilation) == 1:
        return image
    size = [(n - 1) * step + 1 for n, step in zip(image.shape[1:-1], dilation)]
    spread = np.zeros_like(image, shape=(len(image), *size, image.shape[-1]))
    spread[:, *(slice(None, None, step) for step in dilation)] = image
    return spread


def _requantize(
    sums: Array,
    axis: int,
    x: Quantized,
    weight: Quantized,
    bias: Array | None,
    residual: Quantized | Array | None,
    y: Params | None,
    finish: Finish,
    numerics: str,
    dense: bool = False,
) -> Array:
    def per_channel(values: Array) -> Array:
        # A depthwise conv's input channel feeds several neighbouring output channels.
        shape = [-1 if i == axis % sums.ndim else 1 for i in range(sums.ndim)]
        return np.repeat(values.reshape(-1), sums.shape[axis] // values.size).reshape(shape)

    x_scale, weight_scale = per_channel(x.scale), per_channel(weight.scale)
    sum_scale = x_scale * weight_scale
    sums = sums.astype(np.int32)
    float_bias = None
    if bias is not None and bias.dtype.kind == "f" and numerics == FLOAT_BIAS:
        float_bias = per_channel(bias).astype(np.float32)
    elif bias is not None:
        bias = per_channel(bias)
        if bias.dtype.kind == "f":
            bias = np.rint(bias.astype(np.float32) / sum_scale)
        sums = sums + bias.astype(np.int32)
    if y is None:
        return sums
    is_float = y.dtype.kind == "f"
    if numerics == "tflite" and not is_float and residual is None and not finish.curved:
        multiplier = x_scale.astype(np.float64) * weight_scale / y.scale
        whole = round_half_away(sums * multiplier) if dense else scale_by(sums, multiplier)
        return limit(whole, y, finish, numerics)
    if float_bias is None:
        steps = sums.astype(np.float32) * (sum_scale / y.scale)
    else:
        steps = fma(sums.astype(np.float32), sum_scale / y.scale, float_bias / y.scale)
    if isinstance(residual, Quantized):
        residual = residual.centered(np.float32) * (residual.scale / y.scale)
    elif residual is not None:
        residual = residual.astype(np.float32) * (1 / y.scale)
    if is_float:
        return unrounded(steps, y.scale, finish, residual)
    return round_and_limit(steps, y, finish, residual)
