"""The reference under numerics "tflite" and "xnnpack" equals LiteRT, bit for bit."""

import random

import pytest
import torch

import gpuq
from gpuq import QParams, QTensor
from gpuq.quant import RANGES
from tests.oracles import litert
from tests.support import assert_same, random_q

pytestmark = pytest.mark.usefixtures("reference")

ROUNDS = 12


class Draw(random.Random):
    """Seeded operands. Powers of two expose tie rules, and decimals the order of operations."""

    def __init__(self, seed, dtype):
        super().__init__(seed)
        self.dtype, self.style = dtype, seed % 3

    def scale(self, near):
        value = near * 2 ** self.uniform(-1.5, 1.5)
        return (2.0 ** torch.tensor(value).log2().round().item(), float(f"{value:.0e}"), value)[self.style]

    def qparams(self, near=0.05):
        low, high = RANGES[self.dtype]
        return QParams(self.scale(near), self.randint(low + 40, high - 40), self.dtype)

    def tensor(self, shape, qparams=None):
        return random_q(shape, qparams or self.qparams(), self.getrandbits(31), "cpu")

    def activation(self):
        return self.choice([None, None, "relu", "relu6"])

    def layer(self, x, shape, axis, depth):
        """A weight whose output channels lie on `axis`, its bias, and the result's parameters."""
        channels = shape[axis]
        if self.dtype == torch.uint8:
            qparams = QParams(self.scale(0.01), self.randint(120, 135), torch.uint8)
        elif self.random() < 0.5:
            qparams = QParams(self.scale(0.01))
        else:
            qparams = QParams([self.scale(0.01) for _ in range(channels)], axis=axis)
        # Small weights give large multipliers, and so many ties.
        spread = self.choice([3, 120])
        data = self.tensor(shape, QParams(1.0)).data.int() % (2 * spread + 1) - spread + qparams.zero_point
        scales = (torch.tensor(qparams.scale) * x.qparams.scale).flatten().tolist()
        bias = self.tensor((channels,), QParams(1.0)).data.int() * spread
        return (
            QTensor(data.to(self.dtype), qparams),
            QTensor(bias, QParams(scales, 0, torch.int32, 0)),
            self.qparams(x.qparams.scale * 0.01 * spread * depth**0.5),
        )


@pytest.fixture(params=[torch.int8, torch.uint8], ids=["int8", "uint8"])
def draws(request):
    return [Draw(seed, request.param) for seed in range(ROUNDS)]


@pytest.fixture(params=["tflite", "xnnpack"])
def numerics(request):
    return request.param


def permuted(x, *order, axis=None):
    q = x.qparams
    return QTensor(x.data.permute(order), QParams(q.scale, q.zero_point, q.dtype, axis))


def nchw(x):
    return permuted(x, 0, 3, 1, 2)


def assert_same_image(result, expected):
    assert_same(result.data.permute(0, 2, 3, 1), expected)


def window_options(stride, padding, activation):
    return {
        "strideH": stride,
        "strideW": stride,
        "padding": litert.SAME if padding == "same" else litert.VALID,
        "fusedActivationFunction": litert.ACTIVATIONS[activation],
    }


@pytest.mark.parametrize("depthwise", [False, True])
def test_conv(draws, numerics, depthwise):
    for draw in draws:
        x, size, count = draw.tensor((2, 21, 20, 4)), draw.randint(1, 3), 4 * draw.randint(1, 3)
        stride, dilation = draw.choice([(1, 1), (2, 1), (1, 2)])
        padding, activation = draw.choice(["same", "valid"]), draw.activation()
        options = window_options(stride, padding, activation)
        options |= {"dilationHFactor": dilation, "dilationWFactor": dilation, "numerics": numerics}
        if depthwise:
            w, bias, y = draw.layer(x, (1, size, size, count), 3, size**2)
            options["depthMultiplier"] = count // 4
            expected = litert.run_op("DEPTHWISE_CONV_2D", [x], [w, bias], y, "DepthwiseConv2D", **options)
            w, groups = permuted(w, 3, 0, 1, 2, axis=0), 4
        else:
            w, bias, y = draw.layer(x, (count, size, size, 4), 0, 4 * size**2)
            expected = litert.run_op("CONV_2D", [x], [w, bias], y, "Conv2D", **options)
            w, groups = permuted(w, 0, 3, 1, 2, axis=0), 1
        finish = {"qparams": y, "activation": activation, "numerics": numerics}
        result = gpuq.conv2d(nchw(x), w, bias.data, stride, padding, dilation, groups, **finish)
        assert_same_image(result, expected)


