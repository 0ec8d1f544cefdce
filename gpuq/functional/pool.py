"""Pooling."""

from typing import Any

import torch

from gpuq.functional.ranks import for_ranks
from gpuq.ops import call
from gpuq.quant import QParams, QTensor, unchecked
from gpuq.spec.pool import AdaptiveAvgPool, AdaptiveMaxPool, AvgPool, MaxPool


def _max_pool(
    x: QTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    out: torch.Tensor | None = None,
    _rank: int = 2,
) -> QTensor:
    """The largest value in each window, with the input's parameters. Padding never wins."""
    data = call(MaxPool, (x,), None, (_rank, kernel_size, stride, padding, dilation, ceil_mode), out)
    return unchecked(data, x.qparams)


def _avg_pool(
    x: QTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    qparams: QParams | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
    _rank: int = 2,
) -> QTensor:
    """The mean of each window. `qparams=None` keeps the input's parameters."""
    options = (_rank, kernel_size, stride, padding, ceil_mode, count_include_pad, numerics)
    return unchecked(call(AvgPool, (x,), qparams, options, out), qparams or x.qparams)


def _adaptive_avg_pool(
    x: QTensor,
    output_size: Any,
    *,
    qparams: QParams | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
    _rank: int = 2,
) -> QTensor:
    """Means over PyTorch's adaptive windows. `qparams=None` keeps the input's parameters."""
    data = call(AdaptiveAvgPool, (x,), qparams, (_rank, output_size, False, numerics), out)
    return unchecked(data, qparams or x.qparams)


def _adaptive_max_pool(
    x: QTensor, output_size: Any, *, out: torch.Tensor | None = None, _rank: int = 2
) -> QTensor:
    """The largest value in each of PyTorch's adaptive windows, with the input's parameters."""
    return unchecked(call(AdaptiveMaxPool, (x,), None, (_rank, output_size), out), x.qparams)


adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_ranks(_adaptive_max_pool)
max_pool1d, max_pool2d, max_pool3d = for_ranks(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = for_ranks(_avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_ranks(_adaptive_avg_pool)


def global_avg_pool(
    x: QTensor, *, qparams: QParams | None = None, out: torch.Tensor | None = None, numerics: str = "onnx"
) -> QTensor:
    """The mean over all spatial axes, which stay with size 1. Under "tflite" this is TFLite's MEAN."""
    return unchecked(
        call(AdaptiveAvgPool, (x,), qparams, (None, 1, True, numerics), out), qparams or x.qparams
    )
