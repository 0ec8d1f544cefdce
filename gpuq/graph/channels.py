"""Finds the tensors whose axis 1 has one length for every input. Only those may have values per channel.

Lengths in the example prove nothing: a height can equal a number of channels by chance.
"""

from collections.abc import Mapping
from typing import Any

from gpuq.graph.ir import Graph, Node
from gpuq.graph.views import is_length


class FixedChannels:
    """The names of those tensors, constants apart. `values` holds the shape of every value."""

    def __init__(self, graph: Graph, values: Mapping[str, Any]) -> None:
        self._values, self._constants = values, graph.constants
        self._names = {declared.name for declared in graph.inputs if 1 not in declared.free}
        self._names.update(graph.constants)
        self._pooled = {node.name for node in graph.nodes if node.op == "global_avg_pool"}
        for node in graph.nodes:
            self.visit(node)

    def __contains__(self, name: str) -> bool:
        return name in self._names and name not in self._constants and self._rank(name) > 1

    def visit(self, node: Node) -> None:
        if self._rank(node.name) < 2:
            return
        if self._has_channel_constants(node):
            self._names |= {node.name, node.x}
        elif self._follows_from_inputs(node):
            self._names.add(node.name)

    def _rank(self, name: str) -> int:
        return len(getattr(self._values[name], "shape", ()))

    def _has_channel_constants(self, node: Node) -> bool:
        """Whether the layer's own weights fit only one number of channels."""
        traits = node.traits
        if traits.weighted:
            return node.weight in self._constants and traits.channel_axis % self._rank(node.name) == 1
        terms = [
            self._constants[name] for name in (node.weight, node.bias, node.slope) if name in self._constants
        ]
        return traits.channelwise and any(term.shape.numel() > 1 for term in terms)

    def _follows_from_inputs(self, node: Node) -> bool:
        tensors = [name for name in node.reads if hasattr(self._values[name], "shape")]
        traits, rank = node.traits, self._rank(node.name)
        if traits.concatenates or traits.pointwise:
            # An operand of lower rank broadcasts another of its axes onto axis 1.
            known = [name in self._names and self._rank(name) == rank for name in tensors]
            absent = [name in self._constants or self._rank(name) < rank - 1 for name in tensors]
            wide = any(ok and self._values[name].shape[1] > 1 for ok, name in zip(known, tensors))
            return all(map(max, known, absent)) or (wide and traits.pointwise)
        if node.op == "reshape" and is_length(node.options["shape"][1]):
            return True
        if not tensors or (_merges_channels(node) and node.x not in self._pooled):
            return False
        return tensors[0] in self._names and keeps_channels(
            node, self._values[tensors[0]], self._values[node.name]
        )


def keeps_channels(node: Node, x: Any, result: Any) -> bool:
    """Whether axis 1 of the result is axis 1 of the first input `x`, or a constant choice from it."""
    has_channels = len(x.shape) > 1 and len(result.shape) > 1
    return has_channels and node.traits.keeps_channels(node.options, x.shape, result.shape)


def _merges_channels(node: Node) -> bool:
    """Whether axis 1 of the result takes in other axes, which may be free though the example's are 1."""
    if node.op == "flatten":
        return node.options.get("start", 1) < 2
    return node.op == "reshape" and node.options["shape"][1] is not None
