"""Lets a sum overwrite a term that nothing reads afterwards, for a lower peak of memory."""

from math import inf
from typing import Any

from gpuq.graph.ir import Graph, Node
from gpuq.graph.lowering.concat import WRITERS
from gpuq.graph.operators import OPERATORS
from gpuq.quant import QTensor


def overwrite_dead_terms(graph: Graph, values: dict[str, Any]) -> Graph:
    """A node's new option `overwrites` names the input whose memory takes its result."""
    # The value whose memory each view shares, and the last node that reads that memory.
    owners: dict[str, str] = {}
    last_read: dict[str, float] = {}
    whole: set[str] = set()  # fresh channels-last results, under any of their labels
    for index, node in enumerate(graph.nodes):
        for name in node.reads:
            owner = owners.get(name, name)
            last_read[owner] = max(last_read.get(owner, 0), inf if node.op == "unwrap" else index)
        if node.op in ("reinterpret", "require") or (node.op in OPERATORS and OPERATORS[node.op].is_view):
            owners[node.name] = owners.get(node.reads[0], node.reads[0])
        is_fresh = node.op in WRITERS and "out" not in node.options and _is_image(values.get(node.name))
        if is_fresh or (node.op == "reinterpret" and node.reads[0] in whole):
            whole.add(node.name)
    last_read |= {owners.get(name, name): inf for name in graph.output_names}

    def overwriting(index: int, node: Node) -> Node:
        if node.refs:
            return node
        terms = {"conv": node.inputs[3:], "add": node.inputs}.get(node.op, ()) if node.name in whole else ()
        read = [owners.get(name, name) for name in node.reads]
        for name in terms:
            if name is not None and name in whole:
                owner, term, result = owners.get(name, name), values[name], values[node.name]
                fits = (term.shape, term.dtype) == (result.shape, result.dtype)
                if fits and last_read[owner] == index and read.count(owner) == 1:
                    return node.with_options(overwrites=name)
        return node

    return graph.with_nodes(overwriting(index, node) for index, node in enumerate(graph.nodes))


def _is_image(value: Any) -> bool:
    return isinstance(value, QTensor) and len(value.shape) in (4, 5)
