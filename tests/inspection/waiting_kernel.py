"""Prints whether inspection finds a sound loop serialized, and one that reads its sums too early."""

import json

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from gpuq.inspection.machine_code import read
from gpuq.kernels.hopper.layouts import accumulator_layout, places, swizzled
from gpuq.runtime.launches import launch


@builtin
def _in_flight(sums, _semantic=None):
    return gl.tensor(sums.handle, sums.type.tensor_type)


@gluon.jit
def multiply(y: gl.tensor, count: gl.tensor, EARLY: gl.constexpr):
    layout: gl.constexpr = accumulator_layout(64)
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    out = y + rows[:, None] * 64 + columns[None, :]
    tile = gl.allocate_shared_memory(gl.int8, [64, 64], swizzled(64))
    sums = warpgroup_mma_init(gl.load(out))
    for _ in range(count):
        sums = warpgroup_mma(tile, tile.permute((1, 0)), sums, is_async=True)
        if EARLY:
            gl.store(out, _in_flight(sums))
        warpgroup_mma_wait(1, deps=(places(),))
    gl.store(out, warpgroup_mma_wait(0, deps=(sums,)))


if __name__ == "__main__":
    y = torch.empty(1, dtype=torch.int32)
    steps = [launch(multiply, [1], y=y, count=5, EARLY=early) for early in (False, True)]
    print(json.dumps([read(step, 90).serialized for step in steps]))
