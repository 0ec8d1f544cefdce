"""What the quantizer needs to know about ATen's ops, which declare no traits of their own."""

from typing import Any

import torch

from gpuq.core.torch_internals import pytree
from gpuq.graph.evaluate import apply
from gpuq.graph.ir import Node, Ref

# These ATen ops return floats, but jump from one value to the next.
_STEPS = ("round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floor_divide", "heaviside")
_JUMPS = (*_STEPS, "remainder", "fmod", "frac", "threshold", "hardshrink")
_DIVISIONS = ("div", "divide", "true_divide", "xlogy", "atan2")
_JOINS = (
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack"),
    *("slice_scatter", "select_scatter", "index_put", "index_copy"),
)


def last_activation(node: Node) -> Any:
    """The activation that shapes a layer's result: none, if a residual is added after it."""
    return None if node.options.get("late_residual") else node.options.get("activation")


def is_join(node: Node) -> bool:
    return node.traits.concatenates or node.function in _JOINS


def is_step(node: Node) -> bool:
    """Whether the op is flat between its jumps, as rounding is."""
    return node.function in _STEPS or bool(node.options.get("kwargs", {}).get("rounding_mode"))


def jumps(node: Node) -> bool:
    return is_step(node) or node.function in _JUMPS


def is_unary(node: Node) -> bool:
    """Whether this is a pointwise ATen function of one tensor."""
    return bool(node.target) and node.reads == [node.x] and node.traits.pointwise


def ill_conditioned_inputs(node: Node, values: dict[str, Any]) -> list[str]:
    """The inputs in which a rounding error has no bounded effect: those of a logarithm, a root or a step."""
    if jumps(node):
        return node.reads
    if node.function in _DIVISIONS:
        return [arg.name for arg in node.options.get("args", ()) if isinstance(arg, Ref)] or node.reads[1:]
    if is_unary(node) and is_float(values[node.x]) and is_float(values[node.name]):
        x = values[node.x]
        # The poles and the ends of the domains of ATen's functions all lie at -1, 0 or 1.
        results = [apply(node, {node.x: torch.full([1] * x.dim(), at)}) for at in (-2.0, -1.0, 0.0, 1.0)]
        return [] if all(y.isfinite().all() for y in results) else node.reads
    return []


def has_floats(value: Any) -> bool:
    return any(torch.is_tensor(x) and x.is_floating_point() for x in pytree.tree_leaves(value))


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.numel() > 0
