"""What a model does at one set of input shapes, found by running it on meta tensors.

Meta tensors share a storage exactly where the real ones share memory, so a view needs no step.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from gpuq.core.operand import describe, misalignment
from gpuq.core.overlap import overlaps_itself
from gpuq.core.torch_internals import pytree
from gpuq.runtime.call import Call, data_of, with_data
from gpuq.runtime.passes import Passes


@dataclass(eq=False)
class Buffer:
    """Memory that kernels read or write. It lies in the arena, unless a `slot` holds a tensor for it."""

    nbytes: int
    slot: int | None = None
    is_given: bool = False  # the slot holds an input or a PyTorch step's result, so nothing is allocated
    origin: int = 0  # the slot's tensor starts this many bytes into the meta storage


class Value(NamedTuple):
    """A node's result. `example` is a constant, or holds meta tensors.

    A PyTorch step leaves its real result in `slot`. Without a slot, the meta tensors are views of buffers.
    """

    example: Any
    slot: int | None = None


@dataclass(eq=False)
class KernelStep:
    names: tuple[str, ...]  # of the layers that it runs
    call: Call

    @property
    def name(self) -> str:
        return step_name(self.names)

    @property
    def reads(self) -> list[torch.Tensor]:
        return metas([data_of(value) for value in self.call.operands])

    @property
    def writes(self) -> list[torch.Tensor]:
        return [*(data_of(self.call.operands[index]) for index in self.call.spec.written()), self.call.out]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*self.reads, self.call.out]

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "KernelStep":
        operands = tuple(map_metas(value, change) for value in self.call.operands)
        return replace(self, call=replace(self.call, operands=operands, out=change(self.call.out)))


@dataclass(eq=False)
class TorchStep:
    name: str
    function: Callable[..., Any]
    args: list[Value]
    result: Value
    op: str | None = None  # None if it moves no data
    passes: Sequence[int] = ()  # the bytes that each of its launches moves

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The arguments that are views of buffers."""
        return metas([arg.example for arg in self.args if arg.slot is None])

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "TorchStep":
        args = [Value(map_metas(arg.example, change)) if arg.slot is None else arg for arg in self.args]
        return replace(self, args=args)


Step = KernelStep | TorchStep


