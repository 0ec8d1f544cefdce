"""Reads each group of dequantize, float op and quantize as its integer op.

Every quantize in the source remains one rounding, so a convolution followed by an add keeps both.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import gpuq
from gpuq.graph import aten
from gpuq.graph.evaluate import apply
from gpuq.graph.fuse import is_activation
from gpuq.graph.ir import Graph, Node
from gpuq.graph.operators import MAX_POOLS, OPERATORS, WEIGHTED
from gpuq.graph.simplify import fold_constants, remove_dead, simplify
from gpuq.quant import RANGES, QParams, QTensor
from gpuq.spec.checks import BYTES

_FINISHED = (*WEIGHTED, "add", "sub", "mul", "affine")  # these take an activation and a clamp
_WINDOWED = ("avg_pool", "adaptive_avg_pool", "global_avg_pool", "resize")
_LONGEST_TABLE_CHAIN = 16


def fold_qdq(graph: Graph) -> Graph:
    """A float op that has no integer form, or lacks a quantized input, stays as it is."""
    return _Folder(fold_constants(graph, dequantize=False)).fold()


class _Folder:
    """Adds an integer twin beside each float node that can have one. The unread float nodes then drop out."""

    def __init__(self, graph: Graph) -> None:
        self.source, self.graph = graph, graph.with_nodes([])
        self.floats: dict[str, Node] = {}
        # The float values that are exactly a dequantized value, and that value.
        self.integers: dict[str, str] = {}
        self.qparams = {name: x.qparams for name, x in graph.constants.items() if isinstance(x, QTensor)}
        self.qparams |= {value.name: value.qparams for value in graph.inputs if value.qparams}
        self.twins: dict[str, str] = {}
        self.made: dict[tuple[str, QParams], str] = {}

    def fold(self) -> Graph:
        renames: dict[str, str] = {}
        for node in self.source.nodes:
            node = node.reading(renames)
            if node.op == "quantize" and (twin := self._rounded(node.reads[0], node.options["qparams"])):
                renames[node.name] = twin
            elif node.op == "dequantize":
                self.integers[node.name] = node.reads[0]
                self._emit(node)
            elif node.input(0) in self.qparams or node.op in ("quantize", "wrap"):
                self._emit(node)
            else:
                self.floats[node.name] = node
                self.graph.nodes += self._without_rounding(node) or [node]
        graph = remove_dead(self.graph.with_nodes(self.graph.nodes, renames))
        # A twin takes its layer's name, once the float node has gone.
        live = {node.name for node in graph.nodes}
        names = {name: twin for twin, name in self.twins.items() if twin in live and name not in live}
        renames = {twin: name for name, twin in names.items()}
        nodes = [replace(node, name=renames.get(node.name, node.name)) for node in graph.nodes]
        return simplify(graph.with_nodes(nodes, renames))

    def _emit(self, node: Node) -> str:
        self.graph.nodes.append(node)
        first = self.qparams.get(node.input(node.op == "lookup") or "")
        if node.op not in ("dequantize", "unwrap", "size") and (q := node.options.get("qparams") or first):
            self.qparams[node.name] = q
        return node.name

    def _twin(self, node: Node, inputs: Any, **options: Any) -> str:
        name = self.graph.fresh(f"{node.name}.int")
        self.twins[name] = node.name
        return self._emit(replace(node, name=name, inputs=tuple(inputs)).with_options(**options))

    def _bytes(self, name: str | None) -> str | None:
        """The 8-bit value behind a float one."""
        integer = self.integers.get(name or "")
        return integer if integer in self.qparams and self.qparams[integer].dtype in BYTES else None

    def _without_rounding(self, node: Node) -> list[Node] | None:
        """The same floats, from an integer op that needs no parameters for its result."""
        x = self.integers.get(node.input(0) or "")
        if x is None:
            return None
        if node.op == "size":
            return [replace(node, inputs=(x,))]
        if x in self.graph.constants:
            if not OPERATORS[node.op].is_view or not set(node.reads[1:]) <= set(self.graph.constants):
                return None
            value = apply(replace(node, inputs=(x, *node.inputs[1:])), self.graph.constants)
            twin = self.integers[node.name] = self.graph.constant(value, node.name)
            self.qparams[twin] = value.qparams
        elif only_selects(node) and self._bytes(node.inputs[0]) and self.qparams[x].channels == 1:
            twin = self.integers[node.name] = self._twin(node, (x, *node.inputs[1:]))
        elif node.op in WEIGHTED and node.input(3) is None and (inputs := self._operands(node)):
            twin = self._twin(node, inputs, activation=None)
            if activation := node.options.get("activation"):
                sums = self.graph.add("dequantize", twin)
                return [Node("affine", node.name, (sums,), {"activation": activation})]
        else:
            return None
        return [Node("dequantize", node.name, (twin,))]

    def _quantized(self, name: str, q: QParams) -> str:
        return self._rounded(name, q) or self._emit(
            Node("quantize", self.graph.fresh(f"{name}.quantize"), (name,), {"qparams": q})
        )

    def _rounded(self, name: str, q: QParams) -> str | None:
        """The float value `name` under `q`, if integer ops can give it."""
        if (name, q) not in self.made and q.dtype in BYTES and (twin := self._round(name, q)):
            self.made[name, q] = twin
        return self.made.get((name, q))

    def _round(self, name: str, q: QParams) -> str | None:
        if (x := self.integers.get(name)) is not None:
            if self.qparams.get(x) == q:
                return x
            return self._emit(
                Node("requantize", self.graph.fresh(f"{name}.requantize"), (x,), {"qparams": q})
            )
        node = self.floats.get(name)
        if node is None:
            return None
        if node.op == "cat":
            parts = [
                self._bytes(part) or (q.channels == 1 and self._quantized(part, q)) for part in node.reads
            ]
            return self._twin(node, parts, qparams=q) if all(parts) else None
        if (only_selects(node) or node.op == "pad") and q.channels == 1:
            # Rounding commutes with these. Pooling never stays in float.
            x = (
                self._rounded(node.reads[0], q)
                if OPERATORS[node.op].is_view
                else self._quantized(node.reads[0], q)
            )
            return x and self._twin(node, (x, *node.inputs[1:]))
        layer, options = self._finished(node, q)
        if q.channels > 1 and (q.axis != 1 or layer.op in ("linear", "mean", "softmax")):
            return None  # the op may mix the values of that axis
        if OPERATORS[layer.op].rounds and (inputs := self._operands(layer)):
            return self._twin(layer, inputs, qparams=q, **options)
        return self._table(node, q)

    def _finished(self, last: Node, q: QParams) -> tuple[Node, dict[str, Any]]:
        """The layer before `last`, if `last` can be its activation or clamp, and the options for that."""
        layer = self.floats.get(last.reads[0]) if last.reads else None
        if layer is None or layer.op not in _FINISHED or layer.options.get("activation"):
            return last, {}
        layer = replace(layer, fused=(*layer.fused, last.name))
        if is_activation(last):
            return layer, {"activation": last.options["activation"]}
        if (bounds := _clip_bounds(last)) is not None and q.channels == 1:
            with gpuq.use_reference():
                low, high = gpuq.quantize(torch.tensor(bounds), q).data.tolist()
            return layer, {} if (low, high) == RANGES[q.dtype] else {"clamp": (min(low, high), high)}
        return last, {}

    def _operands(self, node: Node) -> list[str | None] | None:
        """The inputs of the node's integer form."""
        x = self._bytes(node.input(0))
        if x is None:
            return None
        if node.op == "affine":
            return [x, *node.inputs[1:]]
        q = self.qparams[x]
        if q.channels > 1 and (
            node.op in (*WEIGHTED, "softmax", "mean") or (q.axis != 1 and node.op in _WINDOWED)
        ):
            return None
        if node.op not in WEIGHTED:
            inputs = [self._bytes(name) for name in node.inputs]
            return inputs if all(inputs) else None
        weight: Any = self.graph.constants.get(self._bytes(node.inputs[1]) or "")
        residual = self._bytes(node.input(3))
        if weight is None or (node.input(3) and not residual):
            return None
        if weight.qparams.channels > 1 and weight.qparams.axis % len(weight.shape) != (
            node.op == "conv_transpose"
        ):
            return None
        bias = node.input(2) and self._bias(node.reads[2], self.qparams[x], weight.qparams)
        return None if node.input(2) and not bias else [x, self.integers[node.reads[1]], bias, residual]

    def _bias(self, name: str, x: QParams, weight: QParams) -> str | None:
        bias = self.graph.constants.get(self.integers.get(name, name))
        if not isinstance(bias, QTensor):
            return None if bias is None else name
        expected = np.resize(np.float32(x.scale) * np.float32(weight.scale), bias.data.numel())
        at_sum_scale = np.allclose(np.resize(bias.qparams.scale, len(expected)), expected, rtol=1e-4, atol=0)
        if bias.dtype == torch.int32 and at_sum_scale and not np.any(bias.qparams.zero_point):
            return self.graph.constant(bias.data, name)
        with gpuq.use_reference():
            return self.graph.constant(gpuq.dequantize(bias), name)

    def _table(self, last: Node, q: QParams) -> str | None:
        """A lookup for a chain of pointwise ops on one quantized value."""
        chain: dict[str, Node] = {}
        values: dict[str, Any] = {}
        roots: set[str] = set()

        def visit(name: str) -> bool:
            constant = self.graph.constants.get(self.integers.get(name, name))
            if constant is not None:
                if math.prod(constant.shape) != 1 or len(constant.shape) > 1:
                    return False
                values[name] = gpuq.dequantize(constant) if isinstance(constant, QTensor) else constant
            elif self._bytes(name):
                roots.add(name)
            elif name not in chain:
                node = self.floats.get(name)
                visits.append(name)
                if node is None or len(visits) > _LONGEST_TABLE_CHAIN or not is_pointwise(node):
                    return False
                if not all(map(visit, node.reads)):
                    return False
                chain[name] = node
            return True

        def function(real: torch.Tensor) -> torch.Tensor:
            values.update(dict.fromkeys(roots, real))
            for node in chain.values():
                values[node.name] = apply(node, values)
            return values[last.name]

        visits: list[str] = []
        with gpuq.use_reference():
            if not visit(last.name) or len(sources := {self.integers[name] for name in roots}) != 1:
                return None
            x = sources.pop()
            if self.qparams[x].channels > 1 or q.channels > 1:
                return None
            table = gpuq.make_table(function, self.qparams[x], q)
        fused = tuple(name for name in chain if name != last.name)
        lookup = Node("lookup", last.name, fused=fused, notes=last.notes)
        return self._twin(lookup, (x, self.graph.constant(table, f"{last.name}.table")))


