"""Where floats become integers and back: at the model's two ends, and around its float layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gpuq.core.checks import BYTES, NUMERICS
from gpuq.graph.ir import Graph, Input, Node
from gpuq.graph.passes.rewrite import Rewriter, rewrite
from gpuq.quant import QTensor


def with_float_ends(graph: Graph, values: dict[str, Any]) -> Graph:
    """The graph that takes and returns the real values of this one's quantized inputs and outputs."""
    rewriter = Rewriter(graph)
    named = (node.options.get("numerics") for node in graph.nodes)
    numerics = next((name for name in named if name in NUMERICS), "onnx")
    for index, x in enumerate(graph.inputs):
        if x.qparams is not None:
            rewriter.graph.inputs[index] = Input(x.name, x.shape, torch.float32, None, x.free)
            rewriter.renames[x.name] = rewriter.add(
                "quantize", x.name, name=f"{x.name}.quantize", qparams=x.qparams, numerics=numerics
            )

    def real(name: str) -> str:
        is_quantized = name not in values or isinstance(values[name], QTensor)  # a new name is an input's
        return rewriter.add("dequantize", name, name=f"{name}.dequantize") if is_quantized else name

    return rewriter.run(lambda node: None, real)


def quantize_late(graph: Graph) -> Graph:
    """Quantize after a permute: its result is channels-last, which a permuted NHWC image already is."""

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        first = rewriter.before(node, "quantize")
        if (
            first is None
            or not rewriter.is_read_once(first.name)
            or first.options["qparams"].axis is not None
        ):
            return None
        view = replace(node, name=rewriter.graph.fresh(f"{node.name}.float"), inputs=first.inputs)
        return replace(first, name=node.name, inputs=(rewriter.emit(view),))

    return rewrite(graph, rule, "permute")


def fuse_input_quantize(graph: Graph) -> Graph:
    """A layer with weights reads the floats, and quantizes them on the way."""

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        first = rewriter.before(node, "quantize") if node.traits.weighted else None
        if first is None or not rewriter.is_read_once(first.name):
            return None
        q, rounding = first.options["qparams"], first.options.get("rounding") or "half_even"
        rounds_alike = first.options.get("numerics", "onnx") == "onnx" and rounding == "half_even"
        if not (rounds_alike and node.options.get("groups", 1) == 1 and q.channels == 1 and q.dtype in BYTES):
            return None
        node = replace(node, fused=(first.name, *node.fused))
        return node.with_inputs(x=first.x).with_options(input_qparams=q)

    return rewrite(graph, rule)


def fuse_dequantize(graph: Graph, values: dict[str, Any]) -> Graph:
    """A layer whose sums are dequantized for a float op writes those floats itself, with the same bits.

    The dequantize of an output stays, since it also gives the caller's type and layout.
    """
    outputs = set(graph.output_names)

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        layer, dtype = rewriter.nodes.get(node.x), values[node.name].dtype
        if not (layer and layer.traits.weighted and values[layer.name].dtype == torch.int32):
            return None
        if node.name in outputs or dtype == torch.float64 or not rewriter.is_read_once(layer.name):
            return None
        values[layer.name] = values[node.name]
        return replace(layer, fused=(*layer.fused, node.name)).with_options(dtype=dtype)

    return rewrite(graph, rule, "dequantize")


def needs_exact_dtype(graph: Graph) -> list[bool]:
    """For each input, whether it reaches a float layer."""
    readers, needs = graph.readers(), float_reads(graph)
    return [any(node and needs(node, x.name) for node in readers[x.name]) for x in graph.inputs]


def float_reads(graph: Graph) -> Callable[[Node, str], bool]:
    """Whether a node needs the value of that name in its own float type. Quantizing takes every one."""
    readers = graph.readers()

    def needs(node: Node, name: str) -> bool:
        if node.traits.is_view or (node.traits.moves and node.traits.is_free):
            return any(reader and needs(reader, node.name) for reader in readers[node.name])
        if "input_qparams" in node.options:
            return name == node.residual
        return node.op not in ("quantize", "cast") and not node.traits.on_sizes

    return needs
