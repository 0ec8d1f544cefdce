"""The float forms of convolutions and linear layers."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gpuq.core import window
from gpuq.ops.shared.floats import finish, padded


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    slope: Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **options: Any,
) -> Tensor:
    if "input_dilation" in options:
        raise ValueError("input_dilation needs quantized tensors: in float, use a transposed convolution")
    geometry = window.window(x.shape[2:], tuple(weight.shape[2:]), stride, dilation, padding)
    even = [min(sides) for sides in geometry.padding]
    x = padded(x, [(before - both, after - both) for both, (before, after) in zip(even, geometry.padding)])
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    y = convolve(x, weight, bias, geometry.stride, even, geometry.dilation, groups)
    return finish(y, residual, slope=slope, **options)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    slope: Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    **options: Any,
) -> Tensor:
    geometry = window.window(x.shape[2:], tuple(weight.shape[2:]), stride, dilation, padding)
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.dim() - 3]
    y = convolve(x, weight, bias, geometry.stride, 0, output_padding, groups, geometry.dilation)
    y = padded(y, [(-before, -after) for before, after in geometry.padding])
    return finish(y, residual, slope=slope, **options)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    slope: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return finish(F.linear(x, weight, bias), residual, slope=slope, channels_last=True, **options)
