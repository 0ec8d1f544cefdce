"""To integers, from integers, and between two sets of parameters."""

import numpy as np

from gpuq.ref.arithmetic import ROUNDINGS, round_half_away, saturate, scale_by
from gpuq.ref.values import Array, Params, Quantized


def quantize(x: Array, y: Params, rounding: str = "half_even", numerics: str = "onnx") -> Array:
    x = x.astype(np.float32, copy=False)
    steps = x * (1 / y.scale) if numerics == "xnnpack" else x / y.scale
    return saturate(ROUNDINGS[rounding](steps), y.zero_point, y.dtype)


def dequantize(x: Quantized) -> Array:
    return x.real()


def requantize(x: Quantized, y: Params, numerics: str = "onnx") -> Array:
    if numerics == "onnx":
        return quantize(x.real(), y)
    whole = scale_by(x.centered(), x.scale.astype(np.float64) / y.scale)
    if numerics == "xnnpack" and x.data.dtype == y.dtype != np.int32:
        # XNNPACK has eight fractional bits, and leaves ratios that they cannot hold to TFLite.
        ratio = x.scale / y.scale
        coarse = (x.centered() * np.rint(256 * ratio).astype(np.int64) + 128) >> 8
        whole = np.where((ratio >= 2**-8) & (ratio <= 2**7), coarse, whole)
    return saturate(whole, y.zero_point, y.dtype)


def cat(inputs: list[Quantized], y: Params, dim: int, numerics: str = "onnx") -> Array:
    parts, start = [], 0
    for x in inputs:
        stop = start + x.data.shape[dim]
        scale, zero_point = (_part(values, dim, start, stop) for values in y[:2])
        if numerics == "onnx":
            whole = np.rint(x.real() / scale)
        else:
            ratio = x.scale * (1 / scale)
            whole = round_half_away(x.data * ratio + (-x.zero_point).astype(np.float32) * ratio)
        copied = (x.scale == scale) & (x.zero_point == zero_point)
        parts.append(saturate(np.where(copied, x.centered(np.float32), whole), zero_point, y.dtype))
        start = stop
    return np.concatenate(parts, axis=dim)


def _part(values: Array, dim: int, start: int, stop: int) -> Array:
    """One input's share of the output's parameters."""
    varies = values.ndim > dim and values.shape[dim] > 1
    return values[*[slice(None)] * dim, start:stop] if varies else values
