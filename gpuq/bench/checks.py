"""The cases of `gpuq measure` that show the kernels right, and are not timings."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

import gpuq
from gpuq.bench.cases import Case, Setting, WrongResult, assert_equal, checkpoint, skipping
from gpuq.bench.models import Workload
from gpuq.bench.results import Row
from gpuq.graph.model import Model

CHECKOUT = Path(gpuq.__file__).parent.parent
LOG, OUTCOMES = "log.txt", "tests.jsonl"
# Under half of a run's default budget, so that tests cannot keep the first timings out of it.
_LIMIT = 240.0
_SAMPLE = [sys.executable, "-m", "tests.kernels.sample"]
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_NO_TESTS_LEFT = 5  # pytest's exit status


def bit_cases(setting: Setting, workloads: list[Workload]) -> list[Case]:
    return [
        *(Case(f"bits/{w} equals the CPU", partial(_equals_cpu, w, setting)) for w in workloads),
        Case(f"bits/{workloads[0]} repeats", partial(_repeats, workloads[0], setting)),
    ]


def sample_case(folder: Path) -> Case:
    return Case("tests/sample", partial(passes, _SAMPLE, folder), _LIMIT, prepare=_compile_sample)


def suite_case(setting: Setting, folder: Path, name: str, selection: str) -> Case:
    """The tests under the path `selection` that have not passed in an earlier case or run."""
    return Case(f"tests/{name}", partial(_test, selection, folder, setting), _LIMIT)


def sanitizer_cases(folder: Path) -> list[Case]:
    return [
        Case(f"sanitize/{tool}", partial(run, folder), _LIMIT, prepare=_compile_sample)
        for tool, run in (("memcheck", partial(_sanitize, "memcheck")), ("racecheck", _racecheck))
    ]


def _equals_cpu(workload: Workload, setting: Setting) -> Row:
    """The batch repeats three images, so that a short run of the reference checks all of every layer."""
    model, (x,) = workload.ready(setting)
    images, order = x[:3], torch.arange(len(x), device=x.device) % 3
    with gpuq.use_reference():
        expected = [(name, y.clone()) for name, y in _layers(Model(model.graph), images.cpu())]
    logits = model(images[order])  # first, since a shape's first call compiles on all cores
    for (name, got), (_, wanted) in zip(_layers(model, images[order]), expected, strict=True):
        if wrong := int((got != wanted.to(x.device)[order]).count_nonzero()):
            raise WrongResult(f"{name} is the first layer that differs, in {wrong} of {got.numel()} values")
    assert_equal(logits, expected[-1][1][order.cpu()])
    return Row(values={"compared_layers": len(expected)})


def _layers(model: Model, x: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    # Both a tensor and a QTensor have `data`. Other steps give sizes.
    return ((node.name, y.data) for node, y in model.walk(x) if hasattr(y, "data"))


def _repeats(workload: Workload, setting: Setting) -> Row:
    model, inputs = workload.ready(setting)
    first, runs = model(*inputs), 2 if setting.tiny else 1000
    # Replays run back to back, which gives a race its best chance.
    captured = gpuq.capture(model, inputs)
    if wrong := int(sum((captured(*inputs) != first).any() for _ in range(runs))):
        raise WrongResult(f"{wrong} of {runs} runs differ from the first")
    return Row(values={"runs": runs})


def _compile_sample() -> None:
    subprocess.run(_SAMPLE, cwd=CHECKOUT, capture_output=True)


def _sanitize(tool: str, folder: Path) -> Row:
    # Libraries probe the driver with calls that may fail, which is no fault of a kernel.
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    # Without PyTorch's cache, every tensor is an allocation of its own, whose bounds the sanitizer knows.
    return passes([*command, *_SAMPLE], folder, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def _racecheck(folder: Path) -> Row:
    """It never fails: before 2026.1, compute-sanitizer reports false races on Hopper."""
    row = Row()
    with skipping(row, "racecheck"):
        row.advice = _sanitize("racecheck", folder).error
    return row


def passes(command: list[str], folder: Path, **environment: str) -> Row:
    if status := _start(command, folder, environment).wait():
        last_line = (folder / LOG).read_text(errors="replace").strip().splitlines()[-1]
        return Row(error=f"status {status}, see {LOG}: {last_line[:300]}")
    return Row()


def _start(command: list[str], folder: Path, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    if not (CHECKOUT / "tests" / "kernels").is_dir():
        raise FileNotFoundError("the tests are in gpuq's checkout: run `python -m gpuq measure` there")
    with (folder / LOG).open("a") as log:
        print("\n$", *command, file=log, flush=True)
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", **environment}
        return subprocess.Popen(
            command, cwd=CHECKOUT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def _test(selection: str, folder: Path, setting: Setting) -> Row:
    options = ["-q", "--tb=line", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    options += ["-p", "tests.bench.resume", f"--outcomes={folder / OUTCOMES}", *["--gpu"] * setting.on_gpu]
    if setting.on_gpu and find_spec("xdist"):
        options += ["--numprocesses=logical", "--maxprocesses=16", "--dist=worksteal"]
    pytest = _start([sys.executable, "-m", "pytest", *options, selection], folder, _ONE_THREAD)
    while pytest.poll() is None:
        checkpoint(_outcomes(selection, folder), "the remaining tests")
        with suppress(subprocess.TimeoutExpired):
            pytest.wait(5)
    row = _outcomes(selection, folder)
    if pytest.returncode in (0, _NO_TESTS_LEFT):
        return Row(values=row.values)  # a failure in the file may be of a test that has since been renamed
    return Row(values=row.values, error=row.error or f"status {pytest.returncode}, see {LOG}")


def _outcomes(selection: str, folder: Path) -> Row:
    path = folder / OUTCOMES
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # the last may be half written
    latest = {e["test"]: e["outcome"] for e in map(json.loads, lines) if e["test"].startswith(selection)}
    failed = [test for test, outcome in latest.items() if outcome == "failed"]
    error = f"{len(failed)} failed, see {OUTCOMES}: {', '.join(failed)}"[:600] if failed else None
    return Row(values=dict(Counter(latest.values())), error=error)
