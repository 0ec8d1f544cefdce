"""NumPy and CuPy arrays as tensors, and back, without a copy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def is_cupy(value: Any) -> bool:
    # Whoever holds a CuPy array has imported CuPy, which gpuq would take a second to do for nothing.
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) or is_cupy(value)


def torch_dtype(dtype: Any) -> Any:
    """Torch's name for a NumPy dtype. Anything else passes."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return getattr(torch, np.dtype(dtype).name, dtype)
    return dtype


def can_view(array: Any) -> bool:
    """Torch has no negative strides, no other byte order and no misaligned elements."""
    whole_steps = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    return whole_steps and array.dtype.isnative and (is_cupy(array) or array.flags.aligned)


def to_tensor(array: Any) -> torch.Tensor:
    """A view of the array where torch can have one, and otherwise a copy."""
    if array.dtype.kind not in "iuf" or array.dtype.itemsize > 8:
        raise TypeError(f"an array must hold integers or floats of up to 64 bits, got dtype {array.dtype}")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: pass array.filled(value)")
    if isinstance(array, np.generic):
        array = np.array(array)
    if not can_view(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_dlpack(array)


def to_array(tensor: torch.Tensor, like: Any) -> Any:
    """A view of the tensor, as the kind of array that `like` is."""
    if tensor.dtype == torch.bfloat16:
        raise TypeError("dtype must be one that NumPy has when the input is an array, got torch.bfloat16")
    return (sys.modules["cupy"] if is_cupy(like) else np).from_dlpack(tensor)


@contextmanager
def on_stream_of(array: Any) -> Iterator[None]:
    """Torch's work goes to CuPy's current stream, which orders it and the reuse of its memory."""
    with torch.cuda.device(array.device.id):
        ours, pointer = torch.cuda.current_stream(), sys.modules["cupy"].cuda.get_current_stream().ptr
        theirs = torch.cuda.ExternalStream(pointer) if pointer else torch.cuda.default_stream()
        with torch.cuda.stream(theirs):
            # Operands may be tensors too. A capture cannot wait for work outside it.
            joined = pointer != ours.cuda_stream and not torch.cuda.is_current_stream_capturing()
            if joined:
                theirs.wait_stream(ours)
            yield
        if joined:
            ours.wait_stream(theirs)
