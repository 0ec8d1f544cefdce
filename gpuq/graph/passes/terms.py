"""Recognizes float nodes that scale, shift or clip a value, and the gated activations made of them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.constants import Constants
from gpuq.graph.passes.rewrite import Rewriter, rewrite

CLIP_BOUNDS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
# Files write 1/6 in float32, or in float16.
_TOLERANCE = 1e-3
# How many scalings and shifts may stand on each side of a gate's clip.
_LONGEST_CHAIN = 4


class Terms(NamedTuple):
    """`source * factor + offset`, where None is an absent term."""

    source: str
    factor: torch.Tensor | None
    offset: torch.Tensor | None


class Line(NamedTuple):
    """`source * gain + offset`, with the same two numbers for every element."""

    source: str
    gain: float = 1.0
    offset: float = 0.0


def is_activation(node: Node) -> bool:
    """Whether the node is an activation and nothing else."""
    return (
        node.op == "affine" and not (node.weight or node.bias) and node.options.get("activation") is not None
    )


def clip_bounds(node: Node) -> tuple[float, float] | None:
    """The limits of a ReLU, a ReLU6, or a clamp between two numbers."""
    if is_activation(node):
        return CLIP_BOUNDS.get(node.options["activation"])
    target = node.target if len(node.reads) == 1 else None
    if target not in ("clamp.default", "clip.default", "hardtanh.default"):
        return None
    args = node.options.get("args", ())[0 if node.inputs else 1 :]
    if node.options.get("kwargs") or (target == "hardtanh.default" and len(args) < 2):
        return None
    low, high = (*args, None, None)[:2]
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)


def constant_terms(node: Node, constants: Constants) -> Terms | None:
    """Arithmetic between one value and one finite constant, before the node's activation."""
    op = "div" if node.target == "div.Tensor" else node.op
    if op not in ("add", "sub", "mul", "div") or len(node.inputs) != 2:
        return None
    left, right = map(constants.real, node.inputs)
    a, b = node.reads[:2]
    source, constant = (a, right) if left is None else (b, left)
    if constant is None or (left is not None and (right is not None or op == "div")):
        return None
    if op == "sub":
        minus_one = constant.new_full((), -1)
        terms = Terms(source, None, -constant) if left is None else Terms(source, minus_one, constant)
    elif op == "add":
        terms = Terms(source, None, constant)
    else:
        terms = Terms(source, constant if op == "mul" else 1 / constant.double(), None)
    return terms if all(t is None or t.isfinite().all() for t in (terms.factor, terms.offset)) else None


def as_line(node: Node | None, constants: Constants, rank: int = 1) -> Line | None:
    """The constant must be one number, in at most `rank` dimensions, so that it adds none."""
    terms = constant_terms(node, constants) if node and not node.options.get("activation") else None
    if terms is None:
        return None
    gain, offset = terms.factor, terms.offset
    if any(term is not None and (term.numel() != 1 or term.dim() > rank) for term in (gain, offset)):
        return None
    return Line(terms.source, 1.0 if gain is None else gain.item(), 0.0 if offset is None else offset.item())


def name_gates(graph: Graph, wanted: Callable[[str], bool] = lambda x: True) -> Graph:
    """`x * sigmoid(x)` is silu, and `x * hardsigmoid(x)` is hardswish, however the gate is spelled."""
    constants = Constants(graph)

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if node.options.get("activation") or "qparams" in node.options:
            return None
        for x, other in (node.reads, node.reads[::-1]):
            if wanted(x) and (gate := _gate(x, other, constants)):
                activation, gain = gate
                if gain == 1:
                    return Node("affine", node.name, (x,), {"activation": activation})
                gated = rewriter.add("affine", x, name=f"{node.name}.{activation}", activation=activation)
                return Node("mul", node.name, (gated, rewriter.graph.constant(torch.tensor(gain))))
        return None

    return rewrite(graph, rule, "mul")


def _gate(x: str, name: str, constants: Constants) -> tuple[str, float] | None:
    """The activation that `x` times the value `name` is a multiple of, and that multiple."""
    outer = _line_back(name, x, constants)
    node = constants.producers.get(outer.source)
    if node is None or not node.reads:
        return None
    inner = _line_back(node.reads[0], x, constants)
    activation = node.options["activation"] if is_activation(node) else None
    if inner.source != x or inner.gain <= 0:
        return None
    if activation in ("sigmoid", "hardsigmoid") and (inner.gain, inner.offset, outer.offset) == (1, 0, 0):
        return "silu" if activation == "sigmoid" else "hardswish", outer.gain
    low, high = clip_bounds(node) or (math.nan, math.nan)
    # Hardsigmoid is 0 up to -3, and rises until 3.
    knees = [(bound - inner.offset) / inner.gain for bound in (low, high)]
    if low * outer.gain + outer.offset == 0 and all(
        abs(k - at) < _TOLERANCE for k, at in zip(knees, (-3, 3))
    ):
        return "hardswish", (high - low) * outer.gain
    return None


def name_gelus(graph: Graph) -> Graph:
    """ONNX's exact GELU, as one op or spelled with erf, becomes the activation that a layer can take."""
    constants = Constants(graph)

    def is_gelu(x: Line, gate: Line, gain: float) -> bool:
        erf = constants.producers.get(gate.source)
        if erf is None or erf.function != "erf" or x.offset or gate.offset != gate.gain:
            return False
        inner = _line_back(erf.x, x.source, constants)
        factors = (inner.gain * math.sqrt(2), 2 * gain * x.gain * gate.gain)
        return (inner.source, inner.offset) == (x.source, 0) and all(abs(f - 1) < 1e-6 for f in factors)

    def source(node: Node) -> str | None:
        if node.function == "gelu":
            return node.x if node.options.get("kwargs") == {"approximate": "none"} else None
        outer = _line_back(node.name, "", constants) if node.op == "mul" else None
        product = outer and constants.producers.get(outer.source)
        if (
            not (outer and product and product.op == "mul")
            or outer.offset
            or product.options.get("activation")
        ):
            return None
        for first, second in (product.reads, product.reads[::-1]):
            gate = _line_back(second, "", constants)
            for x in (Line(first), as_line(constants.producers.get(first), constants)):
                if x and is_gelu(x, gate, outer.gain):
                    return x.source
        return None

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        x = source(node)
        return Node("affine", node.name, (x,), {"activation": "gelu"}) if x else None

    return rewrite(graph, rule)


def _line_back(name: str, stop: str, constants: Constants) -> Line:
    """The value as a line of the earliest one before it, going no further back than `stop`."""
    line = Line(name)
    for _ in range(_LONGEST_CHAIN):
        step = as_line(constants.producers.get(line.source), constants)
        if step is None or line.source == stop:
            break
        line = Line(step.source, line.gain * step.gain, line.gain * step.offset + line.offset)
    return line