@dataclass(eq=False)
class Trace:
    """A slot is an index into the list of real values that a call keeps. The inputs come first."""

    steps: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    slots: int = 0
    _buffers: dict[torch.UntypedStorage, Buffer] = field(default_factory=dict)
    _in_buffers: dict[int, Value] = field(default_factory=dict)

    def buffer(self, tensor: torch.Tensor) -> Buffer:
        return self._buffers[tensor.untyped_storage()]

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def input(self, value: Any) -> Value:
        """A buffer in the next slot, for a tensor that has this one's layout."""
        example = _empty_like(data_of(value))
        self._buffers[example.untyped_storage()] = Buffer(
            0, self.new_slot(), is_given=True, origin=misalignment(example)
        )
        return Value(with_data(value, example))

    def in_buffer(self, name: str, value: Value) -> Value:
        """The value in a buffer, where a kernel can read it.

        PyTorch may lay out a real result otherwise than the meta one, and only then is it copied.
        """
        if value.slot is None:
            return value
        if value.slot not in self._in_buffers:
            data = data_of(value.example)
            if overlaps_itself(data.shape, data.stride()):
                data = torch.empty(data.shape, dtype=data.dtype, device="meta")
            self._in_buffers[value.slot] = self.input(with_data(value.example, data))
            self.steps.append(
                TorchStep(name, partial(_laid_out_as, data), [value], Value(data, self.slots - 1))
            )
        return self._in_buffers[value.slot]

    def add_calls(self, name: str, calls: Sequence[Call], result: Any) -> bool:
        """Returns False, and adds nothing, if a PyTorch op made one of the operands or the result."""
        steps, written = [KernelStep((name,), call) for call in calls], set[torch.UntypedStorage]()
        for step in steps:
            if not self._knows(step.reads, written):
                return False
            written.add(step.call.out.untyped_storage())
        if not self._knows(metas(result), written):
            return False
        for storage in written:
            self._buffers.setdefault(storage, Buffer(storage.nbytes()))
        self.steps += steps
        return True

    def add_torch(
        self, name: str, op: str, function: Callable[..., Any], args: list[Value], infer: Callable[[], Any]
    ) -> Value:
        """`infer` does what `function` would on the arguments' examples."""
        with Passes() as passes:
            example = infer()
        results = metas(example)
        shared = [tensor for tensor in results if tensor.untyped_storage() in self._buffers]
        # A view needs no step, unless it is conjugated or negated: strides cannot express that.
        if len(shared) == len(results) and not any(map(has_lazy_sign, results)):
            return Value(example)
        for tensor in shared:  # PyTorch's views of these may outlive their turn in the arena
            self.set_apart(tensor)
        read = {tensor.untyped_storage() for tensor in metas([arg.example for arg in args])}
        moves = any(tensor.untyped_storage() not in read for tensor in results)
        # A new storage, so that no later step takes this result for a view of a buffer.
        result = Value(map_metas(example, _empty_like) if shared else example, self.new_slot())
        self.steps.append(TorchStep(name, function, args, result, op if moves else None, passes.sizes))
        return result

    def set_apart(self, tensor: torch.Tensor) -> None:
        """Give its buffer an allocation of its own, which outlives the arena."""
        if (buffer := self.buffer(tensor)).slot is None:
            buffer.slot = self.new_slot()

    def finish(self, outputs: list[Value]) -> None:
        self.outputs = outputs
        for tensor in metas([value.example for value in outputs if value.slot is None]):
            self.set_apart(tensor)

    def handovers(self) -> Iterator[tuple[KernelStep, KernelStep, int]]:
        """Each kernel whose result nothing reads but one other, with that one and the operand's number."""
        uses = Counter(self.buffer(tensor) for step in self.steps for tensor in step.tensors)
        kernels = [step for step in self.steps if isinstance(step, KernelStep) and step.call.out.numel()]
        writers = {self.buffer(step.call.out): step for step in kernels}
        for step in kernels:
            for index, x in enumerate(map(data_of, step.call.operands)):
                if not metas(x) or (buffer := self.buffer(x)).slot is not None or uses[buffer] != 2:
                    continue
                first = writers.get(buffer)
                if first and (x.shape, x.stride()) == (first.call.out.shape, first.call.out.stride()):
                    yield first, step, index

    def substitute(self, replacements: Mapping[Step, Sequence[Step]]) -> None:
        self.steps = [new for step in self.steps for new in replacements.get(step, [step])]

    def _knows(self, tensors: list[torch.Tensor], written: set[torch.UntypedStorage]) -> bool:
        return all(t.untyped_storage() in self._buffers or t.untyped_storage() in written for t in tensors)


def step_name(layers: Sequence[str]) -> str:
    return " + ".join(layers)


def metas(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.is_meta]


def map_metas(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A QTensor keeps its QParams, with the copies that those hold on each device."""
    if isinstance(value, (tuple, list)):
        return type(value)(map_metas(item, change) for item in value)
    data = data_of(value)
    return with_data(value, change(data)) if isinstance(data, torch.Tensor) and data.is_meta else value


def has_lazy_sign(tensor: torch.Tensor) -> bool:
    """Whether a flag says that its memory holds the conjugate or the negative of its values."""
    return tensor.is_conj() or tensor.is_neg()


def _empty_like(tensor: torch.Tensor, device: torch.device | str = "meta") -> torch.Tensor:
    """With the same strides and misalignment, so that each view of it is aligned as that of `tensor`."""
    start, span = misalignment(tensor) // tensor.itemsize, describe(tensor, 0).span  # type: ignore[union-attr]
    memory = torch.empty(start + span, dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, tensor.stride(), start)


def _laid_out_as(example: torch.Tensor, value: Any) -> torch.Tensor:
    data = data_of(value)
    strides = zip(data.shape, data.stride(), example.stride())
    fits = data.dtype == example.dtype and all(n == 1 or got == wanted for n, got, wanted in strides)
    if fits and misalignment(data) == misalignment(example) and not has_lazy_sign(data):
        return data
    return _empty_like(example, data.device).copy_(data)
