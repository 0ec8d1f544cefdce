"""Which input shapes a graph takes: its fixed axes, and the guards that it was traced under.

A formula is a number, `("size", input, axis)`, or the name of a scalar function followed by its arguments.
"""

from collections.abc import Sequence
from typing import Any

from gpuq.graph import aten
from gpuq.graph.ir import Formula, Graph, Guard
from gpuq.terminal import printable

Shapes = Sequence[Sequence[int]]
# Stands for all large batches. It is prime, so that no condition on divisibility holds by chance.
_LARGE_BATCH = 65537


def check_shapes(graph: Graph, shapes: Shapes) -> None:
    """Raise a ValueError that names the shapes, unless the graph is right for them."""
    for declared, shape in zip(graph.inputs, shapes):
        fixed = [axis for axis in range(len(declared.shape)) if axis not in declared.free]
        if len(shape) != len(declared.shape) or any(shape[axis] != declared.shape[axis] for axis in fixed):
            sizes = ", ".join(str(n) if axis in fixed else "any" for axis, n in enumerate(declared.shape))
            raise ValueError(f"input {declared.name!r} must have shape ({sizes}), got {tuple(shape)}")
    if (guard := broken_guard(graph, shapes)) is not None:
        raise ValueError(
            f"the model does not take {describe(graph, shapes)}: it was traced on sizes for which "
            f"{printable(guard.message)}. If the source model runs at this size, quantize it there"
        )


def takes(graph: Graph, shapes: Shapes) -> bool:
    try:
        check_shapes(graph, shapes)
    except ValueError:
        return False
    return True


def broken_guard(graph: Graph, shapes: Shapes) -> Guard | None:
    for guard in graph.guards:
        if not _holds(guard, shapes):
            return None if tuple(map(tuple, shapes)) in graph.verified_shapes else guard
    return None


def takes_any_batch(graph: Graph) -> bool:
    """Whether the inputs share a first axis, which may be split and joined."""
    if not all(0 in x.free and x.shape[0] == graph.inputs[0].shape[0] for x in graph.inputs):
        return False
    batches = [[(n, *x.shape[1:]) for x in graph.inputs] for n in (1, 2, 3, _LARGE_BATCH)]
    return all(_holds(guard, shapes) for guard in graph.guards for shapes in batches)


def describe(graph: Graph, shapes: Shapes) -> str:
    return " and ".join(f"{x.name!r} of shape {tuple(shape)}" for x, shape in zip(graph.inputs, shapes))


def evaluate(formula: Formula, shapes: Shapes) -> Any:
    if isinstance(formula, (int, float)):
        return formula
    function, *args = formula
    if function == "size":
        return shapes[args[0]][args[1]]
    return aten.scalar(function=function, args=tuple([evaluate(arg, shapes) for arg in args]))


def validate(graph: Graph) -> None:
    """Guards come from files. They must be arithmetic on the inputs' sizes, which the example passes."""
    examples = [x.shape for x in graph.inputs]
    for guard in graph.guards:
        try:
            sound = isinstance(guard.message, str) and evaluate(guard.holds, examples)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            sound = False
        if not sound:
            raise ValueError("a guard on the inputs' sizes is malformed, or refuses the model's own example")
    if not isinstance(graph.verified_shapes, list):
        raise ValueError("the verified shapes must be a list")


def _holds(guard: Guard, shapes: Shapes) -> bool:
    try:
        return bool(evaluate(guard.holds, shapes))
    except ArithmeticError:  # a divisor is 0 at this size
        return False
