"""Quantize, dequantize, requantize and concatenate."""

from collections.abc import Sequence

import torch

from gpuq.ops import call
from gpuq.quant import QParams, QTensor, unchecked
from gpuq.spec.convert import Cat, Dequantize, Quantize, Requantize


def quantize(
    t: torch.Tensor,
    qparams: QParams,
    *,
    rounding: str | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
) -> QTensor:
    """`round(t / scale) + zero_point`, saturated. `rounding` overrides the tie rule of `numerics`."""
    return unchecked(call(Quantize, (t,), qparams, (rounding, numerics), out), qparams)


def dequantize(
    x: QTensor, dtype: torch.dtype = torch.float32, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`(data - zero_point) * scale`, computed in float32 and then rounded to `dtype`."""
    return call(Dequantize, (x,), None, (dtype,), out)


def requantize(
    x: QTensor, qparams: QParams, *, out: torch.Tensor | None = None, numerics: str = "onnx"
) -> QTensor:
    """The same real values under other parameters."""
    return unchecked(call(Requantize, (x,), qparams, (numerics,), out), qparams)


def cat(
    tensors: Sequence[QTensor],
    dim: int = 0,
    *,
    qparams: QParams,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
) -> QTensor:
    """Concatenate, requantizing each input. One that already has `qparams` is copied."""
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"tensors must be a list or tuple of QTensors, got {type(tensors).__name__}")
    return unchecked(call(Cat, tuple(tensors), qparams, (dim, numerics), out), qparams)
