"""Pixel shuffle and unshuffle: alone, and in the store of the convolution before them."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from gpuq import QParams, launch
from gpuq.graph.evaluate import evaluate
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from gpuq.ops.conv.choices import KERNELS, Choices
from gpuq.ops.conv.shuffled import ShuffledConv
from gpuq.ops.shuffle import PixelShuffle, PixelUnshuffle, Shuffle
from tests.quantizer.models import Net, error, images, quantized
from tests.support import DEVICE, assert_kernel_matches, assert_same, present_gpu, random_q


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("channels", "factor"), [(16, 2), (3, 3), (5, 1)])
def test_alone_they_equal_pytorch(channels, factor, channels_last):
    x = random_q((2, channels * factor**2, 3, 5), channels_last=channels_last)
    large, _ = assert_kernel_matches(gpuq.pixel_shuffle, x, factor)
    assert_same(large.data, F.pixel_shuffle(x.data, factor))
    assert_same(assert_kernel_matches(gpuq.pixel_unshuffle, large, factor)[0], x)

    planar = gpuq.QTensor(x.data.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1, 2), x.qparams)
    assert_same(assert_kernel_matches(gpuq.pixel_shuffle, planar, factor, mode="DCR")[0], large)
    assert_same(gpuq.nn.PixelUnshuffle(factor, mode="DCR")(large), planar)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (gpuq.pixel_shuffle, {"upscale_factor": 3}, r"multiple of 3\*\*2"),
        (gpuq.pixel_shuffle, {"upscale_factor": 0}, "upscale_factor must be at least 1"),
        (gpuq.pixel_shuffle, {"upscale_factor": 2, "mode": "RCD"}, "mode must be"),
        (gpuq.pixel_unshuffle, {"downscale_factor": 2}, "multiples of 2"),
    ],
)
def test_bad_arguments(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(random_q((1, 8, 4, 5)), **arguments)


@pytest.mark.parametrize(
    ("op", "outputs", "factor", "spare"),
    [
        (PixelShuffle, 64, 2, 0),
        (PixelShuffle, 64, 2, 16),
        (PixelShuffle, 27, 3, 0),
        (PixelUnshuffle, 16, 3, 16),
    ],
)
def test_every_kernel_stores_in_place(op, outputs, factor, spare):
    x = random_q((2, 64, 6, 9), channels_last=True)
    weight = gpuq.pack(random_q((outputs, 64, 3, 3), QParams(0.004), seed=1))
    layer = partial(gpuq.conv2d, x, weight, padding=1, qparams=QParams(0.9, 5), activation="relu")
    with launch.dry_run(present_gpu()) as dry:
        layer()
    ((_, conv),) = dry.calls
    options = ShuffledConv.Options(conv.options, op, Shuffle.Options(factor, "DCR"))
    with gpuq.use_reference():
        expected = launch.call(op, (layer(),), None, options.shuffle, None)
    y = random_q((0, outputs, 6, 9), conv.qparams)
    choices, gpu = Choices(conv.spec.layers[0]), present_gpu()
    kinds = [kind for kind in KERNELS.values() if not (kind.runs_chains or kind.pool)]
    offered = [config for kind in kinds for config in kind.candidates(choices.layer, gpu)]
    legal = [config for config in offered if choices.objection(config, gpu) is None]
    forms = {(c.kernel, c.persistent, c.reuse, c.split_k > 1): c for c in legal[::-1]}
    for config in forms.values():
        whole = F.pad(torch.ones_like(expected).movedim(1, -1), (0, spare)).movedim(-1, 1)
        out = whole[:, : expected.shape[1]]
        launch.call(ShuffledConv, (x, None, None, weight, y), None, options, out, config)
        assert_same(whole, F.pad(expected, (0, 0, 0, 0, 0, spare)))


def _prelu(channels):
    layer = nn.PReLU(channels)
    nn.init.uniform_(layer.weight, -0.5, 1)
    return layer


def _by_hand(x):
    n, c, h, w = x.shape
    return x.view(n, c // 4, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, c // 4, 2 * h, 2 * w)


def test_an_upscaler_takes_one_launch_for_each_convolution(tmp_path):
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.last(_by_hand(m.middle(m.first(x)))),
        first=nn.Sequential(nn.Conv2d(16, 12, 3, padding=1), nn.PixelUnshuffle(2), nn.Conv2d(48, 80, 1)),
        middle=nn.Sequential(nn.PixelShuffle(2), nn.BatchNorm2d(20), _prelu(20), nn.Conv2d(20, 64, 1)),
        last=nn.Sequential(_prelu(1), nn.Conv2d(16, 27, 1), nn.PixelShuffle(3)),
    )
    result, x = quantized(model, images(16, 16, 4, 6)), images(1, 16, 6, 4, seed=1)
    assert result.report.float_layers == []
    assert error(result, model, x) < 0.04
    gpuq.save(result, tmp_path / "model.gpuq")
    loaded, launched = assert_kernel_matches(gpuq.load(tmp_path / "model.gpuq").to(DEVICE), x)
    assert_same(loaded, result(x))
    assert sum(step.multiplies > 0 for step in launched) == 4
    assert result.traffic().launches == 4 + 2  # the conversions at the two ends


def test_a_result_that_others_read_is_shuffled_by_a_copy():
    def forward(m, x):
        y = m.first(x)
        return m.large(F.pixel_shuffle(y, 2)), m.small(y), m.last(F.pixel_shuffle(x, 2))

    torch.manual_seed(0)
    layers = {"first": nn.Conv2d(8, 20, 1), "large": nn.Conv2d(5, 2, 1), "small": nn.Conv2d(20, 2, 1)}
    model, x = Net(forward, **layers, last=nn.Conv2d(2, 2, 1)), images(8, 8, 3, 4)
    result = quantized(model, x)
    assert_kernel_matches(result, x[:1])
    assert error(result, model, x) < 0.04


def test_views_that_are_a_shuffle_only_at_the_examples_size_stay_views():
    def forward(m, x):
        y = m.first(x)
        n, _, h, w = y.shape
        return m.last(y.view(n, 4, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, 4, 8, -1))

    torch.manual_seed(0)
    model = Net(forward, first=nn.Conv2d(8, 16, 1), last=nn.Conv2d(4, 2, 1))
    assert error(quantized(model, images(8, 8, 4, 4)), model, images(2, 8, 8, 2)) < 0.04


@pytest.mark.parametrize(
    ("op", "attributes"), [("DepthToSpace", {}), ("DepthToSpace", {"mode": "CRD"}), ("SpaceToDepth", {})]
)
def test_an_onnx_file_keeps_its_bits(tmp_path, op, attributes):
    from tests.importers.onnx.runtime import Model, pair, real, stored

    def conv(x, *shape):
        weight = m("DequantizeLinear", stored(np.int8, *shape, 1, 1), np.float32(2**-9))
        return pair(m, m("Conv", x, weight), 0.04, -5)

    m = Model()
    y = m(op, conv(pair(m, m.input(real(2, 16, 4, 6)), 0.03, 3), 24, 16), blocksize=2, **attributes)
    y = conv(pair(m, y, 0.04, -5), 4, 6 if op == "DepthToSpace" else 96)
    (tmp_path / "model.onnx").write_bytes(m.proto(y).SerializeToString())
    model = gpuq.load(tmp_path / "model.onnx").to(DEVICE)
    assert_same(model(torch.from_numpy(m.feeds["x0"]).to(DEVICE)), torch.from_numpy(m.run(y)[0]))
    assert model.traffic().launches == 2 + 2


@pytest.mark.parametrize(
    ("rank", "channels", "kernel", "stride", "padding", "extra", "dtype"),
    [
        (1, 20, 7, 3, 2, 0, torch.uint8),
        (2, 48, 2, 2, 0, 0, torch.int8),
        (2, 3, 4, 2, 1, 0, torch.uint8),
        (2, 5, 3, 2, ((0, 1), (1, 0)), 0, torch.int8),
        (3, 2, 3, 2, 1, 1, torch.int8),
        (3, 16, 3, 2, 1, 1, torch.int8),
    ],
)
def test_a_transposed_convolution_is_one_launch(rank, channels, kernel, stride, padding, extra, dtype):
    def varied(scale, zero_point):
        return QParams(torch.linspace(scale, 2 * scale, channels).tolist(), zero_point, dtype, axis=1)

    graph, x = Graph(), random_q((2, 16, *(3, 4, 5)[:rank]), channels_last=True)
    weight = random_q(
        (16, channels, *[kernel] * rank), varied(0.002, 100 * (dtype == torch.uint8)), device="cpu"
    )
    vectors = [graph.constant(torch.linspace(-1, end, channels)) for end in (1, 2)]
    inputs = (
        graph.input("x", x.shape, x.dtype, x.qparams),
        graph.constant(weight),
        vectors[0],
        None,
        vectors[1],
    )
    geometry = {"stride": stride, "padding": padding, "output_padding": extra}
    y = graph.add("conv_transpose", *inputs, activation="prelu", qparams=varied(0.02, 90), **geometry)
    graph.outputs = graph.add("dequantize", y)
    result, launched = assert_kernel_matches(Model(graph).to(DEVICE), x.data)
    with gpuq.use_reference():
        assert_same(result, evaluate(graph, x.data.cpu()))
    assert sum(step.multiplies > 0 for step in launched) == 1
    assert [step.name for step in launched].count("elementwise") == 1
