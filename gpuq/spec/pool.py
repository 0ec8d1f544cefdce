"""Pooling over one, two or three spatial axes."""

from dataclasses import dataclass
from math import prod
from typing import Any, Self

from gpuq.ref import pool as ref
from gpuq.ref.values import Array
from gpuq.ref.window import Window
from gpuq.spec import as_uint8, checks, window
from gpuq.spec.op import Op
from gpuq.spec.operand import Operand, Params, dense_strides


@dataclass(frozen=True)
class Pool(Op):
    """`formula` is "max", or one of the averages in `gpuq.ref.pool`."""

    x: Operand
    formula: str
    as_uint8: bool

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, channels_last=True)


@dataclass(frozen=True)
class MaxPool(Pool):
    """Options: (rank, kernel_size, stride, padding, dilation, ceil_mode)."""

    window: Window

    name = "max_pool"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        x = _input(operands[0])
        shape, geometry = _slide(x, *options)
        return cls(shape, x.dtype, None, x, "max", False, geometry)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.max_pool(operands[0], self.shape[2:], self.window)


@dataclass(frozen=True)
class AvgPool(Pool):
    """Options: (rank, kernel_size, stride, padding, ceil_mode, count_include_pad, numerics).

    Beside the public numerics there is "ngraph", for `gpuq.ranges`.
    """

    window: Window
    count_padding: bool

    name = "avg_pool"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        rank, kernel, stride, padding, ceil_mode, count_padding, numerics = options
        x = _input(operands[0])
        numerics, lifted = as_uint8.split(numerics, x.dtype, (y or x).dtype)
        shape, geometry = _slide(x, rank, kernel, stride, padding, 1, ceil_mode)
        whole_image = geometry.kernel == x.shape[2:] and not any(map(any, geometry.padding))
        formula = "stored_half_even" if numerics == "ngraph" else _formula(x, y, numerics, whole_image)
        return cls(shape, (y or x).dtype, y or x.params, x, formula, lifted, geometry, bool(count_padding))

    def reference(self, operands: list[Any], y: Any) -> Array:
        x = operands[0]
        return as_uint8.evaluate(
            self.as_uint8,
            ref.avg_pool,
            x,
            y or x.params,
            self.shape[2:],
            self.window,
            self.count_padding,
            self.formula,
        )


@dataclass(frozen=True)
class AdaptiveAvgPool(Pool):
    """Options: (rank, output_size, is_mean, numerics). TFLite's mean rounds unlike its pool."""

    name = "adaptive_avg_pool"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        rank, size, is_mean, numerics = options
        x = _input(operands[0])
        numerics, lifted = as_uint8.split(numerics, x.dtype, (y or x).dtype)
        if rank is None:
            rank = min(max(len(x.shape) - 2, 1), 3)
        size = _adaptive_size(x, rank, size)
        formula = _formula(x, y, numerics, whole_image=prod(size) == 1)
        if is_mean and numerics != "onnx":
            formula = "fixed_point" if numerics == "tflite" else "xnnpack_mean"
        return cls((*x.shape[:2], *size), (y or x).dtype, y or x.params, x, formula, lifted)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return as_uint8.evaluate(
            self.as_uint8,
            ref.adaptive_avg_pool,
            operands[0],
            y or operands[0].params,
            self.shape[2:],
            self.formula,
        )


@dataclass(frozen=True)
class AdaptiveMaxPool(Pool):
    """Options: (rank, output_size)."""

    name = "adaptive_max_pool"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        x = _input(operands[0])
        return cls((*x.shape[:2], *_adaptive_size(x, *options)), x.dtype, None, x, "max", False)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.adaptive_max_pool(operands[0], self.shape[2:])


def _adaptive_size(x: Operand, rank: int, size: Any) -> tuple[int, ...]:
    kept = window.image("x", x, rank)
    if isinstance(size, (tuple, list)) and len(size) == rank:
        size = [n if wanted is None else wanted for n, wanted in zip(kept, size)]
    return window.within_limit("output_size", checks.per_axis("output_size", size, rank))


def _input(value: Any) -> Operand:
    x = checks.quantized("x", value)
    checks.channel_axis("x", x.params, 1)
    return x


def _slide(
    x: Operand, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[tuple[int, ...], Window]:
    size = window.image("x", x, rank)
    unset = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    geometry = window.window(size, kernel, kernel if unset else stride, dilation, padding)
    return (*x.shape[:2], *window.output_size(size, geometry, bool(ceil_mode))), geometry


def _formula(x: Operand, y: Params | None, numerics: Any, whole_image: bool) -> str:
    if y is not None:
        checks.channel_axis("qparams", checks.result(y), 1)
    # TFLite's pool cannot change the parameters, so a call that does rounds as ONNX Runtime's.
    keeps_params = y is None or (y.constants is not None and y.constants == x.params.constants)
    if checks.numerics(numerics) != "onnx" and keeps_params:
        return "stored_half_away"
    return "whole_image" if whole_image else "float"
