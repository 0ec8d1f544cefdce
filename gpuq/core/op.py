"""What every op tells the launcher. A subclass with a `name` is also `torch.ops.gpuq.<name>`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from math import ceil, lcm, prod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import torch

from gpuq.core.config import Config
from gpuq.core.operand import Operand, Params, dense_strides
from gpuq.ref.values import Array

if TYPE_CHECKING:
    from gpuq.gpus import Gpu
    from gpuq.runtime.plan import Builder

OPS: dict[str, type["Op"]] = {}
# Each is called with every op that is defined. `gpuq.traced` registers the ops with torch so.
DEFINITION_HOOKS: list[Callable[[type["Op"]], None]] = []


class Resizable(NamedTuple):
    """An axis of the inputs that may take another length. The check at first use makes a call small so.

    If it is `periodic`, moving the inputs by `inputs` places moves the result by `outputs`, except within
    `reach` such moves of either end.
    """

    inputs: int = 1
    outputs: int = 1
    reach: int = 0
    periodic: bool = True

    def then(self, other: "Resizable") -> "Resizable":
        """Of this op followed by another."""
        common = lcm(self.outputs, other.inputs)
        first, second = common // self.outputs, common // other.inputs
        reach = ceil(self.reach / first) + ceil(other.reach / second)
        return Resizable(first * self.inputs, second * other.outputs, reach, self.periodic and other.periodic)


class Tunable(Protocol):
    """A part of a call that can run in several configurations."""

    @property
    def key(self) -> str:
        """Its name in tuning tables."""

    def objection(self, config: Config, gpu: "Gpu") -> str | None:
        """Why `config` cannot run it, or None if it can."""

    def ranked(self, gpu: "Gpu") -> Sequence[Config]:
        """The candidates, the most promising first."""

    def seconds(self, config: Config, gpu: "Gpu") -> float:
        """The cost model's estimate."""


@dataclass(frozen=True)
class Op(ABC):
    """A validated call. `shape` and `dtype` are the result's, and `y` its parameters, if it has any.

    A subclass defines `check`, `reference` and `plan`. The defaults of the rest are safe for any op.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    y: Any

    name: ClassVar[str]
    # The operands, by position, that are read only where the result is written: `out` may be one of them.
    in_place: ClassVar[tuple[int, ...]] = ()
    # How many leading operands have the result's axes, aligned from the right. None means all of them.
    input_count: ClassVar[int | None] = 1

    def __init_subclass__(cls, internal: bool = False) -> None:
        if "name" in vars(cls) and not internal:
            OPS[cls.name] = cls
            for hook in DEFINITION_HOOKS:
                hook(cls)

    class Options(NamedTuple):
        """Exported programs store options by position, so a new one goes last, with a default."""

    @classmethod
    @abstractmethod
    def check(cls, operands: list[Any], y: Params | None, options: Any) -> Self:
        """Validate a call from its shapes and types. Raises ValueError or TypeError."""

    @abstractmethod
    def reference(self, operands: list[Any], y: Any) -> Array:
        """The result by `gpuq.ref`, given the operands and `y` in that package's types."""

    @abstractmethod
    def plan(self, out: Operand, builder: "Builder") -> None:
        """Add the launches that fill `out`, which is not empty."""

    def check_values(self, operands: tuple[Any, ...]) -> None:  # noqa: B027
        """Validate the values in the call's own tensors that the host can see."""

    def tunables(self) -> Sequence[Tunable]:
        """`builder.configs` will hold a configuration for each."""
        return ()

    def copies(self) -> set[int]:
        """For a concatenation along axis 1: the operands whose bits it keeps, which need no copy."""
        return set()

    def resizable(self) -> dict[int, Resizable]:
        """The axes that the check at first use may shorten, by their number in the result."""
        return {}

    def followers(self) -> dict[int, tuple[int, ...]]:
        """The operands that are resized with the result, such as a residual, by their position.

        Each is larger than the result by these factors along each axis.
        """
        return {}

    def written(self) -> tuple[int, ...]:
        """The operands that take further results. `reference` then gives a tuple: those, and the result."""
        return ()

    def overwritable(self) -> tuple[int, ...]:
        """The operands whose memory a model may reuse for the result."""
        return self.in_place

    def options_for(self, options: Any, shape: tuple[int, ...]) -> Any:
        """The options of the same call, resized so that its first operand has this shape."""
        return options

    def example(self, operand: Operand, given: torch.Tensor) -> torch.Tensor | None:
        """Valid values for a plain operand in a call on made-up data, or None if any will do."""
        return None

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


class Pointwise(Op):
    """An op whose result at each position depends on its inputs at that position alone."""

    def resizable(self) -> dict[int, Resizable]:
        return dict.fromkeys(range(len(self.shape)), Resizable())
