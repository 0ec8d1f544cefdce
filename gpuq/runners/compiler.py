"""Compiles launches for an architecture. It needs no GPU.

The signature is built here and not by Triton's launcher, which would compile again for an integer that
happens to be 1 or a multiple of 16.
"""

import re
import subprocess
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from math import gcd
from os import sched_getaffinity
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from gpuq.plans.steps import Const, Descriptor, Launch, Multiple
from gpuq.spec.operand import VECTOR, Operand

Result = TypeVar("Result")

_TYPE_NAMES = {
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_compiled: dict[Hashable, CompiledKernel] = {}


class _Source(ASTSource):
    """Threads take turns at Triton's front end: in some releases of Python, `ast.parse` races."""

    _turn = threading.RLock()

    def hash(self) -> str:
        with self._turn:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            return super().make_ir(*args, **kwargs)


def variant(step: Launch) -> Hashable:
    """Launches with equal variants share their machine code."""
    types, constants, divisors = _signature(step)
    return (
        step.kernel,
        types,
        tuple(constants.items()),
        tuple(divisors.items()),
        step.warps,
        step.stages,
        step.asserts,
    )


def compile_launch(step: Launch, capability: int, device: int | None = None) -> CompiledKernel:
    """A compiled kernel binds to the first device that runs it, so each `device` gets its own."""
    key = (variant(step), capability, device)
    if key not in _compiled:
        types, constants, divisors = _signature(step)
        attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
        constants = {path: _with_constexpr_fields(value) for path, value in constants.items()}
        source = _Source(step.kernel, dict(zip(step.kernel.arg_names, types)), constants, attributes)
        options = {
            "num_warps": step.warps,
            "num_stages": step.stages,
            "enable_fp_fusion": False,  # a fused multiply-add rounds once where the formulas round twice
            "debug": step.asserts,
            "sanitize_overflow": False,
        }
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target, options)
        if not step.asserts and resources(compiled)["STACK"]:
            # ptxas spills a few registers to fit one more block, unless it is told how many it may use.
            compiled = triton.compile(source, target, options | {"maxnreg": min(2048 // step.warps, 255)})
        _compiled[key] = compiled
    return _compiled[key]


def resources(compiled: CompiledKernel) -> dict[str, int]:
    """Each thread's registers ("REG") and bytes of stack ("STACK"), among others."""
    return {
        name: int(n)
        for name, n in re.findall(r"(\w+):(\d+)", disassembled(compiled, "cuobjdump", "-res-usage"))
    }


def disassembled(compiled: CompiledKernel, tool: str, *flags: str) -> str:
    """What one of the CUDA tools in Triton's wheel prints for the machine code."""
    command = [
        getattr(triton.knobs.nvidia, tool).path,
        *flags,
        compiled.metadata_group[f"{compiled.name}.cubin"],
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def compile_all(steps: Iterable[Launch], capability: int, device: int | None = None) -> None:
    for_each_variant(steps, lambda step: compile_launch(step, capability, device))


def for_each_variant(steps: Iterable[Launch], work: Callable[[Launch], Result]) -> dict[Hashable, Result]:
    """`work` for one launch of each variant, on all cores. Triton and `ptxas` run outside Python's lock."""
    distinct = {variant(step): step for step in steps}
    with ThreadPoolExecutor(len(sched_getaffinity(0))) as pool:
        return dict(zip(distinct, pool.map(work, distinct.values())))


def _with_constexpr_fields(value: Any) -> Any:
    """Triton 3.6 reads a record's fields as plain Python values, which `tl.static_range` refuses."""
    return value._make(map(tl.constexpr, value)) if hasattr(value, "_make") else value


def _signature(
    step: Launch,
) -> tuple[tuple[Any, ...], dict[tuple[int, ...], Any], dict[tuple[int, ...], int]]:
    """The arguments' types, and by path their compiled-in values and known divisors."""
    constants: dict[tuple[int, ...], Any] = {}
    divisors: dict[tuple[int, ...], int] = {}

    def visit(arg: Any, path: tuple[int, ...]) -> Any:
        match arg:
            case Const() | None:
                constants[path] = arg and arg.value
                return "constexpr"
            case tuple():
                return tuple(visit(item, (*path, i)) for i, item in enumerate(arg))
            case Operand() | torch.Tensor():
                divisors[path] = arg.alignment if isinstance(arg, Operand) else gcd(arg.data_ptr(), VECTOR)
                return "*" + _TYPE_NAMES[arg.dtype]
            case Descriptor():
                return f"tensordesc<{_TYPE_NAMES[arg.base.dtype]}{list(arg.block)}>"
            case Multiple():
                divisors[path] = arg.of
                return visit(arg.value, path)
            case float():
                return "fp32"
        return "i32" if -(2**31) <= arg < 2**31 else "i64"

    return visit(step.args, ()), constants, divisors
