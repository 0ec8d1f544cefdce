"""Stores int8 values as uint8, for ONNX Runtime: data and zero point both rise by 128.

On x86 it turns some int8 activations into uint8 by itself, and runs the other layers in float. Without VNNI,
its sums of uint8 times int8 then saturate at 16 bits. Those of uint8 times uint8 are exact on every CPU.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.rewrite import Replacement, Rewriter
from gpuq.ops.shared import as_uint8
from gpuq.quant import QParams, QTensor


def store_unsigned(graph: Graph, weights: bool) -> Graph:
    """Inputs and outputs keep their types. An op with the trait `rounds_as_uint8` may change by a step."""
    values, rewriter = infer(graph), Rewriter(graph)
    signed = {name for name, x in values.items() if _is_signed(x)}
    kept = set() if weights else {node.weight for node in graph.nodes if node.traits.weighted}
    for name, constant in graph.constants.items():
        if isinstance(constant, QTensor) and _is_signed(constant) and name not in kept:
            data = constant.data.view(torch.uint8) ^ 0x80
            rewriter.graph.constants[name] = QTensor(data, _unsigned(constant.qparams))

    def lifted(name: str) -> str:
        q = _unsigned(values[name].qparams)
        return rewriter.add("requantize", name, name=f"{name}.unsigned", qparams=q)

    def as_before(name: str) -> str:
        if (source := sources.get(name, name)) not in signed:
            return name
        return rewriter.add("requantize", name, name=f"{source}.signed", qparams=values[source].qparams)

    def rule(node: Node) -> Replacement:
        if node.op == "unwrap":
            return node.with_inputs(x=as_before(node.x))
        if node.op == "wrap" and node.name in signed:
            name = lifted(rewriter.emit(node))
            sources[name] = node.name
            return name
        if node.options.get("numerics", "").endswith(as_uint8.SUFFIX):
            node = node.with_options(numerics=node.options["numerics"].removesuffix(as_uint8.SUFFIX))
        if node.name in signed and node.options.get("qparams"):
            node = node.with_options(qparams=_unsigned(node.options["qparams"]))
        if node.name in signed and node.options.get("clamp"):
            node = node.with_options(clamp=tuple(bound + 128 for bound in node.options["clamp"]))
        return node

    rewriter.renames |= {x.name: lifted(x.name) for x in graph.inputs if x.name in signed}
    sources = {new: old for old, new in rewriter.renames.items()}
    return rewriter.run(rule, as_before)


def _is_signed(value: Any) -> bool:
    return isinstance(value, QTensor) and value.dtype == torch.int8


def _unsigned(q: QParams) -> QParams:
    return replace(q, zero_point=np.array(q.zero_point) + 128, dtype=torch.uint8)
