"""Compiles launches for an architecture. It needs no GPU.

The signature is built here and not by Triton's launcher, which would compile again for an integer that
happens to be 1 or a multiple of 16.
"""

import re
import subprocess
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import gcd
from os import devnull, sched_getaffinity
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.compiler import ASTSource, CompiledKernel
from triton.errors import TritonError
from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction

from gpuq.core.operand import VECTOR, Operand
from gpuq.runtime.launches import Const, Counters, Descriptor, Launch, Multiple, tuple_like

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
_variants: WeakKeyDictionary[Launch, Hashable] = WeakKeyDictionary()


class CompilerPassError(TritonError, RuntimeError):
    """A pass of Triton's failed on one kernel. Triton's plain RuntimeError may also mean a missing gcc."""


class _Source(ASTSource):
    """Threads take turns at Triton's front end: in some releases of Python, `ast.parse` races."""

    _turn = threading.RLock()

    def hash(self) -> str:
        with self._turn:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            return super().make_ir(*args, **kwargs)


class _GluonSource(_Source, GluonASTSource):
    pass


def variant(step: Launch) -> Hashable:
    """Launches with equal variants share their machine code."""
    if step not in _variants:
        types, constants, divisors = _signature(step)
        arguments = types, tuple(constants.items()), tuple(divisors.items())
        _variants[step] = (step.kernel, *arguments, step.warps, step.stages, step.asserts)
    return _variants[step]


def check_supported(capability: int) -> None:
    """Triton's own failure is an abort in LLVM, or pages of PTX."""
    if f"sm_{capability}" not in _ptxas_help(capability):
        raise ValueError(
            f"Triton {triton.__version__} cannot compile for sm{capability}: its ptxas, "
            f"{ptxas_version(capability)}, does not know that architecture. Upgrade Triton (sm110 needs 3.8)."
        )


def ptxas_version(capability: int) -> str:
    return get_ptxas(capability).version


@cache
def _ptxas_help(capability: int) -> str:
    return subprocess.run([get_ptxas(capability).path, "--help"], capture_output=True, text=True).stdout


def parameter_types(step: Launch) -> list[str]:
    """Of the compiled kernel's parameters. A tensor map is followed by its shape and its strides."""
    types = []
    for arg in step.parameters:
        if isinstance(arg, Descriptor):
            types += ["nvTmaDesc", *["i32"] * len(arg.shape), *["i64"] * len(arg.shape)]
        else:
            # All pointers are alike, so that kernels share the launchers that Triton 3.6 has to build.
            types.append("*i8" if (kind := _type(arg)).startswith("*") else kind)
    return types


def compile_launch(step: Launch, capability: int) -> CompiledKernel:
    key = (variant(step), capability)
    if key not in _compiled:
        check_supported(capability)
        types, constants, divisors = _signature(step)
        attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
        constants = {path: _with_constexpr_fields(value) for path, value in constants.items()}
        is_gluon = isinstance(step.kernel, GluonJITFunction)
        source = (_GluonSource if is_gluon else _Source)(
            step.kernel, dict(zip(step.kernel.arg_names, types)), constants, attributes
        )
        options = {
            "num_warps": step.warps,
            "num_stages": step.stages,
            "enable_fp_fusion": False,  # a fused multiply-add rounds once where the formulas round twice
            "debug": step.asserts,
            "sanitize_overflow": False,
        }
        target = GPUTarget("cuda", capability, 32)
        compiled = _compile(source, target, options)
        if not step.asserts and resources(compiled)["STACK"]:
            # ptxas spills a few registers to fit one more block, unless it is told how many it may use.
            # Where the kernel itself tells it, it fills them all with early loads, and may overshoot.
            retry = (
                {"ptx_options": "--register-usage-level=2"}
                if is_gluon
                else {"maxnreg": min(2048 // step.warps, 255)}
            )
            compiled = _compile(source, target, options | retry)
        _compiled[key] = compiled
    return _compiled[key]


def _compile(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> CompiledKernel:
    try:
        return triton.compile(source, target, options)
    except RuntimeError as error:
        raise CompilerPassError(
            f"Triton cannot compile {source.name} for sm{target.arch}: {error}"
        ) from error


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


def ptxas_notes(compiled: CompiledKernel, capability: int) -> str:
    """What `ptxas` says as it assembles the kernel again. Triton does not keep that."""
    command = [get_ptxas(capability).path, "-v", f"--gpu-name={sm_arch_from_capability(capability)}"]
    command += [compiled.metadata_group[f"{compiled.name}.ptx"], "-o", devnull]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def for_each_variant(steps: Iterable[Launch], work: Callable[[Launch], Result]) -> dict[Hashable, Result]:
    """`work` for one launch of each variant, on all cores. Triton and `ptxas` run outside Python's lock."""
    distinct = {variant(step): step for step in steps}
    if len(distinct) < 2:
        return {key: work(step) for key, step in distinct.items()}
    with ThreadPoolExecutor(len(sched_getaffinity(0))) as pool:
        return dict(zip(distinct, pool.map(work, distinct.values())))


def _with_constexpr_fields(value: Any) -> Any:
    """Triton 3.6 reads a record's fields as plain Python values, which `tl.static_range` refuses."""
    if not hasattr(value, "_make"):
        return value
    return value._make(tl.constexpr(_with_constexpr_fields(field)) for field in value)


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
                return tuple_like(arg, (visit(item, (*path, i)) for i, item in enumerate(arg)))
            case Operand():
                divisors[path] = arg.alignment
            case torch.Tensor():
                divisors[path] = gcd(arg.data_ptr(), VECTOR)
            case Multiple():
                divisors[path] = arg.of
        return _type(arg)

    return visit(step.args, ()), constants, divisors


def _type(arg: Any) -> str:
    match arg:
        case Operand() | torch.Tensor():
            return "*" + _TYPE_NAMES[arg.dtype]
        case Counters():
            return "*i32"
        case Descriptor():
            layout = arg.layout and f",{arg.layout}"
            return f"tensordesc<{_TYPE_NAMES[arg.base.dtype]}{list(arg.block)}{layout}>"
        case Multiple():
            return _type(arg.value)
        case float():
            return "fp32"
    return "i32" if -(2**31) <= arg < 2**31 else "i64"