def test_conv_transpose(draws, numerics):
    for draw in draws:
        x, size, activation = draw.tensor((2, 11, 10, 4)), draw.randint(2, 4), draw.activation()
        w, bias, y = draw.layer(x, (6, size, size, 4), 0, size**2)
        file = litert.File()
        operands = [[2, 20 + size, 18 + size, 6], w, file.input(x.shape, x.qparams), bias]
        out = file.op(
            "TRANSPOSE_CONV", operands, y, "TransposeConv", **window_options(2, "valid", activation)
        )
        (expected,) = litert.run(file.finish(out), x, numerics=numerics)
        finish = {"qparams": y, "activation": activation, "numerics": numerics}
        result = gpuq.conv_transpose2d(nchw(x), permuted(w, 3, 0, 1, 2, axis=1), bias.data, 2, **finish)
        assert_same_image(result, expected)


def test_linear(draws, numerics):
    for draw in draws:
        x, activation = draw.tensor((300, 8)), draw.activation()
        w, bias, y = draw.layer(x, (32, 8), 0, 8)
        options = {"fusedActivationFunction": litert.ACTIVATIONS[activation], "numerics": numerics}
        expected = litert.run_op("FULLY_CONNECTED", [x], [w, bias], y, "FullyConnected", **options)
        result = gpuq.linear(x, w, bias.data, qparams=y, activation=activation, numerics=numerics)
        assert_same(result.data, expected)


def every_value(qparams):
    low, high = RANGES[qparams.dtype]
    return QTensor(torch.arange(low, high + 1).to(qparams.dtype), qparams)


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("name", ["add", "sub", "mul"])
def test_every_pair(draws, numerics, name, broadcast):
    for draw in draws:
        a, b = every_value(draw.qparams()), every_value(draw.qparams())
        pairs = (a.data[:, None], b.data) if broadcast else torch.meshgrid(a.data, b.data, indexing="ij")
        a, b = QTensor(pairs[0].contiguous(), a.qparams), QTensor(pairs[1].contiguous(), b.qparams)
        y, activation = draw.qparams(0.1), draw.activation()
        options = {"fusedActivationFunction": litert.ACTIVATIONS[activation], "numerics": numerics}
        expected = litert.run_op(name.upper(), [a, b], [], y, name.title(), **options)
        result = getattr(gpuq, name)(a, b, qparams=y, activation=activation, numerics=numerics)
        assert_same(result.data, expected)


def test_pooling(draws):
    for draw in draws:
        x, size, stride = draw.tensor((2, 11, 12, 8)), draw.randint(2, 5), draw.randint(1, 2)
        padding = draw.choice(["same", "valid"])
        options = window_options(stride, padding, None) | {"filterHeight": size, "filterWidth": size}
        expected = litert.run_op("MAX_POOL_2D", [x], [], x.qparams, "Pool2D", **options)
        assert_same_image(gpuq.max_pool2d(nchw(x), size, stride, padding), expected)
        expected = litert.run_op("AVERAGE_POOL_2D", [x], [], x.qparams, "Pool2D", **options)
        result = gpuq.avg_pool2d(nchw(x), size, stride, padding, count_include_pad=False, numerics="tflite")
        assert_same_image(result, expected)


@pytest.mark.parametrize("keep_dims", [False, True])
@pytest.mark.parametrize("rescale", [False, True])
def test_mean(draws, numerics, rescale, keep_dims):
    for draw in draws:
        x = draw.tensor((4, draw.randint(1, 7), draw.randint(2, 7), 500))
        y = draw.qparams(0.03) if rescale else x.qparams
        expected = litert.run_op("MEAN", [x], [[1, 2]], y, "Reducer", keepDims=keep_dims, numerics=numerics)
        result = gpuq.global_avg_pool(nchw(x), qparams=y, numerics=numerics)
        assert_same(result.data.view(expected.shape), expected)


