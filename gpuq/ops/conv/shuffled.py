"""A convolution that stores each result where the pixel shuffle or unshuffle after it would put it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from gpuq.core.op import Op, Resizable, Tunable
from gpuq.core.operand import Operand, Params
from gpuq.ops.conv import plan
from gpuq.ops.conv.layer import Layer
from gpuq.ops.conv.spec import Conv
from gpuq.ops.conv.stage import Stage
from gpuq.ops.shuffle import Shuffle
from gpuq.quant import unchecked
from gpuq.ref.values import Array
from gpuq.runtime.call import Call
from gpuq.runtime.plan import Builder
from gpuq.runtime.trace import KernelStep, Step, Trace


@dataclass(frozen=True)
class ShuffledConv(Op, internal=True):
    """The shuffle's mode is "DCR", which keeps runs of channels whole.

    The convolution's operands are followed by an empty one with its result's parameters.
    """

    conv: Conv
    shuffle: Shuffle

    name = "shuffled_conv"

    class Options(NamedTuple):
        conv: Any
        op: type[Shuffle]
        shuffle: Any

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        conv = Conv.check(operands[:-1], operands[-1].params, options.conv)
        between = replace(
            conv.x, shape=conv.shape, dtype=conv.dtype, params=Params(1.0, 0, conv.dtype, None, ())
        )
        shuffle = options.op.check([between], None, options.shuffle)
        return cls(shuffle.shape, conv.dtype, None, conv, shuffle)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return self.shuffle.moved(self.conv.reference(operands[:-1], operands[-1].params))

    def plan(self, out: Operand, builder: Builder) -> None:
        plan.add_stages([Stage(self.conv, None, shuffle=self.shuffle)], self.layers, out, builder)

    @property
    def layers(self) -> list[Layer]:
        return self.conv.layers

    def tunables(self) -> list[Tunable]:
        return [*self.conv.tunables()]

    def resizable(self) -> dict[int, Resizable]:
        rules = self.shuffle.resizable()
        return {axis: rule.then(rules[axis]) for axis, rule in self.conv.resizable().items()}

    def example(self, operand: Operand, given: Any) -> Any:
        return self.conv.example(operand, given)

    @property
    def operands(self) -> list[Operand]:
        return self.conv.operands

    @property
    def operations(self) -> int:
        return self.conv.operations

    @property
    def bytes(self) -> int:
        return self.conv.bytes


def shuffle_in_place(trace: Trace, device: torch.device) -> None:
    """Give each shuffle to the convolution before it, if nothing else reads that one's result."""
    replacements: dict[Step, list[Step]] = {}
    for first, step, _ in trace.handovers():
        conv, shuffle, x = first.call, step.call, first.call.out
        if isinstance(shuffle.spec, Shuffle) and shuffle.spec.mode == "DCR" and _can_shuffle(conv.spec):
            options = ShuffledConv.Options(conv.options, shuffle.op, shuffle.options)  # type: ignore[arg-type]
            y = unchecked(torch.empty((0, *x.shape[1:]), dtype=x.dtype, device=device), conv.qparams)  # type: ignore[arg-type]
            call = Call(ShuffledConv, (*conv.operands, y), None, options, shuffle.out)
            replacements |= {first: [], step: [KernelStep((*first.names, *step.names), call)]}
    trace.substitute(replacements)


def _can_shuffle(spec: Op) -> bool:
    return isinstance(spec, Conv) and spec.y is not None and spec.residual is None and spec.groups == 1
