"""The ops with weights. Their operands are (x, residual, bias, weight), with any slopes before the weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from gpuq.core import checks, window
from gpuq.core.op import Op, Resizable
from gpuq.core.operand import Operand, Params, Weight, dense_strides
from gpuq.ops.conv import plan
from gpuq.ops.conv.choices import Choices
from gpuq.ops.conv.layer import Geometry, Layer, layers
from gpuq.ops.conv.stage import Stage
from gpuq.ref import conv as ref
from gpuq.ref import values
from gpuq.ref.convert import quantize
from gpuq.ref.epilogue import Finish
from gpuq.ref.values import Array, Quantized
from gpuq.ref.window import Window
from gpuq.runtime.plan import Builder

# The kernels' float types, for a result or a residual.
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Floats, and exact sums, count in steps of 1.
_UNSCALED = Params(1.0, 0, torch.int32, None, ())
_REFERENCE_FLOATS = values.Params(np.float32(1), np.int32(0), np.dtype(np.float32))


class _Operands(NamedTuple):
    x: Any
    residual: Any
    bias: Any
    slope: Any
    weight: Any


def _named(operands: Sequence[Any]) -> _Operands:
    x, residual, bias, *slopes, weight = operands
    return _Operands(x, residual, bias, slopes[0] if slopes else None, weight)


@dataclass(frozen=True)
class Weighted(Op):
    """`y` is None when the result is the int32 sums, or floats.

    `x` may hold floats along with 8-bit parameters. It is then quantized as it is read.
    """

    x: Operand
    residual: Operand | None
    bias: Operand | None
    weight: Weight
    slope: Operand | None  # of a PReLU
    groups: int
    finish: Finish
    numerics: str

    in_place = (1,)
    channel_axis: ClassVar[int] = 1
    transposed: ClassVar[bool] = False

    @classmethod
    def _finished(
        cls, operands: list[Any], y: Params | None, options: Any, shape: tuple[int, ...], **fields: Any
    ) -> Self:
        """Check what follows the sums, given the result's shape."""
        x, residual, bias, slope, weight = _named(operands)
        axis, numerics = cls.channel_axis % len(shape), options.numerics
        if bias is not None and weight.bias is not None:
            raise ValueError("bias was given twice: to gpuq.pack, and in this call")
        bias = checks.vector("bias", bias or weight.bias, shape[axis], checks.BIAS_DTYPES)
        dtype = _result_dtype(y, options)
        if dtype == torch.int32:
            after_sums = {
                "activation": options.activation,
                "residual": residual,
                "post_affine": options.post_affine,
                f"a float bias with numerics={numerics!r}": bias if _in_float(bias, numerics) else None,
            }
            for name, value in after_sums.items():
                if value is not None:
                    raise ValueError(
                        f"{name} needs qparams or dtype: with neither, the result is the exact sums"
                    )
        checks.channel_axis("qparams", y, axis)
        if residual is not None:
            if _residual(residual).shape != shape:
                raise ValueError(f"residual must have the result's shape {shape}, got {residual.shape}")
            checks.channel_axis("residual", residual.params, axis)
        if options.late_residual and residual is None:
            raise ValueError("late_residual needs a residual, got None")
        activation, slope = checks.prelu(options.activation, slope, shape[axis])
        if options.post_affine is None and not options.late_residual:
            finish = checks.finish(activation, options.clamp, dtype, numerics if y else "onnx")
        else:
            finish = checks.finish(activation, options.clamp, dtype)
            terms = (1.0, 0.0) if options.post_affine is None else _post_affine(options.post_affine)
            finish = finish._replace(post_affine=terms, late_residual=bool(options.late_residual))
        checks.one_of("numerics", numerics, checks.WEIGHTED_NUMERICS)
        return cls(
            shape, dtype, y, x, residual, bias, weight, slope, finish=finish, numerics=numerics, **fields
        )

    def _arguments(self, operands: list[Any], y: Any) -> tuple[Any, ...]:
        """The first ones of the reference."""
        x, residual, bias, _, (weight, packed_bias) = _named(operands)
        if self.x.dtype.is_floating_point:
            floats, params = x
            x = Quantized(quantize(floats, params), params.scale, params.zero_point)
        y = _REFERENCE_FLOATS if self.dtype.is_floating_point else y
        return x, weight, packed_bias if bias is None else bias, residual, y

    def _reference_finish(self, operands: list[Any]) -> Finish:
        trailing = len(self.shape) - 1 - self.channel_axis % len(self.shape)
        return self.finish.with_slopes(_named(operands).slope, trailing)

    def check_values(self, operands: tuple[Any, ...]) -> None:
        x, _, bias, _, weight = _named(operands)
        weight.check_sums(x.qparams, bias, self.transposed_groups, self.numerics)

    def tunables(self) -> list[Choices]:
        return [Choices(layer) for layer in self.layers]

    def plan(self, out: Operand, builder: Builder) -> None:
        plan.add_stages([Stage(self, None)], self.layers, out, builder)

    def example(self, operand: Operand, given: torch.Tensor) -> torch.Tensor | None:
        """Half the bias, which leaves room in int32 for made-up weights, and slopes of both signs."""
        if self.slope is not None and operand.slot == self.slope.slot:
            return torch.linspace(-0.5, 1.5, operand.numel, device="cpu").view(operand.shape)
        if operand != self.bias or given.is_meta:
            return None
        return given.detach().nan_to_num(0, 0, 0) / 2 if given.is_floating_point() else given // 2

    def followers(self) -> dict[int, tuple[int, ...]]:
        return {} if self.residual is None else {1: (1,) * len(self.shape)}

    def as_image(self, operand: Operand) -> Operand:
        """An input or the result as (batch, channels, *spatial)."""
        return operand

    @cached_property
    def layers(self) -> list[Layer]:
        """One, or one for each phase of a transposed convolution. The result must not be empty."""
        return layers(self)

    @property
    def geometry(self) -> Geometry:
        """That of the ordinary convolution that this op equals."""
        raise NotImplementedError

    @property
    def transposed_groups(self) -> int:
        return self.groups if self.transposed else 0

    @property
    def result_params(self) -> Params:
        return self.y or _UNSCALED

    @property
    def residual_params(self) -> Params:
        return (self.residual and self.residual.params) or _UNSCALED

    @property
    def float_bias(self) -> bool:
        """Whether the bias is added in float, after the sums."""
        return _in_float(self.bias, self.numerics)

    @property
    def formula(self) -> str:
        """The epilogue's. TFLite's applies to all that TFLite itself can fuse."""
        if self.y is None:
            return "float32" if self.dtype.is_floating_point else "exact"
        if self.numerics == "tflite" and self.residual is None and not self.finish.curved:
            return "float64" if isinstance(self, Linear) else "fixed_point"
        return "float32"

    @property
    def scales_down(self) -> bool:
        """Whether every fixed-point multiplier is known to be below one half, as in nearly all models."""
        params = (self.x.params, self.weight.params, self.y)
        if self.formula != "fixed_point" or any(each.constants is None for each in params):
            return False
        x, weight, y = (each.values()[0] for each in params)
        return float(x.max()) * float(weight.max()) < 0.49 * float(y.min())

    @property
    def operations(self) -> int:
        return 2 * prod(self.shape) * prod(self.weight.shape[1:])

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, channels_last=self.channel_axis == 1)


