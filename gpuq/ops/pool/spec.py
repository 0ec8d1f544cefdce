"""The checks and the planner of the pools."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self

import triton.language as tl

from gpuq.core import checks, window
from gpuq.core.op import Op, Resizable
from gpuq.core.operand import VECTOR, Operand, Params, dense_strides
from gpuq.kernels.pool import Parameters, Pooling, Strip, pool_images, pool_windows
from gpuq.kernels.window import Slide
from gpuq.ops.shared import as_uint8
from gpuq.ops.shared.pixels import as_pixel_rows, channel_block, pixel_rows_output, row_pitch, slide
from gpuq.quant import RANGES
from gpuq.ref import pool as ref
from gpuq.ref.values import Array
from gpuq.ref.window import Window
from gpuq.runtime.launches import cdiv, index_type, launch, varies
from gpuq.runtime.plan import Builder

# One vector of channels for each thread of four warps.
_TILE = 128 * VECTOR
# Windows of up to 3x3 are unrolled, so that all their loads are in flight at once.
_UNROLLED_TAPS = 9
# A thread takes this many outputs, if the window's rows and the taps in each are no more than 5.
_STRIP, _UNROLLED_SIDE = 4, 5


@dataclass(frozen=True)
class Pool(Op):
    """`formula` is "max", or one of the averages in `gpuq.ref.pool`."""

    x: Operand
    formula: str
    as_uint8: bool

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, channels_last=True)

    @property
    def largest_window(self) -> Window:
        return getattr(self, "window", None) or _adaptive_window(self.x.shape[2:], self.shape[2:])

    @property
    def counted(self) -> tuple[tuple[int, int], ...] | None:
        """The (start, stop) on each axis of what an average counts. None means adaptive windows."""
        return None

    @property
    def averages_images(self) -> bool:
        """Whether it is the average of each whole image, from an integer sum."""
        largest = self.largest_window
        whole = largest.kernel == self.x.shape[2:] and not any(before for before, _ in largest.padding)
        return whole and self.formula not in ("max", "float") and prod(self.shape[2:]) == 1

    def arguments(self, x: Operand, out: Operand, block_m: int, block_n: int) -> dict[str, Any]:
        """Those that every kernel takes. `x` and `out` are in rows."""
        y, taps = self.y or self.x.params, prod(self.largest_window.kernel)
        params = Parameters(self.x.params.scale, self.x.params.zero_point, y.scale, y.zero_point)
        pooling = Pooling(
            self.formula,
            x.shape[1],
            row_pitch(x),
            row_pitch(out),
            tuple(map(varies, params)),
            RANGES[out.dtype][0],
            128 * self.as_uint8,
            block_m,
            block_n,
            index_type(x, out),
            tl.float32 if self.formula == "float" else tl.int64 if 510 * taps >= 2**31 else tl.int32,
            y.is_moderate and self.x.params.is_moderate,
        )
        return {"out": out, "params": params, "P": pooling}

    def plan(self, out: Operand, builder: Builder) -> None:
        x = as_pixel_rows(builder, self.x)
        (batch, channels), in_size, out_size = x.shape[:2], x.shape[2:], out.shape[2:]
        largest = self.largest_window
        taps = prod(largest.kernel)
        # Large images take narrow blocks, which spreads them over more processors.
        block_n = channel_block(channels, VECTOR, 32 if self.averages_images and taps > 256 else 128)
        block_m = _TILE // block_n
        with pixel_rows_output(builder, out) as rows:
            shared = self.arguments(x, rows, block_m, block_n)
            if self.averages_images:
                builder.add(launch(pool_images, [batch * cdiv(channels, block_n)], x=x, count=taps, **shared))
                return
            strip, sliding = self._strip(slide(largest, in_size, out_size))
            strips = batch * cdiv(out_size[0], strip.outputs) * prod(out_size[1:])
            builder.add(
                launch(
                    pool_windows,
                    [cdiv(strips, block_m) * cdiv(channels, block_n)],
                    x=x,
                    strips=strips,
                    in_size=in_size,
                    out_size=out_size,
                    counted=self.counted,
                    S=sliding,
                    T=strip,
                    **shared,
                )
            )

    def _strip(self, s: Slide) -> tuple[Strip, Slide]:
        rows, across = s.kernel[0], s.taps // s.kernel[0]
        is_small = max(rows, across) <= _UNROLLED_SIDE and s.stride[0] <= rows
        if not is_small or self.counted is None or s.dilation[0] > 1:
            return Strip(1, 1, s.taps if s.taps <= _UNROLLED_TAPS else 1), s
        # The last strips reach past the image.
        row = s._replace(kernel=(1, *s.kernel[1:]), taps=across, padded=(True, *s.padded[1:]))
        # An average's parameters for each channel leave no registers for all the loads at once.
        is_crowded = self.y is not None and (self.x.params.axis, self.y.axis) != (None, None)
        return Strip(_STRIP, rows, across if s.taps <= _UNROLLED_TAPS and not is_crowded else 1), row

    def resizable(self) -> dict[int, Resizable]:
        if self.counted is None:
            return {axis: Resizable(periodic=axis == 0) for axis in range(len(self.shape)) if axis != 1}
        return {0: Resizable()} | window.resizable(self.largest_window, self.largest_window.stride, [1] * 3)


@dataclass(frozen=True)
class MaxPool(Pool):
    window: Window

    name = "max_pool"

    class Options(NamedTuple):
        rank: int
        kernel_size: Any
        stride: Any
        padding: Any
        dilation: Any
        ceil_mode: bool

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x = _input(operands[0])
        shape, geometry = _slide(x, *options)
        return cls(shape, x.dtype, None, x, "max", False, geometry)

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.max_pool(operands[0], self.shape[2:], self.window)

    @property
    def counted(self) -> tuple[tuple[int, int], ...]:
        return tuple((0, n) for n in self.x.shape[2:])


@dataclass(frozen=True)
class AvgPool(Pool):
    window: Window
    count_padding: bool

    name = "avg_pool"

    class Options(NamedTuple):
        rank: int
        kernel_size: Any
        stride: Any
        padding: Any
        ceil_mode: bool
        count_include_pad: bool
        numerics: str  # or "ngraph", for `gpuq.ranges`

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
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

    @property
    def counted(self) -> tuple[tuple[int, int], ...]:
        sides = zip(self.x.shape[2:], self.window.padding)
        return tuple((-before, n + after) if self.count_padding else (0, n) for n, (before, after) in sides)


@dataclass(frozen=True)
class AdaptiveAvgPool(Pool):
    name = "adaptive_avg_pool"

    class Options(NamedTuple):
        rank: int | None
        output_size: Any
        is_mean: bool  # TFLite's mean rounds unlike its pool
        numerics: str

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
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
    name = "adaptive_max_pool"

    class Options(NamedTuple):
        rank: int
        output_size: Any

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x = _input(operands[0])
        size = _adaptive_size(x, options.rank, options.output_size)
        return cls((*x.shape[:2], *size), x.dtype, None, x, "max", False)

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


def _adaptive_window(in_size: tuple[int, ...], out_size: tuple[int, ...]) -> Window:
    """The largest of the windows. The kernel finds where each one starts and stops."""
    kernel = tuple(
        max(cdiv((i + 1) * m, n) - i * m // n for i in range(n)) for m, n in zip(in_size, out_size)
    )
    ones = (1,) * len(kernel)
    return Window(kernel, ones, ones, ((0, 0),) * len(kernel))
