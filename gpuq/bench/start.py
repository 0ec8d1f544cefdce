"""The time to a saved model's first result, in a new process: loading, packing, compiling and one call."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import gpuq
from gpuq import catalog
from gpuq.bench.cases import Case, Setting, assert_equal, sample
from gpuq.bench.checks import CHECKOUT
from gpuq.bench.models import Workload
from gpuq.bench.results import Row
from gpuq.bench.timing import synchronize
from gpuq.graph.model import Model


def case(setting: Setting, workload: Workload) -> Case:
    return Case(f"start/{workload}", partial(_time, workload, setting), 300.0)


def _time(workload: Workload, setting: Setting) -> Row:
    """The row's own time is with a warm compile cache."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        gpuq.save(Model(workload.built(setting)[0]), path)
        command = [
            sys.executable,
            "-m",
            __name__,
            str(path),
            str(setting.device),
            str(setting.batch(workload.batch)),
        ]
        environment = {**os.environ, "TRITON_CACHE_DIR": str(Path(folder, "cache"))}

        def seconds() -> float:
            done = subprocess.run(command, env=environment, cwd=CHECKOUT, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stderr[-500:])
            return float(done.stdout.split()[-1])

        cold = seconds()
        return Row(seconds(), values={"cold_seconds": cold})


def _first_result_seconds(path: str, device: torch.device, batch: int) -> float:
    torch.zeros(1, device=device)  # CUDA's own start, like the imports, is not gpuq's
    start = time.perf_counter()
    model = gpuq.load(path).to(device)
    inputs = catalog.example_inputs(model, batch)
    result = model(*inputs)
    synchronize(device)
    seconds = time.perf_counter() - start
    with gpuq.use_reference():
        assert_equal(sample(result), model(*sample(inputs)))
    return seconds


if __name__ == "__main__":
    print(_first_result_seconds(sys.argv[1], torch.device(sys.argv[2]), int(sys.argv[3])))
