"""What the ops' float forms share. Each takes, and ignores, the options that only describe integers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "fast_silu": F.silu,
    "gelu": F.gelu,
}


def finish(
    y: Tensor,
    residual: Tensor | None = None,
    activation: Any = None,
    post_affine: tuple[float, float] | None = None,
    late_residual: bool = False,
    slope: Tensor | None = None,
    channels_last: bool = False,
    **_: Any,
) -> Tensor:
    """PReLU's `slope` lies along axis 1, or with `channels_last` along the last."""
    if residual is not None and not late_residual:
        y = y + residual
    if slope is not None:
        y = F.prelu(y.reshape(-1, y.shape[-1]), slope).view(y.shape) if channels_last else F.prelu(y, slope)
    elif activation is not None:
        name, *arguments = (activation,) if isinstance(activation, str) else activation
        y = ACTIVATIONS[name](y, *arguments)
    if post_affine is not None:
        y = y * post_affine[0] + post_affine[1]
    return y + residual if residual is not None and late_residual else y


def padded(x: Tensor, padding: Sequence[tuple[int, int]], value: float = 0.0) -> Tensor:
    amounts = [amount for sides in reversed(padding) for amount in sides]
    return F.pad(x, amounts, value=value) if any(amounts) else x
