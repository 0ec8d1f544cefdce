"""Kernel launches, as data.

A kernel's arguments are written as:

- an `Operand`, for a pointer into a tensor of the call, or a `torch.Tensor` that the plan keeps;
- a float or an int, passed at run time, so that no value of it causes a compile;
- `Multiple(n)`, an int whose divisibility the compiler may use, or `Const(value)` or None, compiled in;
- a `Descriptor`, for TMA, or `Counters`;
- a tuple or a named tuple of these.

Parameters annotated `tl.constexpr` take any hashable value as it is.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any

import torch
import triton.language as tl

from gpuq.core.operand import VECTOR, Operand

# The margin covers the masked lanes of the last tile.
MOST_INT32_INDICES = 2**31 - 2**24
TRITON_TYPES = {
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.int32: tl.int32,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}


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
    layout: str = ""  # in shared memory, as Gluon writes it. Plain Triton chooses its own


@dataclass(frozen=True)
class Counters:
    """A pointer to int32 zeros that no other stream uses. The kernel must leave them at zero."""

    count: int


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Any
    grid: tuple[int, int, int]
    args: tuple[Any, ...]  # in the kernel's order
    warps: int
    stages: int
    asserts: bool = False  # whether device-side assertions are compiled in
    multiplies: int = 0  # issued to the tensor cores, wasted ones included
    repeats: bool = False  # on one processor, each of its loops over tiles would run again

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @cached_property
    def parameters(self) -> list[Any]:
        """The arguments that are passed at run time, flattened."""
        return [*_parameters(self.args)]

    @property
    def pointers(self) -> list[Operand | torch.Tensor]:
        bases = (arg.base if isinstance(arg, Descriptor) else arg for arg in self.parameters)
        return [base for base in bases if isinstance(base, (Operand, torch.Tensor))]

    @property
    def counters(self) -> int:
        return max((arg.count for arg in self.parameters if isinstance(arg, Counters)), default=0)

    @property
    def operands(self) -> list[Operand]:
        return [pointer for pointer in self.pointers if isinstance(pointer, Operand)]

    def with_operands(self, change: Callable[[Operand], Any]) -> "Launch":
        def visit(arg: Any) -> Any:
            match arg:
                case Operand():
                    return change(arg)
                case Descriptor():
                    return replace(arg, base=visit(arg.base))
                case tuple():
                    return tuple_like(arg, map(visit, arg))
            return arg

        return replace(self, args=visit(self.args))


def tuple_like(original: Sequence[Any], items: Iterable[Any]) -> tuple[Any, ...]:
    """A named tuple keeps its names."""
    return getattr(original, "_make", tuple)(items)


def _parameters(args: tuple[Any, ...]) -> Iterator[Any]:
    for arg in args:
        if isinstance(arg, tuple):
            yield from _parameters(arg)
        elif not isinstance(arg, (Const, type(None))):
            yield arg


def launch(
    kernel: Any,
    grid: Sequence[int],
    *,
    warps: int = 4,
    stages: int = 1,
    asserts: bool = False,
    multiplies: int = 0,
    repeats: bool = False,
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
    return Launch(kernel, (x, y, z), tuple(ordered), warps, stages, asserts, multiplies, repeats)


def stride(value: int) -> Const | Multiple:
    """A stride as kernels want it: broadcast and unit strides compiled in, the others by divisibility."""
    return Const(value) if value in (0, 1) else Multiple(value)


def index_type(*operands: Operand | None) -> tl.dtype:
    """int64 only if an offset may pass int32."""
    wide = any(max(o.span, o.numel) >= MOST_INT32_INDICES for o in operands if isinstance(o, Operand))
    return tl.int64 if wide else tl.int32


def varies(parameter: Any) -> bool:
    """Whether a scale or zero point is per channel."""
    return isinstance(parameter, Operand) and bool(parameter.shape)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least one that is not below `n`."""
    return 1 << max(n - 1, 0).bit_length()
