"""What ONNX Runtime does to a file before it runs it, and where its bits cannot be had in integers."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import gpuq
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.constants import Constants, fold_quantized_constants
from gpuq.graph.passes.terms import CLIP_BOUNDS
from gpuq.importers.onnx.builder import OnnxBuilder
from gpuq.quant import RANGES, QParams, QTensor
from gpuq.ref.conv import FLOAT_BIAS

_QUANTIZED_ON_LOAD = ("Conv", "ConvTranspose", "Gemm")
# The runtime looks through these for the quantize that follows a layer.
_PASS_ROUNDING = ("Relu", "Clip", "MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
# A rounded bias above this could overflow the int32 accumulator.
_LARGEST_BIAS = 2**30

_WEIGHT = "the file's float weight is quantized per tensor, as ONNX Runtime does"
_FLOAT = "not bit-exact: ONNX Runtime computes this in float, and may differ by one step"
_SUMS = "not bit-exact: the sums are exact here, and ONNX Runtime rounds them in float"
_HALF = "not bit-exact: the file computes this in float16, and may differ by one step or more"
_OVERHANG = "not bit-exact: ONNX Runtime's quantized pool counts the overhang of ceil_mode"


def quantize_float_constants(graph: Graph, b: OnnxBuilder) -> Graph:
    """A layer between a dequantize and a quantize gets an int8 weight and an int32 bias."""
    graph = fold_quantized_constants(graph)
    producers, readers, result = graph.producers(), graph.readers(), graph.with_nodes([])
    constants, values = Constants(graph), cache(partial(infer, graph))

    def is_rounded(node: Node) -> bool:
        while len(following := [reader for reader in readers[node.name] if reader]) == 1:
            node = following[0]
            is_sign_of_alpha = (node.op, b.source_ops[node.name]) == ("mul", "Gemm")
            if b.source_ops[node.name] not in _PASS_ROUNDING and not is_sign_of_alpha:
                return node.op == "quantize"
        return False

    def dequantized(value: QTensor, name: str) -> str:
        return result.add("dequantize", result.constant(value, name))

    def with_integers(node: Node, source: Node) -> Node:
        weight, bias = constants.quantized(node.weight), node.bias
        if weight is None and _is_float32(real := graph.constants.get(node.weight)):
            weight = _quantized_weight(real)
            inputs = (node.inputs[0], dequantized(weight, f"{node.name}.weight"), bias)
            node = replace(node, inputs=inputs, notes=(_WEIGHT,))
        ratio = b.bias_scale_ratios.get(node.name, 1.0)
        if weight and ratio and _is_float32(real := graph.constants.get(bias or "")):
            x = values()[source.reads[0]].qparams
            if x.channels > 1:
                return node
            scales = np.float32(x.scale) * np.float32(weight.qparams.scale) * np.float32(abs(ratio))
            if rounded := _quantized_bias(real, scales):
                node = replace(node, inputs=(*node.inputs[:2], dequantized(rounded, f"{node.name}.bias")))
        return node

    for node in graph.nodes:
        if node.traits.weighted and b.source_ops[node.name] in _QUANTIZED_ON_LOAD and is_rounded(node):
            source = producers.get(node.reads[0])
            if source is not None and source.op == "dequantize" and source.name not in b.kept_apart:
                node = with_integers(node, source)
        result.nodes.append(node)
    return result


def _is_float32(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def _quantized_weight(weight: Any) -> QTensor:
    low, high = np.float32(weight.min().clamp(max=0)), np.float32(weight.max().clamp(min=0))
    if not np.isfinite([low, high]).all():
        raise ValueError(f"a weight must be finite, got values from {low} to {high}")
    scale = (high - low) / np.float32(255) or np.float32(1)
    with gpuq.use_reference():
        return gpuq.quantize(weight, QParams(scale, int(np.rint(np.clip(-128 - low / scale, -128, 127)))))


def _quantized_bias(bias: Any, scales: Any) -> QTensor | None:
    """None if it does not fit, as on a dead channel. The runtime then loses it, and gpuq must not."""
    scales = np.resize(scales, len(bias))
    with np.errstate(all="ignore"):
        steps = np.rint(bias.numpy() / scales)
    if not (np.abs(steps) <= _LARGEST_BIAS).all():
        return None
    return QTensor(torch.from_numpy(steps).int(), QParams(scales, 0, torch.int32, 0))


def note_differences(graph: Graph, b: OnnxBuilder) -> Graph:
    """Name the integer layers whose result may not be the runtime's."""

    def difference(node: Node) -> str | None:
        options, source = node.options, b.source_ops.get(node.name)
        if "qparams" not in options:
            weight = graph.constants.get(node.weight)
            is_sums = node.traits.weighted and isinstance(weight, QTensor) and node.op != "linear"
            return _SUMS if is_sums and source != "ConvInteger" else None
        if not node.traits.rounds:
            return None
        if options.get("ceil_mode") and options.get("count_include_pad"):
            return _OVERHANG
        if getattr(b.metas.get(node.name), "dtype", None) == torch.float16:
            return _HALF
        in_float = (
            node.op in ("mean", "sub", "conv_transpose")
            or node.traits.normalizes
            or options.get("numerics") == FLOAT_BIAS
            or any(b.source_ops.get(name) not in ("Relu", "Clip", "Pad") for name in node.fused)
            or (node.op != "affine" and not activation_is_redundant(node))
        )
        return _FLOAT if in_float else None

    def noted(node: Node) -> Node:
        note = difference(node)
        return replace(node, notes=(*node.notes, note)) if note else node

    return graph.with_nodes(map(noted, graph.nodes))


def activation_is_redundant(node: Node) -> bool:
    """The runtime runs a layer in integers only if its activation clips no more than the result's type."""
    q, activation = node.options["qparams"], node.options.get("activation")
    if node.options.get("clamp") or activation not in CLIP_BOUNDS:
        return activation is None and not node.options.get("clamp")
    low, high = (np.rint(bound / np.array(q.scale)) + q.zero_point for bound in CLIP_BOUNDS[activation])
    lowest, highest = RANGES[q.dtype]
    return bool(np.all(low <= lowest) and np.all(high >= highest))
