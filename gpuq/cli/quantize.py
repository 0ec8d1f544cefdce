"""Quantize a timm model, a float ONNX file or a .pt2 program to int8, and save or export it.

INPUTS calibrate it, so they should look like the data that it will see. The saved file remembers how images
are prepared and what its classes are called, so `gpuq run` and `gpuq eval` then need no options.
"""

import argparse
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch

import gpuq
from gpuq import terminal
from gpuq.cli import _inputs
from gpuq.cli._options import positive
from gpuq.cli._outputs import protect_inputs
from gpuq.extras import require
from gpuq.graph.model import Model
from gpuq.inference import float_models, predict
from gpuq.inference.distributed import Process
from gpuq.inference.sources import Photos
from gpuq.quantizer.targets import TARGETS

_BATCH = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a timm name, such as resnet50.a1_in1k, an ONNX file or a .pt2 program"
    )
    _inputs.add_arguments(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="model.gpuq, or model.onnx")
    parser.add_argument(
        "--target",
        choices=TARGETS,
        help="use only what this runtime runs in int8 (default: onnxruntime for an .onnx file, or else gpuq)",
    )
    parser.add_argument(
        "--count",
        metavar="N",
        type=positive,
        default=128,
        help="calibrate on at most N inputs, spread evenly over them all (default: %(default)s)",
    )
    parser.add_argument(
        "--keep-float", metavar="LAYER", nargs="+", default=[], help="layers to leave in float"
    )
    parser.add_argument("--no-check", action="store_true", help="skip the comparison with the float model")


def run(args: argparse.Namespace) -> int:
    _inputs.check_paths([args.out], args.model, args.inputs)
    if args.out.suffix.lower() == ".tflite":
        raise ValueError("the result is in gpuq's own format or in ONNX, so --out cannot end in .tflite")
    if is_onnx := args.out.suffix.lower() == ".onnx":
        require(
            "onnxscript", "export", "Writing an ONNX file"
        )  # before the work, which may leave float layers
    target = args.target or ("onnxruntime" if is_onnx else "gpuq")
    process = Process()
    device = process.device(args.device)
    model = float_models.load(args.model, device)
    if isinstance(model.module, Model) and any(layer.kind == "int8" for layer in model.module.layers()):
        raise ValueError(f"{args.model!r} is quantized already: `gpuq run` takes it as it is")
    source = _inputs.source_for(model.inputs, model.metadata, args)
    fixed_size = predict.fixed_batch_size(model.inputs[0])
    protect_inputs([args.out], inputs=chain(model.files, source.files(), _inputs.class_files(args)))
    classes = model.class_count(source, device) if args.classes else None
    names = _inputs.class_names(args, {}, source, classes) or model.metadata.get("classes")
    count, size = min(args.count, len(source)), fixed_size or _BATCH
    picks = [index * len(source) // count for index in range(count)]
    index_batches = [picks[start : start + size] for start in range(0, count, size)]
    unreadable = 0

    def calibration() -> Iterator[torch.Tensor]:
        nonlocal unreadable
        for batch in source.batches(index_batches, device, process.threads):
            unreadable += _inputs.report(source, batch.unreadable)
            if (x := batch.x) is not None:
                yield x[torch.arange(size) % len(x)] if fixed_size else x
        if unreadable == count:
            raise ValueError("no input could be read, so nothing was written")

    quantized = gpuq.quantize_model(
        model.module, calibration(), target=target, keep_float=args.keep_float, check=not args.no_check
    )
    if isinstance(source, Photos):
        source.preprocessing.remember_in(quantized)
    if names:
        quantized.metadata["classes"] = names
    (gpuq.export_onnx if is_onnx else gpuq.save)(quantized, args.out)
    if not args.no_check:
        terminal.console().print(quantized.report)
    print(terminal.printable(f"Calibrated on {count - unreadable} inputs, and wrote {args.out}."))
    return _inputs.INCOMPLETE if unreadable else 0