def test_cat():
    """TFLite rescales only uint8 inputs."""
    for seed in range(5 * ROUNDS):
        draw = Draw(seed, torch.uint8)
        y = draw.qparams()
        parts = [every_value(qparams) for qparams in (draw.qparams(), y, draw.qparams())]
        expected = litert.run_op("CONCATENATION", parts, [], y, "Concatenation", axis=0)
        assert_same(gpuq.cat(parts, qparams=y, numerics="tflite").data, expected)


def test_quantize(draws, numerics):
    for draw in draws:
        y = draw.qparams()
        ties = torch.arange(-600, 600) / 2 * y.scale
        x = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
        expected = litert.run_op("QUANTIZE", [x], [], y, numerics=numerics)
        assert_same(gpuq.quantize(x, y, numerics=numerics).data, expected)


def test_dequantize(draws, numerics):
    for draw in draws:
        x = every_value(draw.qparams())
        assert_same(
            gpuq.dequantize(x), litert.run_op("DEQUANTIZE", [x], [], torch.float32, numerics=numerics)
        )


def test_requantize(draws, numerics):
    for draw in draws:
        x, y = every_value(draw.qparams()), draw.qparams()
        expected = litert.run_op("QUANTIZE", [x], [], y, numerics=numerics)
        assert_same(gpuq.requantize(x, y, numerics=numerics).data, expected)


def test_requantize_to_the_other_type(draws, numerics):
    """XNNPACK leaves this to TFLite's own kernel."""
    for draw in draws:
        x = every_value(draw.qparams())
        draw.dtype = torch.int8 if draw.dtype == torch.uint8 else torch.uint8
        y = draw.qparams()
        assert_same(gpuq.requantize(x, y, numerics=numerics).data, litert.run_op("QUANTIZE", [x], [], y))


def test_sums_beside_each_rounding_edge(draws, numerics):
    """Large sums tell a float32 product of scales from a float64 one, and one rounding from two."""
    for draw in draws:
        x, y = draw.qparams(), draw.qparams(5e-4 * 2 ** draw.choice([8, 16, 22]))
        x, scale = QTensor(torch.full((1, 1, 1, 1), x.zero_point, dtype=x.dtype), x), draw.scale(0.01)
        edges = (torch.arange(-40, 40).double() + 0.5) * y.scale / (x.qparams.scale * scale)
        sums = (edges.round()[:, None] + torch.arange(-3, 4)).flatten().int()
        bias = QTensor(sums, QParams(x.qparams.scale * scale, 0, torch.int32))
        w = QTensor(torch.ones(len(sums), 1, 1, 1, dtype=x.dtype), QParams(scale, 0, x.dtype))
        expected = litert.run_op(
            "CONV_2D", [x], [w, bias], y, "Conv2D", strideH=1, strideW=1, numerics=numerics
        )
        assert_same_image(gpuq.conv2d(x, w, sums, qparams=y, numerics=numerics), expected)
        w = QTensor(w.data.flatten(1), w.qparams)
        expected = litert.run_op("FULLY_CONNECTED", [x], [w, bias], y, "FullyConnected", numerics=numerics)
        assert_same(gpuq.linear(x, w, sums, qparams=y, numerics=numerics).data[0, 0], expected)


@pytest.mark.parametrize("zero_point", [-128, -7, 18, 19])
@pytest.mark.parametrize("scale", [0.8, 4.0, 0.16, 6 / 33.5])
def test_relu6_bound_at_a_tie(numerics, scale, zero_point):
    x, y = every_value(QParams(scale * 4)), QParams(scale, zero_point)
    relu6 = litert.ACTIVATIONS["relu6"]
    expected = litert.run_op("ADD", [x, x], [], y, "Add", fusedActivationFunction=relu6, numerics=numerics)
    assert_same(gpuq.add(x, x, qparams=y, activation="relu6", numerics=numerics).data, expected)
