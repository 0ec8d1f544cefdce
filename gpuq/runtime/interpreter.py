"""Runs launches on CPU tensors, in Triton's interpreter."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from gpuq.core.operand import Operand
from gpuq.runtime.backend import Backend
from gpuq.runtime.launches import Const, Counters, Descriptor, Launch, Multiple, tuple_like

# The interpreter patches Triton's language for the length of a launch, so threads take turns.
_TURN = threading.Lock()


class Interpreter(Backend):
    def runner(self, launches: list[Launch], ready: Sequence[Any] = ()) -> "Runner":
        return Runner(launches)

    def runs_now(self) -> bool:
        return True


class Runner:
    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches

    def __call__(self, slots: Sequence[Any]) -> None:
        for step in self.launches:
            args = [arg.value if isinstance(arg, Const) else _argument(arg, slots) for arg in step.args]
            with _TURN, _adjusted(), np.errstate(all="ignore"):
                step.kernel[step.grid](*args)


@contextmanager
def _adjusted() -> Iterator[None]:
    """Spare the interpreter two chores that take most of its time, and mend one slip.

    It patches the language again for each helper call, and repeats each integer operation in 64 bits for
    an overflow check that is off. It gives a comparison of scalars its operands' type when broadcasting it.
    """
    builder, patch_lang, seen = interpreter.interpreter_builder, interpreter._patch_lang, set()
    splat = builder.create_splat

    def once_per_module(function: Any) -> Any:
        if function.__module__ not in seen:
            seen.add(function.__module__)
            return patch_lang(function)

    def splat_keeping_booleans(shape: Any, value: Any) -> Any:
        return splat(
            shape, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
        )

    with (
        patch.object(interpreter, "_patch_lang", once_per_module),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.object(builder, "create_splat", splat_keeping_booleans),
    ):
        yield


def _argument(arg: Any, slots: Sequence[Any]) -> Any:
    match arg:
        case Operand():
            return arg.within(slots)
        case Descriptor():
            return TensorDescriptor(_argument(arg.base, slots), [*arg.shape], [*arg.strides], [*arg.block])
        case Counters():
            return torch.zeros(arg.count, dtype=torch.int32, device="cpu")
        case Const(value=None):
            return None
        case Const(value=value):
            return tl.constexpr(value)
        case Multiple(value=value):
            return value
        case float():  # the interpreter would leave it a Python float, and compute with it in float64
            return tl.tensor(interpreter.TensorHandle(np.array([arg], np.float32), tl.float32), tl.float32)
        case tuple():
            return tuple_like(arg, (_argument(item, slots) for item in arg))
    return arg.detach() if isinstance(arg, torch.Tensor) else arg
