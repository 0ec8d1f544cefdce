"""An ONNX file as plain Python values. Everything that the file declares is checked here."""

import heapq
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto

from gpuq.graph import limits
from gpuq.importers.metadata import EXAMPLE_SHAPES, FOREIGN, OUTPUT_NAMES, OWN

OPSETS = range(10, 30)
LATEST_IR_VERSION = 14
MAX_FILE_BYTES = 2**31  # protobuf's own limit
CONTRIB = "com.microsoft"
DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}


@dataclass(frozen=True)
class OnnxNode:
    """One node. `op` is prefixed by its domain, unless that is ONNX's own. An absent value is ""."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def subgraphs(self) -> list["Subgraph"]:
        return [value for value in self.attributes.values() if isinstance(value, Subgraph)]

    @property
    def reads(self) -> set[str]:
        return {name for name in self.inputs if name}.union(*(body.reads for body in self.subgraphs))


@dataclass(frozen=True)
class Subgraph:
    """A graph or a branch, with its nodes in running order."""

    constants: dict[str, torch.Tensor]
    nodes: list[OnnxNode]
    outputs: tuple[str, ...]

    @property
    def reads(self) -> set[str]:
        return set(self.outputs).union(*(node.reads for node in self.nodes))


@dataclass(frozen=True)
class GraphInput:
    """An input of the model. None is an axis of any size."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class File:
    """`unreadable` names the kinds of tensors that were left out. gpuq's own files have `example_shapes`."""

    opset: int
    inputs: list[GraphInput]
    body: Subgraph
    unreadable: set[str]
    metadata: dict[str, Any]
    example_shapes: list[list[int]] | None


def parse(path: Path) -> File:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"it has {size} bytes, past the limit of {MAX_FILE_BYTES} for an ONNX file")
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ValueError("it is truncated or corrupt, or is not an ONNX file") from error
    opset, reader = _opset(model), _Reader(path)
    if reader.declared_bytes(model.graph) > limits.MAX_MODEL_BYTES:
        raise ValueError(f"its tensors come to more than the limit of {limits.MAX_MODEL_BYTES} bytes")
    body = reader.body(model.graph)
    # Old exporters list the weights among the inputs.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [_graph_input(value) for value in model.graph.input if value.name not in weights]
    if not inputs or not body.outputs:
        raise ValueError(f"its graph has no {'outputs' if inputs else 'inputs'}")
    metadata = _metadata(model) | {OUTPUT_NAMES: list(body.outputs)}
    examples: Any = metadata.pop(EXAMPLE_SHAPES, None)
    return File(
        opset, inputs, body, reader.unreadable, metadata, examples if _fit(examples, inputs) else None
    )


def _fit(shapes: Any, inputs: list[GraphInput]) -> bool:
    """Another tool may have changed the inputs since gpuq wrote the file."""
    if not isinstance(shapes, list) or len(shapes) != len(inputs):
        return False
    return all(
        isinstance(shape, list)
        and len(shape) == len(x.shape)
        and all(type(n) is int and n > 0 for n in shape)
        for shape, x in zip(shapes, inputs)
    )


def _metadata(model: onnx.ModelProto) -> dict[str, Any]:
    entries = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    try:
        own = json.loads(entries.pop(OWN, "{}"))
    except ValueError:
        own = None
    if not isinstance(own, dict):
        raise ValueError(f"its metadata entry {OWN!r} is not a JSON object")
    return own | ({FOREIGN: entries} if entries else {})


def dtype_of(code: int) -> torch.dtype:
    if code not in DTYPES:
        raise ValueError(f"the type {_type_name(code)} is not supported")
    return DTYPES[code]


