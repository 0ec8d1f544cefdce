"""A multiply in the launch of the add that alone reads it, as where an SE-ResNet's block ends."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Self

import torch

from gpuq.core.op import Op, Pointwise
from gpuq.core.operand import Operand, Params
from gpuq.kernels import formulas
from gpuq.ops.binary import Add, Mul
from gpuq.ops.shared.elementwise import add_elementwise
from gpuq.quant import unchecked
from gpuq.ref.values import Array
from gpuq.runtime.call import Call
from gpuq.runtime.launches import TRITON_TYPES
from gpuq.runtime.plan import Builder
from gpuq.runtime.trace import KernelStep, Step, Trace


@dataclass(frozen=True)
class MulAdd(Pointwise, internal=True):
    """Operands: the two factors, the add's other term, and an empty one with the product's parameters."""

    forms: tuple[Operand, ...]
    mul: Mul
    add: Add
    place: int  # of the product, among the operands of the add's call

    name = "mul_add"
    in_place = (0, 1, 2)
    input_count = 3

    class Options(NamedTuple):
        mul: Any
        add: Any
        place: int

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        *factors, other, empty = operands
        mul = Mul.check(factors, empty.params, options.mul)
        product = replace(empty, shape=mul.shape, strides=mul.strides)
        add = Add.check([other, product] if options.place else [product, other], y, options.add)
        return cls(add.shape, add.dtype, y, tuple(operands), mul, add, options.place)

    def reference(self, operands: list[Any], y: Any) -> Array:
        *factors, other, empty = operands
        product = empty._replace(data=self.mul.reference(factors, empty.params))
        return self.add.reference([other, product] if self.place else [product, other], y)

    def plan(self, out: Operand, builder: Builder) -> None:
        mul, add, terms = self.mul, self.add, self.add.values
        at = 3 * (self.place ^ add.swapped)  # each term is three values
        product = mul.formula_options._replace(dtype=TRITON_TYPES[mul.dtype])
        options = formulas.MulAdd(product, add.formula_options, (mul.as_uint8, add.as_uint8), at)
        add_elementwise(builder, formulas.mul_add, options, out, [*mul.values, *terms[:at], *terms[at + 1 :]])


def multiply_in_adds(trace: Trace, device: torch.device) -> None:
    """It saves a launch and bytes at any size, so no cost model is asked."""
    replacements: dict[Step, list[Step]] = {}
    for first, step, place in trace.handovers():
        mul, add = first.call, step.call
        if step in replacements or not _can_join(mul.spec, add.spec):
            continue
        qparams = add.operands[place].qparams
        if qparams == mul.qparams:
            empty = unchecked(torch.empty([0] * mul.out.dim(), dtype=qparams.dtype, device=device), qparams)
            options = MulAdd.Options(mul.options, add.options, place)
            operands = (*mul.operands, add.operands[1 - place], empty)
            call = Call(MulAdd, operands, add.qparams, options, add.out)
            replacements |= {first: [], step: [KernelStep((*first.names, *step.names), call)]}
    trace.substitute(replacements)


def _can_join(mul: Op, add: Op) -> bool:
    if not (isinstance(mul, Mul) and isinstance(add, Add) and mul.shape == add.shape):
        return False
    # The factors stay live until the add, and two whole ones would take twice the product's memory.
    is_gate = min(mul.a.numel, mul.b.numel) < prod(mul.shape)
    # The other numerics have more constants for each channel, and those of two would spill.
    params = (mul.a.params, mul.b.params, mul.y, add.a.params, add.b.params, add.y)
    spills = {mul.numerics, add.numerics} != {"onnx"} and any(each.axis is not None for each in params)
    return is_gate and not spills
