"""Several of a model's ops as one. It changes no bit: its reference is theirs, one after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self

import torch

from gpuq import launch
from gpuq.core.op import Op, Resizable
from gpuq.core.operand import SLOTS, Operand, Params, dense_strides
from gpuq.ops.conv import plan
from gpuq.ops.conv.choices import Choices
from gpuq.ops.conv.layer import Layer
from gpuq.ops.conv.stage import Stage
from gpuq.ops.pool.spec import AvgPool
from gpuq.quant import unchecked
from gpuq.runtime.plan import Builder


class Source(NamedTuple):
    """Where a member's operand comes from. If from a `member`, `operand` has only its parameters."""

    operand: int
    member: int | None = None


class Member(NamedTuple):
    op: type[Op]
    options: Any
    sources: tuple[Source | None, ...]
    y: int | None  # an empty operand with the result's parameters
    out: int | None  # the operand that takes the result, if others than the members read it

    def arguments(self, operands: Sequence[Any], passed: Callable[[Any, int], Any]) -> list[Any]:
        """`passed` makes a member's result from the operand with its parameters, and the member's number."""

        def argument(source: Source) -> Any:
            operand = operands[source.operand]
            return operand if source.member is None else passed(operand, source.member)

        return [None if source is None else argument(source) for source in self.sources]


class Roles(NamedTuple):
    """The members that make one `Stage`, by number."""

    conv: int
    before: int | None
    shortcut: int | None
    after: int | None
    pool: int | None


@dataclass(frozen=True)
class Fused(Op, internal=True):
    """Its first operand is the image, and its second squeeze-excite's factors, or None."""

    options: Any
    forms: tuple[Any, ...]
    members: tuple[Any, ...]

    name = "fused"
    input_count = 2

    class Options(NamedTuple):
        members: tuple[Member, ...]
        stages: tuple[Roles, ...]

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        members: list[Op] = []

        def form(operand: Operand, number: int) -> Operand:
            shape = members[number].shape
            return replace(operand, shape=shape, strides=dense_strides(shape, channels_last=True))

        for member in options.members:
            params = None if member.y is None else operands[member.y].params
            members.append(member.op.check(member.arguments(operands, form), params, member.options))
        return cls(members[-1].shape, members[-1].dtype, None, options, tuple(operands), tuple(members))

    def reference(self, operands: list[Any], y: Any) -> Any:
        results: list[Any] = []

        def value(operand: Any, number: int) -> Any:
            return operand._replace(data=results[number])

        for member, spec in zip(self.options.members, self.members):
            params = None if member.y is None else operands[member.y].params
            results.append(spec.reference(member.arguments(operands, value), params))
        return (
            *(result for member, result in zip(self.options.members, results) if member.out is not None),
            results[-1],
        )

    def run_apart(self, *operands: Any) -> torch.Tensor:
        """The same work in a call for each member, which the tuner times against this op."""
        results: list[torch.Tensor] = []

        def value(operand: Any, number: int) -> Any:
            return unchecked(results[number], operand.qparams)

        for member in self.options.members:
            qparams = None if member.y is None else operands[member.y].qparams
            out = None if member.out is None else operands[member.out]
            arguments = tuple(member.arguments(operands, value))
            results.append(launch.call(member.op, arguments, qparams, member.options, out))
        return results[-1]

    def plan(self, out: Operand, builder: Builder) -> None:
        plan.add_stages(self.stages, self.layers, out, builder)

    @cached_property
    def stages(self) -> list[Stage]:
        stages = []
        for roles in self.options.stages:
            conv, before, shortcut, after, pool = (
                None if index is None else self.members[index] for index in roles
            )
            last = self.options.members[roles.conv if roles.after is None else roles.after]
            own = next(
                (source.operand for source in last.sources if source and source.member == roles.conv), None
            )
            comes_first = not hasattr(after, "a") or after.a.slot // SLOTS == own  # type: ignore[union-attr]
            out = None if last.out is None else self.forms[last.out]
            stages.append(Stage(conv, out, before, shortcut, after, pool, comes_first))  # type: ignore[arg-type]
        return stages

    @cached_property
    def layers(self) -> list[Layer]:
        head, *links = (
            stage.layer(stage.out is not None or (stage is self.stages[-1] and stage.pool is None))
            for stage in self.stages
        )
        return [replace(head, links=tuple(links))]

    @property
    def is_a_choice(self) -> bool:
        """False if only the staging has more to do, so that the layer and its kernel are the plain ones."""
        return self.layers[0].key != self.stages[0].conv.layers[0].key

    def tunables(self) -> list[Choices]:
        return [Choices(layer) for layer in self.layers]

    def written(self) -> tuple[int, ...]:
        return tuple(member.out for member in self.options.members if member.out is not None)

    def overwritable(self) -> tuple[int, ...]:
        last = self.stages[-1]
        return () if last.pool or last.shortcut or last.residual is None else (last.residual.slot // SLOTS,)

    def resizable(self) -> dict[int, Resizable]:
        axes, pool = self.stages[0].conv.resizable(), self.stages[-1].pool
        if isinstance(pool, AvgPool):  # its window would not cover an image of another size
            return {0: axes[0]}
        sliding = [stage.conv for stage in self.stages[1:] if not stage.conv.layers[0].pointwise]
        for op in filter(None, (*sliding, pool)):
            axes = {axis: axes[axis].then(rule) for axis, rule in op.resizable().items()}
        return axes

    def followers(self) -> dict[int, tuple[int, ...]]:
        found = dict.fromkeys(self.written(), (1,) * len(self.shape))
        for stage in self.stages:
            if stage.shortcut is not None:
                found[stage.shortcut.x.slot // SLOTS] = (1, 1, *stage.shortcut.geometry.window.stride)
            elif stage.residual is not None:
                found[stage.residual.slot // SLOTS] = (1,) * len(self.shape)
        return found

    def example(self, operand: Operand, given: torch.Tensor) -> torch.Tensor | None:
        examples = (member.example(operand, given) for member in self.members)
        return next((example for example in examples if example is not None), None)

    @property
    def operands(self) -> list[Operand]:
        return [form for form in self.forms if form is not None and form.numel]

    @property
    def strides(self) -> tuple[int, ...]:
        return self.members[-1].strides

    @property
    def operations(self) -> int:
        return sum(member.operations for member in self.members)

    @property
    def bytes(self) -> int:
        """The members', less what they pass to one another."""
        sizes = [prod(spec.shape) * spec.dtype.itemsize for spec in self.members]
        members = self.options.members
        unread = sum(sizes[s.member] for m in members for s in m.sources if s and s.member is not None)
        unwritten = sum(size for member, size in zip(members[:-1], sizes) if member.out is None)
        return sum(spec.bytes for spec in self.members) - unread - unwritten
