"""A model's layers, as a user wants them listed."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple

import torch

from gpuq.core.torch_internals import pytree
from gpuq.graph.ir import Graph, Node
from gpuq.graph.operators import is_integer
from gpuq.ops.shared.declaration import Shape

# The ATen functions that multiply matrices.
PRODUCTS = ("matmul", "mm", "bmm", "linear", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention")
# The note on a layer whose channels hold multiples of the source's values. Later weights undo that.
EQUALIZED = "equalized"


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


class Origin(NamedTuple):
    """Which of the source model's layers went into a layer."""

    name: str
    fused: tuple[str, ...]
    is_equalized: bool


def origins(graph: Graph) -> list[Origin]:
    """Of the layers that compute, in running order."""
    return [
        Origin(node.name, node.fused, EQUALIZED in node.notes)
        for node in graph.nodes
        if not (node.traits.is_view or node.traits.is_free or node.op in ("quantize", "dequantize"))
    ]


def list_layers(graph: Graph, values: dict[str, Any]) -> list[Layer]:
    return [_layer(node, values) for node in graph.nodes]


def _layer(node: Node, values: dict[str, Any]) -> Layer:
    shape = tuple(getattr(values[node.name], "shape", ()))
    kind: Any = "float"
    if node.traits.is_view or node.traits.is_free:
        kind = "view"
    elif node.op == "quantize" or is_integer([values.get(node.x)], node.options):
        kind = "int8"
    elif not _has_floats([values[name] for name in (node.name, *node.reads)]):
        kind = "integer"
    multiplies = 0
    if node.traits.weighted:
        x, weight = values[node.x].shape, values[node.weight].shape
        multiplies = prod(x if node.traits.transposed else shape) * prod(weight[1:])
    elif node.function in PRODUCTS:
        multiplies = _multiplies(
            node, [values[name].shape for name in node.reads if torch.is_tensor(values[name])], shape
        )
    return Layer(node.name, node.function or node.op, kind, shape, multiplies, node.fused, node.notes)


def _multiplies(node: Node, operands: list[Shape], result: Shape) -> int:
    if node.function == "einsum":
        return _einsum_multiplies(node.options["args"][0], operands)
    if node.function == "scaled_dot_product_attention":
        queries, keys, values = operands[:3]
        return prod(result[:-1]) * keys[-2] * (queries[-1] + values[-1])
    return prod(result) * operands[node.function in ("addmm", "baddbmm")][-1]


def _einsum_multiplies(equation: str, operands: list[Shape]) -> int:
    """One for each combination of the indices, and each operand after the first."""
    sizes, batch = dict[str, int](), 1
    for term, shape in zip(equation.replace(" ", "").partition("->")[0].split(","), operands):
        before, _, after = term.partition("...")
        sizes.update([*zip(before, shape), *zip(after[::-1], shape[::-1])])
        batch = max(batch, prod(shape[len(before) : len(shape) - len(after)]))
    return batch * prod(sizes.values()) * (len(operands) - 1)


def _has_floats(values: list[Any]) -> bool:
    tensors = [value for value in pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
