"""A model's layers, as a user wants them listed."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import torch
from torch.utils import _pytree as pytree

from gpuq.graph.ir import Graph, Node
from gpuq.graph.operators import OPERATORS, WEIGHTED, is_integer

_FREE = ("reinterpret", "wrap", "unwrap", "size", "scalar", "item", "require")


@dataclass(frozen=True)
class Layer:
    """`shape` and `multiplies` are for the model's example input.

    A "view" does no arithmetic. An "integer" layer, such as an arg max, runs in PyTorch and is exact.
    """

    name: str
    op: str
    kind: Literal["int8", "integer", "float", "view"]
    shape: tuple[int, ...]
    multiplies: int
    fused: tuple[str, ...]
    notes: tuple[str, ...]


def list_layers(graph: Graph, values: dict[str, Any]) -> list[Layer]:
    return [_layer(node, values) for node in graph.nodes]


def _layer(node: Node, values: dict[str, Any]) -> Layer:
    shape = tuple(getattr(values[node.name], "shape", ()))
    kind: Any = "float"
    if OPERATORS[node.op].is_view or node.op in _FREE:
        kind = "view"
    elif node.op == "quantize" or is_integer([values.get(node.input(0) or "")], node.options):
        kind = "int8"
    elif not _has_floats([values[name] for name in (node.name, *node.reads)]):
        kind = "integer"
    multiplies = 0
    if node.op in WEIGHTED:
        x, weight = (values[name].shape for name in node.reads[:2])
        multiplies = prod(x if node.op == "conv_transpose" else shape) * prod(weight[1:])
    op = node.options["target"].removeprefix("aten.").split(".")[0] if node.op == "aten" else node.op
    if op in ("matmul", "mm", "bmm", "linear") and node.op == "aten":
        multiplies = prod(shape) * values[node.reads[0]].shape[-1]
    return Layer(node.name, op, kind, shape, multiplies, node.fused, node.notes)


def _has_floats(values: list[Any]) -> bool:
    tensors = [value for value in pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
