"""Pixel shuffle and unshuffle, which trade channels for blocks of pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from gpuq.core import checks
from gpuq.core.op import Op, Resizable
from gpuq.core.operand import Operand, Params, dense_strides
from gpuq.dispatch import call
from gpuq.ops.shared.declaration import declare
from gpuq.ops.shared.elementwise import add_copy
from gpuq.quant import QTensor, unchecked
from gpuq.ref import shuffle as ref
from gpuq.ref.values import Array
from gpuq.runtime.plan import Builder

MODES = ("CRD", "DCR")


def pixel_shuffle(
    x: QTensor,
    upscale_factor: int,
    *,
    mode: str = "CRD",
    spatial_dims: int = 2,
    out: torch.Tensor | None = None,
) -> QTensor:
    """From shape (N, C * r * r, H, W) to (N, C, H * r, W * r). The result keeps the parameters of `x`.

    `mode` is the order of the channels, as ONNX names it. "CRD" is PyTorch's, and "DCR" TensorFlow's.
    With `spatial_dims` of 1 or 3, it enlarges a sequence or a volume.
    """
    options = Shuffle.Options(upscale_factor, mode, spatial_dims)
    return unchecked(call(PixelShuffle, (x,), None, options, out), x.qparams)


def pixel_unshuffle(
    x: QTensor, downscale_factor: int, *, mode: str = "CRD", out: torch.Tensor | None = None
) -> QTensor:
    """The inverse of `pixel_shuffle`."""
    options = Shuffle.Options(downscale_factor, mode)
    return unchecked(call(PixelUnshuffle, (x,), None, options, out), x.qparams)


def shuffled_shape(shape: Sequence[int], factor: int, enlarges: bool, rank: int = 2) -> tuple[int, ...]:
    if len(shape) != rank + 2:
        raise ValueError(f"x must have a batch, channels and {rank} spatial axes, got shape {tuple(shape)}")
    images, channels, *size = shape
    if enlarges:
        if channels % factor**rank:
            raise ValueError(
                f"the channels of x must be a multiple of {factor}**{rank}, got shape {tuple(shape)}"
            )
        return images, channels // factor**rank, *(n * factor for n in size)
    if any(n % factor for n in size):
        raise ValueError(f"the height and width of x must be multiples of {factor}, got shape {tuple(shape)}")
    return images, channels * factor**rank, *(n // factor for n in size)


def split_shape(large: Sequence[int], factor: int) -> tuple[int, ...]:
    """The large image's batch and channels, and for each spatial axis its blocks and the places in one."""
    return *large[:2], *(part for n in large[2:] for part in (n // factor, factor))


def small_order(mode: str, rank: int = 2) -> tuple[int, ...]:
    """The order in which the small image holds the axes of `split_shape`."""
    blocks, places = range(2, 2 * rank + 2, 2), range(3, 2 * rank + 2, 2)
    return (0, 1, *places, *blocks) if mode == "CRD" else (0, *places, 1, *blocks)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


@dataclass(frozen=True)
class Shuffle(Op):
    x: Operand
    factor: int
    mode: str

    enlarges = True

    class Options(NamedTuple):
        factor: int
        mode: str
        spatial_dims: int = 2

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x = checks.quantized("x", operands[0], checks.INTEGERS)
        checks.channel_axis("x", x.params, None)
        factor = checks.integer("upscale_factor" if cls.enlarges else "downscale_factor", options.factor, 1)
        rank = checks.integer("spatial_dims", options.spatial_dims, 1)
        if rank > 3:
            raise ValueError(f"spatial_dims must be at most 3, got {rank}")
        shape = shuffled_shape(x.shape, factor, cls.enlarges, rank)
        return cls(shape, x.dtype, None, x, factor, checks.one_of("mode", options.mode, MODES))

    def reference(self, operands: list[Any], y: Any) -> Array:
        return self.moved(operands[0].data)

    def moved(self, data: Array) -> Array:
        return (ref.shuffle if self.enlarges else ref.unshuffle)(data, self.shape, self.factor, self.mode)

    def resizable(self) -> dict[int, Resizable]:
        rule = Resizable(outputs=self.factor) if self.enlarges else Resizable(inputs=self.factor)
        return {0: Resizable()} | dict.fromkeys(range(2, len(self.shape)), rule)

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, channels_last=True)

    def plan(self, out: Operand, builder: Builder) -> None:
        """One copy between views that have the same axes."""
        large, small = (out, self.x) if self.enlarges else (self.x, out)
        split, order = split_shape(large.shape, self.factor), small_order(self.mode, len(self.shape) - 2)
        views = (
            large.stand_in().view(split),
            small.stand_in().view([split[axis] for axis in order]).permute(inverse(order)),
        )
        large, small = (operand.view(split, view.stride()) for operand, view in zip((large, small), views))
        add_copy(builder, *((large, small) if self.enlarges else (small, large)))


class PixelShuffle(Shuffle):
    name = "pixel_shuffle"


class PixelUnshuffle(Shuffle):
    name = "pixel_unshuffle"
    enlarges = False


def _float_shuffle(
    x: torch.Tensor, *, upscale_factor: int, mode: str = "CRD", spatial_dims: int = 2
) -> torch.Tensor:
    shape, order = (
        shuffled_shape(x.shape, upscale_factor, True, spatial_dims),
        small_order(mode, spatial_dims),
    )
    split = split_shape(shape, upscale_factor)
    return x.reshape([split[axis] for axis in order]).permute(inverse(order)).reshape(shape)


def _float_unshuffle(x: torch.Tensor, *, downscale_factor: int, mode: str = "CRD") -> torch.Tensor:
    shape = shuffled_shape(x.shape, downscale_factor, enlarges=False)
    return x.reshape(split_shape(x.shape, downscale_factor)).permute(small_order(mode)).reshape(shape)


_declare: Any = partial(declare, selects=True, moves=True, centered=True)
_declare("pixel_shuffle", pixel_shuffle, _float_shuffle, "PixelShuffle")
_declare("pixel_unshuffle", pixel_unshuffle, _float_unshuffle, "PixelUnshuffle")
