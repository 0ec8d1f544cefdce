"""ResNet-50's convolutions, each with bias and ReLU, beside cuDNN's."""

from collections import Counter
from functools import partial
from typing import NamedTuple

import gpuq
from gpuq.bench import cudnn_int8, ops, peers
from gpuq.bench.cases import Case, Setting, add_peer, checked_seconds
from gpuq.bench.results import Row

# As after a ReLU inside a model, so that the kernels and tuning entries are the model's.
_AFTER_RELU = gpuq.QParams(0.02, -128)


class Shape(NamedTuple):
    size: int
    inputs: int
    outputs: int
    kernel: int
    stride: int

    def __str__(self) -> str:
        return f"{self.size}x{self.size} {self.inputs}>{self.outputs} k{self.kernel} s{self.stride}"


def resnet50_shapes() -> Counter[Shape]:
    """Each shape, and how many layers have it."""
    shapes, size, channels = [Shape(224, 3, 64, 7, 2)], 56, 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        shapes.append(Shape(size, channels, 4 * width, 1, stride))
        for step in (stride, *[1] * (blocks - 1)):
            shapes += [Shape(size, channels, width, 1, 1), Shape(size, width, width, 3, step)]
            size, channels = size // step, 4 * width
            shapes.append(Shape(size, width, channels, 1, 1))
    return Counter(shapes)


def cases(setting: Setting) -> list[Case]:
    shapes = list(resnet50_shapes().items())[: 4 if setting.tiny else None]
    return [
        Case(f"layers/{shape} n{batch}", partial(_time, shape, count, batch, setting))
        for batch in (256, 32)
        for shape, count in shapes
    ]


def _time(shape: Shape, count: int, batch: int, setting: Setting) -> Row:
    size, padding = 4 if setting.tiny else shape.size, shape.kernel // 2
    data = ops.Data((setting.batch(batch), shape.inputs, size, size), setting.device)
    x, packed = data.q(_AFTER_RELU), data.weight(shape.outputs, shape.inputs, shape.kernel, shape.kernel)
    conv = partial(
        gpuq.conv2d,
        weight=packed,
        stride=shape.stride,
        padding=padding,
        qparams=_AFTER_RELU,
        activation="relu",
    )
    row = Row(checked_seconds(conv, (x,), setting), values={"count": count})
    ops.add_floor(row, conv, (x,), setting)
    weight, bias, geometry = packed.weight, packed.bias, (shape.stride, padding, setting)
    assert bias is not None
    add_peer(
        row,
        peers.CUDNN,
        lambda: cudnn_int8.seconds(x.data, weight.data, bias, weight.qparams.scale, *geometry),
    )
    add_peer(row, peers.EAGER_FP16, lambda: peers.fp16_conv(x.data, weight.data, *geometry))
    return row
