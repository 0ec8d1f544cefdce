"""The nodes and initializers of an ONNX graph under construction."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from gpuq.graph.ir import Graph

# The first opset whose Pad can wrap around. ONNX Runtime reads it from 1.15 on.
OPSET = 19

Operand = str | np.ndarray | np.generic | torch.Tensor | None


def element_type(dtype: torch.dtype) -> int:
    if dtype == torch.bfloat16:
        return onnx.TensorProto.BFLOAT16
    return helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


class Protos:
    """`layer` is the name of the model's layer that is being written. New values are named after it."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, onnx.TensorProto] = {}
        self.layer = ""
        self._names = Graph()
        for name in reserved:
            self.fresh(name)

    def fresh(self, wanted: str) -> str:
        return self._names.fresh(wanted)

    def constant(self, value: Any, name: str = "") -> str:
        name = self.fresh(name or f"{self.layer}/constant")
        array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        self.initializers[name] = numpy_helper.from_array(array, name)
        return name

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Append a node. A string names a value, None is an absent input, and the rest are constants."""
        names = [x or "" if x is None or isinstance(x, str) else self.constant(x) for x in inputs]
        while names and not names[-1]:
            names.pop()
        name = self.fresh(f"{self.layer}/{op}")
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def cast(self, x: str, dtype: torch.dtype) -> str:
        return self.add("Cast", x, to=element_type(dtype))

    def rename(self, names: dict[str, str]) -> None:
        _rename(self.nodes, names)

    def inline(self, graph: onnx.GraphProto, inputs: dict[str, str], outputs: Sequence[str]) -> list[str]:
        """Append a copy of what `graph` needs for these outputs, with other values for its `inputs`."""
        nodes, needed = needed_nodes(graph.node, outputs)
        names = dict(inputs)
        for tensor in graph.initializer:
            if tensor.name in needed:
                names[tensor.name] = self.constant(numpy_helper.to_array(tensor))
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        for node in _with_nested(copies):
            node.name = self.fresh(f"{self.layer}/{node.op_type}")
            node.ClearField("metadata_props")  # tracebacks, with the paths of this machine
            names |= {name: self.fresh(node.name) for name in node.output[1:] if name}
            names[node.output[0]] = node.name
        _rename(copies, names)
        self.nodes += copies
        return [names[name] for name in outputs]


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs need, and all the values that they read."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        if needed.intersection(filter(None, node.output)):
            kept.append(node)
            needed.update(name for inner in _with_nested([node]) for name in inner.input)
    return kept[::-1], needed


def _branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _with_nested(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """These nodes, and those in the bodies of their Ifs and Loops."""
    return [n for node in nodes for n in (node, *_with_nested(i for g in _branches(node) for i in g.node))]


def _rename(nodes: Iterable[onnx.NodeProto], names: dict[str, str]) -> None:
    for node in _with_nested(nodes):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for branch in _branches(node):
            branch.ClearField("value_info")
            for output in branch.output:
                output.name = names.get(output.name, output.name)
