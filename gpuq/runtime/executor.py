"""Runs a trace as a flat list of launches, whose operands are offsets in one arena."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from gpuq.core.op import Op
from gpuq.core.operand import SLOTS, Operand, describe
from gpuq.runtime.backend import Backend
from gpuq.runtime.call import Call, data_of, with_data
from gpuq.runtime.launches import Launch
from gpuq.runtime.memory import plan_arena
from gpuq.runtime.plan import Plan
from gpuq.runtime.trace import KernelStep, Step, TorchStep, Trace, Value, map_metas, metas

Slots = list[Any]


class Entry(NamedTuple):
    """A step that moves data. One that PyTorch runs has no `call`, and its plan has no launches."""

    names: tuple[str, ...]
    plan: Plan
    call: Call | None


@dataclass(frozen=True)
class InTorch(Op):
    """Describes a step that PyTorch runs."""

    label: str
    passes: Sequence[int]

    check = reference = plan = None  # type: ignore[assignment]

    @property
    def bytes(self) -> int:
        return sum(self.passes)


class Executor:
    """Each call allocates its own arena and results, so any number of threads and streams may run it."""

    def __init__(self, trace: Trace, plans: dict[Step, Plan], device: torch.device, backend: Backend) -> None:
        self.trace, self.plans, self.device, self.backend = trace, plans, device, backend
        self.arena = plan_arena(trace, {step: plan.scratches for step, plan in plans.items()})
        self.arena_slot = trace.slots
        self.reusable = all(plan.reusable for plan in plans.values())
        self.outputs = [self._getter(value) for value in trace.outputs]

        # A buffer outside the arena is allocated before its first stage. A slot is emptied after its last.
        stages = [*self._stages()]
        last_use = {slot: index for index, steps in enumerate(stages) for slot in self._slots_of(steps)}
        for slot in self._slots_in(trace.outputs):
            last_use.pop(slot, None)
        unallocated = {b.slot: b for s in plans for b in map(trace.buffer, s.tensors) if not b.is_given}
        self.sizes = {slot: buffer.nbytes for slot, buffer in unallocated.items() if slot is not None}
        self.stages: list[Callable[[Slots], None]] = []
        for index, steps in enumerate(stages):
            used = dict.fromkeys(self._slots_of(steps))
            self.stages += [
                partial(_allocate, device, s, unallocated.pop(s).nbytes) for s in used if s in unallocated
            ]
            self.stages.append(self._stage(steps, backend))
            if freed := [slot for slot in used if last_use.get(slot) == index]:
                self.stages.append(partial(_free, freed))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        slots = self._first_slots(inputs)
        for stage in self.stages:
            stage(slots)
        return [output(slots) for output in self.outputs]

    def stepwise(self, inputs: Sequence[torch.Tensor]) -> Iterator[str]:
        """Run one step at a time and yield its name, so that each can be timed."""
        slots = self._first_slots(inputs)
        for slot, nbytes in self.sizes.items():
            _allocate(self.device, slot, nbytes, slots)
        for step in self.trace.steps:
            self._stage([step], self.backend)(slots)
            yield step.name

    def _first_slots(self, inputs: Sequence[torch.Tensor]) -> Slots:
        arena = torch.empty(self.arena.nbytes, dtype=torch.uint8, device=self.device)
        return [*inputs, *[None] * (self.arena_slot - len(inputs)), arena]

    def entries(self) -> Iterator[Entry]:
        """In running order."""
        for step in self.trace.steps:
            if isinstance(step, KernelStep):
                yield Entry(step.names, self.plans[step], step.call)
            elif step.op is not None:
                result: Any = describe(metas(step.result.example)[0], 0)
                spec = InTorch(result.shape, result.dtype, None, step.op, step.passes)
                yield Entry((step.name,), Plan(spec, result, self.device), None)

    def _stages(self) -> Iterator[list[Step]]:
        """Kernels that follow one another share one runner."""
        for are_kernels, group in groupby(self.trace.steps, self.plans.__contains__):
            steps = [*group]
            yield from [steps] if are_kernels else ([step] for step in steps)

    def _stage(self, steps: list[Step], backend: Backend) -> Callable[[Slots], None]:
        if isinstance(step := steps[0], TorchStep):
            getters, function, target = [*map(self._getter, step.args)], step.function, step.result.slot
            assert target is not None

            def run(slots: Slots) -> None:
                slots[target] = function(*[get(slots) for get in getters])

            return run
        ready = [event for step in steps for event in self.plans[step].set_up(backend)]
        return backend.runner([launch for step in steps for launch in self._launches(step)], ready)

    def _launches(self, step: Any) -> list[Launch]:
        """Its launches, with each operand moved from its slot in the call to its place in the model."""
        plan, call = self.plans[step], step.call
        tensors = {index * SLOTS: data_of(value) for index, value in enumerate((*call.operands, call.out))}
        for slot, qparams in call.params.items():
            tensors[slot + 1], tensors[slot + 2] = qparams.leaves_on(self.device)
        scratches = {form.slot: self.arena.offsets[step, form] for form in plan.scratches}

        def placed(operand: Operand) -> Any:
            if operand.slot in scratches:
                slot, start = self.arena_slot, scratches[operand.slot]
            elif tensors[operand.slot].is_meta:
                slot, start = self._place(tensors[operand.slot])
            else:
                return operand.within(tensors)
            return replace(operand, slot=slot, offset=operand.offset + start // operand.dtype.itemsize)

        return [launch.with_operands(placed) for launch in plan.launches]

    def _place(self, tensor: torch.Tensor) -> tuple[int, int]:
        """The slot that holds a meta tensor's real memory, and its offset there in bytes."""
        buffer, start = self.trace.buffer(tensor), int(tensor.storage_offset()) * tensor.itemsize
        if buffer.slot is None:
            return self.arena_slot, self.arena.offsets[buffer] + start
        return buffer.slot, start - buffer.origin

    def _getter(self, value: Value) -> Callable[[Slots], Any]:
        """A function that finds the real value among a call's slots."""
        if value.slot is not None:
            return itemgetter(value.slot)

        def view(tensor: torch.Tensor) -> Operand:
            slot, start = self._place(tensor)
            return Operand(
                slot, tuple(tensor.shape), tensor.stride(), tensor.dtype, offset=start // tensor.itemsize
            )

        example, data = value.example, data_of(value.example)
        if isinstance(data, torch.Tensor) and data.is_meta:
            within = view(data).within
            return within if data is example else lambda slots: with_data(example, within(slots))
        views = {tensor: view(tensor) for tensor in metas(example)}
        return lambda slots: map_metas(example, lambda tensor: views[tensor].within(slots))

    def _slots_of(self, steps: list[Step]) -> Iterator[int]:
        for step in steps:
            values = [*step.args, step.result] if isinstance(step, TorchStep) else [Value(step.tensors)]
            yield from self._slots_in(values)

    def _slots_in(self, values: list[Value]) -> Iterator[int]:
        for value in values:
            slots = (
                [self.trace.buffer(t).slot for t in metas(value.example)]
                if value.slot is None
                else [value.slot]
            )
            yield from (slot for slot in slots if slot is not None)


def _allocate(device: torch.device, slot: int, nbytes: int, slots: Slots) -> None:
    slots[slot] = torch.empty(nbytes, dtype=torch.uint8, device=device)


def _free(freed: list[int], slots: Slots) -> None:
    for slot in freed:
        slots[slot] = None
