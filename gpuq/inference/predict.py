"""Runs a model over a source, on one process or many, with the rows always in the source's order."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuq.core.torch_internals import pytree
from gpuq.graph.guards import broken_guard
from gpuq.graph.infer import infer
from gpuq.graph.ir import Input
from gpuq.graph.model import Model
from gpuq.graph.passes.ends import with_float_ends
from gpuq.inference import classes
from gpuq.inference.distributed import Process
from gpuq.inference.sources import Photos, Rows, Source, Unreadable

GPU_BATCH, CPU_BATCH = 128, 8


class Step(NamedTuple):
    """What became of one batch. The `result` is None if nothing could be read."""

    names: list[str]
    result: Any
    unreadable: list[Unreadable]


def shared(
    source: Source,
    size: int,
    device: torch.device,
    process: Process,
    work: Callable[[list[str], torch.Tensor], Any],
) -> Iterator[Step]:
    """Rank 0 gets the `work` on every batch. The other processes must iterate too, and get none.

    Processes take the batches in turn, so a batch holds the same inputs however many processes there are.
    """
    count = len(source)
    _check_same_work(source, size, process)
    starts = (start + process.rank * size for start in range(0, count, size * process.world_size))
    # Every process takes part in every gather, with an empty batch if the inputs have run out.
    index_batches = (range(start, min(start + size, count)) for start in starts)
    for names, x, unreadable in source.batches(index_batches, device, process.threads):
        yield from process.gather(Step(names, None if x is None else work(names, x), unreadable))


def predictions(model: Model, source: Source, batch_size: int, process: Process) -> Iterator[Step]:
    """Each result is a dict of the model's outputs, with a row for each name."""
    size = fixed_batch_size(model.inputs[0]) or batch_size
    return shared(source, size, model.device, process, lambda _, x: _outputs(model, x, size))


def fixed_batch_size(declared: Input) -> int | None:
    return None if 0 in declared.free else declared.shape[0]


def with_io_for(source: Source, model: Model) -> Model:
    """Stored integers in give stored integers out. Images and floats give real values."""
    real = not isinstance(source, Rows) or source.dtype.kind == "f"
    return Model(model.graph, float_io=real) if _has_integer_ends(model) and real != model.float_io else model


def with_preprocessing(source: Source, model: Model) -> Model:
    """As `with_io_for`, but photos then stay bytes, and the first layer normalizes them as it reads them."""
    declared = model.graph.inputs[0]
    if not isinstance(source, Photos) or len(declared.shape) != 4:
        return with_io_for(source, model)
    axis = source.preprocessing.channel_axis
    # A model of another float type answers in float32 only if it is given that.
    has_the_type = declared.qparams is not None or declared.dtype == source.dtype
    if not has_the_type or declared.shape[axis] != source.preprocessing.channels:
        return with_io_for(source, model)
    graph = with_float_ends(model.graph, infer(model.graph)) if _has_integer_ends(model) else model.graph
    fed = graph.with_nodes([])
    free = tuple(dim for dim in declared.free if dim != axis)
    fed.inputs = [Input(declared.name, declared.shape, torch.uint8, None, free)]
    rest = graph.with_nodes(
        graph.nodes, {declared.name: source.preprocessing.add_nodes(fed, declared.name, source.dtype)}
    )
    source.is_raw = True
    return Model(replace(fed, nodes=fed.nodes + rest.nodes, outputs=rest.outputs))


def _has_integer_ends(model: Model) -> bool:
    return any((*model.input_qparams, *model.output_qparams))


def filled_up(model: Model, x: torch.Tensor, size: int, is_fixed: bool) -> torch.Tensor:
    """With rows of zeros, if the model does not take so short a batch."""
    if len(x) < size and (is_fixed or broken_guard(model.graph, [x.shape])):
        return torch.cat([x, x.new_zeros(size - len(x), *x.shape[1:])])
    return x


def class_count(model: Model, source: Source) -> int | None:
    """None unless exactly one output is a vector of several scores."""
    rows = model.inputs[0].shape[0]
    try:
        values = infer(model.graph, [(rows, *source.row_shape)])
    except ValueError:  # the first call says why
        values = infer(model.graph)
    return count_among([values[name] for name in model.graph.output_names], rows)


def count_among(outputs: Iterable[Any], rows: int) -> int | None:
    found = [y for y in outputs if _is_scores(y, rows)]
    return classes.count(found[0].shape[1:]) if len(found) == 1 else None


def scores(outputs: Iterable[Any], rows: int) -> Any:
    """The output that `class_count` has counted."""
    return next(y for y in outputs if _is_scores(y, rows))


def _is_scores(y: Any, rows: int) -> bool:
    shape: Sequence[int] = getattr(y, "shape", ())
    return (classes.count(shape[1:]) or 0) > 1 and shape[0] == rows


def _check_same_work(source: Source, batch_size: int, process: Process) -> None:
    if process.world_size == 1:
        return
    digest = hashlib.sha256()
    for index in range(len(source)):
        digest.update(ascii(source.name(index)).encode())
    work = process.gather((batch_size, digest.digest()))
    if differing := [rank for rank, theirs in enumerate(work) if theirs != work[0]]:
        raise ValueError(f"process {differing[0]} has other inputs, or another batch size, than process 0")


@torch.inference_mode()
def _outputs(model: Model, x: torch.Tensor, size: int) -> dict[str, np.ndarray]:
    count, x = len(x), filled_up(model, x, size, bool(fixed_batch_size(model.inputs[0])))
    result = model(x)
    leaves = pytree.tree_leaves(result)
    outputs = {}
    for key, y in zip(_keys(result, len(leaves)), leaves):
        if y is None:
            continue
        if not isinstance(y, torch.Tensor) or y.shape[:1] != x.shape[:1]:
            found = f"has shape {tuple(y.shape)}" if isinstance(y, torch.Tensor) else "is not a tensor"
            raise ValueError(f"the model's {key} must have a row for each of {len(x)} inputs, but {found}")
        outputs[key] = (y.float() if y.dtype == torch.bfloat16 else y)[:count].numpy(force=True)
    return outputs


def _keys(result: object, count: int) -> list[str]:
    """The model's own names for its outputs, where they are plain words: they name members of an archive."""
    if isinstance(result, dict) and len(result) == count:
        keys = list(result)
        if all(re.fullmatch(r"\w{1,100}", key, re.ASCII) and key != "inputs" for key in keys):
            return keys
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
