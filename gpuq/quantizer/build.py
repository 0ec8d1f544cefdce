"""Writes the integer graph."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.rewrite import Rewriter
from gpuq.graph.passes.simplify import fold_constants
from gpuq.graph.passes.tables import as_lookup
from gpuq.quant import QParams
from gpuq.quantizer.callers_type import in_callers_type
from gpuq.quantizer.plan import Plan
from gpuq.quantizer.report import ACCUMULATORS, NARROWED, PER_CHANNEL_OUTPUT
from gpuq.quantizer.simulation import Simulation
from gpuq.ref.epilogue import COARSE_IN_FLOAT

_FAST_SILU_ERROR = 1.7e-3


def build(simulation: Simulation, plan: Plan) -> Graph:
    """Layers keep their names. Conversions sit where int8 and float layers meet."""
    writer = _GraphWriter(simulation, plan)
    return fold_constants(writer.run(writer.visit, writer.as_float))


class _GraphWriter(Rewriter):
    def __init__(self, simulation: Simulation, plan: Plan) -> None:
        super().__init__(simulation.placement.graph)
        self.simulation, self.placement, self.plan = simulation, simulation.placement, plan
        self.converted: dict[tuple[str, str], str] = {}
        self.narrow = in_callers_type(self.placement, simulation.statistics, plan.delicate)
        # The float result of each layer whose activation follows as an op of its own.
        self.finished: dict[str, str] = {}

    def visit(self, node: Node) -> str:
        written = node
        if node.name in self.placement.integer:
            written = self._lookup(node) if node.target else self._integer(node)
        elif node.op != "size":
            written = node.reading({name: self.as_float(name) for name in node.reads})
        self.emit(replace(written, notes=(*node.notes, *self._notes(written))))
        if not self.placement.is_int8(node.name):
            self._typed_as(node.name, node.name)
        activation = node.options.get("activation")
        if node.name in self.placement.accumulators and activation in COARSE_IN_FLOAT:
            last = self.add("affine", node.name, name=f"{node.name}.activation", activation=activation)
            self.finished[node.name] = self._typed_as(last, node.name)
        return node.name

    def _typed_as(self, name: str, source: str) -> str:
        """Give a float node the type that was chosen for the value `source`."""
        self.nodes[name] = replace(self.nodes[name], in_callers_type=source in self.narrow)
        return name

    def _convert(self, op: str, name: str, source: str | None = None, **options: Any) -> str:
        if (op, name) not in self.converted:
            self.converted[op, name] = self.add(op, source or name, name=f"{name}.{op}", **options)
        return self.converted[op, name]

    def as_float(self, name: str) -> str:
        if self.placement.is_int8(name):
            return self._typed_as(self._convert("dequantize", name), name)
        return self.finished.get(name, name)

    def _quantized(self, name: str) -> str:
        if self.placement.is_int8(name):
            return name
        qparams = self.simulation.quantizers[name].qparams
        return self._convert("quantize", name, self.as_float(name), qparams=qparams, notes=self._cuts(name))

    def _notes(self, node: Node) -> list[str]:
        if node.name in self.plan.floats:
            return [self.plan.floats[node.name]]
        if node.name in self.placement.accumulators:
            return [ACCUMULATORS]
        q = node.options.get("qparams")
        notes = [PER_CHANNEL_OUTPUT] if q and q.channels > 1 else []
        return notes + (self._cuts(node.name) if self.placement.is_int8(node.name) else [])

    def _cuts(self, name: str) -> list[str]:
        """Notes on what the check did to a tensor's range."""
        limit = self.plan.limits.get(name)
        return [NARROWED] * (name in self.plan.shares) + (
            [] if limit is None else [f"clips near {limit:.3g}"]
        )

    def _lookup(self, node: Node) -> Node:
        """A function of one int8 tensor, as a table."""
        x, y = (self.simulation.quantizers[name].qparams for name in (node.x, node.name))
        real = replace(node, name=self.graph.fresh("real"), inputs=(self.add("dequantize", node.x),))
        last = Node("quantize", node.name, (self.emit(real),), {"qparams": y})
        lookup: Any = as_lookup(self, last, {node.x: x}, f"{node.name}.table")
        return replace(lookup, fused=node.fused)

    def _integer(self, node: Node) -> Node:
        placement, quantizers = self.placement, self.simulation.quantizers
        q = quantizers[node.name].qparams if placement.is_int8(node.name) else None
        source, operands, mixes = node.x, placement.operands(node), placement.mixes_channels(node)
        residual = node.residual
        node = replace(node, inputs=tuple(self._quantized(n) if n in operands else n for n in node.inputs))
        if q is None:
            node = self._with_float_result(node, residual)
        if weights := self.simulation.weights.get(node.name):
            x, read = node.x, quantizers[source].qparams
            if mixes and read.channels > 1:
                x = self._convert("reinterpret", x, qparams=QParams(max(read.scale), read.zero_point))
            weight = self.graph.constant(weights.stored, f"{node.name}.weight")
            bias = self.graph.constant(weights.bias.cpu(), f"{node.name}.bias")
            node = node.with_inputs(x=x, weight=weight, bias=bias)
        is_layer = node.traits.weighted or node.traits.normalizes
        if q is not None and is_layer and node.options.get("activation") == "silu":
            is_close = np.median(q.scale) > 2 * _FAST_SILU_ERROR  # within half a step
            node = node.with_options(activation="fast_silu" if is_close else "silu")
        keeps = node.name in placement.passthrough and not node.traits.concatenates
        return node.with_options(qparams=q) if q and node.traits.rounds and not keeps else node

    def _with_float_result(self, node: Node, residual: str) -> Node:
        """The residual is read as it is stored, unless its scales lie along another axis."""
        if residual:
            q = self.simulation.quantizers[residual].qparams if self.placement.is_int8(residual) else None
            rank = self.placement.values[residual].dim()
            fits = q is not None and (q.axis is None or q.axis % rank == node.traits.channel_axis % rank)
            node = node.with_inputs(residual=residual if fits else self.as_float(residual))
        if node.options.get("activation") in COARSE_IN_FLOAT:
            node = node.with_options(activation=None)
        return node.with_options(dtype=torch.float32)
