"""One run of torch.export on a module, with nothing printed."""

import logging
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef

from gpuq.importers.pytorch import internals
from gpuq.importers.pytorch.disguise import Namespace, plain_sizes

# Padding that is computed from the size doubles the formulas in each layer, and tracing then takes minutes.
_LONGEST_FORMULA = 160


@dataclass(frozen=True)
class Export:
    """`written` has the ops as the model called them, and `program` has no writes through views."""

    program: ExportedProgram
    written: fx.Graph
    decisions: list[internals.Decision]


class TraceError(ValueError):
    """torch.export failed on the model's code."""


class StateError(ValueError):
    """The model acts in eval mode as if it were training, which is more likely a slip than its design."""


class LongFormulaError(Exception):
    pass


def export(
    model: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    is_free: Callable[[int], bool],
    namespaces: list[Namespace],
) -> Export:
    """Traces `model`, which it may change. The axes that `is_free` picks stay free where the code allows."""
    for module in model.modules():
        module.register_forward_pre_hook(_refuse_long_formulas)
    inputs = tuple(x.detach() for x in inputs)  # one tensor that is given twice is still two inputs
    free = torch.export.ShapesCollection()
    for x in inputs:
        free[x] = {axis: Dim.AUTO for axis in range(x.dim()) if is_free(axis)}
    try:
        with silence(), torch.no_grad():
            with internals.recorded_decisions() as decisions, plain_sizes(namespaces):
                program = torch.export.export(model, inputs, dynamic_shapes=free, strict=False)
            # Removing mutations takes several times as long as the export, and few models need it.
            pure = program if _is_plain(program.graph) else program.run_decompositions({})
    except Exception as error:
        raise TraceError(explain("torch.export cannot trace", model, inputs, error)) from error
    return Export(pure, program.graph, decisions)


def explain(failure: str, model: torch.nn.Module, inputs: Sequence[torch.Tensor], error: Exception) -> str:
    """Names the innermost module and the line that `error` came from, and says what to do."""
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    where, line = f"model ({type(model).__name__})", ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if isinstance(module, torch.nn.Module) and paths.get(id(vars(module))):
            where = f"module {paths[id(vars(module))]!r} ({type(module).__name__})"
        line = internals.place(frame, number) or line
    cause = str(error).strip().partition("\n")[0]
    if reads_values(error):
        cause = "its code depends on the values in a tensor"
        advice = "Use tensor ops such as torch.where there, or move that step out of the model"
    else:
        advice = "Check the calibration data's shape, or move that step out of the model"
    shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
    return f"{failure} {where}{f' at {line}' if line else ''}, for inputs {shapes}: {cause}. {advice}"


def reads_values(error: BaseException | None) -> bool:
    return "data-dependent" in str(error).strip().partition("\n")[0]


@contextmanager
def silence() -> Iterator[None]:
    """torch.export logs the tracebacks of errors that it survives, and prints its graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), internals.without_printing():
            yield
    finally:
        logging.disable(level)


def _refuse_long_formulas(_: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    sizes = [n for x in inputs if isinstance(x, torch.Tensor) for n in x.shape]
    if any(len(str(n)) > _LONGEST_FORMULA for n in sizes):
        raise LongFormulaError


def _is_plain(graph: fx.Graph) -> bool:
    """Whether there are no nested graphs, and each in-place op can be read as its pure twin."""
    place = {node: index for index, node in enumerate(graph.nodes)}
    last_read: dict[StorageWeakRef, int] = defaultdict(int)
    for node in graph.nodes:
        if internals.has_subgraph(node.target):
            return False
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            continue
        storage = StorageWeakRef(value.untyped_storage())
        if internals.mutates(node.target) and (
            last_read[storage] > place[node] or internals.pure_twin(node.target) is None
        ):
            return False
        last_read[storage] = max([last_read[storage], *(place[user] for user in node.users)])
    return True
