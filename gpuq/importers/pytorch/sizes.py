"""Symbolic sizes: torch.export's formulas over the inputs' shapes, as arithmetic in the graph."""

from functools import reduce
from pathlib import Path
from typing import Any

import torch

from gpuq.graph.ir import Graph, Ref

# The classes of SymPy and torch.utils._sympy, by the name of the graph's scalar function.
_FUNCTIONS = {
    "add": "Add",
    "mul": "Mul",
    "pow": "Pow PowByNatural FloatPow",
    "floordiv": "FloorDiv CleanDiv",
    "truediv": "IntTrueDiv FloatTrueDiv",
    "mod": "Mod PythonMod",
    "floor": "FloorToInt floor",
    "ceil": "CeilToInt ceiling",
    "trunc": "TruncToInt",
    "float": "ToFloat",
    "min": "Min And",
    "max": "Max Or",
    "eq": "Equality",
    "ne": "Unequality",
    "lt": "StrictLessThan",
    "le": "LessThan",
    "gt": "StrictGreaterThan",
    "ge": "GreaterThan",
}
_BY_CLASS = {kind: function for function, kinds in _FUNCTIONS.items() for kind in kinds.split()}


class Sizes:
    def __init__(self, graph: Graph, inputs: dict[str, torch.Tensor]) -> None:
        self.graph = graph
        self.built: dict[Any, Any] = {}
        free = [(name, axis, x.shape[axis]) for name, x in inputs.items() for axis in free_axes(x)]
        self.sources = {formula(size): (name, axis) for name, axis, size in reversed(free)}
        self.conditions = _conditions(free[0][2].node.shape_env) if free else []  # type: ignore[attr-defined]

    def option(self, size: Any) -> Any:
        """A number, or a reference to the node that computes it."""
        return size if isinstance(size, (int, float)) else self._build(formula(size))

    def checked(self, name: str) -> str:
        """The input, behind a check of each condition on its size that the model's code has branched on."""
        checked = name
        for condition, place in self.conditions:
            axes = {symbol: self.sources.get(symbol, ("", 0)) for symbol in condition.free_symbols}
            if name in [source for source, _ in axes.values()]:
                words = {s: type(s)(f"{source}.shape[{axis}]") for s, (source, axis) in axes.items()}
                message = f"the model was traced on sizes for which {condition.xreplace(words)} ({place})"
                checked = self.graph.add("require", checked, holds=self._build(condition), message=message)
        return checked

    def _build(self, expression: Any) -> Any:
        if not expression.free_symbols:
            return int(expression) if expression.is_integer else float(expression)
        if expression not in self.built:
            if expression in self.sources:
                name, axis = self.sources[expression]
                self.built[expression] = Ref(self.graph.add("size", name, dim=axis))
            elif function := _BY_CLASS.get(type(expression).__name__):
                first, *rest = map(self._build, expression.args)
                self.built[expression] = reduce(
                    lambda a, b: self._scalar(function, a, b),
                    rest,
                    first if rest else self._scalar(function, first),
                )
            else:
                raise ValueError(
                    f"model uses a size that does not follow from its inputs' shapes: {expression}"
                )
        return self.built[expression]

    def _scalar(self, function: str, *args: Any) -> Ref:
        return Ref(self.graph.add("scalar", function=function, args=args))


def formula(size: Any) -> Any:
    """A size in a form that can be compared without adding a guard."""
    return size if isinstance(size, (int, float)) else size.node.expr


def is_fixed(size: Any) -> bool:
    return not getattr(formula(size), "free_symbols", None)


def example(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def free_axes(x: torch.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if not is_fixed(size)]


def _conditions(environment: Any) -> list[tuple[Any, str]]:
    """The guards of the model's own code. PyTorch's guards only choose strides, which do not matter here."""
    conditions = {}
    for guard in environment.guards:
        frame, condition = guard.sloc.framework_loc, environment.replace(guard.expr)
        path = Path(getattr(frame, "filename", torch.__file__))
        if condition.free_symbols and not path.is_relative_to(Path(torch.__file__).parent):
            conditions[condition] = f"{path.name}, line {frame.lineno}"
    return list(conditions.items())
