"""Plans for the ops that are one formula of the stream kernel."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from gpuq.kernels import formulas
from gpuq.kernels.formulas import Options
from gpuq.plans.steps import Builder, planner, varies
from gpuq.plans.stream import Job, Pointer, add_stream, add_streams, quantized, result
from gpuq.ref.epilogue import Finish
from gpuq.spec.convert import Cat, Dequantize, Quantize, Requantize
from gpuq.spec.operand import Operand
from gpuq.spec.pointwise import Add, Affine, Lookup, Mul


@planner(Quantize)
def _quantize(spec: Quantize, out: Operand, builder: Builder) -> None:
    options = Options(spec.numerics, rounding=spec.rounding, to_int32=spec.dtype == torch.int32)
    add_stream(builder, formulas.quantize, options, out, [spec.x, *result(spec.y, len(spec.shape))])


@planner(Dequantize)
def _dequantize(spec: Dequantize, out: Operand, builder: Builder) -> None:
    add_stream(builder, formulas.dequantize, None, out, quantized(spec.x))


@planner(Requantize)
def _requantize(spec: Requantize, out: Operand, builder: Builder) -> None:
    left_to_tflite = spec.numerics == "xnnpack" and not spec.x.dtype == spec.dtype != torch.int32
    options = Options("tflite" if left_to_tflite else spec.numerics, to_int32=spec.dtype == torch.int32)
    add_stream(
        builder, formulas.requantize, options, out, [*quantized(spec.x), *result(spec.y, len(spec.shape))]
    )


@planner(Cat)
def _cat(spec: Cat, out: Operand, builder: Builder) -> None:
    copies: list[Job] = []
    conversions: list[Job] = []
    for x, start in zip(spec.inputs, accumulate((x.shape[spec.dim] for x in spec.inputs), initial=0)):
        length = x.shape[spec.dim]
        part, y = out.narrow(spec.dim, start, length), spec.y
        if y.axis == spec.dim:
            scale, zero_point = (_part(value, start, length) for value in (y.scale, y.zero_point))
            y = replace(y, scale=scale, zero_point=zero_point, constants=None)
        if y.constants is not None and y.constants == x.params.constants:
            copies.append((part, [x]))
        else:
            conversions.append((part, [*quantized(x), *result(y, len(spec.shape))]))
    add_streams(builder, formulas.copy, None, copies)
    add_streams(builder, formulas.concatenate, Options(spec.numerics), conversions)


@planner(Add)
def _add(spec: Add, out: Operand, builder: Builder) -> None:
    options = _options(spec.finish, spec.numerics)._replace(signs=spec.signs)
    add_stream(builder, formulas.add_as_uint8 if spec.as_uint8 else formulas.add, options, out, _pair(spec))


@planner(Mul)
def _mul(spec: Mul, out: Operand, builder: Builder) -> None:
    formula = formulas.mul_as_uint8 if spec.as_uint8 else formulas.mul
    add_stream(builder, formula, _options(spec.finish, spec.numerics), out, _pair(spec))


@planner(Affine)
def _affine(spec: Affine, out: Operand, builder: Builder) -> None:
    rank = len(spec.shape)
    weight = 1.0 if spec.weight is None else spec.weight.along(1, rank)
    bias = 0.0 if spec.bias is None else spec.bias.along(1, rank)
    values = [*quantized(spec.x), weight, bias, *result(spec.y, rank, spec.finish)]
    add_stream(builder, formulas.affine, _options(spec.finish, "onnx"), out, values)


@planner(Lookup)
def _lookup(spec: Lookup, out: Operand, builder: Builder) -> None:
    add_stream(builder, formulas.lookup, None, out, [spec.x, Pointer(spec.table), spec.table.strides[0]])


def _options(finish: Finish, numerics: str) -> Options:
    return Options(numerics, finish.activation, finish.curved)


def _pair(spec: Add | Mul) -> list[Any]:
    return [*quantized(spec.a), *quantized(spec.b), *result(spec.y, len(spec.shape), spec.finish)]


def _part(value: Any, start: int, length: int) -> Any:
    return value.narrow(0, start, length) if varies(value) else value
