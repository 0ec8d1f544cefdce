"""Run a model over a folder of images or an .npy file.

Without --out, the best classes are printed. Rows come in the order of the inputs: images by name, and an
array's rows as they are. Under torchrun, the processes share the inputs and write the same file:

  torchrun --nproc-per-node gpu -m gpuq run model.gpuq photos --out results.csv

An unreadable image, or a row with NaN or infinity, is named and left out. The rest are written, and the exit
status is 3.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

import gpuq
from gpuq import terminal
from gpuq.cli import _inputs
from gpuq.cli._options import positive
from gpuq.cli._outputs import protect_inputs
from gpuq.inference import classes, distributed, predict, results
from gpuq.inference.sources import Photos, Source

_PRINTED_CLASSES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _inputs.add_running_arguments(parser)
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="a .csv, .npy or .npz file (default: print the best classes)"
    )
    parser.add_argument(
        "--top", metavar="K", type=positive, help="only the K best classes, in a .csv or printed"
    )


def run(args: argparse.Namespace) -> int:
    if args.out:
        if args.out.suffix.lower() not in results.FORMATS:
            raise ValueError(f"--out must end in one of {', '.join(results.FORMATS)}, got {str(args.out)!r}")
        if args.top and args.out.suffix.lower() != ".csv":
            raise ValueError(f"--top needs a .csv file, got --out {str(args.out)!r}")
        if args.classes:
            raise ValueError("--classes is for printed results: a file gives each class by its index")
    outputs = [args.out, results.names_file(args.out)] if args.out else []
    with distributed.process_group() as process:
        if process.is_main:
            _inputs.check_paths(outputs, args.model, args.inputs)
        device = process.select_device(args.device)
        model = gpuq.load(args.model)
        source = _inputs.source_for(model.graph.inputs, model.metadata, args, quiet=not process.is_main)
        names = None
        if not args.out:
            if (count := predict.class_count(model, source)) is None:
                raise ValueError("the model has no one output that scores classes: give --out FILE.npz")
            names = _inputs.class_names(args, model.metadata, source, count)
        elif process.is_main:
            protect_inputs(outputs, inputs=source.files())
        model = predict.with_preprocessing(source, model).to(device)
        steps = predict.predictions(model, source, _inputs.batch_size(args, device), process)
        if not process.is_main:
            list(steps)
            return 0
        # Printed lines show the progress themselves.
        shown = bool(args.out) or not sys.stdout.isatty()
        with closing(_inputs.tracked(steps, source, "Running", shown)) as steps:
            started = time.perf_counter()
            done = _write(steps, source, args) if args.out else _print(steps, names, args.top)
    if not done:
        raise ValueError("no input could be read, so nothing was written")
    if args.out:
        where = f"{device}" if process.world_size == 1 else f"{process.world_size} {device.type} processes"
        summary = f"Wrote {done} of {len(source)} rows to {args.out}"
        print(terminal.printable(f"{summary}, in {time.perf_counter() - started:.1f} s on {where}."))
    return _inputs.INCOMPLETE if done < len(source) else 0


def _write(steps: Iterator[predict.Step], source: Source, args: argparse.Namespace) -> int:
    with ExitStack() as spools:
        rows = results.Results(args.out, args.top, spools)
        for step in steps:
            if step.names:
                rows.add(step.names, step.result)
        if rows.count:
            rows.save(needs_names=isinstance(source, Photos) or rows.count < len(source))
    return rows.count


def _print(steps: Iterator[predict.Step], names: list[str] | None, top: int | None) -> int:
    done = 0
    for step in filter(lambda step: step.names, steps):
        scores = predict.scores(step.result.values(), len(step.names))
        for name, row in zip(step.names, scores.reshape(len(scores), -1)):
            best = classes.best(row, top or _PRINTED_CLASSES)
            answer = ", ".join(f"{classes.label(index, names)} ({row[index]:.3g})" for index in best)
            print(
                terminal.printable(
                    f"{name}: {'no class, since it holds NaN' if np.isnan(row).any() else answer}"
                )
            )
        done += len(step.names)
    return done
