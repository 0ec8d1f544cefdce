"""Simulates the quantized model in float, and fits each layer's weights to the inputs that it really gets."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from gpuq.graph.evaluate import apply, last_reads
from gpuq.graph.infer import infer_node
from gpuq.graph.ir import Node
from gpuq.graph.operators import OPERATORS, WEIGHTED
from gpuq.quant import QTensor
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.grids import Grid, along_channels, choose_grids
from gpuq.quantizer.layout import Layout, operands
from gpuq.quantizer.sensitivity import Sensitivity
from gpuq.quantizer.statistics import Statistics, as_pixels, by_channel, channel_axis, start
from gpuq.quantizer.weights import Weights, round_weights

Tensor = torch.Tensor
Values = dict[str, Any]


class Fit:
    """A grid for each int8 tensor, and weights for each int8 layer."""

    def __init__(self, layout: Layout, statistics: Statistics, sensitivity: Sensitivity) -> None:
        self.layout, self.sensitivity, self.graph = layout, sensitivity, statistics.graph
        self.grids = choose_grids(layout, statistics, sensitivity)
        for node in self.graph.nodes:
            if node.name in layout.passing:
                self.grids[node.name] = self._passed_grid(node)
        self.weights: dict[str, Weights] = {}
        # What rounding has added to each channel's mean.
        self._shifts: dict[str, Tensor] = {}

    def run(self, chunks: list[Batch], nodes: Iterable[Node]) -> list[Values]:
        """Go through the graph's `nodes`, and return the quantized model's outputs for each chunk."""
        graph, layout, device = self.graph, self.layout, chunks[0][0].device
        live = [start(graph, chunk) for chunk in chunks]
        for node, freed in zip(nodes, last_reads(graph.nodes, graph.output_names)):
            reads = [{name: values[name] for name in node.reads} for values in live]
            if node.name in layout.integer:
                for name in set(operands(node)) - layout.integer:
                    self._round(name, reads)
                if node.op in WEIGHTED:
                    self.weights[node.name] = self._fitted_weights(node, reads)
            weights = self.weights.get(node.name)
            for values in live:
                read = reads.pop(0)
                values[node.name] = apply(
                    *(weights.standing_in(node, read) if weights else (node, read)), device
                )
                for name in freed:
                    del values[name]
            if node.name in layout.integer and node.name in layout.rounded:
                self._round(node.name, live)
        return [{name: values[name] for name in graph.output_names} for values in live]

    def _round(self, name: str, live: list[Values]) -> None:
        grid, shifts = self.grids[name], []
        for values in live:
            exact, values[name] = values[name], grid.rounded(values[name])
            shifts.append(as_pixels(values[name]).mean((0, 1)) - as_pixels(exact).mean((0, 1)))
        if len({len(shift) for shift in shifts}) == 1:  # axis 1 of a sequence changes in length
            self._shifts[name] = torch.stack(shifts).mean(0)

    def _fitted_weights(self, node: Node, reads: list[Values]) -> Weights:
        """The bias takes out the mean error of the weights' rounding, and of the input's.

        It leaves the drift from earlier layers: taking that out too makes EfficientNet much worse.
        """
        x, folds = node.reads[0], self.layout.mixes_channels(node)
        prices = self.sensitivity.rows.get(node.name), self.sensitivity.columns.get(node.name)
        weights = round_weights(node, reads, self.grids[x].scale, folds, prices)
        errors = [mean_error(node, weights, read, self._shifts.get(x)) for read in reads]
        return replace(weights, bias=weights.bias - torch.stack(errors).mean(0))

    def _passed_grid(self, node: Node) -> Grid:
        """The grid of a layer that passes its inputs' integers on."""
        shapes, grids = self.layout.values, [self.grids[name] for name in operands(node)]
        if node.op == "cat":
            widths = [shapes[name].shape[1] for name in operands(node)]
            scale = torch.cat([grid.scale.expand(width) for grid, width in zip(grids, widths)])
            return Grid(scale, torch.cat([grid.zero_point.expand(n) for grid, n in zip(grids, widths)]))
        if not OPERATORS[node.op].is_view:
            return grids[0]
        x = QTensor(shapes[node.reads[0]].to(torch.int8), grids[0].qparams)
        read = {name: shapes[name] for name in node.reads} | {node.reads[0]: x}
        q = infer_node(node, read, self.layout.graph.constants).qparams
        return Grid(*(grids[0].scale.new_tensor(v).view(-1) for v in (q.scale, q.zero_point)))


def mean_error(node: Node, weights: Weights, values: Values, shift: Tensor | None = None) -> Tensor:
    """How far `weights` put each channel's mean from the float layer's, whose input lacks `shift`.

    A layer is linear up to its activation, so one averaged input stands for the whole chunk.
    """
    name, bare = node.reads[0], replace(node, inputs=node.inputs[:3]).with_options(activation=None)
    x = values[name].mean(0, keepdim=True) if values[name].dim() > 1 else values[name]
    read = {other: values[other] for other in bare.reads}
    got = apply(*weights.standing_in(bare, read | {name: x}))
    wanted = apply(bare, read | {name: x if shift is None else x - along_channels(shift, x)})
    return by_channel(got - wanted, channel_axis(node)).mean(0)
