"""What a plan knows of a call's tensors: their form and place, never their values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Any

import numpy as np
import torch

from gpuq.core.torch_internals import is_fake
from gpuq.quant import QParams, QTensor

# The widest load, in bytes. Alignment beyond it changes no kernel.
VECTOR = 16
# Each operand fills this many of a call's slots: its data, its scale and its zero point.
SLOTS = 3
# Within this power of two of 1, a scale's reciprocal and the remainders of its quotients are normal floats.
_MODERATE_EXPONENT = 60


@dataclass(frozen=True)
class Operand:
    """A view of the tensor in one slot of the call. `offset` and `strides` count elements."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    alignment: int = VECTOR
    offset: int = 0
    params: Any = None  # the Params of quantized data

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides)) if self.numel else 0

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Operand":
        return replace(
            self,
            shape=tuple(shape),
            strides=tuple(strides),
            offset=self.offset + offset,
            alignment=gcd(self.alignment, offset * self.dtype.itemsize),
        )

    def narrow(self, dim: int, start: int, length: int) -> "Operand":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self.view(shape, self.strides, start * self.strides[dim])

    def along(self, axis: int, rank: int) -> "Operand":
        """This vector, shaped to broadcast along `axis` of `rank` dimensions."""
        return self.view((*self.shape, *[1] * (rank - 1 - axis)), (*self.strides, *[0] * (rank - 1 - axis)))

    def within(self, slots: Sequence[Any] | Mapping[int, Any]) -> torch.Tensor:
        """The tensor that this stands for. Its slot may hold another type, as an arena of bytes does."""
        base = slots[self.slot]
        start = base.storage_offset() * base.itemsize // self.dtype.itemsize + self.offset
        view = torch.empty(0, dtype=self.dtype, device=base.device)
        return view.set_(base.untyped_storage(), start, self.shape, self.strides)

    def stand_in(self) -> torch.Tensor:
        """A meta tensor of this form and alignment."""
        start = self.alignment % VECTOR // self.dtype.itemsize
        memory = torch.empty(start + self.span, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, start)


@dataclass(frozen=True)
class Weight(Operand):
    """A packed weight. `builder.packed(weight)` has its values."""

    bias: Operand | None = None  # the one that was packed with it
    centered_fits_int8: bool = True  # if so, kernels need no term for its zero point


@dataclass(frozen=True)
class Params:
    """A QParams in a plan. Each parameter is a number, or an operand with no or one dimension."""

    scale: float | Operand
    zero_point: int | Operand
    dtype: torch.dtype
    axis: int | None  # not negative, and None unless a parameter holds several values
    constants: Hashable | None  # identifies the values, when no call can change them

    def values(self) -> tuple[np.ndarray, np.ndarray]:
        """The constant scales and zero points, each one or one per channel."""
        scale, zero_point = self.constants[:2]  # type: ignore[index]
        zero_points = (
            np.array([zero_point]) if isinstance(zero_point, int) else np.frombuffer(zero_point, np.int32)
        )
        return np.frombuffer(scale, np.float32), zero_points

    @property
    def is_moderate(self) -> bool:
        """Whether the scales are constants that a kernel can divide by through their reciprocals."""
        return bool(self.constants) and bool((np.abs(np.log2(self.values()[0])) < _MODERATE_EXPONENT).all())


def describe(value: Any, index: int) -> Operand | None:
    """The operand for a call's argument number `index`. Anything but a tensor passes, to be refused."""
    if isinstance(value, QTensor):
        return replace(
            _plain(value.data, index), params=describe_params(value.qparams, index, value.data.dim())
        )
    return _plain(value, index) if isinstance(value, torch.Tensor) else value


def describe_params(qparams: QParams, index: int, rank: int) -> Params:
    scale, zero_point = qparams.scale, qparams.zero_point
    return Params(
        _parameter(float(np.float32(scale)) if isinstance(scale, float) else scale, index * SLOTS + 1),
        _parameter(zero_point, index * SLOTS + 2),
        qparams.dtype,
        qparams.axis % max(rank, 1) if qparams.axis is not None and qparams.channels != 1 else None,
        qparams.key if qparams.is_constant else None,
    )


def misalignment(tensor: torch.Tensor) -> int:
    """Its address modulo `VECTOR`. A meta tensor's storage counts as aligned."""
    return (int(tensor.storage_offset()) * tensor.itemsize if tensor.is_meta else tensor.data_ptr()) % VECTOR


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    strides = [0] * len(shape)
    step: Any = 1  # a symbol, under a tracer
    for dim in reversed(order):
        strides[dim] = step
        step = step * torch.sym_max(shape[dim], 1)
    return tuple(strides)


def _plain(tensor: torch.Tensor, index: int) -> Operand:
    # Traced tensors have no address, and only their shapes are asked for.
    alignment = VECTOR if is_fake(tensor) else gcd(misalignment(tensor), VECTOR)
    return Operand(index * SLOTS, tuple(tensor.shape), tensor.stride(), tensor.dtype, alignment)


def _parameter(value: Any, slot: int) -> Any:
    if isinstance(value, tuple):
        return Operand(slot, (len(value),), (1,), torch.float32 if slot % SLOTS == 1 else torch.int32)
    if isinstance(value, torch.Tensor):
        shape = () if value.numel() == 1 else (value.numel(),)
        return Operand(slot, shape, (1,) * len(shape), value.dtype, value.dtype.itemsize)
    return value
