"""Decides which layers run in int8, which tensors are rounded, and what their parameters may vary over."""

from collections.abc import Collection
from enum import IntEnum
from typing import Any

from gpuq.graph.channels import FixedChannels, keeps_channels
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.channels import FIRST_LAYER_CHANNELS
from gpuq.quantizer import ops
from gpuq.quantizer.statistics import channel_axes
from gpuq.quantizer.targets import GPUQ, Target


class Granularity(IntEnum):
    PER_TENSOR = 0
    PER_CHANNEL_SCALE = 1  # one zero point, so a layer that mixes channels can fold the scales into weights
    PER_CHANNEL = 2


class Placement:
    """`values` holds the shape of every value.

    `floats` names the layers to keep in float, `unrounded` the layers with weights that must not round their
    results, and `decoding` the ops that run in int8 only if their inputs already are.

    A layer in `integer` reads int8. It then is one of the `accumulators`, which write floats, or a
    `passthrough` for its inputs' integers, or rounds. `rounded` holds the tensors that need their own range.
    """

    def __init__(
        self,
        graph: Graph,
        values: dict[str, Any],
        floats: Collection[str],
        unrounded: Collection[str],
        decoding: Collection[str],
        target: Target = GPUQ,
    ) -> None:
        self.graph, self.values, self.readers, self.target = graph, values, graph.readers(), target
        self._floats, self._decoding = floats, decoding
        self.fixed_channels = FixedChannels(graph, values)
        self._axes, self._producers = channel_axes(graph), graph.producers()
        self.integer: set[str] = set()
        self.accumulators: set[str] = set()
        self._computed_in_float: set[str] = set()
        for node in graph.nodes:
            self._classify(node, node.name in unrounded)
        self.passthrough: set[str] = set()
        self.granularity: dict[str, Granularity] = {}
        self._read_as_int8: set[str] = set()
        self._read_by_kept: set[str] = set()
        for node in reversed(graph.nodes):
            if node.name in self.integer:
                self._place(node)
            computes = node.name not in self.integer and not (node.traits.moves or node.traits.on_sizes)
            if computes or node.name in floats or (node.name in self._read_by_kept and node.traits.moves):
                self._read_by_kept.update(node.reads)
        self.rounded = (self._read_as_int8 | self.integer - self.accumulators) - self.passthrough

    def is_int8(self, name: str) -> bool:
        """Whether the layer writes int8. Any other tensor is quantized where an int8 layer reads it."""
        return name in self.integer and name not in self.accumulators

    def channel_axis(self, name: str) -> int:
        """The axis along which a tensor may have parameters: 1, or -1 for a linear layer's features."""
        return self._axes[name] if self.values[name].dim() > 2 else 1

    def operands(self, node: Node) -> list[str]:
        """The tensors that an int8 layer reads as int8."""
        return [node.x] if node.name in self.accumulators else node.activations

    def mixes_channels(self, node: Node) -> bool:
        """Whether this is a layer with weights, other than a depthwise convolution."""
        groups = node.options.get("groups", 1)
        return node.traits.weighted and (groups == 1 or groups != self.values[node.x].shape[1])

    def is_image(self, name: str) -> bool:
        """Whether a first convolution can quantize this tensor as it reads it, if it has one scale."""
        shape = self.values[name].shape
        is_narrow = len(shape) > 2 and shape[1] <= FIRST_LAYER_CHANNELS and self.channel_axis(name) == 1
        return is_narrow and name not in self.integer

    def integer_reads(self, name: str) -> list[tuple[Node, str]]:
        """Each layer that reads this tensor's integers, and the name under which they have reached it."""
        found: dict[tuple[Node, str], None] = {}
        waiting = [name]
        while waiting:
            for node in self.readers[read := waiting.pop()]:
                if node and node.name in self.integer and read in self.operands(node):
                    waiting += [node.name] * (node.name in self.passthrough and (node, read) not in found)
                    found[node, read] = None
        return list(found)

    def _classify(self, node: Node, unrounded: bool) -> None:
        if node.name not in self._floats and self._runs_in_int8(node):
            self.integer.add(node.name)
            if unrounded:
                self.accumulators.add(node.name)
                self._computed_in_float.add(node.name)
        elif not node.traits.moves or node.x in self._computed_in_float:
            self._computed_in_float.add(node.name)

    def _runs_in_int8(self, node: Node) -> bool:
        """Whether the layer can run in int8 and, by its trait `int8`, should."""
        operands = node.activations
        if not operands or not all(ops.is_float(self.values[name]) for name in (node.name, *operands)):
            return False
        if node.name in self._decoding and not all(map(self.is_int8, operands)):
            return False
        follows = self.is_int8(operands[0])
        amid_floats = all(
            name in self._computed_in_float or (name in self.graph.constants and name != operands[0])
            for name in operands
        )
        traits = node.traits
        if node.target:
            return follows and ops.is_unary(node)  # as a table
        if traits.integer is None or not (traits.rounds or traits.selects):
            return False
        if not all(name in self.graph.constants for name in node.inputs if name and name not in operands):
            return False
        policies = {
            "always": True,
            "unless_amid_floats": not amid_floats,
            "after_int8": follows,
            "never": False,
        }
        return policies[traits.int8]

    def _place(self, node: Node) -> None:
        """Called after all of the node's readers."""
        name = node.name
        if node.traits.is_view and name not in self._read_as_int8:
            self.integer.remove(name)  # so that the layer before it need not round
            return
        if not node.traits.per_channel_result:
            self.granularity[name] = Granularity.PER_TENSOR
        granularity = self.granularity.setdefault(name, self._finest(name))
        is_bare = not (node.options.get("activation") or node.residual)
        if (
            node.traits.weighted
            and name not in self._read_as_int8
            and (is_bare or name in self._read_by_kept or self.target.rounds_only_inputs)
            and not self.target.must_round(node)
        ):
            self.accumulators.add(name)
        if name in self.accumulators and (residual := node.residual):
            self._read_by_kept.add(residual)
        joins = node.traits.concatenates and node.options.get("dim", 0) % self.values[name].dim() == 1
        if node.traits.selects or (joins and granularity > Granularity.PER_TENSOR):
            self.passthrough.add(name)
        for place, operand in enumerate(self.operands(node)):
            self._read_as_int8.add(operand)
            so_far = self.granularity.get(operand, self._finest(operand))
            self.granularity[operand] = min(so_far, self._allows(node, operand, place))

    def _finest(self, name: str) -> Granularity:
        if not self.target.per_channel:
            return Granularity.PER_TENSOR
        if self.channel_axis(name) == -1:
            can_vary = name not in self.integer or self._on_features(self._producers[name])
            return Granularity.PER_CHANNEL if can_vary else Granularity.PER_TENSOR
        return Granularity.PER_CHANNEL if name in self.fixed_channels else Granularity.PER_TENSOR

    def _on_features(self, node: Node) -> bool:
        """Whether it is a linear layer, with more than one axis before its features."""
        return node.traits.weighted and node.traits.channel_axis % self.values[node.name].dim() != 1

    def _allows(self, node: Node, operand: str, place: int) -> Granularity:
        before, after = self.values[operand], self.values[node.name]
        if not node.traits.per_channel_input or self._on_features(node) != (self.channel_axis(operand) == -1):
            return Granularity.PER_TENSOR
        if node.name in self.passthrough:
            keeps = keeps_channels(node, before, after)
            return self.granularity[node.name] if keeps else Granularity.PER_TENSOR
        if before.dim() != after.dim():
            return Granularity.PER_TENSOR
        mixes = place == 0 and self.mixes_channels(node)
        return Granularity.PER_CHANNEL_SCALE if mixes else Granularity.PER_CHANNEL
