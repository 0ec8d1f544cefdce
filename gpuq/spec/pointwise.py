"""Arithmetic on single values and on broadcast pairs."""

from dataclasses import dataclass
from typing import Any, Self

from gpuq.ref import pointwise as ref
from gpuq.ref.epilogue import Finish
from gpuq.ref.values import Array
from gpuq.spec import as_uint8, checks
from gpuq.spec.op import Op
from gpuq.spec.operand import Operand, Params


@dataclass(frozen=True)
class Binary(Op):
    a: Operand
    b: Operand
    finish: Finish
    numerics: str
    as_uint8: bool

    in_place = (0, 1)
    ranked_operands = 2


@dataclass(frozen=True)
class Add(Binary):
    """Options: (sign of b, channels_last_order, activation, clamp, numerics).

    If `swapped`, then `a` is the call's second operand and `b` its first.
    """

    signs: tuple[int, int]
    swapped: bool

    name = "add"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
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


@dataclass(frozen=True)
class Mul(Binary):
    """Options: (activation, clamp, numerics)."""

    name = "mul"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        activation, clamp, numerics = options
        a, b, y = checks.quantized("a", operands[0]), checks.quantized("b", operands[1]), checks.result(y)
        numerics, lifted = as_uint8.split(numerics, a.dtype, b.dtype, y.dtype)
        finish = checks.finish(activation, clamp, y.dtype, numerics)
        return cls(checks.broadcast(a=a, b=b), y.dtype, y, a, b, finish, checks.numerics(numerics), lifted)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return as_uint8.evaluate(self.as_uint8, ref.mul, *operands, y, self.finish, self.numerics)


@dataclass(frozen=True)
class Affine(Op):
    """Operands: (x, weight, bias). Options: (activation, clamp)."""

    x: Operand
    weight: Operand | None
    bias: Operand | None
    finish: Finish

    name = "affine"
    in_place = (0,)

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        x, y = checks.quantized("x", operands[0], checks.INTEGERS), checks.result(y)
        if len(x.shape) < 2 and operands[1:] != [None, None]:
            raise ValueError(f"x must have shape (N, C, ...), got {x.shape}")
        weight, bias = (
            value and checks.vector(name, value, x.shape[1], checks.FLOATS)
            for name, value in zip(("weight", "bias"), operands[1:])
        )
        return cls(x.shape, y.dtype, y, x, weight, bias, checks.finish(options[0], options[1], y.dtype))

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.affine(operands[0], operands[1], operands[2], y, self.finish)


@dataclass(frozen=True)
class Lookup(Op):
    """Operands: (x, table)."""

    x: Operand
    table: Operand

    name = "lookup"
    in_place = (0,)

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        x, table = checks.quantized("x", operands[0]), checks.quantized("table", operands[1])
        if table.shape != (256,):
            raise ValueError(f"table must have shape (256,), got {table.shape}")
        for name, operand in (("x", x), ("table", table)):
            if operand.params.axis is not None:
                raise ValueError(f"{name} has per-channel parameters, but one table serves all channels")
        return cls(x.shape, table.dtype, None, x, table)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.lookup(operands[0], operands[1].data)


def _repeats_innermost(shape: tuple[int, ...], result: tuple[int, ...], channels_last: bool) -> bool:
    """Whether ONNX Runtime's inner loop sees this operand as one value, which it then takes second."""
    shape = (1,) * (len(result) - len(shape)) + shape
    order = [0, *range(2, len(result)), 1] if channels_last and len(result) > 2 else range(len(result))
    return next((shape[dim] == 1 for dim in reversed(order) if result[dim] != 1), True)
