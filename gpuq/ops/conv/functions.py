"""Convolutions and linear layers."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gpuq import arrays
from gpuq.core.config import Config
from gpuq.dispatch import call, is_traced, pack_for_call
from gpuq.ops.conv import floats
from gpuq.ops.conv.spec import Conv, ConvTranspose, Linear, Weighted
from gpuq.ops.shared.declaration import (
    PER_CHANNEL,
    declare,
)
from gpuq.ops.shared.ranks import for_ranks
from gpuq.packing import PackedWeight
from gpuq.quant import QParams, QTensor, unchecked

Weight = QTensor | PackedWeight

# The parameters of each weight's int32 sums.
_known_sums: WeakKeyDictionary[PackedWeight, dict[Any, QParams]] = WeakKeyDictionary()
_MOST_KNOWN_SUMS = 64


def _conv(
    x: QTensor | torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    qparams: QParams | None = None,
    dtype: torch.dtype | None = None,
    activation: Any = None,
    slope: torch.Tensor | None = None,
    clamp: tuple[int, int] | None = None,
    residual: QTensor | torch.Tensor | None = None,
    post_affine: tuple[float, float] | None = None,
    late_residual: bool = False,
    input_dilation: Any = 1,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
    input_qparams: QParams | None = None,
    config: Config | None = None,
    _rank: int = 2,
) -> Any:
    """Convolve, add the bias and `residual`, apply the activation, and round once to `qparams`.

    With a float `dtype` in place of `qparams`, the result is a plain tensor of that type. With neither, it
    is the exact int32 sums. `residual` may be a float tensor. With `input_qparams`, so is `x`, which is
    quantized as it is read. `post_affine=(gain, offset)` scales and shifts the activation's result, and
    `late_residual` adds `residual` after both. `activation="prelu"` takes a `slope` for each output channel,
    or one for all.
    """
    options = Conv.Options(
        _rank,
        stride,
        padding,
        dilation,
        groups,
        input_dilation,
        activation,
        clamp,
        numerics,
        post_affine,
        late_residual,
        dtype,
    )
    x = _input(x, input_qparams)
    return _weighted(Conv, (x, residual, bias, slope), weight, qparams, options, out, config, 0)


def _conv_transpose(
    x: QTensor | torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    qparams: QParams | None = None,
    dtype: torch.dtype | None = None,
    activation: Any = None,
    slope: torch.Tensor | None = None,
    clamp: tuple[int, int] | None = None,
    residual: QTensor | torch.Tensor | None = None,
    post_affine: tuple[float, float] | None = None,
    late_residual: bool = False,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
    input_qparams: QParams | None = None,
    config: Config | None = None,
    _rank: int = 2,
) -> Any:
    """A transposed convolution. `weight` is (in, out / groups, *kernel), per tensor or along axis 1."""
    options = ConvTranspose.Options(
        _rank,
        stride,
        padding,
        output_padding,
        dilation,
        groups,
        activation,
        clamp,
        numerics,
        post_affine,
        late_residual,
        dtype,
    )
    x = _input(x, input_qparams)
    return _weighted(ConvTranspose, (x, residual, bias, slope), weight, qparams, options, out, config, groups)


conv1d, conv2d, conv3d = _CONVS = for_ranks(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _TRANSPOSED_CONVS = for_ranks(_conv_transpose)


def linear(
    x: QTensor | torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None = None,
    *,
    qparams: QParams | None = None,
    dtype: torch.dtype | None = None,
    activation: Any = None,
    slope: torch.Tensor | None = None,
    clamp: tuple[int, int] | None = None,
    residual: QTensor | torch.Tensor | None = None,
    post_affine: tuple[float, float] | None = None,
    late_residual: bool = False,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
    input_qparams: QParams | None = None,
    config: Config | None = None,
) -> Any:
    """`x @ weight.T` over the last axis, finished as a convolution is."""
    options = Linear.Options(activation, clamp, numerics, post_affine, late_residual, dtype)
    x = _input(x, input_qparams)
    return _weighted(Linear, (x, residual, bias, slope), weight, qparams, options, out, config, 0)


def _weighted(
    op: type[Weighted],
    operands: tuple[Any, Any, Any, Any],
    weight: Any,
    qparams: QParams | None,
    options: Any,
    out: torch.Tensor | None,
    config: Config | None,
    transposed_groups: int,
) -> Any:
    x, residual, bias, slope = operands
    if not isinstance(weight, PackedWeight):
        weight, bias = pack_for_call(weight, bias, op.transposed, transposed_groups), None
    given = (x, residual, bias, weight) if slope is None else (x, residual, bias, slope, weight)
    data = call(op, given, qparams, options, out, config)
    if options.dtype is not None:
        return data
    if qparams is None:
        qparams = _sum_qparams(x.qparams, weight, op.channel_axis, transposed_groups)
    return unchecked(data, qparams)


def _sum_qparams(x: QParams, packed: Any, axis: int, transposed_groups: int) -> QParams:
    if not is_traced() and not isinstance(x.scale, torch.Tensor):
        key, known = (x.key, axis, transposed_groups), _known_sums.setdefault(packed, {})
        if key in known:
            return known[key]
        scales = packed.sum_scales(x.scale, transposed_groups)
        sums = QParams(scales, 0, torch.int32, axis if len(scales) > 1 else None)
        return known.setdefault(key, sums) if len(known) < _MOST_KNOWN_SUMS else sums
    weight = packed.weight
    x_scale, weight_scale = _scales(x, weight.device), _scales(weight.qparams, weight.device)
    if len(x_scale) > 1:
        x_scale = x_scale.repeat_interleave(
            (weight.shape[1] * transposed_groups or weight.shape[0]) // len(x_scale)
        )
    if len(weight_scale) > 1 and transposed_groups > 1:
        weight_scale = weight_scale.repeat(transposed_groups)
    scale = x_scale * weight_scale
    return QParams(scale, 0, torch.int32, axis if len(scale) > 1 else None)


def _scales(q: QParams, device: torch.device) -> torch.Tensor:
    """A float32 vector. Constants that a call has used are on the device already, so this never waits."""
    if is_traced():
        scale = QParams.from_text(
            q.text, q.leaves
        ).scale  # as plain numbers, whatever the tracer made of them
        scale = torch.tensor(scale, dtype=torch.float32, device=device) if isinstance(scale, tuple) else scale
    else:
        scale = q.scale if isinstance(q.scale, float) else q.tensors(device)[0]
    if isinstance(scale, float):
        return torch.full((1,), scale, dtype=torch.float32, device=device)
    return scale.detach().to(device, torch.float32).flatten()


def _input(x: Any, qparams: Any) -> Any:
    """With `qparams`, floats that stand in for the integers they will become."""
    if qparams is None:
        return x
    if not (
        x.is_floating_point() if isinstance(x, torch.Tensor) else arrays.is_array(x) and x.dtype.kind == "f"
    ):
        raise TypeError(f"with input_qparams, x must be a float tensor, got {getattr(x, 'dtype', type(x))}")
    if not isinstance(qparams, QParams):
        raise TypeError(f"input_qparams must be a QParams, got {qparams!r}")
    qparams.check_shape(x.shape, "input_qparams")
    return unchecked(x, qparams)


_declare: Any = partial(declare, int8="always", weighted=True, centered=True, **PER_CHANNEL)
_declare("conv", _CONVS, floats.conv)
_declare("conv_transpose", _TRANSPOSED_CONVS, floats.conv_transpose, transposed=True)
_declare("linear", linear, floats.linear, channel_axis=-1)
