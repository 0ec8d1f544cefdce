"""Softmax."""

import torch

from gpuq.ops import call
from gpuq.quant import QParams, QTensor, unchecked
from gpuq.spec.softmax import Softmax


def softmax(
    x: QTensor,
    dim: int = -1,
    *,
    qparams: QParams,
    beta: float = 1.0,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
) -> QTensor:
    """The softmax of `beta * x` along `dim`.

    The usual `qparams` have scale 1/256 and the type's lowest value as zero point. TFLite knows no others,
    so with any other, or with tensors, "tflite" rounds as "onnx" does.
    """
    return unchecked(call(Softmax, (x,), qparams, (dim, beta, numerics), out), qparams)