def _type_name(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else f"number {code}"


def _opset(model: onnx.ModelProto) -> int:
    opsets = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if not model.HasField("graph") or not opsets:
        raise ValueError("it has no graph or no opset: it is truncated, or is not an ONNX file")
    if model.ir_version > LATEST_IR_VERSION:
        raise ValueError(
            f"it has IR version {model.ir_version}, later than the {LATEST_IR_VERSION} that gpuq reads"
        )
    if opsets[0] not in OPSETS:
        raise ValueError(
            f"it has opset {opsets[0]}, and gpuq reads {OPSETS[0]} to {OPSETS[-1]}. "
            "Export it again, or convert it with onnx.version_converter."
        )
    return opsets[0]


def _graph_input(value: onnx.ValueInfoProto) -> GraphInput:
    kind, name = value.type.tensor_type, _text(value.name)
    if not kind.HasField("shape"):
        raise ValueError(f"input {name!r} is not a tensor with a declared shape")
    if kind.elem_type not in DTYPES:
        raise ValueError(f"input {name!r} has the unsupported type {_type_name(kind.elem_type)}")
    # Some exporters write -1 or 0 for a free axis.
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)
    limits.check_size(f"input {name!r}", [n or 1 for n in shape], DTYPES[kind.elem_type].itemsize)
    return GraphInput(name, DTYPES[kind.elem_type], shape)


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, self.node_count = path, 0
        self.unreadable: set[str] = set()

    def declared_bytes(self, graph: onnx.GraphProto) -> int:
        """Check the size of every tensor and the number of nodes, before any is read."""
        self.node_count += len(graph.node)
        if self.node_count > limits.MAX_NODES:
            raise ValueError(f"it has more nodes than the limit of {limits.MAX_NODES}")
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        total = sum(self.declared_bytes(attribute.g) for attribute in attributes if attribute.HasField("g"))
        for tensor in (*graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
            itemsize = DTYPES.get(tensor.data_type, torch.int8).itemsize
            limits.check_size(f"tensor {tensor.name!r}", tensor.dims, itemsize)
            total += math.prod(tensor.dims) * itemsize
        return total

    def body(self, graph: onnx.GraphProto) -> Subgraph:
        if graph.sparse_initializer:
            self.unreadable.add("sparse tensors")
        constants = {_text(tensor.name): self.tensor(tensor) for tensor in graph.initializer}
        nodes = _in_running_order([self.node(node) for node in graph.node])
        return Subgraph(constants, nodes, tuple(_text(value.name) for value in graph.output))

    def node(self, node: onnx.NodeProto) -> OnnxNode:
        op, outputs = _text(node.op_type), tuple(map(_text, node.output))
        return OnnxNode(
            op if node.domain in ("", "ai.onnx") else f"{_text(node.domain)}.{op}",
            _text(node.name) or next(filter(None, outputs), op),
            tuple(map(_text, node.input)),
            outputs,
            {_text(attribute.name): self.attribute(attribute) for attribute in node.attribute},
        )

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self.tensor(attribute.t)
            case AttributeProto.GRAPH:
                return self.body(attribute.g)
            case AttributeProto.STRING:
                return _text(attribute.s)
        return onnx.helper.get_attribute_value(attribute)

    def tensor(self, tensor: onnx.TensorProto) -> torch.Tensor:
        if tensor.data_type not in DTYPES:
            self.unreadable.add(f"tensors of type {_type_name(tensor.data_type)}")
            return torch.empty(0)
        if tensor.data_location == TensorProto.EXTERNAL:
            return torch.from_numpy(self.external(tensor))
        try:
            return torch.from_numpy(onnx.numpy_helper.to_array(tensor).copy())
        except ValueError as error:
            raise ValueError(
                f"tensor {tensor.name!r} does not hold the data for its shape {tuple(tensor.dims)}"
            ) from error

    def external(self, tensor: onnx.TensorProto) -> np.ndarray:
        entries = {entry.key: _text(entry.value) for entry in tensor.external_data}
        location, dtype = entries.get("location", ""), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        where = f"tensor {tensor.name!r} keeps its data in {location!r}"
        source = (self.path.parent / location).resolve()
        # A model cache holds links to both files, which lie together in another folder.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        if Path(location).is_absolute() or not any(map(source.is_relative_to, folders)):
            raise ValueError(f"{where}, which is outside the model's folder")
        if not source.is_file():
            raise ValueError(f"{where}, which is missing from the model's folder")
        count = math.prod(tensor.dims)
        needed = count * dtype.itemsize
        offset, length = entries.get("offset", "0"), entries.get("length", str(needed))
        if not (offset.isdecimal() and length.isdecimal()) or int(length) != needed:
            raise ValueError(f"{where} at offset {offset!r} with length {length!r}, but needs {needed} bytes")
        if int(offset) + needed > source.stat().st_size:
            raise ValueError(f"{where}, which is truncated: it ends before byte {int(offset) + needed}")
        return np.fromfile(source, dtype, count, offset=int(offset)).reshape(tuple(tensor.dims))


def _in_running_order(nodes: list[OnnxNode]) -> list[OnnxNode]:
    """The file's own order, as far as that lets each node follow those that it reads."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    waiting = [{producers[name] for name in node.reads if name in producers} for node in nodes]
    readers = defaultdict(list)
    for index, needs in enumerate(waiting):
        for need in needs:
            readers[need].append(index)
    ready, order = [index for index, needs in enumerate(waiting) if not needs], []
    while ready:
        done = heapq.heappop(ready)
        order.append(nodes[done])
        for index in readers[done]:
            waiting[index].remove(done)
            if not waiting[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        stuck = next(node for node, needs in zip(nodes, waiting) if needs)
        raise ValueError(f"its graph has a cycle, at or before node {stuck.name!r}")
    return order
