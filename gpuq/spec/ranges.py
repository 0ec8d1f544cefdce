"""The one op behind `gpuq.ranges`: a pointwise formula of data and bounds."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuq.ref.ranges import FORMULAS
from gpuq.ref.values import Array
from gpuq.spec import checks
from gpuq.spec.op import Op
from gpuq.spec.operand import Operand, Params, dense_strides


@dataclass(frozen=True)
class RangeFormula(Op):
    """Options: (formula, arguments, dtype). Each None among the arguments stands for the next operand."""

    formula: str
    arguments: tuple[Operand | float, ...]

    name = "range_formula"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        formula, numbers, dtype = options
        names = ["x", "y"] if formula == "tf_add" else []
        names += [f"bound {i}" for i in range(len(operands))]
        shape = checks.broadcast(**dict(zip(names, operands)))
        tensors = iter(operands)
        arguments = tuple(
            next(tensors) if number is None else float(np.float32(number)) for number in numbers
        )
        return cls(shape, dtype, None, checks.one_of("formula", formula, FORMULAS), arguments)

    def reference(self, operands: list[Any], y: Any) -> Array:
        tensors = (v.astype(np.float32, copy=False) if v.dtype.kind == "f" else v for v in operands)
        arguments = [
            next(tensors) if isinstance(v, Operand) else np.full_like(operands[0], v, np.float32, shape=())
            for v in self.arguments
        ]
        return FORMULAS[self.formula](*arguments)

    @property
    def strides(self) -> tuple[int, ...]:
        """The data's own layout, since TensorFlow's images have their channels last in shape too."""
        layouts = [x.strides for x in self.operands if x.shape == self.shape]
        return super().strides if super().strides in layouts else dense_strides(self.shape, False)
