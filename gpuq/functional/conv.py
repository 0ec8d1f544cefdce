"""Convolutions and linear layers."""

from collections.abc import Callable
from typing import Any

import torch

from gpuq.ops import call
from gpuq.packing import PackedWeight
from gpuq.plans.config import Config
from gpuq.quant import QParams, QTensor, unchecked
from gpuq.spec.conv import Conv, ConvTranspose, Linear, Weighted

Weight = QTensor | PackedWeight


def _conv(rank: int) -> Callable[..., QTensor]:
    def conv(
        x: QTensor | torch.Tensor,
        weight: Weight,
        bias: torch.Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        qparams: QParams | None = None,
        activation: Any = None,
        clamp: tuple[int, int] | None = None,
        residual: QTensor | None = None,
        input_dilation: Any = 1,
        out: torch.Tensor | None = None,
        numerics: str = "onnx",
        input_qparams: QParams | None = None,
        config: Config | None = None,
    ) -> QTensor:
        """Convolve, add the bias and `residual`, apply the activation, and round once to `qparams`.

        `qparams=None` gives the exact int32 sums. With `input_qparams`, `x` is a float tensor that is
        quantized as it is read.
        """
        if input_qparams is not None:
            x = _to_be_quantized(x, input_qparams)
        options = (rank, stride, padding, dilation, groups, input_dilation, activation, clamp, numerics)
        return _weighted(Conv, (x, residual, bias), weight, qparams, options, out, config, 0)

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return conv


def _conv_transpose(rank: int) -> Callable[..., QTensor]:
    def conv_transpose(
        x: QTensor,
        weight: Weight,
        bias: torch.Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
        *,
        qparams: QParams | None = None,
        activation: Any = None,
        clamp: tuple[int, int] | None = None,
        residual: QTensor | None = None,
        out: torch.Tensor | None = None,
        numerics: str = "onnx",
        config: Config | None = None,
    ) -> QTensor:
        """A transposed convolution. `weight` is (in, out / groups, *kernel), per tensor or along axis 1."""
        options = (rank, stride, padding, output_padding, dilation, groups, activation, clamp, numerics)
        return _weighted(ConvTranspose, (x, residual, bias), weight, qparams, options, out, config, groups)

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    return conv_transpose


conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose, (1, 2, 3))


def linear(
    x: QTensor,
    weight: Weight,
    bias: torch.Tensor | None = None,
    *,
    qparams: QParams | None = None,
    activation: Any = None,
    clamp: tuple[int, int] | None = None,
    residual: QTensor | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
    config: Config | None = None,
) -> QTensor:
    """`x @ weight.T` over the last axis, finished as a convolution is."""
    return _weighted(
        Linear, (x, residual, bias), weight, qparams, (activation, clamp, numerics), out, config, 0
    )


def _weighted(
    op: type[Weighted],
    operands: tuple[Any, Any, Any],
    weight: Weight,
    qparams: QParams | None,
    options: tuple[Any, ...],
    out: torch.Tensor | None,
    config: Config | None,
    transposed_groups: int,
) -> QTensor:
    x, residual, bias = operands
    if not isinstance(weight, PackedWeight):
        weight = PackedWeight(weight, bias, op is ConvTranspose, transposed_groups)
        operands = (x, residual, None)
    data = call(op, operands, qparams, options, out, weight, config)
    return unchecked(
        data, qparams or _sum_qparams(x.qparams, weight, -1 if op is Linear else 1, transposed_groups)
    )


def _sum_qparams(x: QParams, weight: PackedWeight, axis: int, transposed_groups: int) -> QParams:
    if not isinstance(x.scale, torch.Tensor):
        scales = weight.sum_scales(x.scale, transposed_groups)
        return QParams(scales, 0, torch.int32, axis if len(scales) > 1 else None)
    scale = x.scale.detach().to(weight.device, torch.float32).flatten()
    if len(scale) > 1:
        scale = scale.repeat_interleave(
            (weight.shape[1] * transposed_groups or weight.shape[0]) // len(scale)
        )
    per_channel = weight.weight.qparams.tensors(weight.device)[0]
    scale = scale * (
        weight.weight.qparams.scale if per_channel is None else per_channel.repeat(transposed_groups or 1)
    )
    return QParams(scale, 0, torch.int32, axis if len(scale) > 1 else None)


def _to_be_quantized(x: Any, qparams: Any) -> QTensor:
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        raise TypeError(f"with input_qparams, x must be a float tensor, got {getattr(x, 'dtype', type(x))}")
    if not isinstance(qparams, QParams):
        raise TypeError(f"input_qparams must be a QParams, got {qparams!r}")
    qparams.check_shape(x.shape, "input_qparams")
    return unchecked(x, qparams)
