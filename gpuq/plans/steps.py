"""A plan's launches, as data, and the builder that planners add them to.

A kernel's arguments are written as:

- an `Operand`, for a pointer into a tensor of the call, or a `torch.Tensor` that the plan keeps;
- a float or an int, passed at run time, so that no value of it causes a compile;
- `Multiple(n)`, an int whose divisibility the compiler may use, or `Const(value)` or None, compiled in;
- a `Descriptor`, for TMA;
- a tuple of these. Pointers may sit in a tuple, but no deeper.

Parameters annotated `tl.constexpr` take any hashable value as it is.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import gcd
from typing import Any

import torch
import triton.language as tl

from gpuq.gpus import Gpu
from gpuq.packing import PackedWeight
from gpuq.plans.config import Config
from gpuq.spec.op import Op
from gpuq.spec.operand import VECTOR, Operand, dense_strides


@dataclass(frozen=True)
class Const:
    value: Any


@dataclass(frozen=True)
class Multiple:
    value: int

    @property
    def of(self) -> int:
        return gcd(self.value, VECTOR)


@dataclass(frozen=True)
class Descriptor:
    base: Operand | torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Any
    grid: tuple[int, int, int]
    args: tuple[Any, ...]  # in the kernel's order
    warps: int
    stages: int
    asserts: bool = False  # whether device-side assertions are compiled in
    multiplies: int = 0  # issued to the tensor cores, wasted ones included

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__


@dataclass
class Builder:
    """`keep(key, make)` gives a tensor that `make` derives from the packed weight, once for all plans."""

    gpu: Gpu
    first_scratch_slot: int
    packed: PackedWeight
    keep: Callable[[Hashable, Callable[[], torch.Tensor]], torch.Tensor]
    run_now: Callable[[Launch], None]
    config: Config | None  # the caller's, if any, and afterwards the one that the planner used
    launches: list[Launch] = field(default_factory=list)
    scratches: list[Operand] = field(default_factory=list)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Operand:
        """An uninitialized tensor that lives for one call."""
        slot = self.first_scratch_slot + len(self.scratches)
        self.scratches.append(Operand(slot, tuple(shape), dense_strides(shape, channels_last), dtype))
        return self.scratches[-1]

    def add(self, step: Launch) -> None:
        if all(step.grid):
            self.launches.append(step)


PLANNERS: dict[type[Op], Callable[[Any, Operand, Builder], None]] = {}


def planner(*ops: type[Op]) -> Callable[[Any], Any]:
    """Register `function(spec, out, builder)`, which adds the launches that fill a non-empty `out`."""

    def register(function: Any) -> Any:
        PLANNERS.update(dict.fromkeys(ops, function))
        return function

    return register


def launch(
    kernel: Any,
    grid: Sequence[int],
    *,
    warps: int = 4,
    stages: int = 1,
    asserts: bool = False,
    multiplies: int = 0,
    **args: Any,
) -> Launch:
    x, y, z = (*grid, 1, 1)[:3]
    if x >= 2**31 or max(y, z) >= 2**16:
        raise ValueError(f"the tensors are too large: a grid of {(x, y, z)} blocks is past CUDA's limit")
    annotations = kernel.fn.__annotations__
    ordered = [
        Const(args[name]) if "constexpr" in str(annotations[name]) else args[name]
        for name in kernel.arg_names
    ]
    return Launch(kernel, (x, y, z), tuple(ordered), warps, stages, asserts, multiplies)


def stride(value: int) -> Const | Multiple:
    """A stride as kernels want it: broadcast and unit strides compiled in, the others by divisibility."""
    return Const(value) if value in (0, 1) else Multiple(value)


def index_type(*operands: Operand | None) -> tl.dtype:
    """int64 only if an offset may pass int32. The margin covers the masked lanes of the last tile."""
    wide = any(max(o.span, o.numel) >= 2**31 - 2**24 for o in operands if isinstance(o, Operand))
    return tl.int64 if wide else tl.int32


def varies(parameter: Any) -> bool:
    """Whether a scale or zero point is per channel."""
    return isinstance(parameter, Operand) and bool(parameter.shape)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least one that is not below `n`."""
    return 1 << max(n - 1, 0).bit_length()
