"""Quantize, dequantize, requantize and concatenate."""

from dataclasses import dataclass
from typing import Any, Self

from gpuq.ref import convert as ref
from gpuq.ref.arithmetic import ROUNDINGS
from gpuq.ref.values import Array
from gpuq.spec import checks
from gpuq.spec.op import Op
from gpuq.spec.operand import Operand, Params


@dataclass(frozen=True)
class Quantize(Op):
    """Options: (rounding, numerics)."""

    x: Operand
    rounding: str
    numerics: str

    name = "quantize"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        x, y = checks.plain("t", operands[0], checks.FLOATS), checks.result(y, checks.INTEGERS)
        rounding, numerics = options[0], checks.numerics(options[1])
        if rounding is None:
            rounding = "half_away" if numerics == "tflite" else "half_even"
        return cls(x.shape, y.dtype, y, x, checks.one_of("rounding", rounding, ROUNDINGS), numerics)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.quantize(operands[0], y, self.rounding, self.numerics)


@dataclass(frozen=True)
class Dequantize(Op):
    """Options: (dtype,)."""

    x: Operand

    name = "dequantize"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        x = checks.quantized("x", operands[0], checks.INTEGERS)
        checks.one_dtype("dtype", options[0], checks.FLOATS)
        return cls(x.shape, options[0], None, x)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.dequantize(operands[0])


@dataclass(frozen=True)
class Requantize(Op):
    """Options: (numerics,)."""

    x: Operand
    numerics: str

    name = "requantize"
    in_place = (0,)

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        x, y = checks.quantized("x", operands[0], checks.INTEGERS), checks.result(y, checks.INTEGERS)
        return cls(x.shape, y.dtype, y, x, checks.numerics(options[0]))

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.requantize(operands[0], y, self.numerics)


@dataclass(frozen=True)
class Cat(Op):
    """Options: (dim, numerics)."""

    inputs: tuple[Operand, ...]
    dim: int
    numerics: str

    name = "cat"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        if not operands:
            raise ValueError("tensors must hold at least one QTensor, got none")
        inputs = tuple(checks.quantized(f"tensors[{i}]", x) for i, x in enumerate(operands))
        first, y = inputs[0].shape, checks.result(y)
        dim = checks.dimension("dim", options[0], len(first))
        for i, x in enumerate(inputs):
            if len(x.shape) != len(first) or (x.shape[:dim], x.shape[dim + 1 :]) != (
                first[:dim],
                first[dim + 1 :],
            ):
                raise ValueError(
                    f"tensors[{i}] has shape {x.shape} and tensors[0] has {first}: only dim {dim} may differ"
                )
        shape = (*first[:dim], sum(x.shape[dim] for x in inputs), *first[dim + 1 :])
        return cls(shape, y.dtype, y, inputs, dim, checks.numerics(options[1]))

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.cat(operands, y, self.dim, self.numerics)
