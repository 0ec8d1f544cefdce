"""Padding and cropping."""

from collections.abc import Sequence

import torch

from gpuq.ops import call
from gpuq.quant import QTensor, unchecked
from gpuq.spec.pad import Pad


def pad(
    x: QTensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float = 0.0,
    *,
    out: torch.Tensor | None = None,
) -> QTensor:
    """Pad as `torch.nn.functional.pad` does: (before, after) pairs from the last axis back. Negative crops.

    `mode` is "constant", "reflect", "replicate", "circular" or "symmetric", a mirror that repeats the edge.
    `value` is a real number, stored with the input's parameters, which the result keeps.
    """
    return unchecked(call(Pad, (x,), None, (pad, mode, value), out), x.qparams)
