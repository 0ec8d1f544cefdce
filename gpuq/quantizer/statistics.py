"""The ranges of the float model's tensors on the calibration data, channel by channel."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from gpuq.graph.ir import Graph
from gpuq.quantizer.batches import Batch

Tensor = torch.Tensor


@dataclass(frozen=True)
class MinMax:
    """How far the two most extreme of `count` inputs extend from zero, in each channel and overall.

    The axes are (the farthest input, the next one), (below zero, above zero), and the channels.
    With `shares`, the chosen ranges are cut to those shares of their widths.
    """

    channels: Tensor
    whole: Tensor
    count: int
    shares: Tensor | None = None

    @staticmethod
    def of(x: Tensor, axis: int = 1) -> "MinMax":
        pixels = as_pixels(x.float(), axis)
        extent = torch.stack([-pixels.amin(1), pixels.amax(1)], 1).clamp(min=0)
        return MinMax(_top_two(extent), _top_two(extent.amax(2, keepdim=True)), len(pixels))

    @property
    def width(self) -> float:
        return float(self.whole[0].sum())

    def merged(self, other: "MinMax") -> "MinMax":
        whole = _top_two(torch.cat([self.whole, other.whole]))
        alike = self.channels.shape == other.channels.shape  # axis 1 of a sequence changes in length
        channels = _top_two(torch.cat([self.channels, other.channels])) if alike else whole
        return MinMax(channels, whole, self.count + other.count)

    def clipped(self, limit: float) -> "MinMax":
        return MinMax(self.channels.clamp(max=limit), self.whole.clamp(max=limit), self.count)


class Statistics:
    def __init__(self, graph: Graph) -> None:
        self._constants: dict[str, Any] = graph.constants
        self._axes = channel_axes(graph)
        self._seen: dict[str, MinMax] = {}

    def record(self, name: str, x: Any) -> None:
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            seen = MinMax.of(x, self._axes[name])
            self._seen[name] = self._seen[name].merged(seen) if name in self._seen else seen

    def has_infinity(self, name: str) -> bool:
        """Whether a tensor holds an infinity, as an attention mask does, and no NaN."""
        whole = self._lookup(name).whole
        return bool(whole.isinf().any() and not whole.isnan().any())

    def peak(self, name: str) -> float:
        return float(self._lookup(name).whole.max())

    def min_max(self, name: str) -> MinMax:
        found = self._lookup(name)
        if not found.whole.isfinite().all():
            raise ValueError(f"the float model gives NaN or an infinity at {name} on the calibration data")
        return found

    def _lookup(self, name: str) -> MinMax:
        if name in self._constants and name not in self._seen:
            self.record(name, self._constants[name].reshape(1, 1, -1))
        return self._seen[name]


def start(graph: Graph, chunk: Batch) -> dict[str, Any]:
    """The values that exist before the first node runs."""
    return {**graph.constants, **{declared.name: x for declared, x in zip(graph.inputs, chunk)}}


def channel_axes(graph: Graph) -> dict[str, int]:
    """The axis of each tensor's channels: the last for those that a linear layer reads or writes, else 1."""
    linear = [node for node in graph.nodes if node.traits.weighted and node.traits.channel_axis == -1]
    return defaultdict(lambda: 1, {name: -1 for node in linear for name in (node.x, node.name)})


def as_pixels(x: Tensor, axis: int = 1) -> Tensor:
    """`x` as (batch, pixels, channels): a view, if it is channels-last."""
    return x.reshape(-1, 1, 1) if x.dim() < 2 else x.movedim(axis, -1).reshape(len(x), -1, x.shape[axis])


def by_channel(x: Tensor, axis: int = 1) -> Tensor:
    """A matrix with a column for each channel: a view, if `x` is channels-last."""
    return x.movedim(axis, -1).reshape(-1, x.shape[axis])


def _top_two(extent: Tensor) -> Tensor:
    return F.pad(extent, (0, 0, 0, 0, 0, 1)).topk(2, dim=0).values
