"""`gpuq.quantize_model`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from math import sqrt
from tempfile import TemporaryFile
from typing import Any

import torch
from rich.progress import Progress

from gpuq import terminal
from gpuq.core import checks
from gpuq.core.torch_internals import uncompiled
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from gpuq.graph.parts import has_parts
from gpuq.graph.passes.qdq import fold_qdq
from gpuq.importers import pytorch
from gpuq.importers.metadata import TARGET
from gpuq.importers.pytorch.export import StateError
from gpuq.precision import true_float32
from gpuq.quantizer.arguments import taking
from gpuq.quantizer.batches import Batch, Data, check_numbers
from gpuq.quantizer.build import build
from gpuq.quantizer.calibration import Calibration, Trial
from gpuq.quantizer.fallback import Fallback
from gpuq.quantizer.outliers import warn_of_silence, with_outliers
from gpuq.quantizer.parts.api import quantize_parts
from gpuq.quantizer.paths import Path, Paths
from gpuq.quantizer.plan import default_plan
from gpuq.quantizer.prepare import prepare
from gpuq.quantizer.report import Report
from gpuq.quantizer.target_graphs import after_quantizing, before_quantizing
from gpuq.quantizer.targets import GPUQ, TARGETS, Target


def quantize_model(
    model: torch.nn.Module,
    calibration: Any,
    *,
    target: str = "gpuq",
    keep_float: str | Iterable[str] = (),
    check: bool = True,
    progress: bool = True,
) -> Any:
    """An int8 model that takes and returns what `model` does in eval mode. `model` is left unchanged.

    `calibration` is one batch or an iterable of batches, which may carry labels. `keep_float` names modules
    to leave in float. With `check`, the quantizer measures each layer's error, and also keeps in float
    those that would wreck the result. It raises a ValueError if half of the multiplies in float are not
    enough. The result's `report` lists the layers. With `target` "onnxruntime" or "tensorrt", it uses only
    what that runtime runs in int8, for `gpuq.export_onnx`.

    If the model cannot be traced whole, the result is a copy of it whose largest traceable parts are int8.
    No file can hold that, so for another `target` it is an error.

    A model that the PT2E flow has converted keeps its scales, and `calibration` only shows its input's shape.
    """
    runtime = TARGETS[checks.one_of("target", target, TARGETS)]
    model = _unwrapped(model)
    device = model.device if isinstance(model, Model) else pytorch.device_of(model)
    keep_float = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    if kinds := [type(name).__name__ for name in keep_float if not isinstance(name, str)]:
        raise TypeError(f"keep_float must hold names, as in named_modules(), got {kinds[0]}")
    with torch.inference_mode(False), torch.no_grad(), true_float32(), ExitStack() as files:
        data = Data(calibration, model, "calibration")
        with terminal.progress(progress) as bars:
            reading = bars.add_task("Reading the model", total=None)
            failure = None
            try:
                graph, batches, others = _read(model, data, files)
            except (TypeError, ValueError) as error:
                if isinstance(model, Model) or isinstance(error, StateError) or runtime is not GPUQ:
                    raise
                failure = error
            if failure is not None:  # outside the handler, so that a later error does not drag this one along
                quantize = partial(_quantize_part, runtime, keep_float, check, device, bars)
                return quantize_parts(model, data, keep_float, check, quantize, failure)
            bars.remove_task(reading)
            if not _is_quantized(graph):
                tracked = bars.track(batches, data.total, description="Calibrating")
                result = _quantize(prepare(graph), tracked, runtime, keep_float, check, device, bars, others)
            elif isinstance(model, Model):
                raise ValueError("model is already quantized")
            elif keep_float:
                raise ValueError(
                    f"keep_float must be empty for a model that PT2E has quantized, got {keep_float}"
                )
            elif runtime is not GPUQ:
                raise ValueError(
                    f"a model that PT2E has quantized keeps its scales, so it takes no target {target!r}"
                )
            else:
                result = _with_report(fold_qdq(graph), errors={})
        if isinstance(model, Model):
            result.metadata = {key: value for key, value in model.metadata.items() if key != TARGET}
        if runtime is not GPUQ:
            result.metadata[TARGET] = target
        return result.to(device)


def _read(model: torch.nn.Module, data: Data, files: ExitStack) -> tuple[Graph, Iterable[Any], list[Path]]:
    """The graph of the whole model, the batches of its inputs, and the other paths that those turn up."""
    named = data.batches()
    if (example := next(named, None)) is None:
        raise ValueError("calibration holds no data")
    first, rest = tuple(example.values()), (tuple(batch.values()) for batch in named)
    if isinstance(model, Model):
        return model.graph, chain([first], rest), []
    model = taking(model, list(example))
    paths = Paths(model, first, files)
    check_numbers(model, data.signature.bind(*data.first), first)
    return paths.main.graph, chain([first], paths.admit(rest)), paths.others


def _quantize_part(
    target: Target,
    keep: list[str],
    check: bool,
    device: torch.device,
    bars: Progress,
    graph: Graph,
    batches: Iterable[Batch],
) -> Model:
    """A graph that may hold only some of the model's layers."""
    graph, tasks = prepare(graph), set(bars.task_ids)
    keep = [name for name in keep if _layers_within(graph, name)]
    try:
        tracked = bars.track(batches, description="Calibrating")
        return _quantize(graph, tracked, target, keep, check, device, bars).to(device)
    finally:
        for task in set(bars.task_ids) - tasks:
            bars.remove_task(task)


