"""The cases of `gpuq measure` that show the kernels right, and are not timings."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import gpuq
from gpuq.bench.cases import Case, Setting, assert_equal, sample
from gpuq.bench.models import Workload
from gpuq.bench.results import Row
from gpuq.graph.model import Model

CHECKOUT = Path(gpuq.__file__).parent.parent
_LIMIT = 500.0


def bit_cases(setting: Setting) -> list[Case]:
    workloads = [Workload("resnet50", 32), Workload("mobilenet_v2", 32)]
    return [
        *(
            Case(f"bits/{workload} equals the CPU", partial(_equals_cpu, workload, setting))
            for workload in workloads
        ),
        Case(f"bits/{workloads[0]} repeats", partial(_repeats, workloads[0], setting)),
    ]


def suite_cases(setting: Setting, folder: Path) -> list[Case]:
    """The suite in two parts, so that a run that ends between them keeps the kernels' verdict."""
    if setting.tiny:
        target, selections = "test", {"vectors": "tests/test_vectors.py --collect-only -n0"}
    else:
        target, selections = "test-gpu", {"kernels": "tests/kernels", "others": "--ignore tests/kernels"}
    return [
        Case(
            f"tests/{name}", partial(_make, folder / f"tests-{name}.log", target, f"ARGS={arguments}"), _LIMIT
        )
        for name, arguments in selections.items()
    ]


def sanitizer_cases(setting: Setting, folder: Path) -> list[Case]:
    """The sanitizer needs a GPU. Without one, make only shows that it knows the target."""
    name, options = ("memcheck and racecheck", ()) if setting.on_gpu else ("dry run", ("--dry-run",))
    return [Case(f"sanitize/{name}", partial(_make, folder / "sanitize.log", "sanitize", *options), _LIMIT)]


def _equals_cpu(workload: Workload, setting: Setting) -> Row:
    model, inputs = workload.ready(setting)
    with gpuq.use_reference():
        expected = Model(model.graph)(*(x.cpu() for x in sample(inputs)))
    assert_equal(sample(model(*inputs)), expected)
    return Row()


def _repeats(workload: Workload, setting: Setting) -> Row:
    model, inputs = workload.ready(setting)
    first, runs = model(*inputs), 2 if setting.tiny else 1000
    # Replays run back to back, which gives a race its best chance.
    captured = gpuq.capture(model, inputs)
    assert_equal(torch.stack([captured(*inputs) for _ in range(runs)]), first.expand(runs, *first.shape))
    return Row(values={"runs": runs})


def _make(log: Path, *arguments: str) -> Row:
    if not (CHECKOUT / "Makefile").is_file() or not shutil.which("make"):
        raise FileNotFoundError("this needs make, and gpuq's checkout")
    command = ["make", "-C", str(CHECKOUT), f"PYTHON={sys.executable}", *arguments]
    with log.open("w") as file:
        status = subprocess.call(command, stdout=file, stderr=subprocess.STDOUT)
    last_lines = log.read_text(errors="replace").splitlines()[-5:]
    error = f"make {arguments[0]} ended with status {status}: see {log.name}" if status else None
    return Row(values={"last_lines": last_lines}, error=error)
