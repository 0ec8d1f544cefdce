"""The ONNX file around a model's nodes: its inputs, outputs and metadata, and the checks of the whole."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import onnx
import torch
from onnx import helper

from gpuq.core.torch_internals import pytree
from gpuq.exporter import arithmetic, layers, movement, norms, runtime  # noqa: F401
from gpuq.exporter.conversions import with_guards
from gpuq.exporter.protos import OPSET, element_type, needed_nodes
from gpuq.exporter.pytorch import Exported
from gpuq.exporter.shapes import Sizes
from gpuq.exporter.writer import Writer, number_type
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.layers import origins
from gpuq.graph.model import Model
from gpuq.graph.passes.ends import with_float_ends
from gpuq.graph.passes.unsigned import store_unsigned
from gpuq.importers.metadata import EXAMPLE_SHAPES, FOREIGN, LAYERS, OUTPUT_NAMES, OWN, TARGET
from gpuq.importers.onnx.file import MAX_FILE_BYTES
from gpuq.terminal import printable


def serialize(model: Model, unsigned: bool) -> tuple[bytes, dict[str, str]]:
    """The file's contents, and the layers for which ONNX Runtime may give other bits."""
    graph = with_float_ends(model.graph, infer(model.graph)) if model.float_io else model.graph
    for_tensorrt = model.metadata.get(TARGET) == "tensorrt"
    reasons = {}
    if unsigned and model.metadata.get(TARGET) not in ("tensorrt", "onnxruntime:int8"):
        graph, reasons = store_unsigned(graph, weights=True), runtime.changed_by_uint8(graph)
    graph = with_guards(graph)
    sizes, labels = Sizes(graph), _output_labels(graph, model.metadata)

    def written(exported: Callable[..., Any], failed: dict[Node, str]) -> Writer:
        w = Writer(graph, sizes, [*(x.name for x in graph.inputs), *labels], for_tensorrt)
        for node in graph.nodes:
            try:
                w.write(node, exported)
            except (TypeError, ValueError) as error:
                w.written[node.name], failed[node] = "failed", str(error)
        return w

    exported, failed = Exported(), dict[Node, str]()
    w = written(exported.note, failed)
    if exported:
        failed |= exported.run()
    if exported and not failed:
        w = written(exported.write, failed)
    if failed:
        raise ValueError(f"the model has layers that cannot be written as ONNX:\n{_listed(failed)}")
    reasons |= runtime.differences(graph, sizes.values, for_tensorrt)
    return _checked(_proto(w, labels, model.metadata)), reasons


def _listed(failed: dict[Node, str]) -> str:
    names = defaultdict(list)
    for node, cause in failed.items():
        names[node.target or node.op, cause].append(repr(node.name))
    lines = (f"{op} in {', '.join(found)}: {cause}" for (op, cause), found in names.items())
    return "\n".join(f"  {printable(line)}" for line in lines)


def _output_labels(graph: Graph, metadata: dict[str, Any]) -> list[str]:
    """The names that the outputs had in the source file, or else their keys and fields."""
    labels = metadata.get(OUTPUT_NAMES)
    if not (isinstance(labels, list) and len(labels) == len(graph.output_names)):
        paths = [path for path, name in pytree.tree_flatten_with_path(graph.outputs)[0] if name is not None]
        labels = list(map(_label, paths))
    names = Graph(list(graph.inputs))
    return [names.fresh(str(label) or "output") for label in labels]


def _label(path: tuple[Any, ...]) -> str:
    keys = [str(step).strip(".[]'") for step in path]  # they print as ".field", "['key']" and "[0]"
    is_named = path and not isinstance(path[0], pytree.SequenceKey)
    return "_".join(keys if is_named else ["output", *keys])


def _proto(w: Writer, labels: list[str], metadata: dict[str, Any]) -> onnx.ModelProto:
    graph, sizes, outputs, renames = w.graph, w.sizes, [], dict[str, str]()
    for name, label in zip(graph.output_names, labels):
        w.layer, value = label, w.values[name]
        dtype = number_type(value) if isinstance(value, (int, float)) else value.dtype
        y = w.stored(name) if hasattr(value, "shape") else w.add("Squeeze", w.stored(name))
        if y in renames or not any(y in node.output for node in w.nodes):
            y = w.add("Identity", y)  # an input, a constant and another output have their own names
        renames[y] = label
        outputs.append(_value_info(label, dtype, sizes.of_output(name, label)))
    w.rename(renames)
    nodes, needed = needed_nodes(w.nodes, labels)
    inputs = [_value_info(x.name, x.dtype, sizes.of_input(x)) for x in graph.inputs]
    initializers = [tensor for name, tensor in w.initializers.items() if name in needed]
    if (size := sum(tensor.ByteSize() for tensor in initializers)) >= MAX_FILE_BYTES:
        raise ValueError(f"the model has {size} bytes, past the limit of {MAX_FILE_BYTES} for an ONNX file")
    proto = helper.make_model_gen_version(
        helper.make_graph(nodes, "model", inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="gpuq",
    )
    own = {key: value for key, value in metadata.items() if key not in (FOREIGN, OUTPUT_NAMES)}
    own[LAYERS] = origins(graph)
    own[EXAMPLE_SHAPES] = [x.shape for x in graph.inputs]
    helper.set_model_props(proto, {**metadata.get(FOREIGN, {}), OWN: json.dumps(own)})
    return proto


def _value_info(name: str, dtype: torch.dtype, shape: list[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def _checked(proto: onnx.ModelProto) -> bytes:
    contents = proto.SerializeToString()
    try:
        onnx.checker.check_model(contents, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = printable(str(error).strip().partition("\n")[0])
        raise ValueError(f"the model cannot be written as valid ONNX: {cause}") from error
    return contents