def _quantize(
    graph: Graph,
    batches: Iterable[Batch],
    target: Target,
    keep: list[str],
    check: bool,
    device: torch.device,
    bars: Progress,
    others: Sequence[Path] = (),
) -> Model:
    graph = before_quantizing(graph, target)
    requested = _named_layers(graph, keep)
    with TemporaryFile() if check else nullcontext() as file:
        calibration = Calibration(graph, batches, device, file, bars)
        plan = default_plan(
            calibration.head, calibration.statistics, requested, calibration.uneven_layers(), target
        )
        first = calibration.attempt(plan)
        checked = Fallback(first).run() if check else first
        trial, left_out = with_outliers(checked)
        warn_of_silence(trial)
        errors = _by_layer(trial) if check else {}
        paths: list[Any] = [
            _quantize_part(
                target, keep, check, device, bars, other.trace.graph, other.batches(calibration.data())
            )
            for other in others
        ]
    result = after_quantizing(build(trial.simulation, trial.plan), target)
    shapes = tuple(tuple(other.trace.example[0].shape) for other in others)
    part_errors = {str(part): error for part, error in trial.errors.items()}
    for shape, path in zip(shapes, paths):
        part_errors |= {f"{part} at the shape {shape}": e for part, e in path.report.part_errors.items()}
    return _with_report(
        replace(result, other_paths=tuple(path.graph for path in paths)),
        errors=errors,
        error=max(part_errors.values(), default=0.0),
        inputs=calibration.sample.seen,
        outliers=left_out,
        part_errors=part_errors,
        other_shapes=shapes,
        first_error=None if checked is first else first.error,
        fallback_layers=tuple(name for name in trial.plan.floats if name not in plan.floats),
        float_results=len(trial.simulation.placement.accumulators - first.simulation.placement.accumulators),
    )


def _with_report(graph: Graph, **figures: Any) -> Model:
    model = Model(graph)
    layers = [layer for layer in model.layers() if layer.kind != "view" and layer.op != "dequantize"]
    model.report = Report(tuple(layers), traffic=model.traffic(), **figures)  # type: ignore[assignment]
    return model


def _by_layer(trial: Trial) -> dict[str, float]:
    """A float tensor's rounding belongs to the layer that quantizes it."""
    squares = defaultdict(float, trial.attribution.weights)
    for name, cost in trial.attribution.tensors.items():
        squares[name if trial.simulation.placement.is_int8(name) else f"{name}.quantize"] += cost
    return {name: sqrt(cost) for name, cost in squares.items()}


def _named_layers(graph: Graph, keep: list[str]) -> set[str]:
    """The layers that hold any part of the named modules."""
    layers = set()
    for wanted in keep:
        if not (found := _layers_within(graph, wanted)):
            some = [node.name for node in graph.nodes[:5]]
            raise ValueError(
                f"keep_float names {wanted!r}, which is no layer of the model. Its layers begin {some}"
            )
        layers |= found
    return layers


def _layers_within(graph: Graph, module: str) -> set[str]:
    inside = (f"{module}.", f"{module}#")
    return {n.name for n in graph.nodes if any(f"{part}.".startswith(inside) for part in (n.name, *n.fused))}


def _unwrapped(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, torch.jit.ScriptModule) or not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module that is not TorchScript, got {type(model).__name__}"
        )
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return _unwrapped(model.module)
    if (inner := uncompiled(model)) is not model:
        return _unwrapped(inner)
    if has_parts(model):
        raise ValueError("model is already quantized")
    if any(hasattr(module, "calculate_qparams") for module in model.modules()):
        raise ValueError("model still holds observers or fake quantization: call convert_pt2e on it first")
    return model


def _is_quantized(graph: Graph) -> bool:
    """Whether the PT2E flow has already marked the model with quantize and dequantize ops."""
    converts = any(node.op in ("quantize", "dequantize", "wrap") for node in graph.nodes)
    return converts or any(declared.qparams for declared in graph.inputs)
