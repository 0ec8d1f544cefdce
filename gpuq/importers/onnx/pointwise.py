"""Activations, and arithmetic on broadcast operands."""

import math
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import torch

from gpuq.core.checks import BYTES
from gpuq.importers.onnx.builder import OnnxBuilder
from gpuq.importers.onnx.file import CONTRIB, dtype_of
from gpuq.importers.onnx.registry import RULES, rule
from gpuq.quant import QParams

_ACTIVATIONS = {"Relu": "relu", "Sigmoid": "sigmoid", "HardSwish": "hardswish"}
_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Mish Neg Reciprocal Round Sign Sin Softplus Sqrt Tanh"
_ATEN = {name: f"{name.lower()}.default" for name in _SAME_NAME.split()} | {
    "And": "logical_and.default",
    "Equal": "eq.Tensor",
    "Greater": "gt.Tensor",
    "GreaterOrEqual": "ge.Tensor",
    "Less": "lt.Tensor",
    "LessOrEqual": "le.Tensor",
    "Not": "logical_not.default",
    "Or": "logical_or.default",
    "Where": "where.self",
}


def as_qtensor(b: OnnxBuilder, x: str) -> str:
    """In a QOperator file, ops such as MaxPool take bare 8-bit integers. gpuq's kernels take a QTensor."""
    if b.dtype(x) not in BYTES or (b.qparams(x) and b.qparams(x).channels == 1):
        return x
    return b.with_qparams(x, QParams(1.0, 0, b.dtype(x)))


def scaled(b: OnnxBuilder, x: str, factor: float) -> str:
    return x if factor == 1 else b.add("mul", x, _like(b, x, factor))


def _like(b: OnnxBuilder, x: str, number: float) -> str:
    return b.constant(torch.tensor(number, dtype=b.dtype(x)))


def _activation(activation: Any, b: OnnxBuilder, x: str, /) -> str:
    return b.add("affine", b.plain(x), activation=activation)


@rule(*_ATEN)
def aten(b: OnnxBuilder, /, *inputs: str) -> str:
    return b.aten(_ATEN[b.source_op], *inputs)


@rule("Max", "Min")
def extreme(b: OnnxBuilder, /, *inputs: str) -> str:
    return reduce(partial(b.aten, "maximum.default" if b.source_op == "Max" else "minimum.default"), inputs)


def _arithmetic(op: str, b: OnnxBuilder, /, *inputs: str) -> str:
    def combine(x: str, y: str) -> str:
        # The order of the runtime's axes only matters to an operand that is broadcast.
        ordered = op == "add" and b.shape(x) != b.shape(y) and not b.channels_last.isdisjoint((x, y))
        return b.add(op, b.plain(x), b.plain(y), **({"channels_last_order": True} if ordered else {}))

    return reduce(combine, inputs)


RULES.update({op: partial(_activation, name) for op, name in _ACTIVATIONS.items()})
RULES.update({op: partial(_arithmetic, op.lower()) for op in ("Add", "Sub", "Mul")})
RULES["Sum"] = RULES["Add"]


@rule("Div")
def div(b: OnnxBuilder, x: str, y: str, /) -> str:
    if b.dtype(x).is_floating_point:
        return b.aten("div.Tensor", x, y)
    return b.aten("div.Tensor_mode", x, y, rounding_mode="trunc")


@rule("Mod")
def mod(b: OnnxBuilder, x: str, y: str, /, *, fmod: int = 0) -> str:
    return b.aten("fmod.Tensor" if fmod else "remainder.Tensor", x, y)


@rule("Pow")
def power(b: OnnxBuilder, x: str, exponent: str, /) -> str:
    return _converted(b, b.aten("pow.Tensor_Tensor", x, exponent), b.dtype(x))


@rule("LeakyRelu")
def leaky_relu(b: OnnxBuilder, x: str, /, *, alpha: float = 0.01) -> str:
    return _activation(("leaky_relu", alpha), b, x)


@rule("PRelu")
def prelu(b: OnnxBuilder, x: str, slope: str, /) -> str:
    if b.follows_channels(x, slope):
        return b.prelu(x, slope)
    return b.aten("_prelu_kernel.default", x, slope)


@rule("HardSigmoid")
def hard_sigmoid(b: OnnxBuilder, x: str, /, *, alpha: float = 0.2, beta: float = 0.5) -> str:
    if (np.float32(alpha), beta) == (np.float32(1 / 6), 0.5):
        return _activation("hardsigmoid", b, x)
    return b.aten("clamp.default", b.add("add", scaled(b, x, alpha), _like(b, x, beta)), args=(0.0, 1.0))


@rule("Elu")
def elu(b: OnnxBuilder, x: str, /, *, alpha: float = 1.0) -> str:
    return b.aten("elu.default", x, args=(alpha,))


@rule("Selu")
def selu(
    b: OnnxBuilder, x: str, /, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> str:
    return b.aten("elu.default", x, args=(alpha, gamma))


@rule("Gelu", f"{CONTRIB}.Gelu")
def gelu(b: OnnxBuilder, x: str, /, *, approximate: Literal["none", "tanh"] = "none") -> str:
    return b.aten("gelu.default", x, approximate=approximate)


@rule("Swish")
def swish(b: OnnxBuilder, x: str, /, *, alpha: Literal[1] = 1) -> str:
    return _activation("silu", b, x)


@rule("Clip")
def clip(
    b: OnnxBuilder,
    x: str,
    lowest: str | None = None,
    highest: str | None = None,
    /,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> str:
    """The bounds are attributes in opset 10, and inputs after it."""
    if not b.constant_names.issuperset(filter(None, (lowest, highest))):
        x = b.aten("maximum.default", x, lowest) if lowest else x
        return b.aten("minimum.default", x, highest) if highest else x
    bounds = (b.numbers(lowest)[0] if lowest else min, b.numbers(highest)[0] if highest else max)
    low, high = (None if bound == far else bound for bound, far in zip(bounds, (-math.inf, math.inf)))
    if low is None and high is None:
        return x
    if b.dtype(x).is_floating_point and low == 0 and high in (None, 6):
        return _activation("relu6" if high else "relu", b, x)
    return b.aten("clamp.default", x, args=(low, high))


def _converted(b: OnnxBuilder, x: str, dtype: torch.dtype) -> str:
    return x if b.dtype(x) == dtype else b.aten("_to_copy.default", x, dtype=dtype)


@rule("Cast")
def cast(b: OnnxBuilder, x: str, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> str:
    return _converted(b, x, dtype_of(to))


@rule("CastLike")
def cast_like(b: OnnxBuilder, x: str, like: str, /, *, saturate: int = 1, round_mode: str = "up") -> str:
    return _converted(b, x, b.dtype(like))
