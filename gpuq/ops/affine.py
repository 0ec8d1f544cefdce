"""A scale and a shift for each channel, and an activation."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self

import torch

from gpuq.core import checks
from gpuq.core.op import Pointwise, Resizable
from gpuq.core.operand import Operand, Params
from gpuq.dispatch import call
from gpuq.gpus import Gpu
from gpuq.kernels import formulas
from gpuq.ops.shared.declaration import (
    CHANNELWISE,
    declare,
)
from gpuq.ops.shared.elementwise import add_elementwise, quantized, result
from gpuq.ops.shared.floats import finish
from gpuq.ops.shared.rounding import packed_rounding
from gpuq.quant import QParams, QTensor, unchecked
from gpuq.ref import pointwise as ref
from gpuq.ref.epilogue import Finish
from gpuq.ref.values import Array
from gpuq.runtime.launches import TRITON_TYPES
from gpuq.runtime.plan import Builder


def affine(
    x: QTensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    *,
    qparams: QParams,
    activation: Any = None,
    slope: torch.Tensor | None = None,
    clamp: tuple[int, int] | None = None,
    out: torch.Tensor | None = None,
) -> QTensor:
    """`activation(x * weight + bias)`, with one float of each per channel (axis 1): a lone batch norm.

    Without `weight` and `bias` it is the activation alone.
    """
    operands = (x, weight, bias) if slope is None else (x, weight, bias, slope)
    return unchecked(call(Affine, operands, qparams, Affine.Options(activation, clamp), out), qparams)


@dataclass(frozen=True)
class Affine(Pointwise):
    """Operands: (x, weight, bias), and then PReLU's slopes, if it has any."""

    x: Operand
    weight: Operand | None
    bias: Operand | None
    slope: Operand | None
    finish: Finish

    name = "affine"
    in_place = (0,)

    class Options(NamedTuple):
        activation: Any
        clamp: tuple[int, int] | None

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x, y = checks.quantized("x", operands[0], checks.INTEGERS), checks.result(y)
        if len(x.shape) < 2 and any(value is not None for value in operands[1:]):
            raise ValueError(f"x must have shape (N, C, ...), got {x.shape}")
        weight, bias = (
            value and checks.vector(name, value, x.shape[1], checks.FLOATS)
            for name, value in zip(("weight", "bias"), operands[1:])
        )
        activation, slope = checks.prelu(options.activation, (*operands, None)[3], prod(x.shape[1:2]))
        finish = checks.finish(activation, options.clamp, y.dtype)
        return cls(x.shape, y.dtype, y, x, weight, bias, slope, finish)

    def reference(self, operands: list[Any], y: Any) -> Array:
        (x, weight, bias), slope = operands[:3], (*operands, None)[3]
        return ref.affine(x, weight, bias, y, self.finish.with_slopes(slope, len(self.shape) - 2))

    def resizable(self) -> dict[int, Resizable]:
        per_channel = self.weight or self.bias or self.slope
        return {axis: rule for axis, rule in super().resizable().items() if axis != 1 or not per_channel}

    def plan(self, out: Operand, builder: Builder) -> None:
        rank = len(self.shape)
        weight = 1.0 if self.weight is None else self.weight.along(1, rank)
        bias = 0.0 if self.bias is None else self.bias.along(1, rank)
        values = [*quantized(self.x), weight, bias, *result(self.y, rank, self.finish, self.slope)]
        add_elementwise(builder, formulas.affine, self.formula_options(builder.gpu), out, values)

    def formula_options(self, gpu: Gpu) -> formulas.Options:
        y, finish = self.y, self.finish
        packed = packed_rounding(y, finish, gpu)
        if packed and packed.zero_point == "lowest" and finish.clamp is None:  # NaN converts to 0 there
            packed = packed._replace(bounded_low=False)
        return formulas.Options(
            activation=finish.activation,
            curved=finish.curved,
            moderate=y.is_moderate,
            packed=packed,
            dtype=TRITON_TYPES[y.dtype],
        )


def _in_float(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    slope: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    channels = (-1, *[1] * (x.dim() - 2))
    if weight is not None:
        x = x * weight.view(channels)
    return finish(x if bias is None else x + bias.view(channels), slope=slope, **options)


_TRAITS: Any = {**CHANNELWISE, "int8": "unless_amid_floats", "pointwise": True, "centered": True}
declare("affine", affine, _in_float, "Affine", **_TRAITS)
