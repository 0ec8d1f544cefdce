"""Sends the sample's launches through gpuq's CUDA runner and Triton's launcher, and checks what arrives."""

import ctypes
import os
import re
import struct
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import triton

from gpuq import gpus
from gpuq.core.operand import Operand
from gpuq.runtime import cuda
from gpuq.runtime.compiler import compile_launch
from gpuq.runtime.launches import Const, Counters, Descriptor, Multiple
from tests.kernels import sample
from tests.kernels.test_compile import planned

STREAM = 0x5EED0
SLOTS = [torch.empty(64, dtype=torch.int8) for _ in range(64)]
COUNTERS = torch.zeros(1024, dtype=torch.int32)


def expected_bytes(arg):
    """The kernel parameters that one argument becomes."""
    match arg:
        case Const() | None:
            return []
        case tuple():
            return [part for item in arg for part in expected_bytes(item)]
        case Operand():
            return [struct.pack("Q", SLOTS[arg.slot].data_ptr() + arg.offset * arg.dtype.itemsize)]
        case torch.Tensor():
            return [struct.pack("Q", arg.data_ptr())]
        case Counters():
            return expected_bytes(COUNTERS)
        case Descriptor():
            return (
                expected_bytes(arg.base)
                + expected_bytes(arg.shape)
                + [struct.pack("q", n) for n in arg.strides]
            )
        case Multiple():
            return expected_bytes(arg.value)
    return [struct.pack("f" if isinstance(arg, float) else "i", arg)]


def check(step, driver, device):
    expected, seen = expected_bytes(step.args), []

    @ctypes.CFUNCTYPE(
        None, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_bool
    )
    def record(dims, stream, params, is_dependent):
        seen.append(
            (
                dims[:4],
                stream,
                is_dependent,
                [ctypes.string_at(params[i], len(part)) for i, part in enumerate(expected)],
            )
        )

    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    device.runner([step])(SLOTS)
    compiled = compile_launch(step, 90)
    waits, threads = "griddepcontrol.wait" in compiled.asm["ptx"], 32 * compiled.metadata.num_warps
    assert seen == [([*step.grid, threads], STREAM, waits, expected)], step.name
    # The compiled kernel takes just these, and two scratch pointers that Triton adds.
    entry = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.S)[1]
    sizes = [
        int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry.replace(".align 64 .b8", ".b64"))
    ]
    assert sizes == [*map(len, expected), 8, 8], step.name


def main(folder):
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in has only what a launch calls
    driver = ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)
    steps = planned(list(sample.calls("cpu", 90)), 90)
    active = triton.backends.backends["nvidia"].driver()
    active.get_current_device, active.get_device_capability = lambda: 0, lambda device: (9, 0)
    triton.runtime.driver.set_active(active)
    with (
        mock.patch("torch.cuda.device", nullcontext),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
    ):
        device = cuda.Cuda(0, gpus.typical("sm90"))
        device.current_device, device.current_stream = lambda: 0, lambda index: STREAM
        device.zeros = lambda count: COUNTERS
        device.compile(steps)
        for step in steps:
            check(step, driver, device)
    print(len(steps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
