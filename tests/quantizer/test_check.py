"""No part of a result is lost to a larger one, and no wrecked model is returned."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.quantizer.models import Net, block, error, images, quantized, relative

DATA = images(16, 3, 8, 8)


def detect(m, x):
    x = m.body(x)
    bins, scores = torch.cat([m.bins(x), m.scores(x) - 5], 1).flatten(2).split([32, 3], 1)
    distances = m.expectation(bins.unflatten(1, (4, 8)).transpose(1, 2).softmax(1))[:, 0]
    return torch.cat([(distances + 20) * 16, scores.sigmoid()], 1)


def test_a_detector_decodes_in_float():
    heads = {"bins": nn.Conv2d(8, 32, 1), "scores": nn.Conv2d(8, 3, 1), "expectation": nn.Conv2d(8, 1, 1)}
    model = Net(detect, body=block(3, 8), **heads)
    result = quantized(model, DATA, check=False)
    assert relative(result(DATA)[:, 4:], model(DATA)[:, 4:]) < 0.02
    kinds = {layer.name: layer.kind for layer in result.report.layers if layer.op == "conv"}
    assert kinds == {"body.0": "int8", "bins": "int8", "scores": "int8", "expectation": "float"}


def test_small_probabilities_survive():
    model = Net(lambda m, x: F.max_pool2d((m.conv(x) * 4).sigmoid(), 2), conv=nn.Conv2d(3, 4, 1))
    assert (quantized(model, DATA)(DATA).log() - model(DATA).log()).abs().max() < 0.15


def test_an_offset_is_not_rounded_with_the_last_layer():
    model = Net(lambda m, x: x + 0.01 * m.conv(x), conv=nn.Conv2d(3, 3, 1))
    assert relative(quantized(model, DATA)(DATA) - DATA, model(DATA) - DATA) < 0.03


def joined(m, x, dim):
    x = m.body(x)
    return torch.cat([m.small(x).relu(), (500 * m.large(x)).relu()], dim)


@pytest.mark.parametrize("dim", [0, 1, 3])
@pytest.mark.parametrize("place", ["last", "inside"])
def test_a_small_part_survives_a_join(dim, place):
    layers = {"small": nn.Conv2d(16, 4, 1), "large": nn.Conv2d(16, 4, 1), "body": block(3, 16)}
    width = 8 if dim == 1 else 4
    last = nn.Conv2d(width, width, 1, groups=width) if place == "inside" else nn.Identity()
    model = Net(lambda m, x: m.last(joined(m, x, dim)), last=last, **layers)
    result = quantized(model, DATA, check=place == "inside")
    assert relative(result(DATA).chunk(2, dim)[0], model(DATA).chunk(2, dim)[0]) < 0.05
    assert result.report.int8_share > 0.95


@pytest.mark.parametrize("shape", [(4, 1, 1), (4,)], ids=["channels", "columns"])
def test_a_small_part_survives_with_no_join(shape):
    gains = torch.tensor([1, 1e3, 1, 1e3]).view(shape)
    layers = {"body": block(3, 4, stride=2), "last": nn.Conv2d(4, 4, 1, groups=4, bias=False)}
    model = Net(lambda m, x: m.last(m.body(x) * m.gains).abs(), gains=gains, **layers)
    gains = gains.to(DATA.device)
    assert relative(quantized(model, DATA)(DATA) / gains, model(DATA) / gains) < 0.05


def test_input_channels_in_different_units():
    model, units = nn.Conv2d(3, 8, 3), DATA.new_tensor([1, 1, 2000]).view(3, 1, 1)
    model.weight.data /= units.cpu()
    result = quantized(model, DATA * units)
    assert result.report.float_layers == []
    assert error(result, model, DATA * units) < 0.03


def test_features_in_different_units_on_the_last_axis():
    model, units = nn.Linear(8, 4), torch.logspace(-2, 2, 8)
    model.weight.data /= units
    data = DATA * units.to(DATA.device)
    result = quantized(model, data)
    assert result.report.int8_share == 1
    assert error(result, model, data) < 0.03


DECISIONS = {
    "arg max": lambda y: y.argmax(1),
    "top-k": lambda y: y.gather(1, y.topk(2, 1).indices),
    "threshold": lambda y: (y > 0).float(),
    "bytes": lambda y: (y * 20).round().to(torch.int8),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_is_judged_by_the_values_before_it(name):
    layers = nn.Sequential(block(3, 8), nn.Conv2d(8, 4, 1)).eval()
    deciding = Net(lambda m, x: DECISIONS[name](m.layers(x)), layers=layers)
    assert quantized(deciding, DATA).report.error == pytest.approx(
        quantized(layers, DATA).report.error, rel=0.2
    )


def test_huge_values_that_do_not_matter_are_clipped():
    model = Net(lambda m, x: m.b(m.a(x).relu()).tanh(), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 8, 3))
    data = images(8, 3, 24, 24)
    data[:, :, -1, -1] = 5000
    result = quantized(model, data)
    assert result.report.first_error > 0.3
    assert result.report.int8_share == 1
    assert "left 0 layers' results in float" in result.report.summary()  # the last one's always was
    assert relative(result(data)[:, :, :-1], model(data)[:, :, :-1]) < 0.06


def test_a_long_tail_that_matters_little_gets_a_narrower_range():
    depthwise = nn.Conv2d(8, 8, 1, groups=8, bias=False)
    model = Net(lambda m, x: m.b(m.a(x)).tanh(), a=nn.Conv2d(3, 8, 1, bias=False), b=depthwise)
    model.a.weight.data *= torch.logspace(0, 2, 8).view(8, 1, 1, 1)
    depthwise.weight.data = 1 / model.a.weight.data.norm(dim=1, keepdim=True)
    data = images(16, 3, 16, 16)
    data[:, :, 0, 0] *= 25
    plain, result = quantized(model, data, check=False), quantized(model, data)
    assert result.report.float_layers == plain.report.float_layers
    assert "narrowed range" in {layer.name: layer for layer in result.layers()}["a"].notes
    assert error(result, model, data) < 0.7 * error(plain, model, data)


def test_a_residual_stream_with_a_massive_token_stays_in_float():
    def forward(m, x):
        x = m.embed(x).flatten(2).transpose(1, 2) + m.places
        for layer in m.blocks:
            x = x + layer(x)
        return m.head(F.layer_norm(x, [16]))

    places = torch.zeros(4, 16)
    places[0, 3] = 2000
    blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)) for _ in range(4))
    model = Net(forward, embed=nn.Conv2d(3, 16, 4, 4), places=places, blocks=blocks, head=nn.Linear(16, 4))
    result = quantized(model, DATA)
    assert error(result, model, DATA) < 0.05
    assert result.report.int8_share == 1
    assert "before the check" in result.report.summary()


def test_a_model_beyond_help_is_refused():
    model, data = nn.Conv2d(3, 4, 3), 1 + 1e-3 * DATA
    model.weight.data -= model.weight.data.mean((1, 2, 3), keepdim=True)
    model.bias.data.zero_()
    with pytest.raises(ValueError, match=r"half of the multiplies.*check=False"):
        quantized(model, data)
    assert quantized(model, data, check=False).report.error > 0.3


def test_one_value_and_exact_integers_are_no_wreck():
    def forward(m, x):
        return m.fc(m.conv(x).mean((2, 3))), (x > 0).sum((1, 2, 3))

    model = Net(forward, conv=block(3, 8), fc=nn.Linear(8, 1))
    result = quantized(model, DATA[:1])
    assert result.report.first_error is None
    assert torch.equal(result(DATA)[1], model(DATA)[1])
