"""From a file to a graph, one operator at a time."""

from collections import Counter
from pathlib import Path

import numpy as np

from gpuq.graph.passes.simplify import simplify
from gpuq.graph.passes.tables import fuse_tables
from gpuq.importers.metadata import OUTPUT_NAMES, Imported
from gpuq.importers.registry import errors_at
from gpuq.importers.tflite import detection, gather, layers, movement, pointwise, reductions  # noqa: F401
from gpuq.importers.tflite.builder import RULES, TfliteBuilder
from gpuq.importers.tflite.dilation import join_dilated_convs
from gpuq.importers.tflite.file import DTYPES, INDEX_TYPES, File, Operator, parse


def read(path: Path) -> Imported:
    """The file's first subgraph. Several outputs make a tuple, in the file's order."""
    file = join_dilated_convs(parse(path.read_bytes()))
    _check_supported(file)
    if not (file.inputs and file.outputs):
        raise ValueError(f"its graph has {len(file.inputs)} inputs and {len(file.outputs)} outputs")
    builder = TfliteBuilder(file)
    for position, op in enumerate(file.operators):
        # Infinities in a table saturate, so NumPy need not warn of them.
        with errors_at(f"operator {position} ({op.kind})"), np.errstate(all="ignore"):
            _translate(builder, op)
    outputs = tuple(builder.layout(builder.value(index), nchw=False).name for index in file.outputs)
    builder.graph.outputs = outputs if len(outputs) > 1 else outputs[0]
    names = [file.tensors[index].name for index in file.outputs]
    return Imported(fuse_tables(simplify(builder.graph), builder.metas), {OUTPUT_NAMES: names})


def _translate(builder: TfliteBuilder, op: Operator) -> None:
    if not op.outputs:
        raise ValueError("it has no result")
    builder.op = op
    builder.layer = builder.result.name or op.kind.lower()
    results = RULES[op.kind](builder)
    results = results if isinstance(results, list) else [results]
    if len(results) != len(op.outputs):
        raise ValueError(f"it has {len(results)} results, but the file declares {len(op.outputs)}")
    for index, result in zip(op.outputs, results):
        builder.define(index, result)


def _check_supported(file: File) -> None:
    def is_supported(op: Operator) -> bool:
        if op.kind == "REDUCE_PROD":  # on real values, its rounding depends on the order of the factors
            return all(file.tensors[index].type in INDEX_TYPES for index in op.outputs)
        return op.kind in RULES

    missing = Counter(op.kind for op in file.operators if not is_supported(op))
    used = {*file.inputs, *file.outputs, *(i for op in file.operators for i in op.inputs + op.outputs)} - {-1}
    missing.update(f"tensor type {file.tensors[i].type}" for i in used if file.tensors[i].type not in DTYPES)
    if missing:
        listed = ", ".join(f"{what} ({count})" for what, count in sorted(missing.items()))
        raise ValueError(f"it uses what gpuq does not support: {listed}")
