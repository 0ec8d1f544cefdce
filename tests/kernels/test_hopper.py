"""The warp-specialized convolution. The interpreter cannot run it, so these need a GPU or the emulator."""

import random
from dataclasses import replace

import pytest
import torch

import gpuq
from gpuq import Config, QParams, QTensor, launch
from gpuq.graph.model import Model
from gpuq.ops.conv.choices import kernel_for
from gpuq.runtime.probe import Probe
from tests.graph.blocks import eager_fusion, network
from tests.kernels import draws
from tests.kernels.test_conv import check_layer
from tests.kernels.test_fusion import fused_calls
from tests.support import DEVICE, assert_kernel_matches, present_gpu, random_q

pytestmark = pytest.mark.compiled


@pytest.fixture(autouse=True)
def on_hopper():
    if present_gpu().capability != 90:
        pytest.skip("needs sm90")


def image(rng, *shape):
    layout = rng.choice(["channels_last", "channels_last", "contiguous"])
    return draws.tensor(rng, shape, draws.qparams(rng, dtype=torch.int8), layout)


@draws.cases(24)
def test_any_layer(rng):
    depth, width = rng.choice([16, 48, 64, 96, 160]), rng.choice([10, 48, 64, 130, 272])
    kernel = rng.choice([(1, 1), (3, 3), (3, 3), (3, 3), (5, 5), (1, 3), (4, 2)])
    stride, dilation = rng.choice([1, 1, 2, (2, 1), (3, 2)]), rng.choice([1, 1, 1, 2])
    padding = [(rng.randint(0, k // 2 + 1), rng.randint(0, k // 2)) for k in kernel]
    size = [(k - 1) * dilation + rng.choice([2, 5, 9, 14]) for k in kernel]
    x, shape = image(rng, rng.randint(1, 9), depth, *size), (width, depth, *kernel)
    check_layer(rng, gpuq.conv2d, x, shape, width, stride, padding, dilation, only="hopper")


@draws.cases(4)
def test_any_linear_layer(rng):
    features, outputs = rng.choice([32, 208, 1024]), rng.choice([10, 192, 520])
    x = image(rng, rng.choice([1, 70, 600]), features)
    check_layer(rng, gpuq.linear, x, (outputs, features), outputs, out_axis=-1, only="hopper")


@pytest.mark.parametrize("rounds", [0.3, 3.6], ids=["more processors than tiles", "a ragged last round"])
@pytest.mark.parametrize(
    "text",
    [
        "64x64x64 w4 s2",
        "128x128x32 w8 s3",
        "192x64x64 w4 s3 reuse",
        "128x64x64 w8 s2 persistent reuse",
        "128x128x64 w4 s5 persistent",
        "192x128x64 w4 s3",
        "192x128x64 w8 s3",
    ],
)
def test_each_block_takes_its_share_of_the_tiles(text, rounds):
    config, processors = Config.parse(f"hopper {text}"), present_gpu().processors
    rows = max(round(rounds * processors * config.block_m * config.warps / 256), 1)
    x, residual = (random_q((1, n, rows, 61), seed=n, channels_last=True) for n in (64, 48))
    weight = random_q((48, 64, 3, 3), QParams(0.002))
    keywords = {"padding": 1, "qparams": QParams(0.25, -3), "residual": residual, "config": config}
    result, launches = assert_kernel_matches(gpuq.conv2d, x, weight, **keywords)
    step = launches[-1]
    assert step.name == "conv_hopper" and len(result.data.unique()) > 10
    each = step.multiplies / (9 * 64 * config.block_m * config.block_n * config.warps / 4) / step.grid[0]
    assert each > 3 if rounds > 1 else each == 1


@pytest.mark.parametrize("weight_zero_point", [0, 100])
def test_sums_near_the_ends_of_int32(weight_zero_point):
    """The accumulator starts from the bias and the borders' terms, and may pass an end on its way."""
    x = random_q((2, 64, 6, 6), QParams(1.0, -128), channels_last=True)
    data = random_q((64, 64, 3, 3)).data
    weight = QTensor(data, QParams(1.0, weight_zero_point))
    reach = 255 * (data.int() - weight_zero_point).abs().sum((1, 2, 3))
    bias = ((2**31 - 1 - reach) * torch.tensor([1, -1] * 32, device=DEVICE)).int()
    assert_kernel_matches(gpuq.conv2d, x, weight, bias, padding=1, config=Config("hopper", 64, 64, 64))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("narrow", "wide", "last", "other"),
    [
        (64, 256, 64, "residual"),
        (48, 144, 0, "shortcut"),
        (128, 320, 80, "strided shortcut"),
        (80, 272, 128, "imported add"),
        (144, 80, 0, None),
    ],
)
def test_chains_keep_or_stream_their_weights(narrow, wide, last, other, seed):
    net, stride = network(seed, 32, dtype=torch.int8, size=13), 2 if other == "strided shortcut" else 1
    x = net.conv(net.x, wide if other in ("residual", "imported add") else 96, 3)
    y = net.conv(net.conv(net.x, 48, 5), narrow, 3, stride=stride, activation="relu")
    residual = net.conv(x, wide, stride=stride) if "shortcut" in str(other) else other and x
    if other == "imported add":
        y = net.op("add", net.conv(y, wide), residual, activation="relu")
    else:
        y = net.conv(y, wide, residual=residual, activation="relu")
    model = Model(net.finish([y, net.conv(y, last, activation="relu")] if last else [y])).to(DEVICE)
    with eager_fusion():
        call = max(fused_calls(model, 9, present_gpu()), key=lambda call: len(call.layers[0].links))
    (choices,), small_card = call.plan.spec.tunables(), replace(present_gpu(), processors=2)
    assert len(choices.layer.links) == 1 + bool(last)
    configs = [c for c in choices.candidates(small_card) if c.kernel == "hopper_chain"]
    config = random.Random(seed).choice([c for c in configs if c.persistent == bool(seed)] or configs)
    assert kernel_for(choices.layer, config, small_card).tiles_per_processor > 1 or stride == 2
    probe = Probe(call.call, model.device)
    assert probe.fault(launch.backend_for(model.device), [config], small_card) is None


@pytest.mark.parametrize(
    ("text", "keywords", "cause"),
    [
        ("96x64x64 w4 s3", {}, "64x64 parts"),
        ("64x64x64 w2 s3", {}, "4 or 8 warps"),
        ("64x64x64 w4 s3", {"stride": 3}, "stride"),
        ("64x64x64 w4 s3 reuse", {}, "share no loads"),
        ("256x256x64 w4 s3", {}, "registers"),
    ],
)
def test_what_it_cannot_run_is_refused(text, keywords, cause):
    x, weight = random_q((1, 64, 9, 9), channels_last=True), random_q((64, 64, 3, 3))
    with pytest.raises(ValueError, match=cause):
        gpuq.conv2d(x, weight, config=Config.parse(f"hopper {text}"), **keywords)
