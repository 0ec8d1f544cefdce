"""Arithmetic on single values and on broadcast pairs."""

from collections.abc import Callable
from typing import Any

import torch

from gpuq.functional.convert import dequantize, quantize
from gpuq.ops import call
from gpuq.quant import RANGES, QParams, QTensor, unchecked
from gpuq.spec import checks
from gpuq.spec.pointwise import Add, Affine, Lookup, Mul


def add(
    a: QTensor,
    b: QTensor,
    *,
    qparams: QParams,
    activation: Any = None,
    clamp: tuple[int, int] | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
    channels_last_order: bool = False,
) -> QTensor:
    """`a + b`, broadcast. `out` may be either operand's data.

    ONNX Runtime's last bit depends on which operand repeats along its innermost axis. Between
    convolutions that axis is the channels: `channels_last_order` gives those bits.
    """
    options = (1, channels_last_order, activation, clamp, numerics)
    return unchecked(call(Add, (a, b), qparams, options, out), qparams)


def sub(
    a: QTensor,
    b: QTensor,
    *,
    qparams: QParams,
    activation: Any = None,
    clamp: tuple[int, int] | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
) -> QTensor:
    """`a - b`, broadcast. `out` may be either operand's data."""
    return unchecked(call(Add, (a, b), qparams, (-1, False, activation, clamp, numerics), out), qparams)


def mul(
    a: QTensor,
    b: QTensor,
    *,
    qparams: QParams,
    activation: Any = None,
    clamp: tuple[int, int] | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
) -> QTensor:
    """`a * b`, broadcast. `out` may be either operand's data."""
    return unchecked(call(Mul, (a, b), qparams, (activation, clamp, numerics), out), qparams)


def affine(
    x: QTensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    *,
    qparams: QParams,
    activation: Any = None,
    clamp: tuple[int, int] | None = None,
    out: torch.Tensor | None = None,
) -> QTensor:
    """`activation(x * weight + bias)`, with one float of each per channel (axis 1): a lone batch norm.

    Without `weight` and `bias` it is the activation alone.
    """
    return unchecked(call(Affine, (x, weight, bias), qparams, (activation, clamp), out), qparams)


def make_table(
    function: Callable[[torch.Tensor], torch.Tensor],
    input_qparams: QParams,
    qparams: QParams,
    *,
    device: torch.device | str = "cpu",
    numerics: str = "onnx",
) -> QTensor:
    """`function` of all 256 inputs, from the type's lowest value up, for `lookup`.

    With constant parameters it is evaluated on the CPU, so that every device gets the same table.
    """
    checks.one_dtype("input_qparams", input_qparams.dtype, checks.BYTES)
    low, high = RANGES[input_qparams.dtype]
    where = "cpu" if input_qparams.is_constant and qparams.is_constant else device
    inputs = QTensor(torch.arange(low, high + 1, device=where).to(input_qparams.dtype), input_qparams)
    return QTensor(
        quantize(function(dequantize(inputs)), qparams, numerics=numerics).data.to(device), qparams
    )


def lookup(x: QTensor, table: QTensor, *, out: torch.Tensor | None = None) -> QTensor:
    """Any pointwise function, as a table of 256 entries. The result has the table's parameters."""
    return unchecked(call(Lookup, (x, table), None, (), out), table.qparams)
