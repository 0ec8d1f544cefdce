"""`gpuq.quantize_model`."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import chain
from math import sqrt
from operator import length_hint
from tempfile import TemporaryFile
from typing import Any

import torch
from rich.progress import Progress

from gpuq import terminal
from gpuq.core.torch_internals import uncompiled
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from gpuq.graph.passes.qdq import fold_qdq
from gpuq.importers import pytorch
from gpuq.precision import true_float32
from gpuq.quantizer.arguments import Signature, taking
from gpuq.quantizer.batches import Batch, as_iterable, read_batches
from gpuq.quantizer.build import build
from gpuq.quantizer.calibration import Calibration, Trial
from gpuq.quantizer.fallback import Fallback
from gpuq.quantizer.outliers import with_outliers
from gpuq.quantizer.plan import default_plan
from gpuq.quantizer.prepare import prepare
from gpuq.quantizer.report import Report


def quantize_model(
    model: torch.nn.Module,
    calibration: Any,
    *,
    keep_float: str | Iterable[str] = (),
    check: bool = True,
    progress: bool = True,
) -> Model:
    """An int8 model that takes and returns what `model` does in eval mode. `model` is left unchanged.

    `calibration` is one batch or an iterable of batches, which may carry labels. `keep_float` names modules
    to leave in float. With `check`, the quantizer measures each layer's error, and also keeps in float
    those that would wreck the result. It raises a ValueError if half of the multiplies in float are not
    enough. The result's `report` lists the layers.

    A model that the PT2E flow has converted keeps its scales, and `calibration` only shows its input's shape.
    """
    model = _unwrapped(model)
    signature = Signature.of(model)
    device = model.device if isinstance(model, Model) else pytorch.device_of(model)
    keep_float = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    with torch.inference_mode(False), torch.no_grad(), true_float32():
        calibration = as_iterable(calibration, signature)
        named = read_batches(calibration, signature)
        if (example := next(named, None)) is None:
            raise ValueError("calibration holds no data")
        model = taking(model, list(example))
        first = tuple(example.values())
        batches: Iterable[Any] = (tuple(batch.values()) for batch in named)
        with terminal.progress(progress) as bars:
            reading = bars.add_task("Reading the model", total=None)
            if isinstance(model, Model):
                graph = model.graph
            else:
                trace = pytorch.Trace(model, first)
                graph, batches = trace.graph, map(trace.admit, batches)
            bars.remove_task(reading)
            if not _is_quantized(graph):
                total = length_hint(calibration) or None
                tracked = bars.track(chain([first], batches), total, description="Calibrating")
                result = _quantize(prepare(graph), tracked, keep_float, check, device, bars)
            elif isinstance(model, Model):
                raise ValueError("model is already quantized")
            elif keep_float:
                raise ValueError(
                    f"keep_float must be empty for a model that PT2E has quantized, got {keep_float}"
                )
            else:
                result = _with_report(fold_qdq(graph), errors={})
        if isinstance(model, Model):
            result.metadata = dict(model.metadata)
        return result.to(device)


def _quantize(
    graph: Graph, batches: Iterable[Batch], keep: list[str], check: bool, device: torch.device, bars: Progress
) -> Model:
    requested = _named_layers(graph, keep)
    with TemporaryFile() if check else nullcontext() as file:
        calibration = Calibration(graph, batches, device, file, bars)
        plan = default_plan(calibration.head, calibration.statistics, requested, calibration.uneven_layers())
        first = calibration.attempt(plan)
        checked = Fallback(first).run() if check else first
        trial, left_out = with_outliers(checked)
        errors = _by_layer(trial) if check else {}
    return _with_report(
        build(trial.simulation, trial.plan),
        errors=errors,
        error=trial.error,
        inputs=calibration.sample.seen,
        outliers=left_out,
        part_errors={str(part): error for part, error in trial.errors.items()},
        first_error=None if checked is first else first.error,
        fallback_layers=tuple(name for name in trial.plan.floats if name not in plan.floats),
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
        if not isinstance(wanted, str):
            raise TypeError(f"keep_float must hold names, as in named_modules(), got {type(wanted).__name__}")
        inside = (f"{wanted}.", f"{wanted}#")
        found = {
            n.name for n in graph.nodes if any(f"{part}.".startswith(inside) for part in (n.name, *n.fused))
        }
        if not found:
            some = [node.name for node in graph.nodes[:5]]
            raise ValueError(
                f"keep_float names {wanted!r}, which is no layer of the model. Its layers begin {some}"
            )
        layers |= found
    return layers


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
    if any(hasattr(module, "calculate_qparams") for module in model.modules()):
        raise ValueError("model still holds observers or fake quantization: call convert_pt2e on it first")
    return model


def _is_quantized(graph: Graph) -> bool:
    """Whether the PT2E flow has already marked the model with quantize and dequantize ops."""
    converts = any(node.op in ("quantize", "dequantize", "wrap") for node in graph.nodes)
    return converts or any(declared.qparams for declared in graph.inputs)
