"""The residual and the activation that are fused into an op, as operators of their own."""

from collections.abc import Callable
from dataclasses import replace
from math import sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuq.graph.ir import Node
from gpuq.graph.passes.terms import CLIP_BOUNDS
from gpuq.importers.onnx.runtime import activation_is_redundant
from gpuq.ops.shared.declaration import KEYWORD_INPUTS

if TYPE_CHECKING:
    from gpuq.exporter.writer import Writer

_OPTIONS = ("activation", "post_affine", "late_residual", "dtype")


def _gelu(w: "Writer", node: Node, x: str) -> str:
    """Gelu came with opset 20. Runtimes know this spelling of it."""
    gate = w.add("Add", w.add("Erf", w.add("Div", x, w.like(node.name, sqrt(2)))), w.like(node.name, 1))
    return w.add("Mul", w.add("Mul", x, gate), w.like(node.name, 0.5))


def _silu(w: "Writer", node: Node, x: str) -> str:
    return w.add("Mul", x, w.add("Sigmoid", x))


def _leaky_relu(w: "Writer", node: Node, x: str, slope: float = 0.01) -> str:
    return w.add("LeakyRelu", x, alpha=float(slope))


def _prelu(w: "Writer", node: Node, x: str) -> str:
    return w.add("PRelu", x, along_channels(w, node, w.real(node.slope)))


_ACTIVATIONS: dict[str, Callable[..., str]] = {
    "relu": lambda w, node, x: w.add("Relu", x),
    "relu6": lambda w, node, x: w.add("Clip", x, w.like(node.name, 0), w.like(node.name, 6)),
    "leaky_relu": _leaky_relu,
    "hardswish": lambda w, node, x: w.add("HardSwish", x),
    "hardsigmoid": lambda w, node, x: w.add("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "sigmoid": lambda w, node, x: w.add("Sigmoid", x),
    "silu": _silu,
    "fast_silu": _silu,
    "gelu": _gelu,
    "prelu": _prelu,
}


def along_channels(w: "Writer", node: Node, vector: str) -> str:
    """A value for each channel, in a shape that broadcasts against the node's result."""
    rank = w.rank(node.name)
    later = rank - 1 - (node.traits.channel_axis or -1) % rank  # 0 is a layer norm's over the last axis
    return w.add("Reshape", vector, np.array([-1, *[1] * later], np.int64)) if later else vector


def without_epilogue(node: Node) -> Node:
    """The node itself, if it has no epilogue or an activation that only its float form knows."""
    name, *_ = _activation(node)
    if not node.traits.has_epilogue or (name and name not in _ACTIVATIONS):
        return node
    count = sum(role not in KEYWORD_INPUTS for role in node.traits.inputs)
    options = {key: value for key, value in node.options.items() if key not in _OPTIONS}
    return replace(node, inputs=node.inputs[:count], options=options)


def write_epilogue(w: "Writer", node: Node, y: str) -> str:
    (name, *arguments), is_late = _activation(node), node.options.get("late_residual")
    if node.residual and not is_late:
        y = w.add("Add", y, w.real(node.residual))
    if name and not _is_left_to_saturation(w, node):
        y = _ACTIVATIONS[name](w, node, y, *arguments)
    for op, term in zip(("Mul", "Add"), node.options.get("post_affine") or ()):
        y = w.add(op, y, w.like(node.name, term))
    return w.add("Add", y, w.real(node.residual)) if node.residual and is_late else y


def _activation(node: Node) -> tuple[Any, ...]:
    activation = node.options.get("activation")
    return activation if isinstance(activation, tuple) else (activation,)


def _is_left_to_saturation(w: "Writer", node: Node) -> bool:
    """A ReLU that clips no more than the quantizer after it does would only keep runtimes from fusing.

    A lone one stays, since ONNX Runtime would merge the two quantizers that it parts.
    """
    options = node.options
    is_last = not (options.get("post_affine") or options.get("late_residual") or node.op == "affine")
    is_clip = options.get("qparams") and options["activation"] in CLIP_BOUNDS
    return bool(is_last and is_clip and activation_is_redundant(node))
