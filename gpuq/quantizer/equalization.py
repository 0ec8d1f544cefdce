"""A scale for each channel, in a runtime that has one for each tensor.

The layer that writes such a tensor stretches each channel to fill the one range, and the weights of the
layers that read it shrink them again. Pools and gates may lie between, since they keep a channel's factor.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuq.graph.channels import keeps_channels
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.rewrite import Rewriter
from gpuq.graph.passes.terms import is_activation
from gpuq.quant import QParams, QTensor
from gpuq.quantizer.ops import last_activation
from gpuq.quantizer.placement import Placement

GATES = ("sigmoid", "hardsigmoid")
# The most steps of a bias, as in `weights`.
_BIAS_LIMIT = 2**29


def is_gate(node: Node) -> bool:
    return is_activation(node) and node.options["activation"] in GATES


def is_copy(node: Node) -> bool:
    """Whether this is the layer that is put after a gate, so that the gate's channels can be stretched."""
    return node.op == "affine" and len(node.reads) == 1 and not node.options.get("activation")


class Families:
    """`followers` has each tensor that may be stretched, and the later ones that then are too, in order.

    `gates` has the gate of each product among those, if that gate may have factors of its own.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement, self._values = placement, placement.values
        self._producers = placement.graph.producers()
        self._gated: set[str] = set()
        for node in placement.graph.nodes:
            if last_activation(node) in GATES or (is_copy(node) and node.x in self._gated):
                self._gated.add(node.name)
        self.followers: dict[str, list[str]] = {}
        self.gates: dict[str, str] = {}
        for name in self._producers:
            if name in self._gated or not self._can_stretch(name):
                continue
            is_only_gated = all(is_gate(node) for node, _ in placement.integer_reads(name))
            if not is_only_gated and (found := self._following(name)) is not None:
                self.followers[name] = found
                self.gates |= {later: gate for later in found if (gate := self._own_gate(later))}

    def _can_stretch(self, name: str) -> bool:
        """Whether the layer that rounds this tensor can multiply each channel first."""
        placement, node = self._placement, self._producers[name]
        if name not in placement.rounded or placement.is_image(name):
            return False
        if name not in placement.fixed_channels and placement.channel_axis(name) == 1:
            return False
        if not placement.is_int8(name):
            return True
        if is_copy(node):
            return self._takes_depthwise(name)
        return node.traits.weighted and not node.residual and self._shares_axis(node, name)

    def _following(self, name: str) -> list[str] | None:
        """None if an int8 layer needs the true values."""
        placement, found = self._placement, list[str]()
        for node in dict.fromkeys(placement.readers[name]):
            if node is None or node.name not in placement.integer:
                continue
            if node.traits.weighted:
                if node.residual == name or not self._shares_axis(node, name):
                    return None
            elif not (is_gate(node) and self._takes_depthwise(name)):
                if not self._keeps_factors(node, name) or (later := self._following(node.name)) is None:
                    return None
                found += [node.name, *later]
        return found

    def _shares_axis(self, layer: Node, name: str) -> bool:
        return (layer.traits.channel_axis - self._placement.channel_axis(name)) % len(self._shape(name)) == 0

    def _takes_depthwise(self, name: str) -> bool:
        return 3 <= len(self._shape(name)) <= 5 and self._placement.channel_axis(name) == 1

    def _keeps_factors(self, node: Node, name: str) -> bool:
        x, y = self._values[name], self._values[node.name]
        if not keeps_channels(node, x, y) or x.shape[1] != y.shape[1] or node.options.get("activation"):
            return False
        if -1 in map(self._placement.channel_axis, (name, node.name)):
            return False
        if node.op == "mul":
            return x.dim() == y.dim() and bool(self._gated.intersection(node.reads))
        if node.op == "flatten":  # at other sizes, only a pooled image keeps its channels
            return self._producers[name].op == "global_avg_pool"
        return node.traits.resamples

    def _own_gate(self, name: str) -> str | None:
        node, shape = self._producers[name], self._shape(name)
        for gate in self._gated.intersection(node.reads if node.op == "mul" else ()):
            is_alike = len(self._shape(gate)) == len(shape) and self._shape(gate)[1] == shape[1]
            is_alike = is_alike and self._placement.channel_axis(gate) == 1
            if is_alike and self._placement.readers[gate] == [node] and self._can_stretch(gate):
                return gate
        return None

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(getattr(self._values[name], "shape", ()))


def one_scale(q: QParams) -> QParams:
    """The parameters under which a stretched tensor is stored."""
    return QParams(max(q.scale), q.zero_point) if q.channels > 1 else q


def stretched(rewriter: Rewriter, node: Node, x: QParams) -> Node:
    """The integer layer, with one scale for its input, which had `x`, and one for its result."""
    y, graph = node.options.get("qparams"), rewriter.graph
    if node.traits.weighted and x.channels > 1:  # it is depthwise: any other has taken the factors already
        outputs = len(graph.constants[node.bias].data)
        node = _with_factors(graph, node, np.repeat(_shares(x), outputs // x.channels))
    if y is None or y.channels == 1:
        return node
    activation = node.options.get("activation")
    if activation not in (None, "relu", "relu6"):  # the factors must follow the activation
        name = graph.fresh(f"{node.name}.equalized")
        return Node("reinterpret", name, (rewriter.emit(node),), {"qparams": one_scale(y)})
    if node.traits.weighted:
        bias: Any = graph.constants[node.bias]
        node = _with_factors(graph, node, 1 / _shares(y))
        node = node.with_inputs(bias=graph.constant(bias / torch.from_numpy(_shares(y)), node.bias))
        # No channel's range goes past ReLU6's bound, so rounding does that clipping.
        node = node.with_options(activation=activation and "relu")
    return node.with_options(qparams=one_scale(y))


def converted(rewriter: Rewriter, node: Node, q: QParams) -> Node:
    """A quantize or a dequantize under `q`, with one scale. A float layer applies the factors."""
    graph, shares = rewriter.graph, torch.from_numpy(_shares(q))
    factors = graph.constant(1 / shares if node.op == "quantize" else shares, f"{node.name}.factors")
    scaling = Node(
        "mul" if q.axis == -1 else "affine", graph.fresh(f"{node.name}.equalize"), (node.x, factors)
    )
    if node.op == "dequantize":
        return replace(scaling, inputs=(rewriter.emit(node), factors))
    return replace(node, inputs=(rewriter.emit(scaling),), notes=()).with_options(qparams=one_scale(q))


def as_depthwise(graph: Graph, node: Node, x: QTensor, gain: float = 1.0, offset: float = 0.0) -> Node:
    """A 1x1 depthwise convolution of `x` that gives `gain * x + offset`, under the node's parameters."""
    channels, ones = x.shape[1], [1] * (len(x.shape) - 1)
    # The scale is larger where the bias would not fit int32.
    scale = np.maximum(gain / 127, offset / _BIAS_LIMIT / np.resize(np.float32(x.qparams.scale), channels))
    steps = torch.from_numpy(np.rint(gain / scale)).to(torch.int8).view(-1, *ones)
    weight = graph.constant(QTensor(steps, QParams(scale, axis=0)), f"{node.name}.weight")
    bias = graph.constant(torch.full((channels,), offset), f"{node.name}.bias")
    options = {"groups": channels, "qparams": node.options["qparams"]}
    return replace(node, op="conv", inputs=(node.x, weight, bias), options=options)


def _shares(q: QParams) -> np.ndarray:
    return np.array(q.scale, np.float32) / np.float32(max(q.scale))


def _with_factors(graph: Graph, node: Node, factors: np.ndarray) -> Node:
    weight: Any = graph.constants[node.weight]
    q = replace(weight.qparams, scale=np.float32(weight.qparams.scale) * factors)
    return node.with_inputs(weight=graph.constant(QTensor(weight.data, q), node.weight))
