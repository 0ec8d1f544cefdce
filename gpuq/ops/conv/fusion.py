"""Fuses the neighbouring steps of a model's trace, where the cost model finds one launch faster."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import pairwise, product
from math import inf, prod
from typing import Any, NamedTuple

import torch

from gpuq.gpus import Gpu
from gpuq.ops.binary import Mul
from gpuq.ops.conv.choices import INSTRUCTIONS_PER_SECOND, LAUNCH_SECONDS, SEPARATE, Choices
from gpuq.ops.conv.fused import Fused, Member, Roles, Source
from gpuq.ops.conv.layer import nearest_batch
from gpuq.ops.conv.neighbours import can_be_shortcut, can_follow, can_pool, can_precede
from gpuq.ops.conv.spec import Conv
from gpuq.ops.conv.stage import follower_instructions
from gpuq.ops.conv.staging import image_first
from gpuq.ops.lookup import Lookup
from gpuq.ops.mul_add import multiply_in_adds
from gpuq.quant import QParams, unchecked
from gpuq.runtime import tables
from gpuq.runtime.call import Call, data_of
from gpuq.runtime.trace import KernelStep, Step, Trace

_LONGEST_CHAIN = 4
_heeded: ContextVar[Container[str] | None] = ContextVar("heeded", default=None)


@dataclass(frozen=True)
class _Unit:
    """A conv, and the steps that its kernel could take over."""

    conv: KernelStep
    before: KernelStep | None = None
    shortcut: KernelStep | None = None
    after: KernelStep | None = None
    pool: KernelStep | None = None

    @property
    def steps(self) -> list[KernelStep]:
        return [
            step
            for step in (self.before, self.shortcut, self.conv, self.after, self.pool)
            if step is not None
        ]

    @property
    def first(self) -> KernelStep:
        """The step that reads the image."""
        return self.before or self.conv

    def forms(self) -> Iterator["_Unit"]:
        """With each of the others, and without, in an order that breaks ties alike in every process."""
        has_residual = self.conv.call.spec.residual is not None  # type: ignore[attr-defined]
        optional = (
            dict.fromkeys((None, step)) for step in (self.before, self.shortcut, self.after, self.pool)
        )
        for before, shortcut, after, pool in product(*optional):
            if (shortcut is None or after or has_residual) and (pool is None or after is self.after):
                yield _Unit(self.conv, before, shortcut, after, pool)


class _Best(NamedTuple):
    """The fastest way to run the first so many units. Its last launch starts at the unit `start`."""

    seconds: float
    start: int
    members: list[KernelStep]
    step: KernelStep | None


def fuse(trace: Trace, device: torch.device, gpu: Gpu) -> None:
    flow = _Dataflow(trace)
    units, best = flow.units(), [_Best(0.0, 0, [], None)]
    for stop in range(1, len(units) + 1):
        choices = []
        for start in range(max(stop - _LONGEST_CHAIN, 0), stop):
            for group in flow.groups(units[start:stop]):
                members = [step for unit in group for step in unit.steps]
                left = [step for unit in units[start:stop] for step in unit.steps if step not in members]
                step = members[0] if len(members) == 1 else flow.fused(group, device)
                seconds = best[start].seconds + sum(_seconds(each.call, gpu) for each in (step, *left))
                choices.append(_Best(seconds, start, members, step))
        best.append(min(choices, key=lambda choice: (choice.seconds, len(choice.members))))

    replacements: dict[Step, list[Step]] = {}
    chosen = best[-1]
    while chosen.step is not None:
        replacements.update((member, []) for member in chosen.members)
        replacements[max(chosen.members, key=flow.order.__getitem__)] = [chosen.step]
        chosen = best[chosen.start]
    trace.substitute(replacements)
    multiply_in_adds(trace, device)


@contextmanager
def heeding_only(keys: Container[str] | None) -> Iterator[None]:
    """Within this block, a table's `separate` counts for these keys alone, or for all if None."""
    token = _heeded.set(keys)
    try:
        yield
    finally:
        _heeded.reset(token)


