"""A lowered graph bound to a device: weights packed, and each node reduced to one call on numbered slots."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

import gpuq
from gpuq.graph.evaluate import last_reads, options_on
from gpuq.graph.ir import Graph, Node, Ref, map_options
from gpuq.graph.layers import list_layers
from gpuq.graph.operators import form, is_integer, with_keywords
from gpuq.ops.shared.declaration import KEYWORD_INPUTS
from gpuq.quant import QParams, QTensor, unchecked

Function = Callable[..., Any]


class BoundNode(NamedTuple):
    """A node as one call. The numbers are slots."""

    function: Function
    reads: tuple[int, ...]
    writes: int
    frees: tuple[int, ...]


class Program:
    """Runs node by node, and drops each value after its last read. An executor is traced from it."""

    def __init__(self, graph: Graph, values: dict[str, Any], device: torch.device) -> None:
        self.nodes, binder = graph.nodes, Binder(graph, values, device)
        self.layers = list_layers(graph, values)
        self.slots = slots = {value.name: index for index, value in enumerate(graph.inputs)}
        self.constants: list[Any] = []

        def slot(name: str | None) -> int:
            if name not in slots:
                slots[name] = len(slots)  # type: ignore[index]
                self.constants.append(binder.constant(name))
            return slots[name]  # type: ignore[index]

        self.steps = []
        for node, freed in zip(graph.nodes, last_reads(graph.nodes, graph.output_names)):
            function, reads = binder.bind(node)
            frees = [name for name in freed if name not in graph.constants]
            self.steps.append(
                BoundNode(function, tuple(map(slot, reads)), slot(node.name), tuple(map(slot, frees)))
            )
        self.outputs = [slot(name) for name in graph.output_names]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        slots = [*inputs, *self.constants]
        for function, reads, writes, frees in self.steps:
            slots[writes] = function(*[slots[index] for index in reads])
            for index in frees:
                slots[index] = None
        return [slots[index] for index in self.outputs]

    def walk(self, inputs: Sequence[Any], results: list[Any]) -> Iterator[tuple[Node, Any]]:
        """As a call, which pauses after each step and leaves its outputs in `results`."""
        slots = [*inputs, *self.constants]
        for node, (function, reads, writes, frees) in zip(self.nodes, self.steps):
            slots[writes] = function(*[slots[index] for index in reads])
            yield node, slots[writes]
            for index in frees:
                slots[index] = None
        results += [slots[index] for index in self.outputs]


class Binder:
    """Does, once, all the work of running a node that does not depend on the call."""

    def __init__(self, graph: Graph, values: dict[str, Any], device: torch.device) -> None:
        self.graph, self.values, self.device = graph, values, device

    def constant(self, name: str | None) -> Any:
        return self.graph.constants[name].to(self.device) if name in self.graph.constants else None

    def bind(self, node: Node) -> tuple[Function, list[str | None]]:
        """A function of the values with these names."""
        inputs, keywords = list(node.inputs), dict[str, Any]()
        options = options_on(node, self.device)
        examples = [self.values.get(name or "") for name in inputs]
        integer = is_integer(examples, options)
        function: Function
        if integer and node.traits.weighted:
            function = partial(form(node.op, examples[:1], options), weight=self._pack(node))
            keywords = {role: Ref(name) for role in KEYWORD_INPUTS if (name := getattr(node, role))}
            inputs = inputs[:1]
        elif node.op == "reinterpret":
            function = _relabel
        elif integer and node.traits.is_view:
            function = partial(_view, form(node.op, (), options), self.values[node.name].qparams)
        else:
            function = form(node.op, examples, options)
        for key in list(options):
            if replace(node, options={key: options[key]}).refs:
                keywords[key] = options.pop(key)
        function = partial(function, **options)
        if not keywords:
            return function, inputs
        names = replace(node, options=keywords).refs
        if all(isinstance(value, Ref) for value in keywords.values()):
            return partial(with_keywords, function, tuple(keywords)), [*inputs, *names]
        return partial(_with_nested_keywords, function, keywords, names), [*inputs, *names]

    def _pack(self, node: Node) -> gpuq.PackedWeight:
        weight, bias = map(self.graph.constants.get, (node.weight, node.bias))
        transposed = node.traits.transposed
        try:
            return gpuq.pack(
                weight.to(self.device),  # type: ignore[union-attr, arg-type]
                None if bias is None else bias.to(self.device),  # type: ignore[arg-type]
                input_qparams=node.options.get("input_qparams") or self.values[node.x].qparams,
                transposed=transposed,
                groups=node.options.get("groups", 1) if transposed else 1,
                numerics=node.options.get("numerics", "onnx"),
            )
        except ValueError as error:
            raise ValueError(f"layer {node.name!r}: {error}") from error


def _relabel(x: QTensor, qparams: QParams) -> QTensor:
    return unchecked(x.data, qparams)


def _view(view: Function, qparams: QParams, x: QTensor, *inputs: Any, **options: Any) -> QTensor:
    data = view(x.data, *inputs, **options)
    return unchecked(data, qparams) if qparams.axis is None else QTensor(data, qparams)


def _with_nested_keywords(
    function: Function, keywords: dict[str, Any], names: list[str], *values: Any
) -> Any:
    count = len(values) - len(names)
    given = dict(zip(names, values[count:]))
    return function(*values[:count], **map_options(keywords, Ref, lambda ref: given[ref.name]))
