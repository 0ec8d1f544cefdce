"""Checks of the arguments that many ops share. Each error names the argument and its value."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from gpuq.core.operand import Operand, Params
from gpuq.quant import RANGES
from gpuq.ref.conv import FLOAT_BIAS
from gpuq.ref.epilogue import CURVES, Finish

BYTES = (torch.int8, torch.uint8)
INTEGERS = (*BYTES, torch.int32)
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
NUMERICS = ("onnx", "tflite", "xnnpack")
WEIGHTED_NUMERICS = (*NUMERICS, FLOAT_BIAS)
BIAS_DTYPES = (torch.int32, *FLOATS)


def quantized(name: str, value: Any, dtypes: Collection[torch.dtype] = BYTES) -> Operand:
    if not isinstance(value, Operand) or value.params is None:
        raise TypeError(f"{name} must be a QTensor, got {_kind(value)}")
    one_dtype(name, value.dtype, dtypes)
    return value


def plain(name: str, value: Any, dtypes: Collection[torch.dtype]) -> Operand:
    if not isinstance(value, Operand) or value.params is not None:
        raise TypeError(f"{name} must be a plain tensor, got {_kind(value)}")
    one_dtype(name, value.dtype, dtypes)
    return value


def vector(name: str, value: Any, length: int, dtypes: Collection[torch.dtype]) -> Operand | None:
    """An optional plain tensor of `length` values."""
    if value is not None and plain(name, value, dtypes).shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), got {value.shape}")
    return value


def result(y: Params | None, dtypes: Collection[torch.dtype] = BYTES) -> Params:
    if y is None:
        raise TypeError("qparams must be a QParams, got None")
    one_dtype("qparams", y.dtype, dtypes)
    return y


def one_dtype(name: str, dtype: torch.dtype, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {dtype}")


def channel_axis(name: str, params: Params | None, allowed: int | None) -> None:
    """Refuse per-channel parameters along any axis but `allowed`."""
    if params is not None and params.axis not in (None, allowed):
        rule = "per tensor" if allowed is None else f"per tensor or along axis {allowed}"
        raise ValueError(
            f"{name} has per-channel parameters along axis {params.axis}, whose values this op mixes: "
            f"they must be {rule}"
        )


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def numerics(value: Any) -> str:
    return one_of("numerics", value, NUMERICS)


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) < 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, got {value}")
    return int(value)


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One integer for all spatial axes, or one for each."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be one integer or {rank}, got {value!r}")
    return tuple(integer(name, v, least) for v in values) * (rank // len(values))


def dimension(name: str, value: Any, rank: int) -> int:
    if not -rank <= integer(name, value, -(2**31)) < rank:
        raise ValueError(f"{name} must be in [{-rank}, {rank - 1}], got {value}")
    return int(value) % rank


def finish(activation: Any, clamp: Any, dtype: torch.dtype, numerics: str = "onnx") -> Finish:
    slope = 0.01 if activation == "leaky_relu" else 0.0
    if isinstance(activation, (tuple, list)) and len(activation) == 2 and activation[0] == "leaky_relu":
        activation, slope = activation
        if not isinstance(slope, Real) or not math.isfinite(slope):
            raise ValueError(f"the slope in activation must be a finite number, got {slope!r}")
    if activation is not None:
        one_of("activation", activation, ("relu", "relu6", *CURVES))
    if (activation, numerics) == ("relu6", "xnnpack"):
        activation = "xnnpack_relu6"
    if clamp is not None:
        if not isinstance(clamp, (tuple, list)) or len(clamp) != 2:
            raise TypeError(f"clamp must be a pair (qmin, qmax), got {clamp!r}")
        clamp = tuple(integer("clamp", bound, -(2**31)) for bound in clamp)
        low, high = RANGES[dtype]
        if not low <= clamp[0] <= clamp[1] <= high:
            raise ValueError(f"clamp must be ordered and within [{low}, {high}] for {dtype}, got {clamp}")
    return Finish(activation, float(np.float32(slope)), clamp)


def prelu(activation: Any, slope: Any, channels: int) -> tuple[Any, Operand | None]:
    """The activation for `finish`, and the slopes. PReLU is a leaky ReLU whose slopes are an operand.

    A single slope comes back without dimensions.
    """
    if not (isinstance(activation, str) and activation == "prelu"):
        if slope is not None:
            raise ValueError(f"slope needs activation='prelu', got {activation!r}")
        return activation, None
    if slope is None:
        raise ValueError("activation='prelu' needs a slope, got None")
    if plain("slope", slope, FLOATS).shape not in ((), (1,), (channels,)):
        raise ValueError(f"slope must have shape (1,) or ({channels},), got {slope.shape}")
    return "leaky_relu", slope if slope.numel != 1 else slope.view((), ())


def broadcast(**operands: Operand) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*(operand.shape for operand in operands.values())))
    except RuntimeError:
        shapes = " and ".join(f"{name} of shape {operand.shape}" for name, operand in operands.items())
        raise ValueError(f"{shapes} do not broadcast") from None


def _kind(value: Any) -> str:
    if isinstance(value, Operand):
        return "a QTensor" if value.params else f"a plain {value.dtype} tensor"
    return type(value).__name__
