"""Find each layer's fastest kernel configuration on this GPU, and save it for the launcher.

Run it again to carry on after an interruption. Without a GPU it shows the cost model's estimates and saves
nothing.
"""

import argparse

import torch

from gpuq import gpus
from gpuq.cli._options import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or a torchvision model's name")
    parser.add_argument("--batch", type=positive, default=32)
    parser.add_argument("--budget", type=float, default=120.0, help="seconds in all (default: 120)")
    parser.add_argument("--candidates", type=positive, default=32, help="the most to try for each layer")
    parser.add_argument("--retune", action="store_true", help="start afresh on layers that are in the table")
    parser.add_argument(
        "--arch", choices=gpus.TYPICAL, default="sm90", help="what to estimate for without a GPU"
    )


def run(args: argparse.Namespace) -> int:
    from gpuq import catalog
    from gpuq.tuning.api import tune

    model = catalog.open_model(args.model).to("cuda" if torch.cuda.is_available() else "cpu")
    inputs = catalog.example_inputs(model, args.batch)
    print(
        tune(
            model, *inputs, budget=args.budget, candidates=args.candidates, retune=args.retune, arch=args.arch
        )
    )
    return 0
