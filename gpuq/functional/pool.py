"""Pooling."""

from collections.abc import Callable
from typing import Any

import torch

from gpuq.ops import call
from gpuq.quant import QParams, QTensor, unchecked
from gpuq.spec.pool import AdaptiveAvgPool, AvgPool, MaxPool


def _max_pool(rank: int) -> Callable[..., QTensor]:
    def max_pool(
        x: QTensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        *,
        out: torch.Tensor | None = None,
    ) -> QTensor:
        """The largest value in each window, with the input's parameters. Padding never wins."""
        data = call(MaxPool, (x,), None, (rank, kernel_size, stride, padding, dilation, ceil_mode), out)
        return unchecked(data, x.qparams)

    max_pool.__name__ = max_pool.__qualname__ = f"max_pool{rank}d"
    return max_pool


def _avg_pool(rank: int) -> Callable[..., QTensor]:
    def avg_pool(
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
    ) -> QTensor:
        """The mean of each window. `qparams=None` keeps the input's parameters."""
        options = (rank, kernel_size, stride, padding, ceil_mode, count_include_pad, numerics)
        return unchecked(call(AvgPool, (x,), qparams, options, out), qparams or x.qparams)

    avg_pool.__name__ = avg_pool.__qualname__ = f"avg_pool{rank}d"
    return avg_pool


def _adaptive_avg_pool(rank: int) -> Callable[..., QTensor]:
    def adaptive_avg_pool(
        x: QTensor,
        output_size: Any,
        *,
        qparams: QParams | None = None,
        out: torch.Tensor | None = None,
        numerics: str = "onnx",
    ) -> QTensor:
        """Means over PyTorch's adaptive windows. `qparams=None` keeps the input's parameters."""
        data = call(AdaptiveAvgPool, (x,), qparams, (rank, output_size, False, numerics), out)
        return unchecked(data, qparams or x.qparams)

    adaptive_avg_pool.__name__ = adaptive_avg_pool.__qualname__ = f"adaptive_avg_pool{rank}d"
    return adaptive_avg_pool


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


def global_avg_pool(
    x: QTensor, *, qparams: QParams | None = None, out: torch.Tensor | None = None, numerics: str = "onnx"
) -> QTensor:
    """The mean over all spatial axes, which stay with size 1. Under "tflite" this is TFLite's MEAN."""
    return unchecked(
        call(AdaptiveAvgPool, (x,), qparams, (None, 1, True, numerics), out), qparams or x.qparams
    )
