"""Activations, conversions, and arithmetic on broadcast pairs."""

from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch

from gpuq.graph import aten
from gpuq.graph.ir import Ref
from gpuq.importers.tflite import tables
from gpuq.importers.tflite.builder import TfliteBuilder, Value, rule
from gpuq.importers.tflite.file import schema
from gpuq.quant import RANGES, QParams, QTensor

CLIPS = {"RELU": (0.0, inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
_FUSED = {getattr(schema.ActivationFunctionType, name): name for name in ("RELU", "RELU6", "RELU_N1_TO_1")}
# The activations that gpuq's ops fuse, by their names there.
_NAMES = {"RELU": "relu", "RELU6": "relu6", "LOGISTIC": "sigmoid", "HARD_SWISH": "hardswish"}
_CURVES = ("TANH", "ELU", "GELU", "EXP", "LOG", "SQRT", "RSQRT", "NEG", "ABS", "SQUARE")
_INEXACT = "computes in float, and may differ from LiteRT by one step"


def fused_activation(b: TfliteBuilder) -> str | None:
    code = b.op.option("FusedActivationFunction")
    if code and code not in _FUSED:
        raise ValueError(f"its fused activation, number {code}, is not a ReLU")
    return _FUSED.get(code)


def with_activation(b: TfliteBuilder, op: str, x: Value, *others: Value | None, **options: Any) -> Value:
    """An op that rounds to the operator's result, along with the operator's fused activation."""
    activation, options = fused_activation(b), options | b.rounding(x)
    if activation in _NAMES:
        return b.add(op, x, *others, activation=_NAMES[activation], **options)
    if activation and x.qparams:
        return b.add(op, x, *others, clamp=tables.bounds(*CLIPS[activation], options["qparams"]), **options)
    return clipped(b, b.add(op, x, *others, **options), activation)


def clipped(b: TfliteBuilder, x: Value, activation: str | None) -> Value:
    """A fused activation as a layer of its own. It bounds the stored integers, and rescales none."""
    if activation is None:
        return x
    if x.qparams:
        y = b.rounding(x)["qparams"]
        return _lookup(b, b.add("reinterpret", x, qparams=y), tables.clip(y, y, *CLIPS[activation]))
    if activation in _NAMES:
        return b.add("affine", x, activation=_NAMES[activation])
    return b.aten("clamp.default", x, args=CLIPS[activation])


def in_float(b: TfliteBuilder, target: str, *inputs: Value, args: tuple[Any, ...] = ()) -> Value:
    """An aten function of the real values, for operators whose fixed point gpuq does not reproduce."""
    notes = [_INEXACT] if b.result.qparams else []
    return b.add("aten", *(real(b, x) for x in inputs), target=target, args=args, notes=notes)


def real(b: TfliteBuilder, x: Value) -> Value:
    return b.add("dequantize", x) if x.qparams else x


def as_result(b: TfliteBuilder, x: Value) -> Value:
    """Floats, stored as the operator's result."""
    return b.add("quantize", x, qparams=b.result.qparams, numerics="tflite") if b.result.qparams else x


@rule(*CLIPS, *_NAMES, *_CURVES, "LEAKY_RELU")
def activation(b: TfliteBuilder) -> Value:
    x, kind = b.input(), b.op.kind
    if rounding := b.rounding(x):
        return _lookup(b, x, _table(b, x.meta.qparams, rounding["qparams"]))
    if kind in CLIPS:
        return clipped(b, x, kind)
    if kind in _NAMES or kind == "LEAKY_RELU":
        return b.add("affine", x, activation=_NAMES.get(kind) or ("leaky_relu", b.op.option("Alpha")))
    return b.aten(f"{kind.lower()}.default", x, **_curve_options(b))


def _table(b: TfliteBuilder, x: QParams, y: QParams) -> QTensor:
    if x.axis is not None:
        raise ValueError("its input has a scale per channel")
    match b.op.kind:
        case "LEAKY_RELU":
            return tables.leaky_relu(x, y, b.op.option("Alpha"))
        case "HARD_SWISH":
            return tables.hard_swish(x, y)
        case "ABS":
            return tables.absolute(x, y)
        case "SQRT":
            return tables.square_root(x, y)
        case "RSQRT":
            return tables.inverse_square_root(x, y)
        case "LOGISTIC":
            return tables.curve(x, y, tables.logistic)
        case kind if kind in CLIPS:
            return tables.clip(x, y, *CLIPS[kind])
    return tables.curve(x, y, partial(aten.resolve(f"{b.op.kind.lower()}.default"), **_curve_options(b)))


def _curve_options(b: TfliteBuilder) -> dict[str, Any]:
    return {"approximate": "tanh"} if b.op.kind == "GELU" and b.op.option("Approximate") else {}


def _lookup(b: TfliteBuilder, x: Value, table: QTensor) -> Value:
    return b.add("lookup", x, b.constant(table))


def _operands(b: TfliteBuilder) -> list[Value]:
    """Both inputs, of one rank and in one layout."""
    pair = b.input(0), b.input(1)
    shape = np.broadcast_shapes(*(x.shape for x in pair))
    nchw, operands = len(shape) == 4 and any(x.nchw for x in pair), []
    for x in pair:
        if x.rank < len(shape):
            x = b.reshape(x, [1] * (len(shape) - x.rank) + b.shape(x))
        if shape and x.shape[0] != (shape[0] if x.batched else 1) and any(x.batched for x in pair):
            b.pin_batch()
        operands.append(b.layout(x, nchw))
    return operands


@rule("ADD", "SUB", "MUL")
def arithmetic(b: TfliteBuilder) -> Value:
    return with_activation(b, b.op.kind.lower(), *_operands(b))


@rule("MAXIMUM", "MINIMUM")
def extreme(b: TfliteBuilder) -> Value:
    """TFLite compares the stored integers."""
    return b.aten(f"{b.op.kind.lower()}.default", *_operands(b))


@rule("PRELU")
def prelu(b: TfliteBuilder) -> Value:
    x, slope = _operands(b)
    if not (rounding := b.rounding(x)):
        if b.follows_channels(x, slope):
            return b.prelu(x, slope)
        negative = b.add("mul", b.aten("clamp_max.default", x, args=(0.0,)), slope)
        return b.add("add", b.add("affine", x, activation="relu"), negative)
    # One of the two terms is always zero, so their sum rounds nothing.
    given = x.meta.qparams
    negative = b.add("mul", _lookup(b, x, tables.clip(given, given, high=0.0)), slope, **rounding)
    return b.add("add", _lookup(b, x, tables.clip(given, rounding["qparams"], low=0.0)), negative, **rounding)


@rule("DIV")
def divide(b: TfliteBuilder) -> Value:
    pair = _operands(b)
    if b.result.dtype in (torch.int32, torch.int64):
        quotient = b.aten("div.Tensor_mode", *pair, rounding_mode="trunc")
    else:
        quotient = as_result(b, in_float(b, "div.Tensor", *pair))
    return clipped(b, quotient, fused_activation(b))


@rule("FLOOR_DIV", "FLOOR_MOD")
def floor_division(b: TfliteBuilder) -> Value:
    """The quotient or the remainder. Like TFLite, this takes 8-bit values as the integers that they store."""
    return b.aten("floor_divide.default" if b.op.kind == "FLOOR_DIV" else "remainder.Tensor", *_operands(b))


@rule("SQUARED_DIFFERENCE")
def squared_difference(b: TfliteBuilder) -> Value:
    pair = _operands(b)
    if not (rounding := b.rounding(pair[0])):
        return b.aten("square.default", b.add("sub", *pair))
    first, second = (x.qparams for x in pair)
    if not (first and second) or first.dtype != second.dtype or first.channels * second.channels > 1:
        raise ValueError("its inputs must be of one type, with one scale each")
    # Rolled so that the stored integers index it: a negative index counts from the end.
    table = tables.squared_difference(first, second, rounding["qparams"]).data
    table = table.roll((RANGES[first.dtype][0],) * 2, (0, 1))
    indices = [b.aten("_to_copy.default", x, dtype=torch.int64) for x in pair]
    result = b.aten("index.Tensor", b.constant(table), args=([Ref(x.name) for x in indices],))
    return replace(result, batched=any(x.batched for x in pair), nchw=pair[0].nchw)


@rule("QUANTIZE")
def quantize(b: TfliteBuilder) -> Value:
    x = b.input()
    return b.add("requantize", x, **b.rounding(x)) if x.qparams else as_result(b, x)


@rule("DEQUANTIZE")
def dequantize(b: TfliteBuilder) -> Value:
    x = b.input()
    return cast(b) if x.meta.dtype == torch.float16 else b.add("dequantize", x)


@rule("CAST")
def cast(b: TfliteBuilder) -> Value:
    return b.aten("_to_copy.default", b.input(), dtype=b.result.dtype)
