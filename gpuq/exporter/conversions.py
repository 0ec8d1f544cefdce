"""The ops that work on the integers themselves, and those that compute or check sizes."""

from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from gpuq.exporter.runtime import follows_dequantize
from gpuq.exporter.writer import CONVERSIONS, Writer, number_type, rule
from gpuq.graph.ir import Formula, Graph, Node, Ref
from gpuq.quant import RANGES

conversion = partial(rule, table=CONVERSIONS)

# The scalar functions that are one operator, on operands of one type.
_OPERATORS = {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "pow": "Pow", "neg": "Neg", "abs": "Abs"},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"min": "Min", "max": "Max", "and": "And", "or": "Or", "not": "Not"},
}
_ROUNDINGS = {"floor": "Floor", "ceil": "Ceil", "round": "Round"}


@conversion("quantize")
def quantize(w: Writer, node: Node) -> str:
    # The runtime would merge this rounding with the one before it, under other parameters.
    x = w.fenced(node.x) if follows_dequantize(node.x, w.producers) else w.real(node.x)
    return _rounded(w, x if w.dtype(node.x) == torch.float32 else w.cast(x, torch.float32), node)


@conversion("requantize")
def requantize(w: Writer, node: Node) -> str:
    return _rounded(w, w.fenced(node.x), node)


def _rounded(w: Writer, x: str, node: Node) -> str:
    q = node.options["qparams"]
    if q.dtype == torch.int32:
        raise ValueError("ONNX cannot quantize to int32")
    return w.quantize(x, q)


@conversion("dequantize")
def dequantize(w: Writer, node: Node) -> str:
    dtype = w.dtype(node.name)
    return w.real(node.x) if dtype == torch.float32 else w.cast(w.real(node.x), dtype)


@conversion("wrap", "unwrap", "reinterpret")
def relabel(w: Writer, node: Node) -> str:
    return w.stored(node.x)


@conversion("lookup")
def lookup(w: Writer, node: Node) -> str:
    """A negative index counts from the end, so the table is rotated to put 0 first."""
    table: Any = w.graph.constants[node.table]
    rotated = table.data.roll(RANGES[w.values[node.x].dtype][0])
    return w.add("Gather", rotated, w.cast(w.stored(node.x), torch.int32))


@conversion("item")
def item(w: Writer, node: Node) -> str:
    return w.written[node.x][node.options["index"]]


@conversion("size")
def size(w: Writer, node: Node) -> str:
    """Every number is a tensor of shape (1,), so that a Concat makes a shape of them."""
    return length(w, w.written.get(node.x) or w.stored(node.x), node.options["dim"])


def length(w: Writer, x: str, *axes: int) -> str:
    return w.add("Gather", w.add("Shape", x), np.array(axes, np.int64))


@conversion("scalar")
def scalar(w: Writer, node: Node) -> str:
    function, args = node.options["function"], node.options["args"]
    given = {number_type(w.values[arg.name] if isinstance(arg, Ref) else arg) for arg in args}
    result, dtype = number_type(w.values[node.name]), reduce(torch.promote_types, given)
    if function in ("and", "or", "not") and result == torch.bool:
        dtype = torch.bool
    elif result == torch.float64 or dtype == torch.bool:
        dtype = torch.float64 if result == torch.float64 else torch.int64
    operands = [w.number(arg, dtype) for arg in args]
    if function in _OPERATORS:
        return w.add(_OPERATORS[function], *operands)
    if function == "ne":
        return w.add("Not", w.add("Equal", *operands))
    if function in ("floordiv", "mod"):
        return _floor_division(w, function, dtype, *operands)
    (x,) = operands
    if function == "float32":
        return w.cast(w.cast(x, torch.float32), result)
    if function in _ROUNDINGS and dtype.is_floating_point:
        x = w.add(_ROUNDINGS[function], x)
    return x if dtype == result else w.cast(x, result)  # a cast truncates, as "int" and "trunc" do


def _floor_division(w: Writer, function: str, dtype: torch.dtype, a: str, b: str) -> str:
    """ONNX's Div truncates integers, and its Mod takes Python's sign for integers alone."""
    if dtype.is_floating_point:
        quotient = w.add("Floor", w.add("Div", a, b))
        return quotient if function == "floordiv" else w.add("Sub", a, w.add("Mul", quotient, b))
    remainder = w.add("Mod", a, b)
    return remainder if function == "mod" else w.add("Div", w.add("Sub", a, remainder), b)


@conversion("require")
def require(w: Writer, node: Node) -> str:
    """ONNX has no assertion. A reshape to one row more fails, and the runtime's error gives its name."""
    x, holds = w.stored(node.x), node.options["holds"]
    extra = w.cast(w.add("Not", w.number(holds, torch.bool)), torch.int64)
    rows = w.add("Add", length(w, x, 0), extra)
    shape = w.add("Concat", rows, np.zeros(w.rank(node.x) - 1, np.int64), axis=0)
    shape = w.add("Abs", shape)  # or ONNX Runtime would put -1 in place of the one size that it does not know
    w.layer = node.options["message"]
    return w.add("Reshape", x, shape)


def with_guards(graph: Graph) -> Graph:
    """The graph whose first input passes a `require` for each guard."""
    result, x = graph.with_nodes([]), graph.inputs[0].name

    def number(formula: Formula) -> Any:
        if isinstance(formula, (int, float)):
            return formula
        function, *args = formula
        if function == "size":
            return Ref(result.add("size", graph.inputs[args[0]].name, name="guard", dim=args[1]))
        return Ref(result.add("scalar", name="guard", function=function, args=list(map(number, args))))

    verified = [
        _joined(
            "and", [("eq", ("size", i, axis), n) for i, s in enumerate(shapes) for axis, n in enumerate(s)]
        )
        for shapes in graph.verified_shapes
    ]
    for guard in graph.guards:
        message = f"the model takes only sizes for which {guard.message}"
        x = result.add("require", x, holds=number(_joined("or", [guard.holds, *verified])), message=message)
    renamed = graph.with_nodes(graph.nodes, {graph.inputs[0].name: x})
    return renamed.with_nodes([*result.nodes, *renamed.nodes])


def _joined(function: str, conditions: list[Formula]) -> Formula:
    return reduce(lambda a, b: (function, a, b), conditions)
