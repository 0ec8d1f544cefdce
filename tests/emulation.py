"""Runs gpuq's compiled kernels on CPU tensors, in ptxrun, an emulator of PTX.

All but the CUDA runtime is the real thing: the planner, the compiler, and the binding of arguments.
"""

from contextlib import ExitStack, nullcontext
from copy import copy
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import ptxrun
import ptxrun.counters
import torch
import triton
from ptxrun.launcher import Launcher

from gpuq import gpus, kernels, launch
from gpuq.core.operand import Operand
from gpuq.runtime import cuda
from gpuq.runtime.verdicts import Verdicts


def activate(arch="sm90", processors=None, check=False):
    """Until the returned context manager ends, CPU tensors run on an emulated card of `arch`.

    `processors` plans for a smaller card, so that small tensors give persistent blocks several tiles each.
    `check` turns on the check at first use. Its verdicts last for this block, and are never stored.
    """
    if kernels.INTERPRETED:
        raise RuntimeError("gpuq was imported with TRITON_INTERPRET set, so its kernels cannot be compiled")
    gpu = gpus.typical(arch)
    if processors is not None:
        share = processors / gpu.processors
        gpu = replace(
            gpu, processors=processors, int8_rate=gpu.int8_rate * share, bandwidth=gpu.bandwidth * share
        )

    undo = ExitStack()
    if triton.runtime.driver._active is not None:  # else Triton would look for a GPU when it unloads a kernel
        undo.callback(triton.runtime.driver.set_active, triton.runtime.driver._active)
    ptxrun.activate(arch)
    triton.runtime.driver.active.launcher_cls = _FlatLauncher
    undo.enter_context(mock.patch.object(launch, "cpu_backend", Emulator(gpu, check)))
    return undo


class Emulator(cuda.Cuda):
    current_device = staticmethod(lambda: 0)
    current_stream = staticmethod(lambda index: 0)

    def __init__(self, gpu, check):
        super().__init__(0, gpu)
        self._loaded = _loaded_kernels(gpu.arch)
        self.verdicts = Verdicts(self.describe("ptxrun"), self.folder_of, stored=False) if check else None

    def selected(self):
        return nullcontext()

    def runs_now(self):
        return True

    def zeros(self, count):
        return torch.zeros(count, dtype=torch.int32, device="cpu")

    def record_event(self):
        return None

    def synchronize(self):
        pass

    def runner(self, launches, ready=()):
        runners = [cuda.Runner(self, [step], ready) for step in launches]

        def run(slots):
            for step, runner in zip(launches, runners):
                # Each operand by itself: within a whole arena, no access would be out of bounds.
                extents = [p.within(slots) if isinstance(p, Operand) else p for p in step.pointers]
                counters = self.counters(0, step.counters or 1)
                with ptxrun.registered(*extents, counters[: step.counters]):
                    runner(slots)
                if ptxrun.counters.active.get() is not None:  # a profile may run only some of the blocks
                    counters.zero_()
                assert not counters.any(), f"{step.name} left a counter above zero"

        return run


@cache
def _loaded_kernels(arch):
    """Parsing PTX takes time, so all blocks share it."""
    return {}


class _FlatLauncher(Launcher):
    """gpuq passes tensor maps that are encoded already, which ptxrun's launcher does not expect."""

    def __call__(self, x, y, z, stream, kernel, *rest):
        if "nvTmaDesc" not in self.types:
            return super().__call__(x, y, z, stream, kernel, *rest)
        head, args = rest[: -len(self.types)], rest[-len(self.types) :]
        maps = {index: arg for index, arg in enumerate(args) if self.types[index] == "nvTmaDesc"}

        def launch_with_maps(grid, threads, shared_bytes, parameters, tensors):
            parameters = [maps.get(index, parameter) for index, parameter in enumerate(parameters)]
            kernel.launch(grid, threads, shared_bytes, parameters, tensors)

        plain = copy(self)
        plain.types = tuple("i64" if index in maps else kind for index, kind in enumerate(self.types))
        proxy = SimpleNamespace(launch=launch_with_maps, fault=kernel.fault)
        return plain(x, y, z, stream, proxy, *head, *(0 if i in maps else arg for i, arg in enumerate(args)))
