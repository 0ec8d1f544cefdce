"""Writes the integer graph."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.rewrite import Rewriter
from gpuq.graph.passes.simplify import fold_constants
from gpuq.graph.passes.tables import as_lookup
from gpuq.quant import QParams
from gpuq.quantizer.plan import Plan
from gpuq.quantizer.report import ACCUMULATORS
from gpuq.quantizer.simulation import Simulation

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
        # The float result of each layer that writes its accumulators.
        self.finished: dict[str, str] = {}

    def visit(self, node: Node) -> str:
        written = node
        if node.name in self.placement.integer:
            written = self._lookup(node) if node.target else self._integer(node)
        elif node.op != "size":
            written = node.reading({name: self.as_float(name) for name in node.reads})
        self.emit(replace(written, notes=(*node.notes, *self._notes(written))))
        if node.name in self.placement.accumulators:
            self.finished[node.name] = self._float_epilogue(node)
        return node.name

    def _convert(self, op: str, name: str, source: str | None = None, **options: Any) -> str:
        if (op, name) not in self.converted:
            self.converted[op, name] = self.add(op, source or name, name=f"{name}.{op}", **options)
        return self.converted[op, name]

    def as_float(self, name: str) -> str:
        if self.placement.is_int8(name):
            return self._convert("dequantize", name)
        return self.finished.get(name, name)

    def _quantized(self, name: str) -> str:
        if self.placement.is_int8(name):
            return name
        qparams = self.simulation.quantizers[name].qparams
        return self._convert("quantize", name, self.as_float(name), qparams=qparams)

    def _float_epilogue(self, node: Node) -> str:
        """Accumulators take no residual and no activation, so those follow in float."""
        real, activation = self._convert("dequantize", node.name), node.options.get("activation")
        if other := node.residual:
            real = self.add("add", real, self.as_float(other), name=f"{node.name}.add")
        if activation is not None:
            terms = (None, None, node.slope) if node.slope else ()
            return self.add("affine", real, *terms, name=f"{node.name}.activation", activation=activation)
        return real

    def _notes(self, node: Node) -> list[str]:
        if node.name in self.plan.floats:
            return [self.plan.floats[node.name]]
        if node.name in self.placement.accumulators:
            return [ACCUMULATORS]
        q, limit = node.options.get("qparams"), self.plan.limits.get(node.name)
        notes = ["per-channel output"] if q and q.channels > 1 else []
        return notes + ([] if limit is None else [f"clips near {limit:.3g}"])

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
        if q is None:
            node = replace(node, inputs=node.inputs[:3]).with_options(activation=None)
        source, operands, mixes = node.x, placement.operands(node), placement.mixes_channels(node)
        node = replace(node, inputs=tuple(self._quantized(n) if n in operands else n for n in node.inputs))
        if weights := self.simulation.weights.get(node.name):
            x, read = node.x, quantizers[source].qparams
            if mixes and read.channels > 1:
                x = self._convert("reinterpret", x, qparams=QParams(max(read.scale), read.zero_point))
            weight = self.graph.constant(weights.stored, f"{node.name}.weight")
            bias = self.graph.constant(weights.bias.cpu(), f"{node.name}.bias")
            node = node.with_inputs(x=x, weight=weight, bias=bias)
        if q is not None and node.traits.weighted and node.options.get("activation") == "silu":
            is_close = np.median(q.scale) > 2 * _FAST_SILU_ERROR  # within half a step
            node = node.with_options(activation="fast_silu" if is_close else "silu")
        keeps = node.name in placement.passthrough and not node.traits.concatenates
        return node.with_options(qparams=q) if node.traits.rounds and not keeps else node
