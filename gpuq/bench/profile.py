"""Nsight Compute's counters for each launch of one warm call. As a program, this is what it profiles."""

import sys
from functools import partial
from pathlib import Path

import torch

import gpuq
from gpuq import catalog
from gpuq.bench import checks, models
from gpuq.bench.cases import Case, Setting
from gpuq.bench.models import Workload
from gpuq.bench.results import Row

COUNTERS = "profile.csv"
_SECTIONS = (
    "SpeedOfLight",
    "ComputeWorkloadAnalysis",
    "MemoryWorkloadAnalysis",
    "WarpStateStats",
    "Occupancy",
)


def case(setting: Setting, workload: Workload, folder: Path) -> Case:
    return Case(f"profile/{workload}", partial(_profile, workload, setting, folder), models.LIMIT)


def _profile(workload: Workload, setting: Setting, folder: Path) -> Row:
    # By default it would lock the card's clocks, and empty L2 before each launch.
    options = ["--clock-control=none", "--cache-control=none", "--profile-from-start=off"]
    options += [f"--section={name}" for name in _SECTIONS]
    output = ["--csv", "--page=raw", f"--log-file={str(folder / COUNTERS).replace('%', '%%')}"]
    program = [
        sys.executable,
        "-m",
        __name__,
        str(workload.path(setting)),
        str(setting.batch(workload.batch)),
    ]
    return checks.passes(["ncu", *options, *output, *program], folder)


def main(path: str, batch: int) -> None:
    model = gpuq.load(path).to("cuda")
    inputs = catalog.example_inputs(model, batch)
    model(*inputs)
    with torch.cuda.profiler.profile():
        model(*inputs)
        torch.cuda.synchronize()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
