"""The checks that a graph passes before it becomes a model, wherever it came from."""

from typing import Any

import torch

from gpuq.graph import aten, guards, limits
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Input, Node
from gpuq.graph.operators import OPERATORS
from gpuq.quant import QParams, QTensor

# These are gpuq's own. From a file, `out` could make a layer write over a value that is still in use.
_RESERVED_OPTIONS = ("out", "input_qparams", "config")


def validate(graph: Graph) -> dict[str, Any]:
    """Raise a ValueError that names the fault, or return what `infer` finds."""
    _check_records(graph)
    unsupported = sorted({name for node in graph.nodes if (name := _unsupported(node))})
    if unsupported:
        raise ValueError(f"unsupported operators: {', '.join(map(repr, unsupported))}")
    _check_names(graph)
    guards.validate(graph)
    values = infer(graph)
    for node in graph.nodes:
        if node.index:
            index, size = graph.constants.get(node.index), values[node.x].shape[node.options["dim"]]
            if isinstance(index, torch.Tensor) and (
                index.dim() != 1 or ((index < 0) | (index >= size)).any()
            ):
                raise ValueError(f"layer {node.name!r} needs a vector of positions in [0, {size})")
    return values


def check_sizes(graph: Graph, values: dict[str, Any]) -> None:
    """Hold a graph to a file's limits, at its example shapes or else with a batch of one."""

    def check(found: dict[str, Any]) -> None:
        for name, value in found.items():
            limits.check_value(f"{'constant' if name in graph.constants else 'value'} {name!r}", value)

    try:
        check(values)
    except ValueError:
        check(infer(graph, [(1, *x.shape[1:]) if 0 in x.free else x.shape for x in graph.inputs]))


def _check_records(graph: Graph) -> None:
    if not _all(Graph, graph.other_paths) or any(path.other_paths for path in graph.other_paths):
        raise ValueError("the other paths must be graphs that have none themselves")
    if (count := sum(len(path.nodes) for path in (graph, *graph.other_paths))) > limits.MAX_NODES:
        raise ValueError(f"the model has {count} layers, and the limit is {limits.MAX_NODES}")
    if not graph.inputs or not graph.output_names:
        raise ValueError("a model needs at least one input and one output")
    for value in graph.inputs:
        sound = (
            isinstance(value, Input)
            and _all(int, value.shape, value.free)
            and isinstance(value.dtype, torch.dtype)
            and isinstance(value.qparams, (QParams, type(None)))
        )
        if not sound or min(value.shape, default=0) < 0:
            raise ValueError(f"an input is malformed: {value!r}")
    for node in graph.nodes:
        sound = isinstance(node, Node) and isinstance(node.options, dict) and isinstance(node.inputs, tuple)
        if not sound or not _all(str, (node.op, *node.options, *node.reads), node.fused, node.notes):
            raise ValueError(f"layer {node.name!r} is malformed")
        for option in _RESERVED_OPTIONS:
            if option in node.options:
                raise ValueError(f"layer {node.name!r} may not have the option {option!r}")
    for name, constant in graph.constants.items():
        if not isinstance(constant, (torch.Tensor, QTensor)):
            raise ValueError(f"constant {name!r} must be a tensor, got {type(constant).__name__}")


def _all(kind: type, *sequences: Any) -> bool:
    return all(isinstance(items, tuple) and all(type(i) is kind for i in items) for items in sequences)


def _unsupported(node: Node) -> str | None:
    if node.op == "aten":
        target = node.options.get("target")
        return None if isinstance(target, str) and aten.is_allowed(target) else str(target)
    return None if node.op in OPERATORS else node.op


def _check_names(graph: Graph) -> None:
    known: set[str] = set()

    def define(name: str) -> None:
        if not isinstance(name, str) or not name or name in known:
            raise ValueError(f"each value needs a name of its own, got {name!r}")
        known.add(name)

    for name in (*(value.name for value in graph.inputs), *graph.constants):
        define(name)
    for node in graph.nodes:
        for name in node.reads:
            if name not in known:
                raise ValueError(f"layer {node.name!r} reads {name!r}, which nothing before it defines")
        define(node.name)
    for name in graph.output_names:
        if name not in known:
            raise ValueError(f"the output {name!r} is not a value of the model")
