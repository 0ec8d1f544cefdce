"""Decides, from the graph alone, which layers run in int8 and what each tensor's parameters may vary over."""

from collections.abc import Collection
from enum import IntEnum
from typing import Any

import torch

from gpuq.graph.ir import Graph, Node
from gpuq.graph.lowering.channels import FIRST_LAYER_CHANNELS
from gpuq.graph.operators import MAX_POOLS, OPERATORS, WEIGHTED
from gpuq.graph.qdq import is_pointwise, only_selects

_CONVS = ("conv", "conv_transpose")


class Freedom(IntEnum):
    TENSOR = 0  # one scale and one zero point
    SCALES = 1  # a scale per channel, which the layers that mix channels fold into their weights
    CHANNELS = 2  # a scale and a zero point per channel


class Layout:
    """`values` holds the shape of every value, and `floats` names the layers to keep in float.

    A layer in `integer` reads int8. It then writes exact int32 `sums`, or passes its inputs' integers on
    (`passing`), or rounds. `rounded` holds the tensors that need a range of their own.
    """

    def __init__(self, graph: Graph, values: dict[str, Any], floats: Collection[str]) -> None:
        self.graph, self.values, self.floats, self.readers = graph, values, floats, graph.readers()
        self.integer: set[str] = set()
        self._computed_in_float: set[str] = set()
        # Axis 1 of these has one size for every input, which it does not if an image's height lands there.
        self._has_channels = {declared.name for declared in graph.inputs if 1 not in declared.free}
        for node in graph.nodes:
            self._classify(node)
        self.sums: set[str] = set()
        self.passing: set[str] = set()
        self.freedom: dict[str, Freedom] = {}
        for node in reversed(graph.nodes):
            if node.name in self.integer:
                self._place(node)
        read = {name for node in graph.nodes if node.name in self.integer for name in operands(node)}
        self.rounded = (read | self.integer) - self.sums - self.passing

    def mixes_channels(self, node: Node) -> bool:
        """Whether this is a layer with weights, other than a depthwise convolution."""
        groups = node.options.get("groups", 1)
        return node.op in WEIGHTED and (groups == 1 or groups != self.values[node.reads[0]].shape[1])

    def integer_readers(self, name: str) -> list[Node]:
        """The layers that read this tensor's integers, directly or as others pass them on."""
        found: dict[str, Node] = {}
        waiting = [name]
        while waiting:
            for node in self.readers[waiting.pop()]:
                if node is not None and node.name in self.integer and node.name not in found:
                    found[node.name] = node
                    waiting += [node.name] * (node.name in self.passing)
        return list(found.values())

    def _classify(self, node: Node) -> None:
        only_moves = OPERATORS[node.op].is_view or node.op in ("require", "pad")
        if node.name not in self.floats and self._has_kernel(node):
            self.integer.add(node.name)
        elif not only_moves or node.inputs[0] in self._computed_in_float:
            self._computed_in_float.add(node.name)
        shapes = [getattr(self.values[name], "shape", None) for name in (node.name, *operands(node))]
        if node.op in _CONVS:
            self._has_channels |= {node.name, node.reads[0]}
        elif node.op == "linear":
            self._has_channels |= {node.name, node.reads[0]} if len(shapes[0]) == 2 else set()  # type: ignore[arg-type]
        elif len(shapes) > 1 and None not in shapes:
            sources = [name in self._has_channels for name in operands(node)]
            if (all(sources) if node.op == "cat" else sources[0]) and _keeps_channels(
                node, shapes[1], shapes[0]
            ):
                self._has_channels.add(node.name)

    def _has_kernel(self, node: Node) -> bool:
        """Convolutions, pools, adds and concatenations always do. Cheap ops stay in the type they get."""
        tensors = [self.values[name] for name in (node.name, *operands(node))]
        if len(tensors) < 2 or not all(map(_is_float, tensors)):
            return False
        follows = node.inputs[0] in self.integer
        amid_floats = all(name in self._computed_in_float for name in operands(node))
        if node.op == "aten":
            return follows and len(node.reads) == 1 and is_pointwise(node)
        if node.op in (*WEIGHTED, "affine"):
            constant = all(name in self.graph.constants for name in node.inputs[1:3] if name)
            return constant and not (node.op == "affine" and amid_floats)
        if node.op == "resize":
            mode = node.options.get("mode", "nearest")
            return follows and (mode.startswith("nearest") or mode == "bilinear")
        if node.op == "pad":
            return not amid_floats and not node.options.get("value")
        if OPERATORS[node.op].is_view:
            return follows and (node.op != "gather" or node.inputs[1] in self.graph.constants)
        if node.op in ("sub", "mul", "mean"):
            return not amid_floats
        return node.op in MAX_POOLS or (OPERATORS[node.op].rounds and node.op != "softmax")

    def _place(self, node: Node) -> None:
        """Called after all of the node's readers."""
        readers = self.readers[node.name]
        read_as_integers = any(reader and reader.name in self.integer for reader in readers)
        if OPERATORS[node.op].is_view and not read_as_integers:
            self.integer.remove(node.name)  # so that the layer before it need not round
            return
        if node.op == "aten":
            self.freedom[node.name] = Freedom.TENSOR  # one table serves all channels
        freedom = self.freedom.setdefault(node.name, self._most(node.name))
        if node.op in WEIGHTED and node.input(3) is None and not read_as_integers:
            feeds_kept = any(reader and reader.name in self.floats for reader in readers)
            if feeds_kept or not node.options.get("activation"):
                self.sums.add(node.name)
        joins = node.op == "cat" and node.options.get("dim", 0) % self.values[node.name].dim() == 1
        if only_selects(node) or (joins and freedom > Freedom.TENSOR):
            self.passing.add(node.name)
        for place, name in enumerate(operands(node)):
            self.freedom[name] = min(self.freedom.get(name, self._most(name)), self._allows(node, place))

    def _most(self, name: str) -> Freedom:
        shape = self.values[name].shape
        if name not in self._has_channels or len(shape) < 2:
            return Freedom.TENSOR
        # A first convolution quantizes its image as it reads it, under one scale.
        is_image = name not in self.integer and len(shape) > 2 and shape[1] <= FIRST_LAYER_CHANNELS
        return Freedom.TENSOR if is_image else Freedom.CHANNELS

    def _allows(self, node: Node, place: int) -> Freedom:
        before, after = self.values[operands(node)[place]].shape, self.values[node.name].shape
        if node.name in self.passing:
            return self.freedom[node.name] if _keeps_channels(node, before, after) else Freedom.TENSOR
        if (
            node.op in ("aten", "mean")
            or len(before) != len(after)
            or (node.op == "linear" and len(after) != 2)
        ):
            return Freedom.TENSOR
        return Freedom.SCALES if place == 0 and self.mixes_channels(node) else Freedom.CHANNELS


def operands(node: Node) -> list[str]:
    """The inputs that a layer's integer form takes as quantized activations."""
    if node.op in ("add", "sub", "mul", "cat"):
        return node.reads
    return [name for name in (node.input(0), node.input(3) if node.op in WEIGHTED else None) if name]


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.numel() > 0


def _keeps_channels(node: Node, before: Any, after: Any) -> bool:
    if node.op == "permute":
        return tuple(node.options["dims"][1:2]) == (1,)
    if node.op == "pad":
        return len(node.options["pad"]) <= 2 * (len(before) - 2)
    if node.op in ("slice", "gather", "cat"):
        return len(node.reads) == len(node.inputs) or node.options.get("dim") != 1
    return before[:2] == after[:2] and (node.op != "expand" or len(before) == len(after))
