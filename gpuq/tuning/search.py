"""Compiles, checks and times one layer's candidates."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch

from gpuq import launch
from gpuq.bench import timing
from gpuq.kernels import INTERPRETED
from gpuq.plans.config import Config
from gpuq.plans.conv import tiles
from gpuq.runners.compiler import compile_launch
from gpuq.tuning.results import Trial
from gpuq.tuning.workload import Workload, allocate

_GUARD = 0xA5
_TIMING_SECONDS = 0.01


class Search:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.operands = workload.operands()
        with launch.use_reference():
            self.expected = workload.run(None, *self.operands)
        self.trials: list[Trial] = []

    @property
    def best(self) -> Trial | None:
        return min((t for t in self.trials if t.seconds), key=lambda t: t.seconds or 0, default=None)

    def run(self, configs: list[Config], deadline: float, least: int) -> Iterator[Trial]:
        """Try `configs` in order, a core's worth at a time, and then the best one's PTX twin.

        The first `least` are tried however late it is, so that every run makes progress.
        """
        cores = len(os.sched_getaffinity(0))
        for first in range(0, len(configs), cores):
            if first >= least and time.monotonic() > deadline:
                break
            yield from self._try_all(configs[first : first + cores])
        if self.best and not self.best.config.ptx:
            yield from self._try_all(
                tiles.with_ptx(self.workload.layers[0], self.best.config, self.workload.gpu)
            )

    def _try_all(self, configs: list[Config]) -> Iterator[Trial]:
        if not INTERPRETED:
            with ThreadPoolExecutor() as pool:
                pool.map(self._compile, configs)
        for config in configs:
            estimate = self.workload.estimate(config)
            try:
                self._check(config)
                run = partial(self.workload.run, config)
                trial = Trial(config, estimate, timing.seconds(run, self.operands, budget=_TIMING_SECONDS))
            except Exception as error:  # Triton's compiler, its launcher and CUDA each have their own types
                trial = Trial(
                    config, estimate, failure=f"{type(error).__name__}: {str(error).strip()[-300:]}"
                )
            self.trials.append(trial)
            yield trial

    def _compile(self, config: Config) -> None:
        with suppress(Exception):  # the check meets the same error, and reports it
            for step in self.workload.launches(config, self.operands):
                compile_launch(step, self.workload.gpu.capability, self.workload.plan.device.index)

    def _check(self, config: Config) -> None:
        """Every output starts out wrong, so a write that is skipped cannot pass."""
        buffer, out = allocate(self.workload.plan.result, self.workload.plan.device)
        buffer.fill_(_GUARD)
        out.copy_(~self.expected)
        self.workload.run(config, *self.operands, out=out)
        if wrong := int((out != self.expected).sum()):
            raise AssertionError(f"{wrong} of {out.numel()} outputs differ from the reference")
        out.copy_(_guard_value(out))
        if (buffer != _GUARD).any():
            raise AssertionError("it wrote outside its output")


def _guard_value(like: torch.Tensor) -> torch.Tensor:
    return torch.full((like.itemsize,), _GUARD, dtype=torch.uint8, device=like.device).view(like.dtype)
