"""Small graphs of the blocks that fusion looks for, in a form that depends on the seed."""

import random
from contextlib import contextmanager
from math import inf
from unittest import mock

import torch

import gpuq
from gpuq.ops.conv import fusion
from gpuq.ops.conv.choices import Choices
from gpuq.quant import RANGES
from tests.graph.networks import Network
from tests.kernels.draws import BYTES, NUMERICS


@contextmanager
def eager_fusion():
    """Within this block the fewest launches win, where the cost model would keep small layers apart."""
    seconds = fusion._seconds
    with (
        mock.patch.object(fusion, "_seconds", lambda call, gpu: 1 if seconds(call, gpu) < inf else inf),
        mock.patch.object(Choices, "idles_the_card", return_value=False),
    ):
        yield


def no_fusion():
    return mock.patch("gpuq.graph.runner.fuse")


def network(seed, channels, **fixed):
    pick = random.Random(seed).choice
    options = {"dtype": pick(BYTES), "numerics": pick(NUMERICS), "size": pick((5, 7, 10))} | fixed
    net = Network(seed, channels=channels, quantized_input=channels > 4, **options)
    net.weight_zero_points = False
    return net


def bottleneck(seed, shortcut=False, imported=False):
    """ResNet's, and the first layer of the next. An imported one has its add as a node."""
    net = network(seed, 32)
    narrow, wide = net.random.choice(((16, 64), (24, 80), (40, 48)))
    x, stride = net.conv(net.x, wide), net.random.choice((1, 2)) if shortcut else 1
    other = net.conv(x, wide, stride=stride) if shortcut else x
    y = net.conv(net.conv(net.x, narrow, 3), narrow, 3, stride=stride, activation="relu")
    if imported:
        y = net.op("add", *net.random.sample([net.conv(y, wide), other], 2), activation="relu")
    else:
        y = net.conv(y, wide, residual=other, activation="relu")
    return net.finish([y, net.conv(y, narrow, activation="relu")])


def inverted_residual(seed, kernel=3):
    net = network(seed, 16)
    pick = net.random.choice
    narrow, wide, stride = pick((16, 24)), pick((32, 72, 96)), pick((1, 2))
    x = net.conv(net.x, narrow, 3)
    y = net.conv(x, wide, 3, activation="relu6")
    y = net.conv(y, wide, kernel, groups=wide, stride=stride, activation=pick(("relu6", "hardswish")))
    y = net.conv(y, narrow, residual=x if stride == 1 else None)
    return net.finish([y, net.conv(y, pick((48, 144)), activation="relu6")])


def strided_inverted_residual(seed):
    """With any padding. Odd seeds have an image that is wider than tall, and the next block's first layer."""
    pick = random.Random(seed).choice
    net = network(seed, pick((8, 16, 24)), numerics="onnx", size=pick((9, 12, 18)))
    x = net.graph.add("max_pool", net.x, kernel_size=(1 + 3 * (seed % 2), 1), stride=1)
    wide, padding = (
        pick((32, 72, 96)),
        ([(1, 1)] * 2, [(0, 1)] * 2, [(0, 0), (1, 1)], [(2, 1), (1, 3)])[seed % 4],
    )
    y = net.conv(x, wide, activation=pick((None, "relu6")), qparams=net.qparams())
    y = net.conv(y, wide, 3, groups=wide, stride=2, padding=padding, activation="relu", qparams=net.qparams())
    y = net.conv(y, pick((16, 24)))
    return net.finish([y, net.conv(y, 48, activation="relu6")] if seed % 2 else y)


def squeeze_excite(seed):
    net = network(seed, 48, dtype=torch.int8, numerics="onnx")
    x = net.conv(net.x, 48, 3, groups=48, qparams=net.qparams(net.random.choice((1, 48))))
    factors = net.conv(net.conv(net.op("mean", x, dims=(2, 3), keepdim=True), 12), 48, activation="sigmoid")
    return net.finish(net.conv(net.op("mul", *net.random.sample([x, factors], 2)), 24))


