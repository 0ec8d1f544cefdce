"""Runs a plan's kernels on CPU tensors, in Triton's interpreter."""

import threading
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from gpuq.plans.steps import Const, Descriptor, Launch, Multiple
from gpuq.spec.operand import Operand

# The interpreter patches Triton's language for the length of a launch, so threads take turns.
_TURN = threading.Lock()


class Runner:
    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches

    def __call__(self, slots: list[Any]) -> None:
        for step in self.launches:
            args = [arg.value if isinstance(arg, Const) else _argument(arg, slots) for arg in step.args]
            with _TURN, np.errstate(all="ignore"):
                step.kernel[step.grid](*args)


def _argument(arg: Any, slots: list[Any]) -> Any:
    match arg:
        case Operand(slot=slot, offset=offset):
            tensor = slots[slot].detach()
            return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset) if offset else tensor
        case Descriptor():
            return TensorDescriptor(_argument(arg.base, slots), [*arg.shape], [*arg.strides], [*arg.block])
        case Const(value=None):
            return None
        case Const(value=value):
            return tl.constexpr(value)
        case Multiple(value=value):
            return value
        case float():  # the interpreter would leave it a Python float, and compute with it in float64
            return tl.tensor(TensorHandle(np.array([arg], np.float32), tl.float32), tl.float32)
        case tuple():
            return tuple(_argument(item, slots) for item in arg)
    return arg.detach() if isinstance(arg, torch.Tensor) else arg
