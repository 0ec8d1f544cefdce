"""Random networks of the blocks that equalization passes through, or must stop at."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from tests.exporter.support import Exported
from tests.quantizer.models import Net, images, quantized

WIDTH = 8
CALIBRATION = images(16, 3, 8, 8)
CURVES = (F.relu, F.relu6, F.silu, F.hardswish, F.leaky_relu, torch.sigmoid, F.gelu, torch.tanh, lambda x: x)
# Each takes a function that makes a layer, one that draws from its arguments, and the input.
BLOCKS = (
    lambda layer, pick, x: pick(*CURVES)(layer(x, groups=pick(1, 2))),
    lambda layer, pick, x: pick(*CURVES)(layer(x, 3, WIDTH)),
    lambda layer, pick, x: pick(*CURVES)(layer(x) + x),
    lambda layer, pick, x: pick(*CURVES)(layer(x, 3, WIDTH)) - x,
    lambda layer, pick, x: x * pick(torch.sigmoid, F.hardsigmoid)(layer(x.mean((2, 3), keepdim=True))),
    lambda layer, pick, x: pick(torch.sigmoid, F.hardsigmoid)(pick(layer, lambda x: x.mean(1, True))(x)) * x,
    lambda layer, pick, x: layer(torch.cat([x, pick(*CURVES)(layer(x))], 1)),
    lambda layer, pick, x: pick(F.max_pool2d, F.avg_pool2d)(x, 3, 1, 1),
    lambda layer, pick, x: F.interpolate(
        F.max_pool2d(x, 2), scale_factor=2, mode=pick("nearest", "bilinear")
    ),
    lambda layer, pick, x: F.pad(x[:, :, 1:], (0, 0, 0, 1)),
    lambda layer, pick, x: pick(*CURVES)(layer(x, kind=nn.BatchNorm2d)),
    lambda layer, pick, x: pick(*CURVES)(layer(x, kind=nn.Linear)),
    lambda layer, pick, x: pick(*CURVES)(layer(x, kind=nn.ConvTranspose2d)),
    lambda layer, pick, x: x + pick(*CURVES)(F.group_norm(layer(x), 2)),
    lambda layer, pick, x: x * pick(0.5, layer(x)),
)


def new_layer(x, kernel, groups, kind):
    """It evens out its input's channels and makes its result's uneven, so scales per channel pay."""
    sizes = x.transpose(0, 1).flatten(1).square().mean(1).sqrt() + 1e-3
    gains = torch.logspace(-1, 0.5, WIDTH)[torch.randperm(WIDTH)]
    if kind is nn.Linear:
        return nn.Linear(x.shape[-1], x.shape[-1])
    if kind is nn.BatchNorm2d:
        layer = nn.BatchNorm2d(WIDTH).eval()
        layer.weight.data = gains / sizes
        return layer
    layer = kind(x.shape[1], WIDTH, kernel, padding=kernel // 2, groups=groups)
    weight = layer.weight.data if kind is nn.Conv2d else layer.weight.data.transpose(0, 1)
    factors = gains.view(groups, -1, 1) / sizes.view(groups, 1, -1)
    weight *= 2 * factors.view(WIDTH, -1, 1, 1)
    layer.bias.data *= gains
    return layer


def drawn(seed):
    def forward(m, x):
        draws, count = random.Random(seed), iter(range(100))

        def pick(*choices):
            return draws.choice(choices)

        def layer(x, kernel=1, groups=1, kind=nn.Conv2d):
            if (index := next(count)) == len(m.layers):
                m.layers.append(new_layer(x, kernel, groups, kind))
            return m.layers[index](x)

        x = pick(*CURVES)(layer(x, 3))
        for _ in range(3):
            x = pick(*BLOCKS)(layer, pick, x)
        return layer(x)

    net = Net(forward, layers=nn.ModuleList())
    with torch.no_grad():
        net(CALIBRATION.cpu())
    return net


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("seed", range(4, 9))
def test_the_model_and_its_file_have_the_reported_error(seed, target, tmp_path):
    """The report's figure is from before the graph is rewritten for the target."""
    pytest.importorskip("onnxscript")
    torch.manual_seed(seed)
    net = drawn(seed)
    model = quantized(net, CALIBRATION, target=target, check=False)
    assert gpuq.compare(model, net, CALIBRATION).outputs["output"].error < 1.2 * model.report.error < 0.3
    file = Exported(model, tmp_path)
    assert not file.warnings
    if file.inexact:
        file.assert_close(CALIBRATION, within=model.report.error)
    else:
        file.assert_exact(CALIBRATION)