def _is_vetoed(key: str, gpu: Gpu) -> bool:
    heeded = _heeded.get()
    return (heeded is None or key in heeded) and tables.lookup(gpu, key)[:1] == [SEPARATE]


def _seconds(call: Call, gpu: Gpu) -> float:
    """At the typical batch, so that all batches near it share their kernels."""
    if not call.spec.tunables():
        spec, batch = call.spec, call.spec.shape[0]
        issue = prod(spec.shape) * follower_instructions(spec) / (INSTRUCTIONS_PER_SECOND * gpu.processors)
        return LAUNCH_SECONDS + max(spec.bytes / gpu.bandwidth, issue) * nearest_batch(batch) / batch
    typical = Choices(call.spec.layers[0].typical())  # type: ignore[attr-defined]
    if _is_vetoed(typical.key, gpu) or not typical.ranked(gpu) or typical.idles_the_card(gpu):
        return inf
    return typical.seconds(typical.ranked(gpu)[0], gpu)


class _Dataflow:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.order: dict[Any, int] = {step: index for index, step in enumerate(trace.steps)}
        self.kernels = [
            step for step in trace.steps if isinstance(step, KernelStep) and step.call.out.numel()
        ]
        self.producers = {_view(step.call.out): step for step in self.kernels}
        self.users: dict[Any, list[Step]] = defaultdict(list)
        for step in trace.steps:
            for tensor in step.tensors:
                self.users[trace.buffer(tensor)].append(step)

    def producer(self, value: Any) -> KernelStep | None:
        data = data_of(value)
        return self.producers.get(_view(data)) if isinstance(data, torch.Tensor) and data.is_meta else None

    def sole_producer(self, value: Any) -> KernelStep | None:
        """If nothing else reads its result."""
        step = self.producer(value)
        buffer = step and self.trace.buffer(step.call.out)
        return step if buffer and buffer.slot is None and len(self.users[buffer]) == 2 else None

    def units(self) -> list[_Unit]:
        """In the order in which they finish."""
        units = {step: _Unit(step) for step in self.kernels if step.call.op is Conv}
        for step in self.kernels:
            spec, producers = step.call.spec, [*map(self.sole_producer, step.call.operands)]
            free = [p for p in producers if p in units and units[p].steps[-1] is p]
            if isinstance(spec, Conv):
                x, residual = producers[:2]
                before = x if x and can_precede(x.call.spec, spec) else None
                shortcut = residual if residual in free and _is_shortcut(units[residual]) else None
                units[step] = _Unit(step, before, shortcut)
                units.pop(shortcut, None)  # type: ignore[arg-type]
            elif free and can_follow(spec):
                # Of two terms, the shortcut is the one whose own input was ready first.
                *others, main = sorted(free, key=self._input_time)
                conv: Any = main.call.spec
                if isinstance(spec, Lookup) or (conv.dtype == spec.dtype and conv.residual is None):
                    shortcut = next((p for p in others if _is_shortcut(units[p])), units[main].shortcut)
                    units[main] = replace(units[main], after=step, shortcut=shortcut)
                    units.pop(shortcut, None)  # type: ignore[arg-type]
        return sorted(map(self._with_pool, units.values()), key=lambda unit: self.order[unit.steps[-1]])

    def _with_pool(self, unit: _Unit) -> _Unit:
        """Only the first step that reads its result can be one, since the others then run after both."""
        last = unit.steps[-1]
        buffer = self.trace.buffer(last.call.out)
        pool = next((user for user in self.users[buffer] if self.order[user] > self.order[last]), None)
        if not isinstance(pool, KernelStep) or self.producer(pool.call.operands[0]) is not last:
            return unit
        is_alone = unit.after is None and self.sole_producer(pool.call.operands[0]) is last
        fits = can_pool(pool.call.spec, unit.conv.call.spec, is_alone)
        return (
            replace(unit, pool=pool)
            if fits and data_of(pool.call.operands[0]).dtype == last.call.out.dtype
            else unit
        )

    def _input_time(self, step: KernelStep) -> int:
        return self.order.get(self.producer(step.call.operands[0]), -1)

    def groups(self, units: Sequence[_Unit]) -> Iterator[list[_Unit]]:
        """The ways to run these units in one launch, which then takes the last member's place."""
        if len(units) == 1:
            yield from ([form] for form in units[0].forms())
            return
        if any(unit.pool or not unit.conv.call.spec.layers[0].ends_in_bytes for unit in units):  # type: ignore[attr-defined]
            return
        members = {step for unit in units for step in unit.steps}
        end = max(map(self.order.__getitem__, members))
        for unit, link in pairwise(units):
            last = unit.steps[-1]
            reads = [
                value for step in members for value in step.call.operands if self.producer(value) is last
            ]
            others = [user for user in self.users[self.trace.buffer(last.call.out)] if user not in members]
            if link.before or self.producer(link.conv.call.operands[0]) is not last or len(reads) > 1:
                return
            if any(self.order[last] < self.order[user] < end for user in others):
                return
        if not self._reads_a_view_of_a_member(members):
            yield [*units]
            if any(unit.shortcut for unit in units):
                yield [replace(unit, shortcut=None) for unit in units]

    def _reads_a_view_of_a_member(self, members: set[KernelStep]) -> bool:
        """Such as a slice of a result, which no block of the same launch could wait for."""
        written = {self.trace.buffer(step.call.out) for step in members}
        return any(
            self.trace.buffer(x) in written and self.producer(x) not in members
            for step in members
            for x in step.reads
        )

    def fused(self, units: list[_Unit], device: torch.device) -> KernelStep:
        steps = [step for unit in units for step in unit.steps]
        image, factors = _inputs(units[0])
        operands: list[Any] = [image, factors]

        def added(value: Any) -> int:
            operands.append(value)
            return len(operands) - 1

        def parameters(qparams: QParams, shape: Sequence[int]) -> int:
            return added(unchecked(torch.empty((0, *shape[1:]), dtype=qparams.dtype, device=device), qparams))

        def source(step: KernelStep, index: int, value: Any) -> Source | None:
            if value is None:
                return None
            if (producer := self.producer(value)) in steps:
                return Source(parameters(value.qparams, value.shape), steps.index(producer))
            is_input = step is units[0].first and (index == 0 or step.call.op is Mul)
            return Source(int(value is not image) if is_input else added(value))

        members = []
        for step in steps:
            call, buffer = step.call, self.trace.buffer(step.call.out)
            sources = tuple(source(step, index, value) for index, value in enumerate(call.operands))
            is_shared = buffer.slot is not None or any(user not in steps for user in self.users[buffer])
            y = parameters(call.qparams, call.out.shape) if call.qparams else None
            out = added(call.out) if is_shared and step is not steps[-1] else None
            members.append(Member(call.op, call.options, sources, y, out))
        numbers: dict[Any, Any] = {step: index for index, step in enumerate(steps)}
        roles = [
            Roles(numbers[u.conv], *map(numbers.get, (u.before, u.shortcut, u.after, u.pool))) for u in units
        ]
        options = Fused.Options(tuple(members), tuple(roles))
        call = Call(Fused, tuple(operands), None, options, steps[-1].call.out)
        return KernelStep(tuple(dict.fromkeys(name for step in steps for name in step.names)), call)


def _view(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = [step for n, step in zip(tensor.shape, tensor.stride()) if n > 1]
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, *strides


def _inputs(unit: _Unit) -> tuple[Any, Any]:
    """The image, and squeeze-excite's factors."""
    call = unit.first.call
    return tuple(image_first(call.operands)) if call.op is Mul else (call.operands[0], None)


def _is_shortcut(unit: _Unit) -> bool:
    return len(unit.steps) == 1 and can_be_shortcut(unit.conv.call.spec)
