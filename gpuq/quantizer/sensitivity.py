"""How much an error in each tensor and weight moves the model's outputs, from a few backward passes.

For a random direction v and the Jacobian J, the mean of (v . J e)^2 is |J e|^2 (Hutchinson's estimator). So
one gradient gives the cost of an error e in every layer at once. Costs are squared errors, in the metric's
units.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import sqrt
from typing import Any

import torch

from gpuq.quantizer.backward import Backward, Step
from gpuq.quantizer.metric import Metric, Part, Reference, Region
from gpuq.quantizer.statistics import as_pixels, by_channel, channel_axes
from gpuq.quantizer.weights import as_groups

Tensor = torch.Tensor


class Probes:
    """Backward passes on a few chunks, each from a random direction in the metric's parts."""

    def __init__(self, metric: Metric, shapes: dict[str, Any], references: list[Reference]) -> None:
        self.metric, self.shapes, self.references = metric, shapes, references

    def run(
        self, visit: Callable[[Step], None], focus: Mapping[Part, float] | None = None, weights: bool = False
    ) -> None:
        """Over all the passes, squared effects add up to the parts' squared errors, weighted by `focus`."""
        generator = torch.Generator().manual_seed(0)
        sizes = self.metric.sizes(self.references)
        shares = {part: 1.0 if focus is None else focus.get(part, 0.0) for part in sizes}
        total = sum(shares.values())
        scales = {part: sqrt(share / total / sizes[part]) for part, share in shares.items() if share}

        def seed(regions: list[Region], name: str, y: Tensor) -> Tensor | None:
            factors = [
                scales[region.part] * (y.new_ones(()) if region.mask is None else region.mask)
                for region in regions
                if region.part.name == name and region.part in scales
            ]
            if not factors:
                return None
            return torch.randn(y.shape, generator=generator).to(y).mul_(sum(factors))

        for reference in self.references:
            regions = list(self.metric.regions(reference))
            Backward(self.metric.graph, self.shapes, partial(seed, regions), visit, weights).run(
                reference.chunk
            )


class Sensitivity:
    """The cost of noise of variance 1.

    `tensors` has two for each channel: of noise that is independent at each pixel, and of noise that is even
    over the image. For a weight, `rows` has one for each output channel, and `columns` the share that each
    input channel has in it.
    """

    def __init__(self, probes: Probes) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.rows: dict[str, Tensor] = {}
        self.columns: dict[str, Tensor] = {}
        self._constants = probes.metric.graph.constants
        self._axes = channel_axes(probes.metric.graph)
        probes.run(self._visit, weights=True)
        for cost in self.columns.values():
            cost.div_(cost.sum(1, keepdim=True)).nan_to_num_(0)

    def _visit(self, step: Step) -> None:
        if step.name in self._constants or not step.gradient.is_floating_point() or not step.gradient.numel():
            return
        pixels = as_pixels(step.gradient, self._axes[step.name])
        _add(
            self.tensors, step.name, torch.stack([pixels.square().sum((0, 1)), pixels.sum(1).square().sum(0)])
        )
        if step.node and step.node.traits.weighted and step.node.weight in step.read_gradients:
            cost = _weight_gradient(step).square().sum(3)
            _add(self.rows, step.name, cost.sum(2))
            _add(self.columns, step.name, cost.sum(1))


def _add(totals: dict[str, Tensor], name: str, cost: Tensor) -> None:
    alike = name in totals and totals[name].shape == cost.shape  # axis 1 of a sequence changes in length
    totals[name] = totals[name] + cost if alike else cost


def _weight_gradient(step: Step) -> Tensor:
    """Less the part from the input's mean, which the bias takes out."""
    node: Any = step.node
    gradient = as_groups(node, step.read_gradients[node.weight])
    if node.bias not in step.read_gradients or node.traits.transposed:
        return gradient
    mean = by_channel(step.reads[node.x], node.traits.channel_axis).mean(0).view(len(gradient), 1, -1, 1)
    return gradient - step.read_gradients[node.bias].view(len(gradient), -1, 1, 1) * mean
