"""Measure a model's accuracy on a folder, or compare it with its float source.

INPUTS has a subfolder for each class, named by its name, WordNet id or index. With --against, any images or
an .npy file will do. Under torchrun, the processes share the inputs:

  torchrun --nproc-per-node gpu -m gpuq eval model.gpuq validation

An unreadable input is named and left out, and the exit status is 3.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import chain
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

import gpuq
from gpuq import files, terminal
from gpuq.cli import _inputs
from gpuq.cli._outputs import protect_inputs
from gpuq.extras import require
from gpuq.inference import classes, distributed, float_models, predict
from gpuq.inference.comparison import spaced
from gpuq.inference.sources import Photos, Source

if TYPE_CHECKING:
    from gpuq.inference.evaluation import Evaluation

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _inputs.add_running_arguments(parser)
    parser.add_argument(
        "--against", metavar="FLOAT_MODEL", help="a timm name, an ONNX file or a .pt2 program"
    )
    parser.add_argument("--no-layers", action="store_true", help="compare only the outputs, which is faster")
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, help="draw the comparison in a .png, .svg or .pdf"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> int:
    from gpuq.inference.evaluation import (
        Evaluator,
    )  # it imports the tracer, which other commands can do without

    if not args.against and (args.plot or args.no_layers):
        raise ValueError(f"{'--plot' if args.plot else '--no-layers'} needs --against")
    if args.plot:
        require("matplotlib", "plot", "--plot")
        if args.plot.suffix.lower() not in _PLOT_FORMATS:
            raise ValueError(f"--plot must end in one of {', '.join(_PLOT_FORMATS)}, got {str(args.plot)!r}")
    with distributed.process_group() as process:
        plots = [args.plot] if process.is_main else []
        _inputs.check_paths(plots, args.model, args.inputs)
        device = process.select_device(args.device)
        model = gpuq.load(args.model)
        reference = float_models.load(args.against, device) if args.against else None
        metadata = (reference.metadata if reference else {}) | model.metadata
        source = _inputs.source_for(model.graph.inputs, metadata, args, quiet=not process.is_main)
        protect_inputs(
            plots,
            inputs=chain(source.files(), reference.files if reference else (), _inputs.class_files(args)),
        )
        model = predict.with_io_for(source, model).to(device)
        count = predict.class_count(model, source)
        names = _inputs.class_names(args, metadata, source, count)
        labels = _labels(args, source, names, count, quiet=not process.is_main)

        evaluator = Evaluator(model, reference, labels, _inputs.batch_size(args, device), not args.no_layers)
        steps = predict.shared(source, evaluator.batch_size, device, process, evaluator)
        if not process.is_main:
            list(steps)
            return 0
        total, unreadable = None, 0
        for step in _inputs.tracked(steps, source, "Evaluating"):
            unreadable += len(step.unreadable)
            if step.result is not None:
                total = step.result if total is None else total + step.result
    if total is None:
        raise ValueError("no input could be read")

    if args.json:
        print(json.dumps(_as_json(total) | {"unreadable": unreadable}, indent=2))
    else:
        terminal.console().print(spaced(_tables(total, args, names, labels)))
    if args.plot and total.comparison:
        with files.replacing(args.plot) as draft:
            total.comparison.plot().savefig(draft)
    return _inputs.INCOMPLETE if unreadable else 0


def _labels(
    args: argparse.Namespace, source: Source, names: list[str] | None, count: int | None, quiet: bool
) -> dict[str, int] | None:
    """The class of each subfolder. A comparison can do without."""
    has_folders = isinstance(source, Photos) and any("/" in name for name in source.names)
    try:
        if not has_folders:
            raise ValueError(
                f"{str(args.inputs)!r} has no subfolder for each class. Without labels, give --against"
            )
        if count is None:
            raise ValueError("accuracy needs a model with one output that scores each class. Try --against")
        assert isinstance(source, Photos)
        if loose := next((name for name in source.names if "/" not in name), None):
            raise ValueError(f"{loose!r} lies outside the classes' subfolders, so it has no label")
        return classes.of_folders(source.subfolders(), names, count)
    except ValueError as error:
        if not args.against or (args.classes and has_folders):
            raise
        if has_folders and count and not quiet:
            _inputs.note(f"giving no accuracy, since {error}")
        return None


def _tables(
    total: "Evaluation", args: argparse.Namespace, names: list[str] | None, labels: dict[str, int] | None
) -> Iterator[RenderableType]:
    if total.comparison:
        yield from total.comparison.tables(lambda index: classes.label(index, names))
    if labels:
        table = Table("model", "top-1", "top-5", box=None, pad_edge=False)
        for name, accuracy in zip((args.model, args.against), total.accuracies):
            table.add_row(Text(terminal.printable(name)), str(accuracy.top_1), str(accuracy.top_5))
        yield table
        found = len(set(labels.values()))
        yield Text(f"Accuracy on {total.inputs} images of {found} classes, with 95% confidence intervals.")


def _as_json(total: "Evaluation") -> dict[str, Any]:
    def number(value: float) -> float | None:
        return value if isfinite(value) else None  # JSON has no infinity

    figures: dict[str, Any] = {"inputs": total.inputs}
    for prefix, accuracy in zip(("", "float_"), total.accuracies):
        for name, share in vars(accuracy).items():
            figures[prefix + name] = {"value": share.value, "interval": share.interval}
    if comparison := total.comparison:
        figures["outputs"] = {
            name: {
                "error": number(d.error),
                "largest": number(d.largest),
                "agreement": d.agreement,
                "other_shapes": d.other_shapes,
            }
            for name, d in comparison.outputs.items()
        }
        figures["most_changed"] = [c._asdict() | {"error": number(c.error)} for c in comparison.most_changed]
        figures["layers"] = {
            name: {"error": number(d.error), "clipped": d.clipped} for name, d in comparison.layers.items()
        }
        figures["notes"] = comparison.notes
    return figures
