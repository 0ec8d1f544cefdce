"""Fusion on float graphs: what follows a layer joins it, so that a quantized model rounds once."""

from dataclasses import replace
from typing import Any

import torch

from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.operators import WEIGHTED
from gpuq.graph.simplify import gather_shuffles, remove_dead, simplify

_GATES = {"sigmoid": "silu", "hardsigmoid": "hardswish"}


def fuse_float(graph: Graph) -> Graph:
    """Fold batch norms and constants into weights, and give layers their residual and activation.

    A fused node keeps the name of its first layer, and lists the others in `fused`.
    """
    graph = _name_gates(simplify(graph))
    values = infer(graph)
    graph = gather_shuffles(graph, values)
    readers = graph.readers()
    result = graph.with_nodes([])
    nodes: dict[str, Node] = {}
    renames: dict[str, str] = {}
    for original in graph.nodes:
        node = original.reading(renames)
        for side, name in enumerate(original.inputs[: 2 if node.op in ("add", "mul") else 1]):
            first = nodes.get(node.inputs[side] or "")
            if first is None or len(readers[name or ""]) > 1 or not _is_float(values[first.name]):
                continue
            if (joined := _join(first, node, side, result, values)) is not None:
                del nodes[first.name]  # it moves to where its residual is ready
                renames[node.name] = first.name
                fused, notes = (*first.fused, node.name, *node.fused), first.notes + node.notes
                node = replace(joined, fused=fused, notes=notes)
                break
        nodes[node.name] = node
    return remove_dead(result.with_nodes(nodes.values(), renames))


def is_activation(node: Node) -> bool:
    """Whether the node is an activation and nothing else."""
    return node.op == "affine" and not any(node.inputs[1:]) and node.options.get("activation") is not None


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _name_gates(graph: Graph) -> Graph:
    """`x * sigmoid(x)` is silu, and `x * hardsigmoid(x)` is hardswish."""
    producers = graph.producers()

    def named(node: Node) -> Node:
        if node.op == "mul" and not node.options.get("activation") and "qparams" not in node.options:
            for x, other in (node.inputs, node.inputs[::-1]):
                gate = producers.get(other or "")
                if (
                    gate
                    and is_activation(gate)
                    and gate.inputs[0] == x
                    and gate.options["activation"] in _GATES
                ):
                    return Node("affine", node.name, (x,), {"activation": _GATES[gate.options["activation"]]})
        return node

    return remove_dead(graph.with_nodes(map(named, graph.nodes)))


def _join(first: Node, second: Node, side: int, graph: Graph, values: dict[str, Any]) -> Node | None:
    """One node for both, if there is one. `second` reads `first` as its input number `side`."""
    if first.options.get("activation") is not None:
        return None
    activation = second.options.get("activation")
    joined = first if activation is None else first.with_options(activation=activation)
    if is_activation(second):
        return joined if first.op in (*WEIGHTED, "add", "sub", "mul", "affine") else None
    if first.op not in WEIGHTED or first.input(3) is not None:
        return None
    shape = values[first.name].shape
    axis = len(shape) - 1 if first.op == "linear" else 1
    if (terms := _channel_terms(second, side, graph, shape, axis)) is not None:
        return _scaled(joined, *terms, graph)
    if second.op == "add":
        other = second.reads[1 - side]
        # A value that is broadcast at one size may not be at another, as a pooled one on a small image.
        if (
            other not in graph.constants
            and values[other].shape == shape
            and values[second.name].shape == shape
        ):
            return replace(joined, inputs=(*first.inputs[:2], first.input(2), other))
    return None


def _channel_terms(
    node: Node, side: int, graph: Graph, shape: torch.Size, axis: int
) -> tuple[Any, Any] | None:
    """The constant factor and offset that `node` applies to each channel, either of which may be None."""
    if node.op == "affine" and axis == 1 and all(name in graph.constants for name in node.reads[1:]):
        return graph.constants.get(node.input(1) or ""), graph.constants.get(node.input(2) or "")
    other = graph.constants.get(node.inputs[1 - side] or "") if node.op in ("add", "mul") else None
    if not isinstance(other, torch.Tensor) or other.dim() > len(shape):
        return None
    sizes = (1,) * (len(shape) - other.dim()) + tuple(other.shape)
    if other.numel() != sizes[axis] or sizes[axis] not in (1, shape[axis]):
        return None
    vector = other.flatten().expand(shape[axis])
    return (vector, None) if node.op == "mul" else (None, vector)


def _scaled(node: Node, factor: Any, offset: Any, graph: Graph) -> Node | None:
    """The layer whose result is `node * factor + offset`."""
    if not all(name in graph.constants for name in node.inputs[1:3] if name is not None):
        return None
    weight: Any = graph.constants[node.reads[1]]
    bias: Any = graph.constants.get(node.input(2) or "")
    weight_name = node.inputs[1]
    if factor is not None:
        ones = [1] * (weight.dim() - 2)
        if node.op == "conv_transpose":
            groups = node.options.get("groups", 1)
            scaled = (weight.unflatten(0, (groups, -1)) * factor.reshape(groups, 1, -1, *ones)).flatten(0, 1)
        else:
            scaled = weight * factor.reshape(-1, 1, *ones)
        weight_name = graph.constant(scaled, f"{node.name}.weight")
        bias = None if bias is None else bias * factor
    if offset is not None:
        bias = offset.to(weight.dtype).contiguous() if bias is None else bias + offset
    bias_name = None if bias is None else graph.constant(bias, f"{node.name}.bias")
    return replace(node, inputs=(node.inputs[0], weight_name, bias_name))
