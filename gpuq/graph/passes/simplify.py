"""Passes that remove work and keep every bit, for float and integer graphs alike."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuq.core import window
from gpuq.core.torch_internals import pytree
from gpuq.graph import aten, limits
from gpuq.graph.channels import FixedChannels
from gpuq.graph.evaluate import apply
from gpuq.graph.infer import infer_node, on_meta
from gpuq.graph.ir import Graph, Node, Ref, map_options
from gpuq.graph.passes.rewrite import Replacement, Rewriter, rewrite
from gpuq.graph.views import is_length
from gpuq.launch import use_reference
from gpuq.quant import RANGES, QTensor


def simplify(graph: Graph) -> Graph:
    graph = rewrite(rewrite(graph, merge_permutes), _merge_slices, "cat")
    return rewrite(fold_constants(graph), _fold_padding, "conv")


def fold_constants(graph: Graph, dequantize: bool = True) -> Graph:
    """Run the nodes that read only constants. Without `dequantize`, quantized constants stay quantized."""
    known, budget = dict[str, Any](graph.constants), limits.MAX_MODEL_BYTES

    def literal(ref: Ref) -> Any:
        return known[ref.name] if isinstance(known.get(ref.name), (int, float)) else ref

    def rule(rewriter: Rewriter, node: Node) -> Replacement:
        nonlocal budget
        foldable = (dequantize or node.op != "dequantize") and not _is_random(node)
        if foldable and all(name in known for name in node.reads):
            expected = infer_node(node, {name: on_meta(known[name]) for name in node.reads}, known)
            budget -= limits.check_value(f"layer {node.name!r}", expected)
            if budget < 0:
                raise ValueError(
                    f"the constants come to more than the limit of {limits.MAX_MODEL_BYTES} bytes"
                )
            with use_reference(), torch.no_grad():
                value = known[node.name] = apply(node, known)
            if isinstance(value, (torch.Tensor, QTensor)):
                rewriter.graph.constants[node.name] = pytree.tree_map(torch.Tensor.contiguous, value)
                return node.name
        return replace(node, options=map_options(node.options, Ref, literal))

    return rewrite(graph, rule)


def gather_shuffles(graph: Graph, values: dict[str, Any]) -> Graph:
    """A channel shuffle, written as reshape, permute and reshape, becomes one gather.

    Its index is a constant, so the numbers of channels and of groups must be the same for every input.
    """
    fixed = FixedChannels(graph, values)

    def gathered(rewriter: Rewriter, node: Node) -> Node | None:
        swap = rewriter.before(node, "permute") if node.op == "reshape" else None
        split = swap and rewriter.before(swap, "reshape")
        if swap is None or split is None or split.x not in fixed:
            return None
        shape, grouped = values[split.x].shape, values[split.name].shape
        swaps_groups = tuple(swap.options["dims"]) == (0, 2, 1, *range(3, len(grouped)))
        if not (swaps_groups and any(map(is_length, split.options["shape"][1:3]))):
            return None
        splits_channels = (grouped[0], grouped[1] * grouped[2]) == shape[:2]
        if not splits_channels or values[node.name].shape != shape or shape[1] > limits.MAX_CHANNELS:
            return None
        order = torch.arange(shape[1]).view(grouped[1:3]).T.flatten()
        index = rewriter.graph.constant(order, f"{node.name}.index")
        values[index] = on_meta(order)
        return replace(node, op="gather", inputs=(split.x, index), options={"dim": 1})

    def rule(rewriter: Rewriter, node: Node) -> Node:
        node = gathered(rewriter, node) or node
        fixed.visit(node)  # a gather may fix the channels that the next shuffle reads
        return node

    return rewrite(graph, rule)


def _is_random(node: Node) -> bool:
    return bool(node.target) and torch.Tag.nondeterministic_seeded in aten.resolve(node.target).tags


def merge_permutes(rewriter: Rewriter, node: Node) -> Replacement:
    """Make one permute of two, and drop the views that change nothing."""
    if node.op != "permute":
        return node.x if node.op == "identity" else None
    dims = tuple(node.options["dims"])
    if first := rewriter.before(node, "permute"):
        dims = tuple(first.options["dims"][dim] for dim in dims)
        node = node.with_inputs(x=first.x).with_options(dims=dims)
    return node.x if dims == tuple(range(len(dims))) else node


def _merge_slices(rewriter: Rewriter, node: Node) -> Node:
    """Neighbouring slices that are joined again are one, which its producer can then write in place."""

    def bounds(name: str | None) -> tuple[Any, ...] | None:
        part = rewriter.nodes.get(name or "")
        if part is None or part.op != "slice" or part.refs or part.options.get("step", 1) != 1:
            return None
        start, stop = part.options.get("start") or 0, part.options.get("stop")
        is_forward = start >= 0 and (stop is None or start <= stop)
        return (part.x, start, stop) if is_forward and part.options["dim"] == dim else None

    dim, inputs = node.options.get("dim", 0), [*node.inputs[:1]]
    for name in node.inputs[1:]:
        first, second = bounds(inputs[-1]), bounds(name)
        if first and second and (first[0], first[2]) == second[:2]:
            name = rewriter.add("slice", first[0], name=inputs.pop(), dim=dim, start=first[1], stop=second[2])
        inputs.append(name)
    return replace(node, inputs=tuple(inputs))


def _fold_padding(rewriter: Rewriter, node: Node) -> Node | None:
    """Zeros around an image become the padding of the convolution that reads it."""
    weight = rewriter.graph.constants.get(node.weight)
    if weight is None or "input_dilation" in node.options:
        return None
    return _with_padding(rewriter, node, len(weight.shape) - 2)


def pad_in_max_pools(graph: Graph, values: dict[str, Any]) -> Graph:
    """Where zero is stored as the lowest value, as after a ReLU, zeros are a max pool's own padding."""

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        x = values[node.x]
        if not isinstance(x, QTensor) or x.qparams.leaves or node.options.get("ceil_mode"):
            return None
        is_lowest = np.all(np.equal(x.qparams.zero_point, RANGES[x.dtype][0]))
        return _with_padding(rewriter, node, len(x.shape) - 2) if is_lowest else None

    return rewrite(graph, rule, "max_pool")


def _with_padding(rewriter: Rewriter, node: Node, rank: int) -> Node | None:
    """The node with the zeros that a pad before it adds as padding of its own."""
    pad = rewriter.before(node, "pad")
    if pad is None or pad.refs or node.refs:
        return None
    ones, amounts, own = (1,) * rank, pad.options["pad"], node.options.get("padding", 0)
    zeros = pad.options.get("mode", "constant") == "constant" and not pad.options.get("value")
    spatial = min(amounts, default=0) >= 0 and not any(amounts[2 * rank :])
    if not (zeros and spatial) or own == "same":
        return None
    amounts = (*amounts, *[0] * 2 * rank)
    padding = tuple(
        (before + amounts[2 * axis], after + amounts[2 * axis + 1])
        for axis, (before, after) in enumerate(window.window(ones, ones, 1, 1, own).padding[::-1])
    )[::-1]
    return replace(node, fused=(pad.name, *node.fused)).with_inputs(x=pad.x).with_options(padding=padding)
