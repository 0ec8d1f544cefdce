"""The parts of a YOLO that would each cost a pass over memory."""

import pytest
import torch
from torch import nn

from tests.quantizer.models import Net, block, error, images, quantized, relative


def launched(model):
    return [name for step in model.traffic().steps for name in step.layers]


def c2f(activation):
    def forward(m, x):
        first, second = m.split(x).chunk(2, 1)
        return m.join(torch.cat([first, second, second + m.inner(second)], 1))

    torch.manual_seed(0)
    layers = {"split": block(16, 32, 1, nn.Identity), "inner": block(16, 16, 3, activation)}
    return Net(forward, **layers, join=nn.Conv2d(48, 4, 1))


@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU6])
def test_a_split_block_needs_no_add_and_no_copy(activation):
    model, x = c2f(activation), 5 * images(16, 16, 6, 6)  # the sums pass ReLU6's bound
    result = quantized(model, x, check=False)
    assert not {"add", "cat"} & {*launched(result)}
    assert error(result, model, x) < 0.04


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_other_runtimes_add_after_the_activation_too(target):
    model, x = c2f(nn.ReLU), images(16, 16, 6, 6)
    assert error(quantized(model, x, target=target, check=False), model, x) < 0.05


def test_an_offset_after_a_last_layers_activation_stays_in_float():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.last(m.first(x) / 64) + x, first=block(3, 8), last=block(8, 3))
    x = images(8, 3, 6, 6)
    with torch.no_grad():
        assert relative(quantized(model, x)(x) - x, model(x) - x) < 0.02


def test_a_head_moves_its_scores_once():
    def forward(m, x):
        features = m.stem(x)
        levels = [features, m.down(features)]
        boxes, scores = (torch.cat([head(y).flatten(2) for y in levels], 2) for head in (m.boxes, m.scores))
        anchors = torch.arange(boxes.shape[2]).to(x.device).type_as(features) / 64
        return torch.cat([boxes + anchors + features.new_ones(1), scores.sigmoid()], 1)

    torch.manual_seed(0)
    heads = {"boxes": nn.Conv2d(16, 4, 1), "scores": nn.Conv2d(16, 20, 1)}
    model = Net(forward, stem=block(3, 16), down=block(16, 16, stride=2), **heads)
    result, x = quantized(model, images(8, 3, 8, 8)), images(2, 3, 6, 10, seed=1)
    assert not any("dequantize" in name for name in launched(result))
    last = result.traffic((2, 3, 8, 8)).steps[-1]
    assert (last.launches, last.bytes) == (3, 2 * 2 * (2 * 24 * 80))
    assert error(result, model, x) < 0.03
    assert relative(result(x.half()).float(), result(x)) < 0.01
    torch.testing.assert_close(torch.export.export(result, (x,)).module()(x), result(x))