@dataclass(frozen=True)
class Conv(Weighted):
    window: Window
    input_dilation: tuple[int, ...]

    name = "conv"

    class Options(NamedTuple):
        rank: int
        stride: Any
        padding: Any
        dilation: Any
        groups: int
        input_dilation: Any
        activation: Any
        clamp: tuple[int, int] | None
        numerics: str
        post_affine: tuple[float, float] | None = None
        late_residual: bool = False
        dtype: torch.dtype | None = None

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x, *_, weight = operands
        _input(x)
        size, weight = window.image("x", x, options.rank), _weight(weight, options.rank + 2, 0)
        groups = checks.integer("groups", options.groups, 1)
        if weight.shape[0] % groups or x.shape[1] != weight.shape[1] * groups:
            raise _misfit(weight, x, groups)
        checks.channel_axis("x", x.params, 1 if weight.shape[1] == 1 else None)
        spacing = checks.per_axis("input_dilation", options.input_dilation, options.rank)
        size = tuple((n - 1) * step + 1 for n, step in zip(size, spacing))
        sliding = window.window(size, weight.shape[2:], options.stride, options.dilation, options.padding)
        shape = (x.shape[0], weight.shape[0], *window.output_size(size, sliding))
        return cls._finished(
            operands, y, options, shape, groups=groups, window=sliding, input_dilation=spacing
        )

    def reference(self, operands: list[Any], y: Any) -> Array:
        geometry = self.shape[2:], self.window, self.input_dilation, self.groups
        return ref.conv(
            *self._arguments(operands, y), *geometry, self._reference_finish(operands), self.numerics
        )  # type: ignore[call-arg]

    def resizable(self) -> dict[int, Resizable]:
        return {0: Resizable()} | window.resizable(self.window, self.window.stride, self.input_dilation)

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.shape[0], self.x.shape[2:], self.shape[2:], self.window, self.input_dilation)

    @property
    def bytes(self) -> int:
        """A kernel that is smaller than its stride skips pixels."""
        sizes = zip(self.x.shape[2:], self.shape[2:], self.window.kernel)
        read = prod(self.x.shape[:2]) * prod(
            min(inputs, outputs * kernel) for inputs, outputs, kernel in sizes
        )
        return super().bytes - (self.x.numel - read) * self.x.dtype.itemsize


