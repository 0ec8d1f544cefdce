"""Finds what stays in float in a transformer: its residual stream, its norms, and the way into attention.

A few of the stream's channels and tokens are far larger than the rest, so no int8 range fits it.
"""

from typing import Any

from gpuq.graph.ir import Graph, Node
from gpuq.graph.layers import PRODUCTS
from gpuq.graph.passes.groups import Groups
from gpuq.quantizer.ops import is_float, last_activation

_NORMS = ("layer_norm", "rms_norm")


def streams(graph: Graph, values: dict[str, Any]) -> list[Node]:
    """The nodes that carry values to a layer norm, back to the layers with weights that add to them.

    Without attention among those layers' inputs, as in ConvNeXt, it is no transformer's stream.
    """
    members, groups = set[str](), Groups()
    for node in reversed(graph.nodes):
        if (node.function or node.op) in _NORMS or node.name in members:
            carried = [
                name for name in _carried(node) if is_float(values[name]) and name not in graph.constants
            ]
            members.update([node.name, *carried])
            groups.join(node.name, *carried)
    attended, found = set[str](), set[str]()
    for node in graph.nodes:
        if _is_attention(node, graph) or attended.intersection(node.activations[:1] or node.reads):
            if node.name in members:
                found.add(groups.root(node.name))
            elif not node.traits.weighted and not node.traits.on_sizes:
                attended.add(node.name)
    return [node for node in graph.nodes if node.name in members and groups.root(node.name) in found]


def beside(graph: Graph, stream: list[Node]) -> list[Node]:
    """The arithmetic on the stream's values, as when DETR adds positions, and what makes those positions.

    In int8 it would round the stream under one scale, where a linear layer's input can have one per feature.
    """
    found, learned = {node.name for node in stream}, set[str]()
    for node in graph.nodes:
        if (node.traits.pointwise or node.traits.is_view) and found.intersection(node.reads):
            found.add(node.name)
        if node.traits.weighted or (learned.intersection(node.reads) and not node.traits.on_sizes):
            learned.add(node.name)
    for node in reversed(graph.nodes):
        if node.name in found and not node.traits.weighted:
            found.update(set(node.reads) - learned)
    return [node for node in graph.nodes if node.name in found and not node.traits.on_sizes]


def before_attention(graph: Graph) -> list[Node]:
    """The nodes between a layer with weights and attention, such as a scaling, that nothing else reads."""
    readers, found = graph.readers(), dict[str, Node]()
    for node in reversed(graph.nodes):
        users = [r for r in readers[node.name] if r is None or not r.traits.on_sizes]
        leads_there = users and all(r and (r.name in found or _is_attention(r, graph)) for r in users)
        if leads_there and (node.traits.pointwise or node.traits.moves):
            found[node.name] = node
    return list(found.values())


def _carried(node: Node) -> list[str]:
    """A residual before an activation is a CNN's, as are the images before a pool."""
    if node.traits.weighted:
        return [node.residual] if node.residual and not last_activation(node) else []
    return [] if node.traits.resamples else node.reads


def _is_attention(node: Node, graph: Graph) -> bool:
    """A product of two computed tensors."""
    return node.function in PRODUCTS and sum(name not in graph.constants for name in node.reads) > 1
