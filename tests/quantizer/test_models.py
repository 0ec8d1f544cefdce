"""The kinds of network that quantize_model takes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from tests.quantizer import models
from tests.quantizer.models import Net, block, error, images, quantized
from tests.support import DEVICE, assert_same


@pytest.mark.parametrize("name", ["residual", "mobile", "dense", "shuffle", "unet", "vgg", "normalizing"])
def test_a_family_is_all_int8_at_any_size(name, tmp_path):
    model = getattr(models, name)()
    data = images(32, 3, 12, 12)
    result = quantized(model, data.split(1))
    assert result.report.float_layers == []
    assert error(result, model, data) < 0.04
    other = images(3, 3, 15, 10, seed=1)
    assert error(result, model, other) < 0.08
    assert_same(result(other[1:2]), torch.utils._pytree.tree_map(lambda y: y[1:2], result(other)))
    gpuq.save(result, tmp_path / "model.safetensors")
    assert_same(gpuq.load(tmp_path / "model.safetensors").to(DEVICE)(other), result(other))


def test_norm_add_and_activation_join_their_convolution():
    result = quantized(models.residual(), images(8, 3, 12, 12))
    assert [(layer.name, layer.fused) for layer in result.report.layers if layer.op == "conv"] == [
        ("stem.0", ("stem.1", "stem.2")),
        ("body.0.0", ("body.0.1", "body.0.2")),
        ("body.1.0", ("body.1.1", "add", "relu")),
    ]


def test_a_concatenation_keeps_its_inputs_integers():
    def forward(m, x):
        return m.head(torch.cat([m.small(x), 100 * m.large(x)], 1))

    model = Net(forward, small=block(3, 16), large=nn.Conv2d(3, 16, 1), head=nn.Conv2d(32, 4, 3))
    model.head.weight.data[:, 16:] /= 100
    data = images(16, 3, 8, 8)
    result = quantized(model, data)
    stored = {node.name: y.data.clone() for node, y in result.walk(data)}
    assert_same(stored["cat"], torch.cat([stored["small.0"], stored["large"]], 1))
    assert error(result, model, data) < 0.03


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks(rank):
    conv, up, norm, largest, mean = (
        getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool", "AvgPool")
    )
    layers = [
        conv(2, 6, 3, padding=1, padding_mode="replicate"),
        norm(6),
        nn.ReLU(),
        largest(2),
        up(6, 4, 3, 2),
        mean(2),
        nn.Upsample(scale_factor=2),
        getattr(nn, f"AdaptiveMaxPool{rank}d")(1),
    ]
    model, data = nn.Sequential(*layers).eval(), images(8, 2, *[6] * rank)
    result = quantized(model, data)
    assert result.report.float_layers == []
    assert error(result, model, data) < 0.03


def test_adaptive_max_pools_are_int8_and_none_is_returned(tmp_path):
    def forward(m, x):
        y = m.conv(x)
        return {"grid": m.head(F.adaptive_max_pool2d(y, (3, 2))), "aux": None, "peak": m.fc(y.amax((2, 3)))}

    model = Net(forward, conv=block(3, 6), head=nn.Conv2d(6, 4, 1), fc=nn.Linear(6, 4))
    result = quantized(model, images(16, 3, 8, 8))
    assert result.report.float_layers == []
    gpuq.save(result, tmp_path / "model.safetensors")
    other = images(2, 3, 7, 10, seed=1)
    actual = gpuq.load(tmp_path / "model.safetensors").to(DEVICE)(other)
    assert list(actual) == ["grid", "aux", "peak"]
    torch.testing.assert_close(actual, model(other), rtol=0, atol=0.1)


def test_an_op_without_a_kernel_runs_in_float():
    model = nn.Sequential(
        block(3, 8), nn.LogSoftmax(1), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1), nn.Softmax(1)
    ).eval()
    data = images(8, 3, 8, 8)
    result = quantized(model, data)
    assert result.report.float_layers == ["1", "4"]
    assert error(result, model, images(2, 3, 12, 10)) < 0.04


def test_channels_last_blocks_keep_the_image_size_free():
    def forward(m, x):
        x = m.stem(x)
        y = m.down(F.gelu(m.up(m.norm(x.permute(0, 2, 3, 1)))))
        return x + (y * y).permute(0, 3, 1, 2)

    model = Net(forward, stem=block(3, 8), norm=nn.LayerNorm(8), up=nn.Linear(8, 16), down=nn.Linear(16, 8))
    result = quantized(model, images(8, 3, 8, 8))
    assert result.report.int8_share == 1
    assert error(result, model, images(2, 3, 5, 9)) < 0.05


def test_reparametrized_weights():
    norms = nn.utils.parametrizations
    model = nn.Sequential(norms.weight_norm(nn.Conv2d(3, 4, 1)), norms.spectral_norm(nn.Conv2d(4, 4, 1)))
    data = images(4, 3, 6, 6)
    result = quantized(model.eval(), data)
    assert result.report.float_layers == []
    assert error(result, model, data) < 0.03


def test_a_write_through_a_view_is_kept():
    def forward(m, x):
        y = m.conv(x)
        part = y[:, :2]
        part *= -3
        return y

    model, data = Net(forward, conv=block(3, 4)), images(4, 3, 6, 6)
    assert error(quantized(model, data), model, data) < 0.03


def test_a_size_that_takes_another_branch_is_refused():
    model = Net(lambda m, x: m.conv(x) if x.shape[3] % 4 == 0 else -m.conv(x), conv=block(3, 4))
    result = quantized(model, images(4, 3, 8, 8))
    assert error(result, model, images(1, 3, 7, 12)) < 0.05
    with pytest.raises(ValueError, match=r"x.shape\[3\].*test_models.py"):
        result(images(1, 3, 8, 9))


def test_padding_that_is_computed_in_every_layer_fixes_the_image_size():
    same = pytest.importorskip("timm.layers").Conv2dSame
    model, data = nn.Sequential(*[same(3, 3, 3, 2) for _ in range(5)]), images(4, 3, 64, 64)
    result = quantized(model, data, check=False)
    assert result.report.float_layers == []
    assert error(result, model, data[:1]) < 0.03
    with pytest.raises(ValueError, match=r"must have shape \(any, 3, 64, 64\)"):
        result(images(1, 3, 63, 64))


def test_integer_inputs_and_outputs():
    model = Net(lambda m, x: m.conv(x.float() / 255).argmax(1), conv=block(3, 4))
    data = torch.randint(256, (8, 3, 6, 6), dtype=torch.uint8, device=DEVICE)
    assert (quantized(model, data)(data) == model(data)).float().mean() > 0.95


def test_a_model_that_fixes_its_batch_size():
    model = Net(lambda m, x: m.fc(m.conv(x).view(1, 64)), conv=block(3, 4), fc=nn.Linear(64, 8))
    data = images(8, 3, 4, 4).split(1)
    assert error(quantized(model, data), model, data[0]) < 0.03


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1"])
def test_torchvision_models(name):
    model = pytest.importorskip("torchvision").models.get_model(name).eval()
    data = images(2, 3, 48, 48)
    result = quantized(model, data, check=False)
    assert result.report.float_layers == []
    assert error(result, model, data) < 0.05


def test_a_float_gpuq_model(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 13]>
        net (float[N, 2, 4, 4] x) => (float[N, 1, 4, 4] y) <float[1, 2, 1, 1] w = {0.5, -2.0}>
        { c = Conv(x, w)  y = Relu(c) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "float.onnx")
    model, data = gpuq.load(tmp_path / "float.onnx"), images(8, 2, 4, 4)
    result = quantized(model, data)
    assert result.report.float_layers == []
    assert 0 < error(result, model, data) < 0.02
    with pytest.raises(ValueError, match="already quantized"):
        quantized(result, data)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, ValueError, "torch.export cannot trace"),
        (lambda m, x: (x, "label"), TypeError, "must return tensors"),
        (lambda m, x: F.max_pool2d(x.log(), 2), ValueError, "NaN or an infinity at log"),
    ],
)
def test_a_model_that_cannot_be_quantized_names_the_cause(function, kind, message):
    with pytest.raises(kind, match=message):
        quantized(Net(function), images(4, 3, 4, 4))


def test_a_relu6_gets_no_steps_above_six():
    torch.manual_seed(0)
    layers = (torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU6(), torch.nn.Conv2d(16, 16, 3), torch.nn.ReLU6())
    model = torch.nn.Sequential(*layers, torch.nn.Conv2d(16, 4, 1)).eval()
    quantized = gpuq.quantize_model(model, [2.4 * torch.randn(2, 3, 12, 12)], progress=False)
    bounded = [node for node in quantized.graph.nodes if node.options.get("activation") == "relu6"]
    tops = [255 * float(torch.tensor(node.options["qparams"].scale).max()) for node in bounded]
    assert len(tops) == 2 and max(tops) == pytest.approx(6)
