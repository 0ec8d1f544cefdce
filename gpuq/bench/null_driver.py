"""Sends CPU tensors down the GPU's path, through Triton's real launcher, to a driver that does nothing."""

import ctypes
import os
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

from gpuq import gpus, launch
from gpuq.runtime import cuda

# What Triton calls to load and launch a kernel. Each function reports success.
_SOURCE = """
long launches;
int cuLaunchKernelEx() { launches++; return 0; }
int cuCtxGetCurrent(void **context) { *context = context; return 0; }
int cuModuleLoadData(void **module) { *module = module; return 0; }
int cuModuleGetFunction(void **function) { *function = function; return 0; }
int cuFuncGetAttribute(int *threads) { *threads = 1024; return 0; }
int cuDeviceGetAttribute(int *shared_memory) { *shared_memory = 227 * 1024; return 0; }
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
""" + "".join(
    f"int cu{name}() {{ return 0; }}\n"
    for name in (
        "DeviceGet",
        "FuncSetAttribute",
        "FuncSetCacheConfig",
        "ModuleUnload",
        "TensorMapEncodeTiled",
    )
)


class NullDevice(cuda.Cuda):
    """A typical H100. Its results are uninitialized memory, so there is no check at first use."""

    verdicts = None
    current_device = current_stream = staticmethod(int)  # type: ignore[assignment]

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(0, gpus.typical("sm90"))
        self.launches = ctypes.c_long.in_dll(library, "launches")

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def runs_now(self) -> bool:
        return True

    def zeros(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32)

    def record_event(self) -> None:
        return None


def in_use(folder: Path) -> AbstractContextManager[NullDevice]:
    """The driver is built in `folder`. It takes the place of NVIDIA's for the rest of the process."""
    return mock.patch.object(launch, "cpu_backend", _device(folder))


@cache
def _device(folder: Path) -> NullDevice:
    path = folder / "libcuda.so.1"
    command = ["gcc", "-xc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", str(path), "-"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    triton.knobs.nvidia.libcuda_path = str(folder)
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton's modules also name functions that they never call here
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    driver = triton.backends.backends["nvidia"].driver()
    driver.get_current_device, driver.get_device_capability = int, lambda index: (9, 0)
    triton.runtime.driver.set_active(driver)
    return NullDevice(library)
