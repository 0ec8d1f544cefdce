"""Rewrites a float graph into the layers that have int8 kernels."""

from dataclasses import replace
from typing import Any

import torch

from gpuq.graph.channels import FixedChannels
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node, Ref
from gpuq.graph.passes.fuse import fuse_float
from gpuq.graph.passes.norms import name_layer_norms
from gpuq.graph.passes.reshapes import name_reshaped_ops
from gpuq.graph.passes.rewrite import Rewriter, rewrite
from gpuq.graph.passes.simplify import simplify
from gpuq.graph.passes.terms import name_gelus


def prepare(graph: Graph) -> Graph:
    graph = name_layer_norms(name_gelus(simplify(graph)))
    values = infer(graph)
    graph = name_reshaped_ops(graph, values)
    fixed = FixedChannels(graph, values)
    graph = fuse_float(rewrite(graph, lambda rewriter, node: _as_affine(node, rewriter.graph, values, fixed)))
    for name, constant in graph.constants.items():
        if isinstance(constant, torch.Tensor) and constant.is_floating_point() and constant.isnan().any():
            raise ValueError(f"model holds NaN in {name}")
    return rewrite(graph, _merge_affines, "affine")


def _as_affine(
    node: Node, graph: Graph, values: dict[str, Any], fixed_channels: FixedChannels
) -> Node | None:
    """Arithmetic with one constant per channel as an affine op, so that the constant is not rounded."""
    op, operands = node.op, node.reads
    if node.target == "div.Tensor":
        op = "div" if all(isinstance(arg, Ref) for arg in node.options.get("args", ())) else op
    if op not in ("add", "sub", "mul", "div") or len(operands) != 2:
        return None
    side = int(operands[0] in graph.constants)
    x, constant = values[operands[side]], graph.constants.get(operands[1 - side])
    if not isinstance(constant, torch.Tensor) or not isinstance(x, torch.Tensor) or (op, side) == ("div", 1):
        return None
    if not x.is_floating_point() or not max(constant.dim(), 2) <= x.dim():
        return None
    channels = (*[1] * (x.dim() - constant.dim()), *constant.shape)[1]
    if constant.numel() != channels or channels not in (1, x.shape[1]):
        return None
    if channels == 1 and operands[side] not in fixed_channels:
        return None  # an affine op has a value for each index of axis 1, and would fix its length
    vector = constant.float().flatten().expand(x.shape[1]).contiguous()
    weight, bias = {
        "add": (None, vector),
        "sub": (-torch.ones_like(vector), vector) if side else (None, -vector),
        "mul": (vector, None),
        "div": (1 / vector, None),
    }[op]
    terms = [None if term is None else graph.constant(term, f"{node.name}.term") for term in (weight, bias)]
    options = {"activation": node.options.get("activation")}
    return replace(node, op="affine", inputs=(operands[side], *terms), options=options)


def _merge_affines(rewriter: Rewriter, node: Node) -> Node | None:
    """Two affine ops in a row, as in `(x - mean) / std`, round once."""
    first, constants = rewriter.before(node, "affine"), rewriter.graph.constants
    if first is None or first.options.get("activation") or not rewriter.is_read_once(first.name):
        return None
    if not all(name in constants for name in (*first.reads[1:], *node.reads[1:])):
        return None
    weight, next_weight = (constants.get(n.weight, 1.0) for n in (first, node))
    bias, next_bias = (constants.get(n.bias, 0.0) for n in (first, node))
    terms: Any = (weight * next_weight, bias * next_weight + next_bias)  # type: ignore[operator]
    names = [rewriter.graph.constant(t, f"{node.name}.term") if torch.is_tensor(t) else None for t in terms]
    return replace(
        node, inputs=(first.x, *names, *node.inputs[3:]), fused=(*first.fused, first.name, *node.fused)
    )
