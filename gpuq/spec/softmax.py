"""Softmax."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from gpuq.quant import RANGES
from gpuq.ref import softmax as ref
from gpuq.ref.values import Array
from gpuq.spec import checks
from gpuq.spec.op import Op
from gpuq.spec.operand import Operand, Params


@dataclass(frozen=True)
class Softmax(Op):
    """Options: (dim, beta, numerics). `fixed` selects TFLite's fixed-point form."""

    x: Operand
    dim: int
    beta: float
    fixed: bool

    name = "softmax"
    in_place = (0,)

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        dim, beta, numerics = options
        x, y = checks.quantized("x", operands[0]), checks.result(y)
        if not x.shape:
            raise ValueError("x must have at least one dimension, got shape ()")
        dim = checks.dimension("dim", dim, len(x.shape))
        checks.channel_axis("x", x.params, None)
        checks.channel_axis("qparams", y, None)
        if not isinstance(beta, Real) or not 2**-126 <= float(beta) < 2**127:
            raise ValueError(f"beta must be a positive, finite number, got {beta!r}")
        # TFLite has one set of output parameters, so a call with any other rounds as ONNX Runtime's.
        fixed = checks.numerics(numerics) == "tflite" and _counts_256ths(y)
        return cls(x.shape, y.dtype, y, x, dim, float(np.float32(beta)), fixed)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return (ref.fixed_softmax if self.fixed else ref.softmax)(operands[0], y, self.dim, self.beta)


def _counts_256ths(y: Params) -> bool:
    """Within the tolerance that TFLite grants a model's scale."""
    return (
        isinstance(y.scale, float) and abs(y.scale * 256 - 1) <= 1e-3 and y.zero_point == RANGES[y.dtype][0]
    )
