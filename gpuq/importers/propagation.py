"""Carries sizes through the tensor ops with which files compute shapes.

Each op is repeated on arrays of numbers and Sizes. So the finished graph holds a few scalar nodes in their
place, and no GPU ever computes a shape.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gpuq.graph.evaluate import apply
from gpuq.graph.ir import Node
from gpuq.importers.sizes import are_fixed

if TYPE_CHECKING:
    from gpuq.importers.builder import Builder

# The scalar function for each elementwise op or ATen target.
_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div.Tensor": "truediv",
    "floor_divide.default": "floordiv",
    "remainder.Tensor": "mod",
    "neg.default": "neg",
    "floor.default": "floor",
    "ceil.default": "ceil",
    "minimum.default": "min",
    "maximum.default": "max",
    **{f"{name}.Tensor": name for name in ("lt", "le", "gt", "ge")},
    **{f"logical_{name}.default": name for name in ("and", "or", "not")},
    **{f"{name}.default": name for name in ("abs", "round")},
}


def propagate(b: "Builder[Any]", node: Node) -> Any:
    """The elements of a node's result, or None if the op has no form for sizes."""
    target, inputs = node.options.get("target"), map(b.elements, node.reads)
    if (traits := node.traits).is_view or traits.concatenates:
        return _moved(b, node, node.reads if traits.concatenates else node.reads[:1])
    if target == "where.self" and are_fixed(*b.elements(node.reads[0]).flat):
        return np.where(*inputs)
    if target == "prod.dim_int":
        axis, _ = node.options["args"]
        return np.frompyfunc(partial(b.scalar, "mul"), 2, 1, identity=1).reduce(next(inputs), axis)
    function = _elementwise(b, node)
    return function and np.frompyfunc(function, len(node.reads), 1)(*inputs)


def _moved(b: "Builder[Any]", node: Node, sources: list[str]) -> np.ndarray:
    """Run the op on the positions of the elements, to see where each goes."""
    elements: list[Any] = []
    values = {name: b.parameter(name) for name in node.reads if name not in sources}
    for name in sources:
        array = b.elements(name)
        values[name] = torch.arange(array.size).reshape(array.shape) + len(elements)
        elements += array.flatten().tolist()
    return np.array(elements, object)[apply(node, values).numpy()]


def _elementwise(b: "Builder[Any]", node: Node) -> Callable[..., Any] | None:
    kind, dtype = node.options.get("target", node.op), getattr(b.metas[node.name], "dtype", None)
    activation = node.options.get("activation")

    def rounded(number: Any) -> Any:
        return b.scalar("float32", number) if dtype == torch.float32 else number

    if kind in _ARITHMETIC and not activation:
        return lambda *args: rounded(b.scalar(_ARITHMETIC[kind], *args))
    if kind == "clamp.default" or (activation == "relu" and len(node.reads) == 1):
        return partial(_clamped, b, *node.options.get("args", (0.0, None)))
    if kind == "div.Tensor_mode":
        return lambda x, y: b.scalar("trunc", b.scalar("truediv", x, y))
    if kind == "_to_copy.default" and dtype and dtype != torch.bool:
        if b.metas[node.reads[0]].is_floating_point() == dtype.is_floating_point:
            return rounded
        return lambda number: rounded(b.scalar("float" if dtype.is_floating_point else "int", number))
    if kind == "eq.Tensor":  # exporters compare each size with -1 before they expand
        return lambda x, y: x == y if x == y or -1 in (x, y) else b.scalar("eq", x, y)
    return None


def _clamped(b: "Builder[Any]", low: Any, high: Any, number: Any) -> Any:
    number = number if low is None else b.scalar("max", number, low)
    return number if high is None else b.scalar("min", number, high)