@dataclass(frozen=True)
class ConvTranspose(Weighted):
    window: Window

    name = "conv_transpose"
    transposed = True

    class Options(NamedTuple):
        rank: int
        stride: Any
        padding: Any
        output_padding: Any
        dilation: Any
        groups: int
        activation: Any
        clamp: tuple[int, int] | None
        numerics: str
        post_affine: tuple[float, float] | None = None
        late_residual: bool = False
        dtype: torch.dtype | None = None

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x, *_, weight = operands
        _input(x)
        size, weight = window.image("x", x, options.rank), _weight(weight, options.rank + 2, 1)
        groups = checks.integer("groups", options.groups, 1)
        if weight.shape[0] % groups or x.shape[1] != weight.shape[0]:
            raise _misfit(weight, x, groups)
        checks.channel_axis("x", x.params, 1 if weight.shape[0] == groups else None)
        if options.padding == "same":
            raise ValueError("padding 'same' is ambiguous for a transposed convolution: give the numbers")
        sliding = window.window(size, weight.shape[2:], options.stride, options.dilation, options.padding)
        extra = checks.per_axis("output_padding", options.output_padding, options.rank, least=0)
        if any(e >= max(s, d) for e, s, d in zip(extra, sliding.stride, sliding.dilation)):
            raise ValueError(f"output_padding must be smaller than the stride or the dilation, got {extra}")
        size = tuple(
            (n - 1) * step + (kernel - 1) * spacing + 1 + e - sum(sides)
            for n, e, kernel, step, spacing, sides in zip(size, extra, *sliding)
        )
        if any(n < 1 for n in size):
            raise ValueError(f"padding {sliding.padding} crops the whole result of x of shape {x.shape}")
        window.within_limit(
            "the uncropped result", tuple(n + sum(sides) for n, sides in zip(size, sliding.padding))
        )
        shape = (x.shape[0], weight.shape[1] * groups, *size)
        return cls._finished(operands, y, options, shape, groups=groups, window=sliding)

    def reference(self, operands: list[Any], y: Any) -> Array:
        geometry = self.shape[2:], self.window, self.groups
        return ref.conv_transpose(
            *self._arguments(operands, y), *geometry, self._reference_finish(operands), self.numerics
        )  # type: ignore[call-arg]

    def resizable(self) -> dict[int, Resizable]:
        return {0: Resizable()} | window.resizable(self.window, [1] * 3, self.window.stride)

    @property
    def geometry(self) -> Geometry:
        """The flipped kernel slides, by one, over an input that is spread by the stride."""
        kernel, stride, dilation, cropped = self.window
        padding = tuple(
            ((n - 1) * step - before, (n - 1) * step - after)
            for n, step, (before, after) in zip(kernel, dilation, cropped)
        )
        flipped = Window(kernel, (1,) * len(stride), dilation, padding)
        return Geometry(self.shape[0], self.x.shape[2:], self.shape[2:], flipped, stride)

    @property
    def operations(self) -> int:
        return 2 * self.x.numel * prod(self.weight.shape[1:])