def only_selects(node: Node) -> bool:
    """Whether each value of the result is one of the input's, or zero."""
    if node.op == "resize":
        return node.options.get("mode", "nearest").startswith("nearest")
    return (
        OPERATORS[node.op].is_view
        or node.op in MAX_POOLS
        or (node.op == "pad" and not node.options.get("value"))
    )


def is_pointwise(node: Node) -> bool:
    if node.op == "aten":
        op: Any = aten.resolve(node.options["target"])
        # Some activations are made of other ops, and carry no tag.
        return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED
    return node.op in ("add", "sub", "mul", "affine")


_UNTAGGED = (
    "hardswish",
    "hardsigmoid",
    "hardtanh",
    "relu6",
    "elu",
    "selu",
    "celu",
    "mish",
    "softplus",
    "log_sigmoid",
)


def _clip_bounds(node: Node) -> tuple[float, float] | None:
    """The limits of a clamp between two numbers."""
    target = (
        node.options["target"].removeprefix("aten.") if node.op == "aten" and len(node.reads) == 1 else None
    )
    if target not in ("clamp.default", "clip.default", "hardtanh.default"):
        return None
    args = node.options.get("args", ())[0 if node.inputs else 1 :]
    if node.options.get("kwargs") or (target == "hardtanh.default" and len(args) < 2):
        return None
    low, high = (*args, None, None)[:2]
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)
