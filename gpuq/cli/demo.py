"""Quantize a trained ResNet-18, and classify photos with it.

The int8 and float answers are shown side by side. Then the Triton kernels are compared with the NumPy
reference: on the GPU, where both models are timed too, or else in Triton's interpreter.
"""

import argparse
import copy
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

import gpuq
from gpuq import terminal
from gpuq.cli import _inputs
from gpuq.extras import require
from gpuq.graph.model import Model
from gpuq.inference import classes, pretrained, verify
from gpuq.inference.distributed import Process
from gpuq.inference.sources import Photos

# Photos that come with scikit-image. Those of the first line are shown, and all of them calibrate.
_SHOWN = ["chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "astronaut.png"]
_MORE = ["camera.png", "coins.png", "brick.png", "grass.png", "page.png", "ihc.png", "hubble_deep_field.jpg"]
_BATCH, _TIMED_BATCH = 8, 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "photos", metavar="PHOTO", type=Path, nargs="*", help="images or folders (default: scikit-image's)"
    )
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm name (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    for module in ("timm", "PIL"):
        require(module, "demo", "The demo")
    bundled = Path(str(files(require("skimage.data", "demo", "The demo"))))
    for path in args.photos:
        _inputs.check_exists(path)
    out, process = terminal.console(), Process()
    device = process.device(None)

    out.print(f"Loading {terminal.printable(args.model)}.")
    model, preprocessing = pretrained.load(args.model)
    model.to(device)
    sources = [_inputs.photos(path, preprocessing) for path in args.photos]
    calibration = Photos(bundled, _SHOWN + _MORE, preprocessing)
    out.print(f"Quantizing it to int8, on {len(calibration)} photos that come with scikit-image.")
    batches = calibration.batches(_index_batches(calibration), device, process.threads)
    quantized = gpuq.quantize_model(model, (batch.x for batch in batches))

    table, label = (
        Table("photo", "float32", "int8", "same"),
        _labeller(pretrained.class_names(model, args.model)),
    )
    first, unreadable, same = None, 0, 0
    with torch.no_grad():
        for source in sources or [Photos(bundled, _SHOWN, preprocessing)]:
            for names, x, failed in source.batches(_index_batches(source), device, process.threads):
                unreadable += _inputs.report(source, failed)
                if x is None:
                    continue
                first = x[:1] if first is None else first
                for name, real, integer in zip(names, model(x), quantized(x)):
                    agrees = bool(real.argmax() == integer.argmax())
                    same += agrees
                    table.add_row(
                        terminal.printable(name), label(real), label(integer), "yes" if agrees else "no"
                    )
        if first is None:
            raise ValueError("no photo could be read")
        out.print(table)
        out.print(f"int8 gives the float model's answer for {same} of {table.row_count} photos.\n")
        exact = _check_kernels(out, quantized, first)
        if first.is_cuda:
            _show_speeds(out, model, quantized, first)
    return 1 if not exact else _inputs.INCOMPLETE if unreadable else 0


def _index_batches(source: Photos) -> list[range]:
    return [range(len(source))[start : start + _BATCH] for start in range(0, len(source), _BATCH)]


def _labeller(names: list[str] | None) -> Callable[[torch.Tensor], str]:
    def label(logits: torch.Tensor) -> str:
        confidence, index = logits.softmax(0).max(0)
        return f"{terminal.printable(classes.label(int(index), names))} {float(confidence):.0%}"

    return label


def _check_kernels(out: Console, quantized: Model, x: torch.Tensor) -> bool:
    if x.is_cuda:
        out.print(
            f"The int8 answers come from the Triton kernels, on {torch.cuda.get_device_name(x.device)}."
        )
        result = verify.compare(quantized, x)
    else:
        out.print("No GPU ran, since there is none: the int8 answers come from the NumPy reference.")
        out.print("Sending the first photo through the real kernels, in Triton's interpreter.")
        result = verify.compare_in_interpreter(quantized, x)
    if result.differing:
        where = terminal.printable(result.differing[0])
        out.print(
            f"The kernels DIFFER from the reference in {len(result.differing)} steps, first in {where}."
        )
    else:
        out.print(f"The kernels equal the reference in all {result.steps} steps: {result.values:,} values.")
    return not result.differing


def _show_speeds(out: Console, model: torch.nn.Module, quantized: Model, photo: torch.Tensor) -> None:
    from gpuq.bench import timing

    x = photo.half().repeat(_TIMED_BATCH, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    half = copy.deepcopy(model).to(dtype=torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    out.print(f"\nImages per second at batch {_TIMED_BATCH}, as CUDA graph replays:")
    for name, contender in (("float16, not compiled", half), ("int8", quantized)):
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            seconds = timing.seconds(contender, (x,), rotate=False, budget=0.5)
        out.print(f"  {name:<22}{_TIMED_BATCH / seconds:>10,.0f}")
    out.print("`gpuq bench` compares with compiled float16 too.")
