"""Quantization parameters, and tensors that carry them."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

RANGES = {torch.int8: (-128, 127), torch.uint8: (0, 255), torch.int32: (-(2**31), 2**31 - 1)}
# The numbers that round to a positive, finite float32.
_SCALES = (2.0**-150, 2.0**128 - 2.0**103)


@dataclass(frozen=True, eq=False)
class QParams:
    """`real = (data - zero_point) * scale`, with the scale taken as float32.

    Numbers and sequences of numbers are constants, which plans fold once. A tensor is read on every call,
    and if it is on the GPU, only there. With `axis`, either parameter may hold one value per channel.
    """

    scale: Any
    zero_point: Any = 0
    dtype: torch.dtype = torch.int8
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.dtype not in RANGES:
            raise TypeError(f"dtype must be torch.int8, torch.uint8 or torch.int32, got {self.dtype!r}")
        if self.axis is not None and not isinstance(self.axis, int):
            raise TypeError(f"axis must be an integer or None, got {self.axis!r}")
        object.__setattr__(self, "scale", self._checked_form("scale", self.scale))
        object.__setattr__(self, "zero_point", self._checked_form("zero_point", self.zero_point))
        counts = (_count(self.scale), _count(self.zero_point))
        if self.axis is None and counts != (1, 1):
            name, count = ("scale", counts[0]) if counts[0] != 1 else ("zero_point", counts[1])
            raise ValueError(f"{name} holds {count} values, so axis must name their dimension, got None")
        if 1 not in counts and counts[0] != counts[1]:
            raise ValueError(f"scale holds {counts[0]} values but zero_point holds {counts[1]}")
        if not torch.compiler.is_compiling():
            self.check_values()

    def _checked_form(self, name: str, value: Any) -> Any:
        floating = name == "scale"
        if isinstance(value, torch.Tensor):
            if not (value.is_floating_point() if floating else value.dtype in (torch.int32, self.dtype)):
                wanted = "floating" if floating else f"torch.int32 or {self.dtype}"
                raise TypeError(f"a {name} tensor must be {wanted}, got {value.dtype}")
            if value.dim() > 1 and value.numel() not in value.shape:
                raise ValueError(f"{name} must be one value or a vector, got shape {tuple(value.shape)}")
            return value
        if isinstance(value, (np.ndarray, np.generic)):
            value = value.tolist()
        numbers = value if isinstance(value, (list, tuple)) else (value,)
        kinds = (float, int, Real) if floating else (int, Integral)
        for number in numbers:
            if isinstance(number, bool) or not isinstance(number, kinds):
                wanted = "a number" if floating else "an integer"
                raise TypeError(f"{name} must be {wanted}, a sequence of them or a tensor, got {number!r}")
        numbers = tuple([float(number) if floating else int(number) for number in numbers])
        return numbers[0] if len(numbers) == 1 else numbers

    def check_values(self) -> None:
        """Check every value that the host can see without waiting for a GPU."""
        for scale in _host_values(self.scale):
            if not _SCALES[0] < scale < _SCALES[1]:
                raise ValueError(f"scale must be positive and finite in float32, got {scale}")
        low, high = RANGES[self.dtype]
        for zero_point in _host_values(self.zero_point):
            if not low <= zero_point <= high:
                raise ValueError(f"zero_point must be in [{low}, {high}] for {self.dtype}, got {zero_point}")

    def check_shape(self, shape: tuple[int, ...], name: str = "qparams") -> None:
        if self.axis is None:
            return
        if not -len(shape) <= self.axis < len(shape):
            raise ValueError(f"{name}.axis is {self.axis}, out of range for shape {tuple(shape)}")
        if self.channels not in (1, shape[self.axis]):
            raise ValueError(
                f"{name} has a scale or zero_point for {self.channels} channels, "
                f"but axis {self.axis} of shape {tuple(shape)} has {shape[self.axis]}"
            )

    @property
    def channels(self) -> int:
        """How many values the parameters hold: 1 when they are per tensor."""
        return _count(self.zero_point) if _count(self.scale) == 1 else _count(self.scale)

    @property
    def is_constant(self) -> bool:
        return not (isinstance(self.scale, torch.Tensor) or isinstance(self.zero_point, torch.Tensor))

    def snapshot(self) -> "QParams":
        """The present values as constants. This waits for tensors on a GPU."""
        if self.is_constant:
            return self
        values = (v.flatten().tolist() if isinstance(v, torch.Tensor) else v for v in self._values)
        return QParams(next(values), next(values), self.dtype, self.axis)

    @cached_property
    def key(self) -> Hashable:
        """All that a plan may depend on: the values of constants, and only the form of tensors."""
        return (_key(self.scale), _key(self.zero_point), self.dtype, self.axis)

    def tensors(self, device: torch.device) -> tuple[torch.Tensor | None, ...]:
        """The scale and zero point as kernels read them: dense tensors, or None for a single number."""
        if device not in self._on_device:
            tensors = tuple(_on_device(value, device) for value in self._values)
            if not self.is_constant:
                return tensors
            self._on_device[device] = tensors
        return self._on_device[device]

    @cached_property
    def _on_device(self) -> dict[torch.device, tuple[torch.Tensor | None, ...]]:
        return {}

    @property
    def _values(self) -> tuple[Any, Any]:
        return self.scale, self.zero_point

    def __eq__(self, other: object) -> bool:
        """Constants are equal by value and tensors by identity, since their values may change."""
        if not isinstance(other, QParams) or self.key != other.key:
            return False
        return all(a is b for a, b in zip(self._values, other._values) if isinstance(a, torch.Tensor))

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return QParams, (self.scale, self.zero_point, self.dtype, self.axis)

    def __repr__(self) -> str:
        scale, zero_point = (f"<{len(v)} values>" if isinstance(v, tuple) else v for v in self._values)
        axis = "" if self.axis is None else f", axis={self.axis}"
        return f"QParams(scale={scale}, zero_point={zero_point}, dtype={self.dtype}{axis})"


@dataclass(frozen=True, eq=False)
class QTensor:
    """Plain int8, uint8 or int32 `data`, and the parameters that give it real values."""

    data: torch.Tensor
    qparams: QParams

    def __post_init__(self) -> None:
        if not isinstance(self.data, torch.Tensor):
            raise TypeError(f"data must be a tensor, got {type(self.data).__name__}")
        if not isinstance(self.qparams, QParams):
            raise TypeError(f"qparams must be a QParams, got {self.qparams!r}")
        if self.data.dtype != self.qparams.dtype:
            raise TypeError(f"data has dtype {self.data.dtype}, but qparams.dtype is {self.qparams.dtype}")
        self.qparams.check_shape(self.data.shape)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str) -> "QTensor":
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), self)


def unchecked(data: torch.Tensor, qparams: QParams) -> QTensor:
    """A QTensor of parts that are known to fit, without the cost of checking them again."""
    result = object.__new__(QTensor)
    object.__setattr__(result, "data", data)
    object.__setattr__(result, "qparams", qparams)
    return result


def _count(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel()
    return len(value) if isinstance(value, tuple) else 1


def _host_values(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.flatten().tolist() if value.is_cpu else ()
    return value if isinstance(value, tuple) else (value,)


def _key(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.numel(), value.dtype, value.device
    # Bytes remember their hash, which a long tuple would compute on every call.
    return np.array(value, np.float64).tobytes() if isinstance(value, tuple) else value


def _on_device(value: Any, device: torch.device) -> torch.Tensor | None:
    if isinstance(value, tuple):
        dtype = torch.float32 if value and isinstance(value[0], float) else torch.int32
        return torch.tensor(value, dtype=dtype, device=device)
    return value.detach().to(device).contiguous() if isinstance(value, torch.Tensor) else None


def _flatten(x: QTensor) -> tuple[list[Any], Any]:
    """Tensors are leaves; constant parameters belong to the structure."""
    q = x.qparams
    constants = [None if isinstance(value, torch.Tensor) else value for value in (q.scale, q.zero_point)]
    tensors = [value for value in (q.scale, q.zero_point) if isinstance(value, torch.Tensor)]
    return [x.data, *tensors], (*constants, q.dtype, q.axis)


def _unflatten(leaves: Any, context: Any) -> QTensor:
    # Tracers put stand-ins of any type in the leaves, so nothing is checked.
    data, *tensors = leaves
    qparams = object.__new__(QParams)
    for name, value in zip(("scale", "zero_point", "dtype", "axis"), context):
        object.__setattr__(qparams, name, tensors.pop(0) if value is None and name != "axis" else value)
    return unchecked(data, qparams)


def _flatten_with_keys(x: QTensor) -> tuple[list[Any], Any]:
    leaves, context = _flatten(x)
    return [(pytree.SequenceKey(index), leaf) for index, leaf in enumerate(leaves)], context


pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="gpuq.QTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
