"""What the float model does on the calibration data, channel by channel."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from gpuq.graph.evaluate import walk
from gpuq.graph.ir import Graph, Node
from gpuq.quantizer.batches import Batch

Tensor = torch.Tensor


@dataclass(frozen=True)
class Extremes:
    """How far the two most extreme of `count` inputs reach from zero.

    The axes are (the farthest input, the next one), (below zero, above zero), and the channels.
    """

    channels: Tensor
    whole: Tensor
    count: int

    @staticmethod
    def of(x: Tensor) -> "Extremes":
        pixels = as_pixels(x.float())
        reach = torch.stack([-pixels.amin(1), pixels.amax(1)], 1).clamp(min=0)
        return Extremes(_top_two(reach), _top_two(reach.amax(2, keepdim=True)), len(pixels))

    def merged(self, other: "Extremes") -> "Extremes":
        whole = _top_two(torch.cat([self.whole, other.whole]))
        alike = self.channels.shape == other.channels.shape  # axis 1 of a sequence changes in length
        channels = _top_two(torch.cat([self.channels, other.channels])) if alike else whole
        return Extremes(channels, whole, self.count + other.count)


class Statistics:
    """The extremes cover all the data. `outputs` covers the kept sample."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph = graph.with_nodes(graph.nodes)
        # Copies, because autograd refuses tensors that were made in inference mode.
        constants: dict[str, Any] = graph.constants
        self.graph.constants = {name: x.to(device, copy=x.is_inference()) for name, x in constants.items()}
        self.outputs: list[dict[str, Tensor]] = []
        self._extremes: dict[str, Extremes] = {}

    def observe(self, chunk: Batch, kept: bool = False) -> None:
        values = start(self.graph, chunk)
        for declared in self.graph.inputs:
            self._record(declared.name, values[declared.name])
        for node, values in walk(self.graph, chunk):
            self._record(node.name, values[node.name])
        if kept:
            self.outputs.append({name: values[name] for name in self.graph.output_names})

    def extremes(self, name: str) -> Extremes:
        if name in self.graph.constants:
            self._extremes[name] = Extremes.of(self.graph.constants[name].reshape(1, 1, -1))  # type: ignore[union-attr]
        found = self._extremes[name]
        if not found.whole.isfinite().all():
            raise ValueError(f"the float model gives NaN or an infinity at {name} on the calibration data")
        return found

    def _record(self, name: str, x: Any) -> None:
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            seen = Extremes.of(x)
            self._extremes[name] = self._extremes[name].merged(seen) if name in self._extremes else seen


def start(graph: Graph, chunk: Batch) -> dict[str, Any]:
    """The values that exist before the first node runs."""
    return {**graph.constants, **{declared.name: x for declared, x in zip(graph.inputs, chunk)}}


def as_pixels(x: Tensor) -> Tensor:
    """`x` as (batch, pixels, channels): a view, if it is channels-last."""
    return x.reshape(-1, 1, 1) if x.dim() < 2 else x.movedim(1, -1).reshape(len(x), -1, x.shape[1])


def by_channel(x: Tensor, axis: int = 1) -> Tensor:
    """A matrix with a column for each channel: a view, if `x` is channels-last."""
    return x.movedim(axis, -1).reshape(-1, x.shape[axis])


def channel_axis(node: Node) -> int:
    return -1 if node.op == "linear" else 1


def _top_two(reach: Tensor) -> Tensor:
    return F.pad(reach, (0, 0, 0, 0, 0, 1)).topk(2, dim=0).values
