"""From a parsed file to the model graph."""

from collections import ChainMap, Counter
from collections.abc import MutableMapping
from dataclasses import replace
from itertools import product

from gpuq.graph.ir import Graph
from gpuq.graph.passes.qdq import fold_qdq
from gpuq.graph.passes.rewrite import remove_dead
from gpuq.importers.onnx import layers, pointwise, quantized, reductions, resize, runtime, shapes  # noqa: F401
from gpuq.importers.onnx.builder import Batch, OnnxBuilder
from gpuq.importers.onnx.file import File, OnnxNode, Subgraph
from gpuq.importers.onnx.overflow import shrink_biases
from gpuq.importers.onnx.pairs import merge_pairs, note_for_merging
from gpuq.importers.onnx.registry import RULES, unsupported
from gpuq.importers.registry import errors_at
from gpuq.importers.sizes import Size, example

# The example's size on an axis that the file leaves free is the first of these that the model accepts.
# The small ones are common image sizes. The large ones suit audio models with long windows or strides.
_EXAMPLE_SIZES = (224, 256, 64, 512, 2**10, 2**12, 2**14, 2**17, 2**20)
_DYNAMIC_HINT = (
    " It was quantized dynamically: use quantize_static, or gpuq.quantize_model on the float file."
)


def translate(file: File) -> Graph:
    _refuse_unsupported(file)
    declared = [x.shape for x in file.inputs]
    sizes = _EXAMPLE_SIZES if any(None in shape[1:] for shape in declared) else _EXAMPLE_SIZES[:1]
    batches = [Batch.FREE] * any(shape[:1] == (None,) for shape in declared)
    batches += [Batch.REPEATED] * (len(declared[0]) > 1) + [Batch.FIXED]
    own = file.example_shapes  # its batch is tried last, since a model may refuse a batch of 1
    examples = [[[1, *shape[1:]] for shape in own], own] if own else []
    examples += [[_example(shape, size) for shape in declared] for size in sizes]
    errors = []
    for example_shapes, batch in product(examples, batches):
        try:
            b = _build(file, example_shapes, batch)
        except ValueError as error:
            errors.append(error)
            continue
        graph = _with_quantized_inputs(remove_dead(b.graph))
        graph = merge_pairs(graph, b.mergeable, b.kept_apart)
        graph = fold_qdq(runtime.quantize_float_constants(graph, b), float_biases=True)
        return runtime.note_differences(shrink_biases(graph), b)
    raise errors[batches.index(Batch.FIXED)]


def _example(declared: tuple[int | None, ...], size: int) -> list[int]:
    shape = [size if axis else 1 for axis in range(len(declared))]
    if len(shape) > 3 and not any(declared[1:]):
        shape[1] = 3  # colours
    return shape


def _refuse_unsupported(file: File) -> None:
    counts = Counter(unsupported(file.body))
    found = [f"{use} ({count} times)" if count > 1 else use for use, count in sorted(counts.items())]
    if found := found + sorted(file.unreadable):
        hint = _DYNAMIC_HINT if "DynamicQuantizeLinear" in counts else ""
        raise ValueError(f"it uses what gpuq does not support: {', '.join(found)}.{hint}")


def _build(file: File, examples: list[list[int]], batch: Batch) -> OnnxBuilder:
    b, values = OnnxBuilder(file.opset, batch), {}
    for declared, given in zip(file.inputs, examples):
        shape = [n or size for n, size in zip(declared.shape, given)]
        free = [axis for axis, n in enumerate(declared.shape) if axis and n is None]
        if batch is Batch.FREE and declared.shape[:1] == (None,):
            free.insert(0, 0)
        if batch is Batch.REPEATED and len(shape) > 1 and shape[0] == (file.inputs[0].shape[0] or 1):
            free.insert(0, 0)
        values[declared.name] = b.model_input(declared.name, shape, declared.dtype, free)
    outputs = _subgraph(b, file.body, values)
    b.graph.outputs = outputs[0] if len(outputs) == 1 else tuple(outputs)
    return b


def _subgraph(b: OnnxBuilder, body: Subgraph, outer: MutableMapping[str, str]) -> list[str]:
    values = ChainMap({name: b.constant(tensor, name) for name, tensor in body.constants.items()}, outer)
    for node in body.nodes:
        with errors_at(f"node {node.name!r} ({node.op})"):
            values.update(zip(node.outputs, _node(b, node, values)))
    return [_value(name, values) for name in body.outputs]


def _node(b: OnnxBuilder, node: OnnxNode, values: MutableMapping[str, str]) -> list[str]:
    b.layer, b.source_op = node.name, node.op
    inputs = [_value(name, values) if name else None for name in node.inputs]
    attributes = node.attributes
    if node.op == "Split":
        attributes = {**attributes, "num_outputs": len(node.outputs)}
    result = RULES[node.op](b, *inputs, **attributes)
    note_for_merging(b, node.op, inputs, result)
    if isinstance(result, Subgraph):
        return _branch(b, node, result, values)
    return result if isinstance(result, list) else [result]


def _branch(b: OnnxBuilder, node: OnnxNode, taken: Subgraph, values: MutableMapping[str, str]) -> list[str]:
    """The branch of an If that the example takes. An input that would take the other is refused."""
    condition = b.numbers(values[node.inputs[0]])[0]
    outputs = _subgraph(b, taken, values)
    if not isinstance(condition, Size):
        return outputs
    holds = b.scalar("eq", condition, example(condition))
    message = f"an input of this shape takes the other branch of {node.name!r}, which was not imported"
    return [b.add("require", name, holds=holds, message=message) for name in outputs]


def _value(name: str, values: MutableMapping[str, str]) -> str:
    if name not in values:
        raise ValueError(f"nothing in the file makes the value {name!r}")
    return values[name]


def _with_quantized_inputs(graph: Graph) -> Graph:
    """Give an 8-bit input the parameters under which all its readers take it."""
    readers, renames = graph.readers(), dict[str, str]()
    for index, declared in enumerate(graph.inputs):
        wraps, names = [], [declared.name]
        while names:
            name = names.pop()
            for node in readers[name]:
                if node is not None and node.traits.is_view and node.x == name:
                    names.append(node.name)
                elif node is None or not node.traits.on_sizes:
                    wraps.append(node)
        found = {node.options["qparams"] if node and node.op == "wrap" else None for node in wraps}
        if len(found) == 1 and (qparams := found.pop()) and qparams.channels == 1:
            graph.inputs[index] = replace(declared, qparams=qparams)
            renames |= {node.name: node.reads[0] for node in wraps if node}
    return remove_dead(graph.with_nodes(graph.nodes, renames))
