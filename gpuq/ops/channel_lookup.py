"""A table for each channel of an image of bytes, which is what the normalization of camera frames becomes."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from gpuq.core import checks
from gpuq.core.op import Pointwise, Resizable
from gpuq.core.operand import Operand, Params
from gpuq.dispatch import call
from gpuq.kernels import formulas
from gpuq.ops.shared.declaration import declare
from gpuq.ops.shared.elementwise import Pointer, add_elementwise_jobs
from gpuq.quant import QTensor, unchecked
from gpuq.ref import pointwise as ref
from gpuq.ref.values import Array
from gpuq.runtime.plan import Builder


def channel_lookup(x: QTensor, table: QTensor, *, channels: tuple[int, ...]) -> QTensor:
    """The result's channel `c` is the input's channel `channels[c]`, looked up in `table[c]`."""
    return unchecked(
        call(ChannelLookup, (x, table), None, ChannelLookup.Options(channels), None), table.qparams
    )


@dataclass(frozen=True)
class ChannelLookup(Pointwise):
    """Operands: (x, table). A first layer's staging takes it over, so its own launch is seldom needed."""

    x: Operand
    table: Operand
    channels: tuple[int, ...]

    name = "channel_lookup"

    class Options(NamedTuple):
        channels: Any

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x, table = checks.quantized("x", operands[0]), checks.quantized("table", operands[1])
        channels = tuple(options.channels)
        if len(x.shape) < 2 or not all(channel in range(x.shape[1]) for channel in channels):
            raise ValueError(f"x of shape {x.shape} does not have the channels {channels}")
        if table.shape != (len(channels), 256) or table.span != table.numel or table.strides[1] != 1:
            raise ValueError(f"table must be contiguous, of shape ({len(channels)}, 256), got {table.shape}")
        checks.channel_axis("table", table.params, None)
        return cls((x.shape[0], len(channels), *x.shape[2:]), table.dtype, None, x, table, channels)

    def reference(self, operands: list[Any], y: Any) -> Array:
        x, table = operands
        planes = (x._replace(data=x.data[:, channel]) for channel in self.channels)
        return np.stack([*map(ref.lookup, planes, table.data)], 1)

    def resizable(self) -> dict[int, Resizable]:
        return {axis: rule for axis, rule in super().resizable().items() if axis != 1}

    def plan(self, out: Operand, builder: Builder) -> None:
        jobs = [
            (out.narrow(1, row, 1), [self.x.narrow(1, channel, 1), Pointer(self.table.narrow(0, row, 1)), 1])
            for row, channel in enumerate(self.channels)
        ]
        add_elementwise_jobs(builder, formulas.lookup, None, jobs)


declare("channel_lookup", channel_lookup, None)
