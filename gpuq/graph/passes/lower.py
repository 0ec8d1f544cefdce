"""The order of the lowering passes."""

from typing import Any

from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.callers_type import follow_callers_type
from gpuq.graph.passes.cats import nest_cats
from gpuq.graph.passes.channels import pad_channels
from gpuq.graph.passes.ends import fuse_dequantize, fuse_input_quantize, quantize_late, with_float_ends
from gpuq.graph.passes.frames import fold_frames
from gpuq.graph.passes.reshapes import name_reshaped_ops
from gpuq.graph.passes.rewrite import Replacement, Rewriter, rewrite
from gpuq.graph.passes.signed import store_signed
from gpuq.graph.passes.simplify import gather_shuffles, pad_in_max_pools
from gpuq.graph.passes.transposed import shuffle_transposed_convs
from gpuq.quant import QTensor


def lower(graph: Graph, values: dict[str, Any], float_io: bool) -> tuple[Graph, dict[str, Any]]:
    """The graph to run, and its values. `values` are `infer`'s for the given graph."""
    if not any(isinstance(value, QTensor) for value in values.values()):
        return graph, values
    graph = quantize_late(with_float_ends(graph, values) if float_io else graph)
    values = infer(graph)
    graph = shuffle_transposed_convs(name_reshaped_ops(graph, values), values)
    if (signed := store_signed(graph, values)) is not graph:
        graph, values = signed, infer(signed)
    if (folded := fold_frames(graph, values)) is not graph:
        graph, values = folded, infer(folded)
    graph = fuse_input_quantize(gather_shuffles(pad_in_max_pools(graph, values), values))
    graph = pad_channels(fuse_dequantize(graph, values), values)
    values = infer(graph)
    graph = nest_cats(_merge_reinterprets(graph, values), values)
    if (typed := follow_callers_type(graph, values)) is not graph:
        return typed, infer(typed)
    return graph, values


def _merge_reinterprets(graph: Graph, values: dict[str, Any]) -> Graph:
    """A chain of reinterprets becomes one, and one that changes nothing goes: each costs host time."""

    def rule(rewriter: Rewriter, node: Node) -> Replacement:
        if node.op != "reinterpret":
            return node.x if node.op == "identity" else None
        if first := rewriter.before(node, "reinterpret"):
            node = node.with_inputs(x=first.x)
        return node.x if values[node.x].qparams == values[node.name].qparams else node

    return rewrite(graph, rule)
