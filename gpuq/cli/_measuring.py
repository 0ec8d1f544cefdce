"""The options that `bench` and `measure` share."""

import argparse

from gpuq.cli._options import positive


def add_shared_arguments(parser: argparse.ArgumentParser, budget: int) -> None:
    parser.add_argument(
        "--budget", type=positive, default=budget, metavar="SECONDS", help=f"stop after this long ({budget})"
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PREFIX",
        help="run the cases whose name starts so, such as 'layers' or 'ops/add'; may be repeated",
    )
    parser.add_argument("--tiny", action="store_true", help="the same code on tiny shapes, to test it")
