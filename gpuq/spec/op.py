"""What every op's record has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from math import prod
from typing import Any, ClassVar, Self

import torch

from gpuq.ref.values import Array
from gpuq.spec.operand import Operand, Params, dense_strides

# Every op, by name. Defining a subclass of Op with a name adds it.
OPS: dict[str, type["Op"]] = {}


@dataclass(frozen=True)
class Op(ABC):
    """A validated call. `shape` and `dtype` are the result's, and `y` its parameters, if it has any."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    y: Any

    name: ClassVar[str]
    # The operands, by position, that are read only where the result is written: `out` may be one of them.
    in_place: ClassVar[tuple[int, ...]] = ()

    # The result has as many dimensions as the largest of this many leading operands.
    ranked_operands: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPS[cls.name] = cls

    @classmethod
    @abstractmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        """Validate a call as the user wrote it. Raises ValueError or TypeError."""

    @abstractmethod
    def reference(self, operands: list[Any], y: Any) -> Array:
        """The result by `gpuq.ref`, given the operands and `y` in that package's types."""

    @property
    def strides(self) -> tuple[int, ...]:
        """The layout of a new result: channels-last for images and volumes."""
        return dense_strides(self.shape, len(self.shape) in (4, 5))

    @property
    def operations(self) -> int:
        """Multiplies plus adds, for the ops whose arithmetic can bound their speed."""
        return 0

    @property
    def operands(self) -> list[Operand]:
        values = [getattr(self, field.name) for field in fields(self)]
        nested = [item for value in values for item in (value if isinstance(value, tuple) else (value,))]
        return [value for value in nested if isinstance(value, Operand)]

    @property
    def bytes(self) -> int:
        """The least traffic: each operand read once, and the result written once."""
        return sum(operand.nbytes for operand in self.operands) + prod(self.shape) * self.dtype.itemsize
