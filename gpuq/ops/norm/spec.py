"""The norms' checks and launches. The operands are (x, weight, bias, slope), and any residual."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from gpuq.core import checks
from gpuq.core.op import Op, Resizable
from gpuq.core.operand import VECTOR, Operand, Params, dense_strides
from gpuq.kernels import norm as kernels
from gpuq.ops.shared.elementwise import add_copy, limits
from gpuq.ops.shared.pixels import as_pixel_rows, channel_block, pixel_rows_output, row_pitch
from gpuq.ops.shared.rounding import packed_rounding
from gpuq.ref import norm as ref
from gpuq.ref.epilogue import Finish
from gpuq.ref.values import Array
from gpuq.runtime.launches import Counters, Multiple, cdiv, index_type, launch, power_of_two, varies
from gpuq.runtime.plan import Builder

# Bytes in a tile: a vector for each thread of four warps.
_TILE = 128 * VECTOR
# Enough blocks of four warps on each processor to keep memory busy.
_BLOCKS_PER_PROCESSOR = 8
# The squares of this many bytes still sum within int32.
_MOST_ROWS = 2**15
# The channels of a tile while a group norm's last block works out their gains.
_GROUP_TILE = 256
# Past this length, several blocks share each row of a layer norm.
_LONGEST_ROW = 2**14
# Past this many values, a layer norm's columns would not fit int32.
_MOST_VALUES = 2**30


@dataclass(frozen=True)
class Norm(Op):
    x: Operand
    weight: Operand | None
    bias: Operand | None
    slope: Operand | None
    eps: float
    finish: Finish

    in_place: ClassVar[tuple[int, ...]] = (0,)

    @classmethod
    def _checked(
        cls,
        operands: list[Any],
        y: Params | None,
        options: Any,
        terms: tuple[int, ...],
        channel_axis: int | None,
        **fields: Any,
    ) -> Self:
        """`terms` is the shape of the weight and the bias."""
        x, weight, bias, slope = operands[:4]
        y = checks.result(y)
        checks.channel_axis("x", x.params, channel_axis)
        checks.channel_axis("qparams", y, channel_axis)
        for name, value in (("weight", weight), ("bias", bias)):
            if value is not None and checks.plain(name, value, checks.FLOATS).shape != terms:
                raise ValueError(f"{name} must have shape {terms}, got {value.shape}")
        if not isinstance(options.eps, Real) or not 0 <= float(options.eps) < 2**127:
            raise ValueError(f"eps must be a finite number that is not negative, got {options.eps!r}")
        activation, slope = checks.prelu(options.activation, slope, 1 if channel_axis is None else terms[0])
        finish = checks.finish(activation, options.clamp, y.dtype)
        eps = float(np.float32(options.eps))
        return cls(x.shape, y.dtype, y, x, weight, bias, slope, eps, finish, **fields)

    def _terms(self, builder: Builder, residual: Operand | None = None) -> kernels.Terms:
        def dense(term: Operand | None, default: float) -> Any:
            if term is None or term.strides == dense_strides(term.shape, channels_last=False):
                return term or default
            copy = builder.scratch(term.shape, term.dtype)
            add_copy(builder, copy, term)
            return copy

        x, y = self.x.params, self.y
        weight, bias, slope = (
            dense(self.weight, 1.0),
            dense(self.bias, 0.0),
            dense(self.slope, self.finish.slope),
        )
        added = (residual.params.scale, residual.params.zero_point) if residual else (1.0, 0)
        return kernels.Terms(x.scale, x.zero_point, weight, bias, y.scale, y.zero_point, slope, *added)

    @property
    def _unroll(self) -> int:
        """An activation that divides needs the registers of several tiles."""
        return 1 if self.finish.activation in ("silu", "sigmoid", "hardsigmoid") else kernels.UNROLL.value

    def _form(
        self, tensors: Sequence[Operand], terms: kernels.Terms, builder: Builder, **tile: int
    ) -> kernels.Norm:
        return kernels.Norm(
            varies=kernels.Terms(*map(varies, terms)),
            activation=self.finish.activation,
            rounding=packed_rounding(self.y, self.finish, builder.gpu),
            index_type=index_type(*tensors),
            late_residual=self.finish.late_residual,
            **tile,
        )


@dataclass(frozen=True)
class GroupNorm(Norm):
    groups: int
    residual: Operand | None

    name = "group_norm"
    in_place = (0, 4)

    class Options(NamedTuple):
        num_groups: int | None  # None for an instance norm
        eps: float
        activation: Any
        clamp: tuple[int, int] | None
        late_residual: bool

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x, groups, residual = checks.quantized("x", operands[0]), options.num_groups, operands[4]
        if len(x.shape) < 2 + (groups is None):
            raise ValueError(f"x must have shape (N, C, ...), got {x.shape}")
        if groups is not None and x.shape[1] % checks.integer("num_groups", groups, 1):
            raise ValueError(f"num_groups must divide the channels of x of shape {x.shape}, got {groups}")
        if residual is not None:
            if checks.quantized("residual", residual).shape != x.shape:
                raise ValueError(f"residual must have the shape of x, {x.shape}, got {residual.shape}")
            checks.channel_axis("residual", residual.params, 1)
        spec = cls._checked(
            operands, y, options, x.shape[1:2], 1, groups=groups or x.shape[1], residual=residual
        )
        if not options.late_residual:
            return spec
        if residual is None:
            raise ValueError("late_residual needs a residual, got None")
        return replace(spec, finish=spec.finish._replace(post_affine=(1.0, 0.0), late_residual=True))

    def reference(self, operands: list[Any], y: Any) -> Array:
        x, weight, bias, slope, residual = operands
        finish = self.finish.with_slopes(slope, len(self.shape) - 2)
        return ref.group_norm(x, weight, bias, residual, y, self.groups, self.eps, finish)

    def resizable(self) -> dict[int, Resizable]:
        return {0: Resizable()} | dict.fromkeys(range(2, len(self.shape)), Resizable(periodic=False))

    def followers(self) -> dict[int, tuple[int, ...]]:
        return {4: (1,) * len(self.shape)} if self.residual else {}

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, channels_last=True)

    @property
    def bytes(self) -> int:
        """The input is read twice: for its statistics, and to normalize it."""
        return super().bytes + self.x.nbytes

    def plan(self, out: Operand, builder: Builder) -> None:
        x, residual = as_pixel_rows(builder, self.x), self.residual and as_pixel_rows(builder, self.residual)
        with pixel_rows_output(builder, out) as result:
            self._add_launches(x, residual, result, builder)

    def _add_launches(self, x: Operand, residual: Operand | None, out: Operand, builder: Builder) -> None:
        tensors, terms = {"x": x, "out": out, "residual": residual or x}, self._terms(builder, residual)
        images, channels, pixels = *self.shape[:2], prod(self.shape[2:])
        # With few channels, a row holds several pixels, so that the accesses stay wide.
        joined = VECTOR // channels if VECTOR % channels == 0 else 1
        if pixels % joined or {*map(row_pitch, tensors.values())} != {channels}:
            joined = 1
        width, rows = joined * channels, pixels // joined
        columns = channel_block(width, min(power_of_two(width), VECTOR), 128)
        pitches = {f"{name}_pitch": joined * row_pitch(tensor) for name, tensor in tensors.items()}
        tile = {"channels": channels, "width": width, "rows": _TILE // columns, "columns": columns}
        unroll = cdiv(self._unroll, 2) if residual else self._unroll
        form = self._form([*tensors.values()], terms, builder, unroll=unroll, **tile, **pitches)

        step, tiles = kernels.UNROLL.value * form.rows, images * cdiv(width, columns)
        splits = cdiv(_BLOCKS_PER_PROCESSOR * builder.gpu.processors, tiles)
        span = min(step * cdiv(rows, step * splits), _MOST_ROWS)
        size = channels // self.groups
        members = min(power_of_two(size), _GROUP_TILE)
        lines = builder.scratch((images, 3, channels), torch.float32)
        grid = [tiles * cdiv(rows, span)]
        shared: dict[str, Any] = {
            "x": x,
            "lines": lines,
            "terms": terms,
            "rows": rows,
            "span": span,
            "N": form,
        }
        builder.add(
            launch(
                kernels.group_statistics,
                grid,
                counters=Counters(2 * images * (2 * channels + 1)),
                eps=self.eps,
                one=2.0 ** ref.fraction_bits(pixels * size),
                G=kernels.Groups(self.groups, size, _GROUP_TILE // members, members),
                **shared,
            )
        )
        clamp = limits(self.y, self.finish)[:2]
        builder.add(launch(kernels.group_normalize, grid, residual=residual, out=out, clamp=clamp, **shared))


@dataclass(frozen=True)
class LayerNorm(Norm):
    axes: tuple[int, ...]

    name = "layer_norm"

    class Options(NamedTuple):
        normalized_shape: Any
        dim: int | None
        eps: float
        activation: Any
        clamp: tuple[int, int] | None

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x, given = checks.quantized("x", operands[0]), options.normalized_shape
        sizes = given if isinstance(given, (tuple, list)) else [given]
        shape, rank = tuple(checks.integer("normalized_shape", n, 0) for n in sizes), len(x.shape)
        first = rank - len(shape) if options.dim is None else checks.dimension("dim", options.dim, rank)
        axes = tuple(range(first, first + len(shape)))
        if not shape or first < 0 or x.shape[first : first + len(shape)] != shape:
            place = "the last axes" if options.dim is None else f"the axes from {options.dim} on"
            raise ValueError(f"normalized_shape {shape} must be that of {place} of x of shape {x.shape}")
        if prod(shape) > _MOST_VALUES:
            raise ValueError(f"normalized_shape must hold at most 2**30 values, got {shape}")
        return cls._checked(operands, y, options, shape, first if len(shape) == 1 else None, axes=axes)

    def reference(self, operands: list[Any], y: Any) -> Array:
        x, weight, bias, slope = operands
        finish = self.finish.with_slopes(slope, len(self.shape) - 1 - self.axes[-1])
        return ref.layer_norm(x, weight, bias, y, self.axes, self.eps, finish)

    def resizable(self) -> dict[int, Resizable]:
        return dict.fromkeys(self._others, Resizable())

    @property
    def _others(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.axes]

    @property
    def strides(self) -> tuple[int, ...]:
        """The normalized axes are the innermost."""
        order = [*self._others, *self.axes]
        strides = dense_strides([self.shape[axis] for axis in order], channels_last=False)
        return tuple(strides[order.index(axis)] for axis in range(len(order)))

    @property
    def _width(self) -> int:
        return prod(self.shape[axis] for axis in self.axes)

    @property
    def bytes(self) -> int:
        """Long rows are read in two launches."""
        return super().bytes + self.x.nbytes * (self._width > _LONGEST_ROW)

    def plan(self, out: Operand, builder: Builder) -> None:
        def in_rows(operand: Operand) -> Operand:
            if self._pitch(operand) is not None:
                return operand
            return builder.scratch([operand.numel], operand.dtype).view(self.shape, self.strides)

        x, result = in_rows(self.x), in_rows(out)
        if x is not self.x:
            add_copy(builder, x, self.x)
        self._add_launches(x, result, self._terms(builder), builder)
        if result is not out:
            add_copy(builder, out, result)

    def _pitch(self, x: Operand) -> int | None:
        """Elements from row to row, if the normalized values lie in dense rows that are evenly spaced."""
        outer, inner = (
            [(x.shape[axis], x.strides[axis]) for axis in axes if x.shape[axis] > 1]
            for axes in (self._others, self.axes)
        )
        steps = [*pairwise(outer), *pairwise([*inner, (1, 1)])]
        if any(stride != n * step for (_, stride), (n, step) in steps):
            return None
        return outer[-1][1] if outer else self._width

    def _add_launches(self, x: Operand, out: Operand, terms: kernels.Terms, builder: Builder) -> None:
        width = self._width
        rows, is_long = x.numel // width, width > _LONGEST_ROW
        columns = _TILE if is_long else channel_block(width, min(power_of_two(width), 32), 512)
        tile = {"rows": 1 if is_long else min(self._unroll * _TILE // columns, 256), "columns": columns}
        pitches: Any = {"x_pitch": self._pitch(x), "out_pitch": self._pitch(out)}
        form = self._form((x, out), terms, builder, channels=width, width=width, **tile, **pitches)
        # Few enough parts that each block of the second launch can add them all up.
        span = columns * max(cdiv(width, columns * _TILE), 4) if is_long else width
        grid = [cdiv(rows, form.rows), cdiv(width, span)]
        shared: dict[str, Any] = {
            "x": x,
            "partial_sums": builder.scratch((rows, grid[1], 2), torch.int64) if is_long else None,
            "terms": terms,
            "clamp": limits(self.y, self.finish)[:2],
            "rows": rows,
            "width": Multiple(width),
            "span": Multiple(span),
            "eps": self.eps,
            "one": 2.0 ** ref.multiplier_bits(width),
            "N": form,
        }
        for target in (None, out) if is_long else (out,):
            builder.add(launch(kernels.layer_norm, grid, out=target, **shared))
