"""The norms as functions, and as a graph's ops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuq.dispatch import call
from gpuq.ops.norm.spec import GroupNorm, LayerNorm
from gpuq.ops.shared.declaration import CHANNELWISE, PER_CHANNEL, Options, always, declare
from gpuq.ops.shared.floats import finish
from gpuq.quant import QParams, QTensor, unchecked


def group_norm(
    x: QTensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    qparams: QParams,
    activation: Any = None,
    slope: Tensor | None = None,
    residual: QTensor | None = None,
    late_residual: bool = False,
    clamp: tuple[int, int] | None = None,
    out: Tensor | None = None,
) -> QTensor:
    """Normalize each group of channels of each image, and apply `activation(x * weight + bias)`.

    `x` has shape (N, C, ...). `weight` and `bias` hold one float for each channel. `residual` is added
    before the activation, or with `late_residual` after it.
    """
    if num_groups is None:
        raise TypeError("num_groups must be an integer, got None")
    options = GroupNorm.Options(num_groups, eps, activation, clamp, late_residual)
    return unchecked(call(GroupNorm, (x, weight, bias, slope, residual), qparams, options, out), qparams)


def instance_norm(
    x: QTensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    qparams: QParams,
    activation: Any = None,
    slope: Tensor | None = None,
    residual: QTensor | None = None,
    late_residual: bool = False,
    clamp: tuple[int, int] | None = None,
    out: Tensor | None = None,
) -> QTensor:
    """A `group_norm` in which each channel is a group."""
    options = GroupNorm.Options(None, eps, activation, clamp, late_residual)
    return unchecked(call(GroupNorm, (x, weight, bias, slope, residual), qparams, options, out), qparams)


def layer_norm(
    x: QTensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    qparams: QParams,
    dim: int | None = None,
    activation: Any = None,
    slope: Tensor | None = None,
    clamp: tuple[int, int] | None = None,
    out: Tensor | None = None,
) -> QTensor:
    """Normalize over the last axes, or those from `dim` on, and apply `activation(x * weight + bias)`.

    `dim=1` normalizes each pixel of an image over its channels. `weight` and `bias` have `normalized_shape`.
    If that is one axis, the parameters of `x` and of the result, and `slope`, may vary along it.
    """
    options = LayerNorm.Options(normalized_shape, dim, eps, activation, clamp)
    return unchecked(call(LayerNorm, (x, weight, bias, slope), qparams, options, out), qparams)


def _float_group_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    slope: Tensor | None = None,
    *,
    num_groups: int | None = None,
    eps: float = 1e-5,
    **options: Any,
) -> Tensor:
    # `F.group_norm` refuses a group of one value.
    y = torch.group_norm(x, num_groups or x.shape[1], weight, bias, eps)
    return finish(y, residual, slope=slope, **options)


def _float_layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    slope: Tensor | None = None,
    *,
    normalized_shape: Sequence[int],
    dim: int | None = None,
    eps: float = 1e-5,
    **options: Any,
) -> Tensor:
    last = tuple(range(-len(normalized_shape), 0))
    axes = last if dim is None else tuple(range(dim, dim + len(last)))
    y = F.layer_norm(x.movedim(axes, last), normalized_shape, weight, bias, eps).movedim(last, axes)
    return finish(y, slope=slope, channels_last=dim != 1, **options)


def _layer_norm_traits(options: Options) -> dict[str, Any]:
    """Only axis 1 can have a model's per-channel parameters."""
    over_channels = options.get("dim") == 1 and len(options["normalized_shape"]) == 1
    return PER_CHANNEL if over_channels else {"channel_axis": 0}


def _shape_by_keyword(function: Any, name: str) -> Any:
    """A node's inputs come first, so the argument between `x` and `weight` is one of its options."""

    def form(
        x: QTensor, *terms: Any, qparams: QParams, activation: Any = None, clamp: Any = None, **rest: Any
    ) -> Any:
        return function(
            x, rest.pop(name), *terms, qparams=qparams, activation=activation, clamp=clamp, **rest
        )

    return form


_declare: Any = partial(declare, normalizes=True, centered=True, keeps_channels=always)
_declare("group_norm", _shape_by_keyword(group_norm, "num_groups"), _float_group_norm, **PER_CHANNEL)
_declare("instance_norm", instance_norm, _float_group_norm, **CHANNELWISE)
_declare(
    "layer_norm",
    _shape_by_keyword(layer_norm, "normalized_shape"),
    _float_layer_norm,
    by_options=_layer_norm_traits,
)
