"""Writes the integer graph."""

from dataclasses import replace
from typing import Any

import gpuq
from gpuq.graph.evaluate import apply
from gpuq.graph.ir import Graph, Node
from gpuq.graph.operators import OPERATORS
from gpuq.graph.simplify import fold_constants
from gpuq.quant import QParams
from gpuq.quantizer.fit import Fit
from gpuq.quantizer.layout import operands


def build(fit: Fit, notes: dict[str, str]) -> Graph:
    """Layers keep their names. Conversions sit where int8 and float layers meet."""
    return _Builder(fit).build(notes)


class _Builder:
    def __init__(self, fit: Fit) -> None:
        self.fit, self.layout = fit, fit.layout
        self.graph = fit.layout.graph.with_nodes([])
        self.made: dict[tuple[str, str], str] = {}
        # Exact sums take no activation, so theirs follows in float.
        summed = [node for node in self.layout.graph.nodes if node.name in self.layout.sums]
        self.activations = {node.name: kind for node in summed if (kind := node.options.get("activation"))}

    def build(self, notes: dict[str, str]) -> Graph:
        for node in self.layout.graph.nodes:
            if node.name in self.layout.integer:
                node = self._integer(node)
            elif node.op != "size":
                node = node.reading({name: self._float(name) for name in node.reads})
            self.graph.nodes.append(replace(node, notes=(*node.notes, *self._notes(node, notes))))
        outputs = {name: self._float(name) for name in self.graph.output_names}
        nodes = self.graph.nodes
        result = self.graph.with_nodes([], outputs)
        result.nodes = nodes
        return fold_constants(result)

    def _convert(self, op: str, name: str, **options: Any) -> str:
        if (op, name) not in self.made:
            self.made[op, name] = self.graph.add(op, name, name=f"{name}.{op}", **options)
        return self.made[op, name]

    def _float(self, name: str) -> str:
        if name not in self.layout.integer:
            return name
        real = self._convert("dequantize", name)
        if name in self.activations and ("affine", real) not in self.made:
            options = {"activation": self.activations[name]}
            self.made["affine", real] = self.graph.add("affine", real, name=f"{name}.activation", **options)
        return self.made.get(("affine", real), real)

    def _notes(self, node: Node, given: dict[str, str]) -> list[str]:
        if node.name in given:
            return [given[node.name]]
        if node.name in self.layout.sums:
            return ["exact int32 sums"]
        q = node.options.get("qparams")
        return ["per-channel output"] if q and q.channels > 1 else []

    def _quantized(self, name: str) -> str:
        if name in self.layout.integer:
            return name
        return self._convert("quantize", name, qparams=self.fit.grids[name].qparams)

    def _integer(self, node: Node) -> Node:
        grids = self.fit.grids
        inputs = [self._quantized(name) if name in operands(node) else name for name in node.inputs]
        q = None if node.name in self.layout.sums else grids[node.name].qparams
        if node.op == "aten":
            x = node.reads[0]
            with gpuq.use_reference():
                table = gpuq.make_table(
                    lambda real: apply(node, {x: real}), grids[x].qparams, grids[node.name].qparams
                )
            inputs.append(self.graph.constant(table, f"{node.name}.table"))
            return replace(node, op="lookup", inputs=tuple(inputs), options={})
        if weights := self.fit.weights.get(node.name):
            x, read = self._quantized(node.reads[0]), grids[node.reads[0]].qparams
            if self.layout.mixes_channels(node) and read.channels > 1:
                x = self._convert("reinterpret", x, qparams=QParams(max(read.scale), read.zero_point))
            weight = self.graph.constant(weights.stored, f"{node.name}.weight")
            inputs = [x, weight, self.graph.constant(weights.bias.cpu(), f"{node.name}.bias"), *inputs[3:]]
        node = replace(node, inputs=tuple(inputs))
        if node.name in self.activations:
            node = node.with_options(activation=None)
        keeps = node.name in self.layout.passing and node.op != "cat"
        return node.with_options(qparams=q) if OPERATORS[node.op].rounds and not keeps else node