def excited_residual(seed):
    """The end of an SE-ResNet's block. The multiply and the add each have their own numerics."""
    pick = random.Random(seed).choice
    channels = pick((16, 48, 80))
    net, per_channel = network(seed, channels), seed % 2
    numerics = ["onnx"] if per_channel else NUMERICS

    def drawn():
        return net.qparams(pick((1, channels)) if per_channel else 1)

    def binary(op, *operands, **options):
        net.numerics = pick((*numerics, *["onnx:as_uint8"] * (net.dtype == torch.int8)))
        return net.op(op, *net.random.sample(operands, 2), qparams=drawn(), **options)

    x = net.conv(net.x, channels, qparams=drawn())
    factors = net.conv(net.op("mean", net.x, dims=(2, 3), keepdim=True), pick((1, channels)))
    y = binary("mul", x, factors, activation=pick((None, None, "relu6")))
    other = pick((net.x, net.x, x, factors))
    return net.finish(binary(pick(("add", "add", "sub")), y, other, activation=pick((None, "relu", "silu"))))


def dense_block(seed):
    """DenseNet's: batch norms of a growing concatenation, before 1x1 layers."""
    net = network(seed, 16)
    pick, x = net.random.choice, net.conv(net.x, 32, qparams=net.shared)
    for count in (32, 48):
        terms = [net.graph.constant(torch.linspace(*ends, count)) for ends in ((-1, 2), (1, -1))]
        zero_point = pick((RANGES[net.dtype][0], net.shared.zero_point))
        scales = gpuq.QParams(net.qparams(count).scale, zero_point, net.dtype, 1)
        y = net.graph.add("affine", x, *terms, qparams=scales, activation=pick((None, "relu")))
        y = net.graph.add("reinterpret", y, qparams=gpuq.QParams(0.05, zero_point, net.dtype))
        x = net.op("cat", x, net.conv(y, 16, qparams=net.shared), dim=1, qparams=net.shared)
    return net.finish(x)


def table(seed):
    net = network(seed, 16)
    y = net.conv(net.x, 16, 3, groups=net.random.choice((1, 16)))
    return net.finish(net.graph.add("lookup", y, net.constant((256,), net.qparams())))


def pooled_stem(seed, size=None):
    """Any image size, first layer and pool that one launch can run."""
    pick = random.Random(seed).choice
    net = network(seed, pick((1, 3, 4)), size=size or pick((9, 12, 22, 27)))
    channels, (kernel, stride) = pick((24, 64, 80)), pick(((7, 2), (3, 2), (3, 1), (5, 3), (7, 4)))
    y = net.qparams(pick((1, channels)))
    x = net.conv(net.x, channels, kernel, stride=stride, activation=pick((None, "relu", "relu6")), qparams=y)
    padding = [(pick((0, 1)), pick((0, 1))) for _ in range(2)]
    window = {
        "kernel_size": 3 - (seed % 3 == 2),
        "stride": 2,
        "padding": padding,
        "ceil_mode": pick((False, True)),
    }
    net.graph.add("max_pool", x, **window, name="pool")
    return net.finish("pool")


def averaged(seed):
    """A depthwise layer, perhaps an imported file's table, and the mean of each image."""
    pick = random.Random(seed).choice
    channels = pick((24, 48, 80))
    net = network(seed, channels, size=pick((5, 10, 19)))
    x = net.conv(net.x, channels, pick((3, 5)), groups=channels, stride=pick((1, 2)), qparams=net.qparams())
    x = net.graph.add("lookup", x, net.constant((256,), net.qparams())) if seed % 2 else x
    if seed % 4 == 2:
        return net.finish([x, net.op("avg_pool", x, kernel_size=tuple(net.value(x).shape[2:]))])
    return net.finish([x, net.op("mean", x, dims=(2, 3), keepdim=True)])


def stem(seed):
    """The image has a scale for each channel, which the staging applies."""
    net = network(seed, 3, dtype=torch.int8, numerics="onnx")
    x = net.graph.add("quantize", "x", qparams=gpuq.QParams([0.03, 0.05, 0.0625], 7, axis=1))
    x = net.graph.add("reinterpret", x, qparams=gpuq.QParams(0.0625, 7))
    return net.finish(net.conv(x, 16, net.random.choice((3, 7)), stride=2))
