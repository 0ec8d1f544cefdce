"""The parameters of dynamic quantization."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from gpuq.quant import RANGES
from gpuq.ref import dynamic as ref
from gpuq.ref.values import Array
from gpuq.spec import checks
from gpuq.spec.op import Op
from gpuq.spec.operand import Operand, Params


@dataclass(frozen=True)
class DynamicParams(Op):
    """Options: (dtype,). An op has one result, so this one is two int32: the scale's bits, the zero point."""

    x: Operand
    lowest: int

    name = "dynamic_params"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        x = checks.plain("t", operands[0], checks.FLOATS)
        checks.one_dtype("dtype", options[0], checks.BYTES)
        return cls((2,), torch.int32, None, x, RANGES[options[0]][0])

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.dynamic_params(operands[0], self.lowest)
