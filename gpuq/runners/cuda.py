"""Runs a plan's kernels on a GPU, with as little work per call as Python allows."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from gpuq.plans.steps import Const, Descriptor, Launch, Multiple
from gpuq.runners.compiler import compile_all, compile_launch
from gpuq.spec.operand import Operand


def current_stream(device: int) -> int:
    # The call that Triton's own launcher makes. The public one builds a Stream, which takes microseconds.
    return torch._C._cuda_getCurrentRawStream(device)


class Runner:
    """`ready` holds the events after which the tensors that the plan keeps may be read."""

    def __init__(self, launches: list[Launch], device: int, capability: int, ready: list[Any]) -> None:
        if len(launches) > 1:
            compile_all(launches, capability, device)
        with torch.cuda.device(device):
            self.kernels = [(compile_launch(s, capability, device)[s.grid], _Arguments(s)) for s in launches]
        self.launches = launches  # they own the tensors whose addresses are among the arguments
        self.device = device
        self.ready = ready
        self.last_stream: int | None = None

    def __call__(self, slots: list[Any]) -> None:
        if torch._C._cuda_getDevice() != self.device:
            with torch.cuda.device(self.device):
                return self(slots)
        stream = current_stream(self.device)
        if stream != self.last_stream:
            # A capture cannot wait for outside work, and `torch.cuda.graph` has synchronized already.
            if not torch.cuda.is_current_stream_capturing():
                for event in self.ready:
                    event.wait()
            self.last_stream = stream
        for kernel, arguments in self.kernels:
            kernel(*arguments.bind(slots), stream=stream)


class _Arguments:
    """A launch's arguments, laid out in advance so that a call only fills in its addresses.

    `bind` builds one list, of the addresses, the fixed values and the tuples that hold addresses, and
    picks the arguments from it.
    """

    def __init__(self, step: Launch) -> None:
        nested = [item for arg in step.args for item in (arg if isinstance(arg, tuple) else (arg,))]
        pointers = list(dict.fromkeys(_place(item) for item in nested if isinstance(item, Operand)))
        self.pointers = pointers
        self.fixed: list[Any] = []
        self.built: list[Callable[[list[Any]], Any]] = []
        self.descriptors: list[Callable[[list[Any]], Any]] = []

        def position(arg: Any) -> int:
            if isinstance(arg, Operand):
                return pointers.index(_place(arg))
            self.fixed.append(_fixed(arg))
            return len(pointers) + len(self.fixed) - 1

        positions = []
        for arg in step.args:
            if isinstance(arg, Descriptor) and isinstance(arg.base, Operand):
                self.descriptors.append(_descriptor_maker(arg, arg.base))
                positions.append(("descriptor", len(self.descriptors) - 1))
            elif isinstance(arg, tuple) and any(isinstance(item, Operand) for item in arg):
                self.built.append(_tuple_getter([position(item) for item in arg]))
                positions.append(("built", len(self.built) - 1))
            else:
                positions.append(("value", position(arg)))
        first = {"value": 0, "built": len(pointers) + len(self.fixed)}
        first["descriptor"] = first["built"] + len(self.built)
        self.pick = _tuple_getter([first[kind] + index for kind, index in positions])

    def bind(self, slots: list[Any]) -> tuple[Any, ...]:
        values = []
        for slot, offset in self.pointers:  # a comprehension costs a call of its own before Python 3.12
            values.append(slots[slot].data_ptr() + offset)
        values += self.fixed
        for build in self.built:
            values.append(build(values))
        for make in self.descriptors:
            values.append(make(slots))
        return self.pick(values)


def _place(operand: Operand) -> tuple[int, int]:
    return operand.slot, operand.offset * operand.dtype.itemsize


def _fixed(arg: Any) -> Any:
    match arg:
        case Const() | Multiple():
            return arg.value
        case torch.Tensor():
            return arg.data_ptr()
        case Descriptor():
            return TensorDescriptor(arg.base, [*arg.shape], [*arg.strides], [*arg.block])
        case tuple():
            return tuple(map(_fixed, arg))
    return arg


def _descriptor_maker(arg: Descriptor, base: Operand) -> Callable[[list[Any]], Any]:
    assert base.offset == 0, "descriptors start at their tensor's first element"
    return lambda slots: TensorDescriptor(slots[base.slot], [*arg.shape], [*arg.strides], [*arg.block])


def _tuple_getter(positions: list[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    return itemgetter(*positions) if len(positions) > 1 else lambda values: (values[positions[0]],)
