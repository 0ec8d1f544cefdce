"""Blocks of ResNets, MobileNets and EfficientNets at their real sizes, with random weights."""

import torch

from gpuq import QParams
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from tests.support import random_q

RELU, SIGNED = QParams(0.05, -128), QParams(0.08, 3)


class Block:
    def __init__(self, channels, size, qparams=RELU):
        self.graph = Graph()
        self.x = self.graph.input("x", (1, channels, size, size), torch.int8, qparams, free=(0,))
        self.x = self.graph.add("max_pool", self.x, kernel_size=1)  # as within a model: channels last
        self.channels = {self.x: channels}

    def conv(self, x, out, kernel=1, stride=1, groups=1, activation="relu", residual=None, per_channel=False):
        depth, seed = self.channels[x] // groups, len(self.graph.nodes)
        scale = 1 / 90 / (depth * kernel**2) ** 0.5
        weight = random_q((out, depth, kernel, kernel), QParams([scale] * out, 0, axis=0), seed, "cpu")
        y = RELU if activation in ("relu", "relu6") else SIGNED
        if per_channel:
            y = QParams([y.scale * (1 + i % 3) for i in range(out)], y.zero_point, axis=1)
        options = {"stride": stride, "padding": kernel // 2, "groups": groups, "activation": activation}
        name = self.graph.add("conv", x, self.graph.constant(weight), None, residual, qparams=y, **options)
        self.channels[name] = out
        return name

    def finish(self, *outputs):
        self.graph.outputs = outputs
        return Model(self.graph)


def stem(channels, kernel):
    b = Block(3, 224, SIGNED)
    y = b.conv(b.x, channels, kernel, 2)
    return b.finish(b.graph.add("max_pool", y, kernel_size=3, stride=2, padding=1))


def basic(channels, size, stride=1):
    b = Block(channels // stride, size * stride)
    other = b.x if stride == 1 else b.conv(b.x, channels, 1, stride, activation=None)
    return b.finish(b.conv(b.conv(b.x, channels, 3, stride), channels, 3, residual=other))


def bottleneck(channels, size, stride=1):
    b = Block(4 * channels // stride, size * stride)
    other = b.x if stride == 1 else b.conv(b.x, 4 * channels, 1, stride, activation=None)
    y = b.conv(b.conv(b.conv(b.x, channels), channels, 3, stride), 4 * channels, residual=other)
    return b.finish(y, b.conv(y, channels))


def inverted(channels, size, kernel=3, stride=1, excited=False):
    b, wide = Block(channels, size * stride, SIGNED), 6 * channels
    activation = "fast_silu" if excited else "relu6"
    y = b.conv(
        b.conv(b.x, wide, activation=activation, per_channel=True), wide, kernel, stride, wide, activation
    )
    if excited:
        pooled = b.graph.add("mean", y, dims=(2, 3), keepdim=True, qparams=SIGNED)
        b.channels[pooled] = wide
        factors = b.conv(b.conv(pooled, 16, activation=activation), wide, activation="sigmoid")
        y = b.graph.add("mul", y, factors, qparams=SIGNED)
        b.channels[y] = wide
    y = b.conv(y, channels, activation=None, residual=b.x if stride == 1 else None)
    return b.finish(y, b.conv(y, wide, activation=activation, per_channel=True))


def dense(channels, size):
    b = Block(channels, size, SIGNED)
    terms = (b.graph.constant(torch.linspace(*ends, channels)) for ends in ((0.5, 2), (-1, 1)))
    y = b.graph.add("affine", b.x, *terms, qparams=RELU, activation="relu")
    b.channels[y] = channels
    return b.finish(b.conv(b.conv(y, 128), 32, 3, activation=None))


BLOCKS = {
    "resnet stem": lambda: stem(64, 7),
    "mobilenet stem": lambda: stem(32, 3),
    "basic 64": lambda: basic(64, 56),
    "basic 256, strided": lambda: basic(256, 14, 2),
    "basic 512": lambda: basic(512, 7),
    "bottleneck 64": lambda: bottleneck(64, 56),
    "bottleneck 128, strided": lambda: bottleneck(128, 28, 2),
    "bottleneck 256": lambda: bottleneck(256, 14),
    "bottleneck 512, strided": lambda: bottleneck(512, 7, 2),
    "inverted 16, strided": lambda: inverted(16, 56, stride=2),
    "inverted 64": lambda: inverted(64, 14),
    "inverted 80, 5x5": lambda: inverted(80, 14, 5),
    "inverted 96": lambda: inverted(96, 14),
    "inverted 192": lambda: inverted(192, 7),
    "inverted 160": lambda: inverted(160, 7),
    "dense 416": lambda: dense(416, 28),
    "dense 512": lambda: dense(512, 14),
    "excited 40": lambda: inverted(40, 28, 5, excited=True),
}
