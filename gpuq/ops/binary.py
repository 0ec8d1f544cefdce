"""Arithmetic on broadcast pairs."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from gpuq.core import checks
from gpuq.core.op import Pointwise
from gpuq.core.operand import Operand, Params
from gpuq.dispatch import call
from gpuq.kernels import formulas
from gpuq.ops.shared import as_uint8, floats
from gpuq.ops.shared.declaration import (
    CHANNELWISE,
    declare,
)
from gpuq.ops.shared.elementwise import add_elementwise, quantized, result
from gpuq.quant import QParams, QTensor, unchecked
from gpuq.ref import pointwise as ref
from gpuq.ref.epilogue import Finish
from gpuq.ref.values import Array
from gpuq.runtime.plan import Builder


def add(
    a: QTensor,
    b: QTensor,
    *,
    qparams: QParams,
    activation: Any = None,
    clamp: tuple[int, int] | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
    channels_last_order: bool = False,
) -> QTensor:
    """`a + b`, broadcast. `out` may be either operand's data.

    ONNX Runtime's last bit depends on which operand repeats along its innermost axis. Between
    convolutions that axis is the channels: `channels_last_order` gives those bits.
    """
    options = Add.Options(1, channels_last_order, activation, clamp, numerics)
    return unchecked(call(Add, (a, b), qparams, options, out), qparams)


def sub(
    a: QTensor,
    b: QTensor,
    *,
    qparams: QParams,
    activation: Any = None,
    clamp: tuple[int, int] | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
) -> QTensor:
    """`a - b`, broadcast. `out` may be either operand's data."""
    options = Add.Options(-1, False, activation, clamp, numerics)
    return unchecked(call(Add, (a, b), qparams, options, out), qparams)


def mul(
    a: QTensor,
    b: QTensor,
    *,
    qparams: QParams,
    activation: Any = None,
    clamp: tuple[int, int] | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
) -> QTensor:
    """`a * b`, broadcast. `out` may be either operand's data."""
    return unchecked(call(Mul, (a, b), qparams, Mul.Options(activation, clamp, numerics), out), qparams)


@dataclass(frozen=True)
class Binary(Pointwise):
    a: Operand
    b: Operand
    finish: Finish
    numerics: str
    as_uint8: bool

    in_place = (0, 1)
    input_count = 2

    @property
    def formula_options(self) -> formulas.Options:
        return formulas.Options(self.numerics, self.finish.activation, self.finish.curved)

    @property
    def values(self) -> list[Any]:
        """Its formula's."""
        return [*quantized(self.a), *quantized(self.b), *result(self.y, len(self.shape), self.finish)]


@dataclass(frozen=True)
class Add(Binary):
    """If `swapped`, then `a` is the call's second operand and `b` its first."""

    signs: tuple[int, int]
    swapped: bool

    name = "add"

    class Options(NamedTuple):
        sign: int  # of b
        channels_last_order: bool
        activation: Any
        clamp: tuple[int, int] | None
        numerics: str

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        sign, channels_last, activation, clamp, numerics = options
        a, b, y = checks.quantized("a", operands[0]), checks.quantized("b", operands[1]), checks.result(y)
        numerics, lifted = as_uint8.split(numerics, a.dtype, b.dtype, y.dtype)
        shape, finish = checks.broadcast(a=a, b=b), checks.finish(activation, clamp, y.dtype, numerics)
        checks.numerics(numerics)
        if sign == 1 and _repeats_innermost(a.shape, shape, channels_last):
            return cls(shape, y.dtype, y, b, a, finish, numerics, lifted, (1, 1), True)
        return cls(shape, y.dtype, y, a, b, finish, numerics, lifted, (1, sign), False)

    def reference(self, operands: list[Any], y: Any) -> Array:
        a, b = reversed(operands) if self.swapped else operands
        return as_uint8.evaluate(self.as_uint8, ref.add, a, b, y, self.signs, self.finish, self.numerics)

    @property
    def formula_options(self) -> formulas.Options:
        options, params = super().formula_options, (self.a.params, self.b.params, self.y)
        if self.numerics == "tflite" and all(each.constants for each in params):
            a, b, y = (each.values()[0].astype(float) for each in params)
            options = options._replace(scales_down=bool(max(a.max(), b.max()) < 2**17 * y.min()))
        return options._replace(signs=self.signs)

    def plan(self, out: Operand, builder: Builder) -> None:
        formula = formulas.add_as_uint8 if self.as_uint8 else formulas.add
        add_elementwise(builder, formula, self.formula_options, out, self.values)


@dataclass(frozen=True)
class Mul(Binary):
    name = "mul"

    class Options(NamedTuple):
        activation: Any
        clamp: tuple[int, int] | None
        numerics: str

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        activation, clamp, numerics = options
        a, b, y = checks.quantized("a", operands[0]), checks.quantized("b", operands[1]), checks.result(y)
        numerics, lifted = as_uint8.split(numerics, a.dtype, b.dtype, y.dtype)
        finish = checks.finish(activation, clamp, y.dtype, numerics)
        return cls(checks.broadcast(a=a, b=b), y.dtype, y, a, b, finish, checks.numerics(numerics), lifted)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return as_uint8.evaluate(self.as_uint8, ref.mul, *operands, y, self.finish, self.numerics)

    def plan(self, out: Operand, builder: Builder) -> None:
        formula = formulas.mul_as_uint8 if self.as_uint8 else formulas.mul
        add_elementwise(builder, formula, self.formula_options, out, self.values)


def _repeats_innermost(shape: tuple[int, ...], result: tuple[int, ...], channels_last: bool) -> bool:
    """Whether ONNX Runtime's inner loop sees this operand as one value, which it then takes second."""
    shape = (1,) * (len(result) - len(shape)) + shape
    order = [0, *range(2, len(result)), 1] if channels_last and len(result) > 2 else range(len(result))
    return next((shape[dim] == 1 for dim in reversed(order) if result[dim] != 1), True)


_declare: Any = partial(
    declare, int8="unless_amid_floats", pointwise=True, rounds_as_uint8=True, **CHANNELWISE
)
_declare("add", add, lambda a, b, **options: floats.finish(a + b, **options), "Add", int8="always")
_declare("sub", sub, lambda a, b, **options: floats.finish(a - b, **options), "Sub")
_declare("mul", mul, lambda a, b, **options: floats.finish(a * b, **options), "Mul")