@dataclass(frozen=True)
class Linear(Weighted):
    name = "linear"
    channel_axis = -1

    class Options(NamedTuple):
        activation: Any
        clamp: tuple[int, int] | None
        numerics: str
        post_affine: tuple[float, float] | None = None
        late_residual: bool = False
        dtype: torch.dtype | None = None

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x, *_, weight = operands
        x, weight = _input(x), _weight(weight, 2, 0)
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"weight of shape {weight.shape} does not fit x of shape {x.shape}")
        checks.channel_axis("x", x.params, None)
        return cls._finished(operands, y, options, (*x.shape[:-1], weight.shape[0]), groups=1)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.linear(*self._arguments(operands, y), self._reference_finish(operands), self.numerics)  # type: ignore[call-arg]

    def resizable(self) -> dict[int, Resizable]:
        return dict.fromkeys(range(len(self.shape) - 1), Resizable())

    def as_image(self, operand: Operand) -> Operand:
        shape, strides = (1, *operand.shape), (0, *operand.strides)
        return operand.view((1, shape[-1], *shape[:-1]), (0, strides[-1], *strides[:-1]))

    @property
    def geometry(self) -> Geometry:
        """Each row is an image of one pixel."""
        return Geometry(prod(self.shape[:-1]), (1,), (1,), Window((1,), (1,), (1,), ((0, 0),)), (1,))


def _misfit(weight: Operand, x: Operand, groups: int) -> ValueError:
    return ValueError(
        f"weight of shape {weight.shape} with groups={groups} does not fit x of shape {x.shape}"
    )


def _input(x: Any) -> Operand:
    checks.quantized("x", x, checks.BYTES + checks.FLOATS)
    checks.one_dtype("x", x.params.dtype, checks.BYTES)
    return x


def _residual(residual: Any) -> Operand:
    if isinstance(residual, Operand) and residual.dtype.is_floating_point:
        return checks.plain("residual", residual, _FLOATS)
    return checks.quantized("residual", residual)


def _result_dtype(y: Params | None, options: Any) -> torch.dtype:
    if y is not None:
        if options.dtype is not None:
            raise ValueError(f"give qparams or dtype, not both: got dtype={options.dtype}")
        return checks.result(y).dtype
    if options.clamp is not None:
        raise ValueError("clamp needs qparams, since it bounds the stored integers")
    if options.dtype is None:
        return torch.int32
    checks.one_dtype("dtype", options.dtype, _FLOATS)
    return options.dtype


def _in_float(bias: Operand | None, numerics: Any) -> bool:
    return bias is not None and bias.dtype.is_floating_point and numerics == ref.FLOAT_BIAS


def _post_affine(value: Any) -> tuple[float, float]:
    if not (isinstance(value, (tuple, list)) and len(value) == 2 and all(isinstance(n, Real) for n in value)):
        raise TypeError(f"post_affine must be a pair of numbers (gain, offset), got {value!r}")
    if not all(abs(number) <= torch.finfo(torch.float32).max for number in value):
        raise ValueError(f"post_affine must be finite in float32, got {value!r}")
    return float(np.float32(value[0])), float(np.float32(value[1]))


def _weight(value: Any, rank: int, output_axis: int) -> Operand:
    weight = checks.quantized("weight", value)
    if len(weight.shape) != rank:
        raise ValueError(f"weight must have {rank} dimensions, got shape {weight.shape}")
    checks.channel_axis("weight", weight.params, output_axis)
    return weight
