"""Rewrites a graph into the layers of another runtime: its float form first, and at last its integer form."""

from dataclasses import replace
from typing import Any

import torch

from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.layers import EQUALIZED
from gpuq.graph.passes.rewrite import Replacement, Rewriter, rewrite
from gpuq.graph.passes.terms import is_activation
from gpuq.graph.passes.unsigned import store_unsigned
from gpuq.quant import QParams, QTensor
from gpuq.quantizer.equalization import GATES, as_depthwise, converted, is_copy, is_gate, stretched
from gpuq.quantizer.head import Head
from gpuq.quantizer.report import PER_CHANNEL_OUTPUT
from gpuq.quantizer.target_ranges import GATE_REACH
from gpuq.quantizer.targets import GPUQ, Target

# Each of these is its input times a gate.
_GATED = {"silu": "sigmoid", "hardswish": "hardsigmoid"}


def before_quantizing(graph: Graph, target: Target) -> Graph:
    """What the target does not fuse becomes layers of its own, named as parts of the layer that held it."""
    if target.fused_activations is None:
        return graph
    head = Head(graph, infer(graph))

    def rule(rewriter: Rewriter, node: Node) -> Replacement:
        activation, residual, slope = node.options.get("activation"), node.residual, node.slope
        if not node.traits.has_epilogue or not (node.op == "affine" or target.has_kernel(node)):
            return None  # a float layer can stay whole
        if node.options.get("late_residual"):
            y: Any = rule(rewriter, node.with_inputs(residual=None).with_options(late_residual=False))
            return rewriter.add("add", y, node.residual, name=f"{node.name}.add")
        if node.op == "affine" and node.name not in head.decoding:
            node = _norm_as_conv(rewriter.graph, node, head.values[node.name].shape)
        is_fused = activation is None or activation in (target.fused_activations or ())
        bare = node.with_options(activation=activation if is_fused else None)
        bare = bare.with_inputs(slope=None) if slope else bare
        if is_activation(node) and not is_fused:
            y = node.x
        elif residual and not target.fuses_residuals:
            y = rewriter.emit(bare.with_inputs(residual=None).with_options(activation=None))
            y = rewriter.add(
                "add", y, residual, name=f"{node.name}.add", activation=bare.options["activation"]
            )
        else:
            y = rewriter.emit(bare)
        y = y if is_fused else _activation(rewriter, node, y)
        readers = (
            [reader and reader.op for reader in graph.readers()[node.name]] if activation in GATES else []
        )
        is_image_gate = readers == ["mul"] and 3 <= head.values[node.name].dim() <= 5
        return (
            rewriter.add("affine", y, name=f"{node.name}.equalize")
            if is_image_gate and node.name not in head.decoding
            else y
        )

    return rewrite(graph, rule)


def _norm_as_conv(graph: Graph, node: Node, shape: torch.Size) -> Node:
    """A lone batch norm is a 1x1 depthwise convolution, which every runtime has in int8."""
    terms = [name for name in (node.weight, node.bias) if name]
    if not (terms and all(name in graph.constants for name in terms) and 3 <= len(shape) <= 5):
        return node
    factors: Any = graph.constants.get(node.weight, torch.ones(shape[1]))
    weight = graph.constant(factors.reshape(-1, *[1] * (len(shape) - 1)), f"{node.name}.weight")
    conv = replace(node, op="conv", inputs=(node.x, weight, node.bias or None)).with_options(groups=shape[1])
    return conv.with_inputs(slope=node.slope)


def _activation(rewriter: Rewriter, node: Node, x: str) -> str:
    """The node's activation of `x`. If the node is nothing else, the last layer takes its name."""
    activation, is_lone = node.options["activation"], x == node.x
    name = node.name if is_lone else rewriter.graph.fresh(f"{node.name}.activation")
    last = Node("affine", name, (x,), {"activation": activation}, node.fused if is_lone else ())
    if activation not in _GATED:
        return rewriter.emit(last.with_inputs(slope=node.slope))
    gate = rewriter.add("affine", x, name=f"{node.name}.gate", activation=_GATED[activation])
    return rewriter.emit(replace(last, op="mul", inputs=(x, gate), options={}))


def after_quantizing(graph: Graph, target: Target) -> Graph:
    """The integer graph, with one scale for each tensor, in layers as the target's files have them."""
    if target is GPUQ:
        return graph
    values, sources, after_conv = infer(graph), graph.producers(), set[str]()

    def rule(rewriter: Rewriter, node: Node) -> Replacement:
        options, x = node.options, values.get(sources[node.name].x)
        if node.op == "conv" or (not node.traits.is_view and after_conv.intersection(node.reads)):
            after_conv.add(node.name)
        if node.op == "resize" and not options.get("coordinates") and options.get("mode") == "nearest":
            node = node.with_options(coordinates="asymmetric", nearest_mode="floor")  # as ONNX samples
        if node.op in ("quantize", "dequantize"):
            q = options.get("qparams") or values[sources[node.name].x].qparams
            return converted(rewriter, node, q) if q.channels > 1 and q.dtype == torch.int8 else None
        if not isinstance(x, QTensor):
            return node
        if node.op == "reinterpret" or (is_copy(node) and options["qparams"] == x.qparams):
            return node.x  # a reinterpret gave the input its largest scale, which is now its only one
        if isinstance(y := values[node.name], QTensor) and y.qparams.channels > 1 and y.dtype == torch.int8:
            node = replace(node, notes=(*(n for n in node.notes if n != PER_CHANNEL_OUTPUT), EQUALIZED))
        if is_copy(node):
            node = as_depthwise(rewriter.graph, node, x)
        elif is_gate(node):
            return _gate(rewriter, node, x)
        elif options.get("activation") == "fast_silu":
            node = node.with_options(activation="silu")
        elif node.op == "add" and node.name in after_conv:
            node = node.with_options(channels_last_order=True)  # as ONNX Runtime stores these
        return stretched(rewriter, node, x.qparams)

    graph = rewrite(graph, rule)
    return store_unsigned(graph, weights=False) if target.unsigned else graph


def _gate(rewriter: Rewriter, node: Node, x: QTensor) -> Node:
    """Hardsigmoid is `x / 6 + 0.5`. Its result's range lies within 0 and 1, so rounding does the clipping."""
    graph, q = rewriter.graph, x.qparams
    if node.options["activation"] == "sigmoid":
        if q.channels == 1:
            return node
        true = Node("conv", graph.fresh(f"{node.name}.input"), (node.x,))
        true = as_depthwise(graph, true.with_options(qparams=QParams(GATE_REACH["sigmoid"] / 127)), x)
        return node.with_inputs(x=rewriter.emit(stretched(rewriter, true, q)))
    if q.channels > 1:
        return stretched(rewriter, as_depthwise(graph, node, x, 1 / 6, 0.5), q)
    sixth = rewriter.add(
        "reinterpret", node.x, name=f"{node.name}.sixth", qparams=replace(q, scale=q.scale / 6)
    )
    half = graph.constant(QTensor(torch.ones((), dtype=torch.int8), QParams(0.5)), f"{node.name}.half")
    return replace(node, op="add", inputs=(sixth, half), options={"qparams": node.options["qparams"]})
