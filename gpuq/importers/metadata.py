"""What a model file holds beside its graph, and the keys of `Model.metadata` under which that is kept."""

from typing import Any, NamedTuple

from gpuq.graph.ir import Graph

OUTPUT_NAMES = "output_names"  # as the source file has them
FOREIGN = "onnx_metadata"  # the entries that other tools left in an ONNX file
TARGET = "target"  # the runtime that `quantize_model` quantized for, unless that is gpuq
LAYERS = "exported_layers"  # the `origins` of the model that an ONNX file was exported from
# The entry of an ONNX file's own metadata that holds the rest of `Model.metadata`, as JSON.
OWN = "gpuq"
EXAMPLE_SHAPES = "example_shapes"  # only in that entry: shapes that the inputs are known to take


class Imported(NamedTuple):
    graph: Graph
    metadata: dict[str, Any]
