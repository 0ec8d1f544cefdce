"""Has PyTorch's exporter write the float forms that no rule covers.

Each run of it takes seconds, so all such layers go through one, side by side, and those that differ only in
their constants go once.
"""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import torch
from torch.export import Dim

from gpuq.core.torch_internals import pytree
from gpuq.exporter.protos import OPSET
from gpuq.exporter.writer import Writer
from gpuq.extras import require
from gpuq.graph.evaluate import apply
from gpuq.graph.ir import Node


@dataclass(frozen=True)
class _Input:
    """`varying` are the axes that are known to change with the model's inputs."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_constant: bool
    varying: tuple[int, ...]


@dataclass
class _Call:
    """A layer, after the nodes that compute the sizes in its options. Its values are named by number."""

    nodes: list[Node]
    inputs: list[_Input]
    results: int
    layers: list[Node] = field(default_factory=list)
    # Its place in the exported graph.
    graph: Any = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


class _SideBySide(torch.nn.Module):
    def __init__(self, calls: Sequence[_Call]) -> None:
        super().__init__()
        self.calls = calls

    def forward(self, inputs: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        results = []
        for call, tensors in zip(self.calls, inputs):
            values: dict[str, Any] = {str(index): x for index, x in enumerate(tensors)}
            for node in call.nodes:
                values[node.name] = apply(node, values)
            results += pytree.tree_leaves(values[call.nodes[-1].name])
        return results


class Exported:
    """A first pass of the writer calls `note`. After `run`, a second pass can call `write`."""

    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def note(self, w: Writer, node: Node, inputs: list[str | None]) -> Any:
        call, _ = self._find(w, node)
        call.layers.append(node)
        return pytree.tree_map(lambda _: "pending", w.values[node.name]) if call.results > 1 else "pending"

    def write(self, w: Writer, node: Node, inputs: list[str | None]) -> Any:
        call, names = self._find(w, node)
        given = dict(zip(node.inputs, inputs))
        values = [given.get(name) or w.real(name) for name in names]
        results = w.inline(call.graph, dict(zip(call.input_names, values)), call.output_names)
        return results if isinstance(w.values[node.name], (tuple, list)) else results[0]

    def run(self) -> dict[Node, str]:
        """The layers that cannot be exported, each with the cause."""
        require("onnxscript", "export", "Writing this model's float layers")
        return self._run(list(self._calls.values()))

    def _run(self, calls: list[_Call]) -> dict[Node, str]:
        try:
            _export(calls)
        except Exception as error:  # the exporter raises errors of every type
            if len(calls) == 1:
                return dict.fromkeys(calls[0].layers, _cause(error))
            return self._run(calls[: len(calls) // 2]) | self._run(calls[len(calls) // 2 :])
        return {}

    def _find(self, w: Writer, node: Node) -> tuple[_Call, list[str]]:
        """The call that serves this node, and the values that are its inputs."""
        nodes = _after_sizes(w, node)
        made = [n.name for n in nodes]
        names = list(dict.fromkeys(name for n in nodes for name in n.reads if name not in made))
        numbers = {name: str(index) for index, name in enumerate([*names, *made])}
        nodes = [replace(n.reading(numbers), name=numbers[n.name], fused=(), notes=()) for n in nodes]
        if w.qparams(node.name):
            options = {key: value for key, value in nodes[-1].options.items() if key != "qparams"}
            nodes[-1] = replace(nodes[-1], options=options)
        inputs = [_describe(w, name, node) for name in names]
        results = 1 if w.qparams(node.name) else len(pytree.tree_leaves(w.values[node.name]))
        return self._calls.setdefault(repr((nodes, inputs)), _Call(nodes, inputs, results)), names


def _after_sizes(w: Writer, node: Node) -> list[Node]:
    """The exporter follows a size only from the tensor that has it."""
    found = {node.name: node}
    for name in node.reads:
        if isinstance(w.values[name], (int, float)):
            found = {n.name: n for n in _after_sizes(w, w.producers[name])} | found
    return [*(n for n in found.values() if n is not node), node]


def _describe(w: Writer, name: str, reader: Node) -> _Input:
    shape = tuple(w.sizes.probes[-1][name].shape)
    is_integer_bias = reader.traits.weighted and name == reader.bias and w.qparams(reader.x)
    return _Input(
        shape,
        torch.float32 if is_integer_bias else w.dtype(name),
        name in w.graph.constants,
        tuple(axis for axis in range(len(shape)) if w.sizes.varies(name, axis)),
    )


def _export(calls: list[_Call]) -> None:
    examples = [[torch.zeros(x.shape, dtype=x.dtype) for x in call.inputs] for call in calls]
    # Any axis may be free, even one that was the same in every probe.
    free = [[None if x.is_constant else [Dim.AUTO] * len(x.shape) for x in call.inputs] for call in calls]
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(_SideBySide(calls).eval(), (examples,), dynamic_shapes=(free,))
            exported: Any = torch.onnx.export(program, dynamo=True, opset_version=OPSET, verbose=False)
    finally:
        logging.disable(level)
    model = exported.model_proto
    onnx.checker.check_model(model, full_check=True)
    inputs, outputs = iter(model.graph.input), iter(model.graph.output)
    for call in calls:
        declared = [next(inputs) for _ in call.inputs]
        for x, value in zip(call.inputs, declared):
            if any(value.type.tensor_type.shape.dim[axis].HasField("dim_value") for axis in x.varying):
                raise ValueError("it can be written for one size only, and the model's input has free axes")
        call.graph, call.input_names = model.graph, [value.name for value in declared]
        call.output_names = [next(outputs).name for _ in range(call.results)]


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]
