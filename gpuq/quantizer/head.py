"""The end of a model: its last layers with weights, and the ops that only decode their results."""

from typing import Any

import torch

from gpuq.graph.ir import Graph, Node
from gpuq.quantizer.ops import has_floats, is_join, jumps, last_activation

# A last layer's activation of this kind gives probabilities, of which 8 bits would lose the small ones.
_PROBABILITIES = ("sigmoid", "hardsigmoid")


class Head:
    """`values` holds the shape of every value.

    `decoding` names the ops that no layer with weights follows, and `last_layers` the layers that they or the
    user read. Those in `fused_decoding` have some of the decoding as their activation or residual.
    """

    def __init__(self, graph: Graph, values: dict[str, Any]) -> None:
        self.graph, self.values = graph, values
        self._producers, self._readers = graph.producers(), graph.readers()
        self._layers = {node.name for node in graph.nodes if self._is_layer(node)}
        self._computed: set[str] = set()  # the values that depend on a layer
        for node in graph.nodes:
            if node.name in self._layers or self._computed.intersection(_data_reads(node)):
                self._computed.add(node.name)

        self.decoding: set[str] = set()
        self.fused_decoding: set[str] = set()
        feeds_layer: set[str] = set()
        for node in reversed(graph.nodes if self._layers else []):
            reads = _data_reads(node)
            if node.name not in feeds_layer and node.name not in self._layers:
                self.decoding.add(node.name)
                continue
            if node.name not in feeds_layer and self._adds_offset(node):
                self.fused_decoding.add(node.name)
                reads = reads[:1]
            elif node.name not in feeds_layer and node.options.get("activation") in _PROBABILITIES:
                self.fused_decoding.add(node.name)
            feeds_layer.update(reads)
        self.last_layers = {
            name
            for name in self._layers
            if any(
                r is None or (r.name in self.decoding and name in _data_reads(r)) for r in self._readers[name]
            )
        }

    def arithmetic(self) -> set[str]:
        """The decoding ops that compute, and the concatenations on the way to them."""
        found: set[str] = set()
        before: set[str] = set()
        for node in reversed(self.graph.nodes):
            if node.name in self.decoding and not node.traits.on_sizes:
                computes = not (node.traits.moves or node.traits.resamples or node.traits.concatenates)
                if computes or (node.traits.concatenates and node.name in before):
                    found.add(node.name)
                if computes or node.name in before:
                    before.update(node.reads)
        return found

    def judged(self) -> list[str]:
        """The tensors by which to judge the model: its outputs, and the parts that were joined into them.

        The smallest error can flip an arg max or a threshold, so the values before one stand in for its
        result.
        """
        decided: set[str] = set()
        wanted = set(self.graph.output_names)
        for node in self.graph.nodes:
            follows = node.name in self.decoding and decided.intersection(node.reads)
            discrete = not has_floats(self.values[node.name]) or jumps(node)
            if node.name in self._computed and (follows or discrete):
                decided.add(node.name)
            if node.name in self.decoding and is_join(node):
                wanted.update(name for name in node.reads if name in self._computed)
            elif node.name in self._computed and _is_indices(self.values[node.name]):
                wanted.add(node.name)
        for node in reversed(self.graph.nodes):
            if node.name in wanted and (node.name in decided or not torch.is_tensor(self.values[node.name])):
                wanted.remove(node.name)
                wanted.update(name for name in _data_reads(node) if name in self._computed)
        return [n.name for n in self.graph.nodes if n.name in wanted and has_floats(self.values[n.name])]

    def _is_layer(self, node: Node) -> bool:
        """A weighted sum of a softmax is no layer: it is how detectors read a distance from its bins."""
        if not node.traits.weighted or node.weight not in self.graph.constants:
            return False
        source = self._source(node.x)
        reads_softmax = source is not None and source.traits.gives_distribution
        return not (reads_softmax and self.values[node.weight].shape[0] == 1)

    def _adds_offset(self, node: Node) -> bool:
        """Whether a layer's residual is an anchor, the model's input or the like, and no skip connection."""
        if not (name := node.residual) or last_activation(node) not in (None, *_PROBABILITIES):
            return False
        read = any(r and r.name in self._layers and r.x == name for r in self._readers[name])
        return name not in self._layers and not (read and name in self._computed)

    def _source(self, name: str) -> Node | None:
        node = self._producers.get(name)
        while node is not None and node.traits.moves:
            node = self._producers.get(node.x)
        return node


def _data_reads(node: Node) -> list[str]:
    """The values whose contents the op reads. Some take only a shape or a type from a tensor."""
    name = node.function
    if node.op == "size" or name.startswith("new_") or name.endswith("_like"):
        return []
    return node.reads[:1] if name == "type_as" else node.reads


def _is_indices(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype == torch.int64
