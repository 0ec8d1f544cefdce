"""Simulates the quantized model in float, and fits each layer's weights to the inputs that it really gets."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from gpuq.graph.evaluate import apply, last_reads
from gpuq.graph.infer import infer_node
from gpuq.graph.ir import Graph, Node
from gpuq.quant import QTensor
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.placement import Placement
from gpuq.quantizer.plan import Plan
from gpuq.quantizer.ranges import FakeQuant, along_channels
from gpuq.quantizer.sensitivity import Sensitivity
from gpuq.quantizer.statistics import Statistics, as_pixels, by_channel, start
from gpuq.quantizer.target_ranges import choose_for_target
from gpuq.quantizer.weights import Weights, round_weights

Tensor = torch.Tensor
Values = dict[str, Any]


class Simulation:
    """A quantizer for each int8 tensor, and weights for each int8 layer."""

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        plan: Plan,
        statistics: Statistics,
        sensitivity: Sensitivity,
    ) -> None:
        self.graph, self.placement, self.sensitivity = graph, placement, sensitivity
        seen = {name: statistics.min_max(name) for name in placement.values if name in placement.rounded}
        seen |= {name: seen[name].clipped(limit) for name, limit in plan.limits.items() if name in seen}
        seen |= {name: replace(seen[name], shares=part) for name, part in plan.shares.items() if name in seen}
        self.quantizers = choose_for_target(graph, placement, seen, sensitivity)
        for node in graph.nodes:
            if node.name in placement.passthrough:
                self.quantizers[node.name] = self._passed_on(node)
        self.statistics, self._clipping = statistics, {*plan.limits, *plan.shares}
        self.weights: dict[str, Weights] = {}
        # What rounding has added to each channel's mean.
        self._shifts: dict[str, Tensor] = {}

    def run(self, chunks: list[Batch], wanted: Collection[str], nodes: Iterable[Node] = ()) -> list[Values]:
        """The `wanted` values for each chunk. The first call fits the weights.

        `nodes` may be the graph's nodes behind a progress bar.
        """
        graph, placement, device = self.graph, self.placement, chunks[0][0].device
        live = [start(graph, chunk) for chunk in chunks]
        for node, freed in zip(nodes or graph.nodes, last_reads(graph.nodes, list(wanted))):
            reads = [{name: values[name] for name in node.reads} for values in live]
            for values in live:
                for name in set(freed) - {node.name}:
                    del values[name]
            if node.name in placement.integer:
                for name in set(placement.operands(node)):
                    if not placement.is_int8(name):
                        self._round(name, reads)
                if node.traits.weighted and node.name not in self.weights:
                    self.weights[node.name] = self._fitted_weights(node, reads)
            weights = self.weights.get(node.name)
            for values in live:
                layer, read = weights.standing_in(node, reads.pop(0)) if weights else (node, reads.pop(0))
                values[node.name] = apply(layer, read, device)
                del read
            if placement.is_int8(node.name) and node.name in placement.rounded:
                self._round(node.name, live)
        return [{name: values[name] for name in wanted} for values in live]

    def _round(self, name: str, live: list[Values]) -> None:
        shifts, axis = [], self.placement.channel_axis(name)
        for values in live:
            exact, values[name] = values[name], self.quantizers[name](values[name])
            if name in self._clipping:  # a few clipped values must not move the bias for all
                exact = self.quantizers[name].clip(exact)
            shifts.append(as_pixels(values[name], axis).mean((0, 1)) - as_pixels(exact, axis).mean((0, 1)))
        if len({len(shift) for shift in shifts}) == 1:  # axis 1 of a sequence changes in length
            self._shifts[name] = torch.stack(shifts).mean(0)

    def _fitted_weights(self, node: Node, reads: list[Values]) -> Weights:
        """Bias correction takes out the mean error of the weights' rounding, and of the input's.

        It leaves the drift from earlier layers: taking that out too makes EfficientNet much worse.
        """
        x, folds = node.x, self.placement.mixes_channels(node)
        costs = self.sensitivity.rows.get(node.name), self.sensitivity.columns.get(node.name)
        weights = round_weights(node, reads, self.quantizers[x].scale, folds, costs)
        along = self.placement.channel_axis(x) == node.traits.channel_axis or reads[0][x].dim() == 2
        errors = [mean_error(node, weights, read, self._shifts.get(x) if along else None) for read in reads]
        return replace(weights, bias=weights.bias - torch.stack(errors).mean(0))

    def _passed_on(self, node: Node) -> FakeQuant:
        """The parameters of a layer that passes its inputs' integers on."""
        shapes, names = self.placement.values, self.placement.operands(node)
        parts = [self.quantizers[name] for name in names]
        if node.traits.concatenates:
            widths = [shapes[name].shape[1] for name in names]
            scale = torch.cat([part.scale.expand(n) for part, n in zip(parts, widths)])
            return FakeQuant(scale, torch.cat([part.zero_point.expand(n) for part, n in zip(parts, widths)]))
        if not node.traits.is_view:
            return parts[0]
        x = QTensor(shapes[node.x].to(torch.int8), parts[0].qparams)
        read = {name: shapes[name] for name in node.reads} | {node.x: x}
        q = infer_node(node, read, self.placement.graph.constants).qparams
        scale, zero_point = (parts[0].scale.new_tensor(v).view(-1) for v in (q.scale, q.zero_point))
        return FakeQuant(scale, zero_point)


def mean_error(
    node: Node, weights: Weights, values: Mapping[str, Any], shift: Tensor | None = None
) -> Tensor:
    """How far `weights` put each channel's mean from the float layer's, whose input lacks `shift`.

    A layer is linear up to its activation, so one averaged input stands for the whole chunk.
    """
    name, bare = node.x, node.with_inputs(residual=None, slope=None).with_options(activation=None)
    x, read = values[name], {other: values[other] for other in bare.reads}
    if x.dim() > 1 and len(x) > 1:
        x = x.mean(0, keepdim=True)

    def means(layer: Node, given: Values) -> Tensor:
        return by_channel(apply(layer, given), node.traits.channel_axis).mean(0)

    got = means(*weights.standing_in(bare, read | {name: x}))
    return got - means(
        bare, read | {name: x if shift is None else x - along_channels(shift, x, node.traits.channel_axis)}
    )
