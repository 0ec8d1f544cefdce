"""Pixel shuffle and unshuffle, which trade channels for blocks of pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from gpuq.core import checks
from gpuq.core.op import Op, Resizable
from gpuq.core.operand import Operand, Params
from gpuq.dispatch import call
from gpuq.ops.shared.declaration import declare
from gpuq.ops.shared.elementwise import add_copy
from gpuq.quant import QTensor, unchecked
from gpuq.ref import shuffle as ref
from gpuq.ref.values import Array
from gpuq.runtime.plan import Builder

# The large image splits into the axes (batch, channel, block row, row in it, block column, column in it).
# By mode, the small image holds those axes in this order.
ORDERS = {"CRD": (0, 1, 3, 5, 2, 4), "DCR": (0, 3, 5, 1, 2, 4)}


def pixel_shuffle(
    x: QTensor, upscale_factor: int, *, mode: str = "CRD", out: torch.Tensor | None = None
) -> QTensor:
    """From shape (N, C * r * r, H, W) to (N, C, H * r, W * r). The result keeps the parameters of `x`.

    `mode` is the order of the channels, as ONNX names it. "CRD" is PyTorch's, and "DCR" TensorFlow's.
    """
    return unchecked(call(PixelShuffle, (x,), None, Shuffle.Options(upscale_factor, mode), out), x.qparams)


def pixel_unshuffle(
    x: QTensor, downscale_factor: int, *, mode: str = "CRD", out: torch.Tensor | None = None
) -> QTensor:
    """The inverse of `pixel_shuffle`."""
    options = Shuffle.Options(downscale_factor, mode)
    return unchecked(call(PixelUnshuffle, (x,), None, options, out), x.qparams)


def shuffled_shape(shape: Sequence[int], factor: int, enlarges: bool) -> tuple[int, ...]:
    if len(shape) != 4:
        raise ValueError(f"x must have shape (N, C, H, W), got {tuple(shape)}")
    images, channels, height, width = shape
    if enlarges:
        if channels % factor**2:
            raise ValueError(f"the channels of x must be a multiple of {factor}**2, got shape {tuple(shape)}")
        return images, channels // factor**2, height * factor, width * factor
    if height % factor or width % factor:
        raise ValueError(f"the height and width of x must be multiples of {factor}, got shape {tuple(shape)}")
    return images, channels * factor**2, height // factor, width // factor


def split_shape(large: Sequence[int], factor: int) -> tuple[int, ...]:
    """The six axes of `ORDERS`."""
    return *large[:2], large[2] // factor, factor, large[3] // factor, factor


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

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: Options) -> Self:
        x = checks.quantized("x", operands[0], checks.INTEGERS)
        checks.channel_axis("x", x.params, None)
        factor = checks.integer("upscale_factor" if cls.enlarges else "downscale_factor", options.factor, 1)
        shape = shuffled_shape(x.shape, factor, cls.enlarges)
        return cls(shape, x.dtype, None, x, factor, checks.one_of("mode", options.mode, ORDERS))

    def reference(self, operands: list[Any], y: Any) -> Array:
        return self.moved(operands[0].data)

    def moved(self, data: Array) -> Array:
        return (ref.shuffle if self.enlarges else ref.unshuffle)(data, self.shape, self.factor, self.mode)

    def resizable(self) -> dict[int, Resizable]:
        rule = Resizable(outputs=self.factor) if self.enlarges else Resizable(inputs=self.factor)
        return {0: Resizable(), 2: rule, 3: rule}

    def plan(self, out: Operand, builder: Builder) -> None:
        """One copy between views that have the same six axes."""
        large, small = (out, self.x) if self.enlarges else (self.x, out)
        split, order = split_shape(large.shape, self.factor), ORDERS[self.mode]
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


def _float_shuffle(x: torch.Tensor, *, upscale_factor: int, mode: str = "CRD") -> torch.Tensor:
    shape, order = shuffled_shape(x.shape, upscale_factor, enlarges=True), ORDERS[mode]
    split = split_shape(shape, upscale_factor)
    return x.reshape([split[axis] for axis in order]).permute(inverse(order)).reshape(shape)


def _float_unshuffle(x: torch.Tensor, *, downscale_factor: int, mode: str = "CRD") -> torch.Tensor:
    shape = shuffled_shape(x.shape, downscale_factor, enlarges=False)
    return x.reshape(split_shape(x.shape, downscale_factor)).permute(ORDERS[mode]).reshape(shape)


_declare: Any = partial(declare, selects=True, moves=True, centered=True)
_declare("pixel_shuffle", pixel_shuffle, _float_shuffle, "PixelShuffle")
_declare("pixel_unshuffle", pixel_unshuffle, _float_unshuffle, "PixelUnshuffle")
