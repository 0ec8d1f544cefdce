"""Show the kernels that a model would launch, and their machine code. Needs no GPU.

Floor times are estimates, from a typical card's arithmetic and memory rates.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict

from gpuq import gpus
from gpuq.cli._options import positive
from gpuq.kernels import INTERPRETED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or a torchvision model's name")
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument(
        "--shape",
        type=lambda text: tuple(map(positive, text.split("x"))),
        action="append",
        default=[],
        help="an input's shape without the batch, such as 3x512x512. Give it once for each input",
    )
    parser.add_argument("--arch", choices=gpus.TYPICAL, default="sm90")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument(
        "--quick", action="store_true", help="skip the figures that need a second compile of a layer"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="exit with 1 if a kernel spills, divides approximately or leaves the tensor cores unused",
    )


def run(args: argparse.Namespace) -> int:
    if INTERPRETED:
        return _run_compiling(args)

    from gpuq import catalog, terminal
    from gpuq.inspection.figures import figures
    from gpuq.inspection.layers import inspect_calls
    from gpuq.inspection.planning import planned_calls
    from gpuq.inspection.tables import print_figures, print_layers

    gpu = gpus.typical(args.arch)
    with terminal.console(stderr=True).status("Planning and compiling"):
        model = catalog.open_model(args.model)
        layers = inspect_calls(planned_calls(model, args.batch, gpu, args.shape), gpu, twins=not args.quick)
        shapes = [shape for shape, _ in catalog.input_forms(model, args.batch, args.shape)]
        traffic = model.traffic(*shapes, arch=args.arch)
    found = figures(layers, args.batch)
    in_float = [layer.name for layer in model.layers() if layer.kind in ("float", "integer")]
    floor = sum(layer.floor_seconds for layer in layers)
    if args.json:
        summary = {"model": args.model, "batch": args.batch, "arch": args.arch, "floor_seconds": floor}
        details = {"float_layers": in_float, "layers": [asdict(layer) for layer in layers]}
        counts = {key: getattr(traffic, key) for key in ("launches", "bytes", "fp16_launches", "fp16_bytes")}
        listed = [{**asdict(figure), "failed": figure.failed} for figure in found]
        print(json.dumps({**summary, "figures": listed, "traffic": counts, **details}, indent=1))
    else:
        print_layers(layers)
        print_figures(found)
        if in_float:
            print(terminal.printable(f"Left to PyTorch: {', '.join(in_float)}"))
        print(traffic)
        if floor:
            print(
                f"Estimated floor on a typical {gpu.name} at batch {args.batch}: {floor * 1e3:.3f} ms, "
                f"or {args.batch / floor:,.0f} inputs/s. Nothing ran on a GPU."
            )
    return int(args.strict and any(figure.failed for figure in found))


def _run_compiling(args: argparse.Namespace) -> int:
    """Triton chose its interpreter when gpuq was imported, so only a new process can compile."""
    flags = [f"--{name}" for name in ("json", "quick", "strict", "traceback") if getattr(args, name)]
    command = [
        "-m",
        "gpuq",
        "inspect",
        f"--batch={args.batch}",
        f"--arch={args.arch}",
        *flags,
        *(f"--shape={'x'.join(map(str, shape))}" for shape in args.shape),
        "--",
        args.model,
    ]
    return subprocess.call([sys.executable, *command], env={**os.environ, "TRITON_INTERPRET": "0"})
