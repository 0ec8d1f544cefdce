"""What ONNX Runtime does to a file before it runs it, and where its bits cannot be had in integers."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

import gpuq
from gpuq.graph.ir import Graph, Node
from gpuq.graph.operators import OPERATORS
from gpuq.graph.simplify import fold_constants
from gpuq.quant import QParams, QTensor

QUANTIZED_ON_LOAD = ("Conv", "ConvTranspose", "Gemm")
_WEIGHT = "the file's float weight is quantized per tensor, as ONNX Runtime does"
_FLOAT = "ONNX Runtime computes this in float, and may differ by one step"
_OVERHANG = "ONNX Runtime's quantized pool counts the overhang of ceil_mode, and may differ there"


def quantize_float_weights(graph: Graph, layers: Collection[str]) -> Graph:
    """Those of `layers` that lie between a dequantize and a quantize get an int8 weight."""
    graph = fold_constants(graph, dequantize=False)
    producers, readers, result = graph.producers(), graph.readers(), graph.with_nodes([])

    def is_rounded(node: Node) -> bool:
        while len(following := [reader for reader in readers[node.name] if reader]) == 1:
            node = following[0]
            if not _passes_rounding(node):
                return node.op == "quantize"
        return False

    for node in graph.nodes:
        weight, source = graph.constants.get(node.input(1) or ""), producers.get(node.input(0) or "")
        if (
            node.name in layers
            and isinstance(weight, torch.Tensor)
            and weight.dtype == torch.float32
            and source is not None
            and source.op == "dequantize"
            and is_rounded(node)
        ):
            real = result.add("dequantize", result.constant(_quantized(weight), f"{node.name}.weight"))
            node = replace(node, inputs=(node.inputs[0], real, *node.inputs[2:]), notes=(_WEIGHT,))
        result.nodes.append(node)
    return result


def note_differences(graph: Graph) -> Graph:
    """Name the integer layers whose result may not be the runtime's."""

    def noted(node: Node) -> Node:
        options = node.options
        if "qparams" in options and node.op in ("mean", "sub", "conv_transpose"):
            return replace(node, notes=(*node.notes, _FLOAT))
        if "qparams" in options and options.get("ceil_mode") and options.get("count_include_pad"):
            return replace(node, notes=(*node.notes, _OVERHANG))
        return node

    return graph.with_nodes(map(noted, graph.nodes))


def _passes_rounding(node: Node) -> bool:
    return (
        OPERATORS[node.op].is_view
        or node.op == "max_pool"
        or node.options.get("activation") in ("relu", "relu6")
        or node.options.get("target") == "clamp.default"
    )


def _quantized(weight: torch.Tensor) -> QTensor:
    low, high = np.float32(weight.min().clamp(max=0)), np.float32(weight.max().clamp(min=0))
    if not np.isfinite([low, high]).all():
        raise ValueError(f"a weight must be finite, got values from {low} to {high}")
    scale = (high - low) / np.float32(255) or np.float32(1)
    with gpuq.use_reference():
        return gpuq.quantize(weight, QParams(scale, int(np.rint(np.clip(-128 - low / scale, -128, 127)))))
