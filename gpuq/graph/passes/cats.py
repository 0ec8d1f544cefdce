"""A float concatenation of concatenations becomes one op, which moves each value once.

A detector joins its levels' scores, takes their sigmoid, and joins that to the boxes: three passes over its
largest result.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from gpuq.dispatch import is_traced
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.rewrite import Rewriter, rewrite
from gpuq.graph.passes.terms import is_activation
from gpuq.ops.shared.declaration import declare

# An input of the outer concatenation: how many tensors it joins, along which axis, and whether it is their
# sigmoid.
Group = tuple[int, int, bool]


def nested_cat(*tensors: torch.Tensor, dim: int, groups: Sequence[Group]) -> torch.Tensor:
    rest = iter(tensors)
    parts = [[*islice(rest, count)] for count, _, _ in groups]
    if is_traced() or any(x.requires_grad for x in tensors):  # neither can follow `out`
        joined = [(torch.cat(xs, axis), sigmoid) for xs, (_, axis, sigmoid) in zip(parts, groups)]
        return torch.cat([x.sigmoid() if sigmoid else x for x, sigmoid in joined], dim)

    shapes = [_joined([x.shape for x in xs], axis) for xs, (_, axis, _) in zip(parts, groups)]
    result = torch.empty(_joined(shapes, dim), dtype=tensors[0].dtype, device=tensors[0].device)
    for block, xs, (_, axis, sigmoid) in zip(result.split([s[dim] for s in shapes], dim), parts, groups):
        for out, x in zip(block.split([x.shape[axis] for x in xs], axis), xs):
            if sigmoid:
                torch.sigmoid(x.expand_as(out), out=out)
            else:
                out.copy_(x)
    return result


def _joined(shapes: Sequence[Sequence[int]], dim: int) -> list[int]:
    shape = [*shapes[0]]
    shape[dim] = sum(each[dim] for each in shapes)
    return shape


def nest_cats(graph: Graph, values: dict[str, Any]) -> Graph:
    """Only for nodes in the caller's type. On the CPU a sigmoid's last bit depends on the strides."""

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        def absorbed(name: str) -> Node | None:
            found = rewriter.nodes.get(name)
            return found if found and found.in_callers_type and rewriter.is_read_once(name) else None

        if not node.in_callers_type or node.refs:
            return None
        dim, inputs, groups, fused = node.options.get("dim", 0), list[str](), list[Group](), list[str]()
        for name in node.reads:
            last = absorbed(name)
            sigmoid = bool(last and is_activation(last) and last.options["activation"] == "sigmoid")
            inner = absorbed(last.x) if last and sigmoid else last
            if inner is None or inner.op != "cat":
                inputs.append(name)
                groups.append((1, dim, False))
            else:
                inputs += inner.reads
                groups.append((len(inner.reads), inner.options.get("dim", 0), sigmoid))
                fused += dict.fromkeys((inner.name, name))
        result = values[node.name]
        if not fused or any(
            (values[x].dim(), values[x].dtype) != (result.dim(), result.dtype) for x in inputs
        ):
            return None
        options = {"dim": dim, "groups": tuple(groups)}
        return replace(
            node, op="nested_cat", inputs=tuple(inputs), options=options, fused=(*fused, *node.fused)
        )

    return rewrite(graph, rule, "cat")


declare("nested_cat", None, nested_cat, int8="never")
