"""A model that is quantized for a runtime holds only what that runtime runs in int8."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from tests.exporter.support import INT8, UINT8, Exported, onnx
from tests.quantizer import models
from tests.quantizer.models import Net, block, error, images, quantized

CALIBRATION, IMAGES = images(24, 3, 12, 12), images(3, 3, 12, 12, seed=1)
FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "Add", "Mul", "Sigmoid", "Relu", "Clip"}


def uneven(inputs, outputs, kernel, activation, **options):
    """Its channels differ in size by 30 times, as those before a trained depthwise layer do."""
    layers = block(inputs, outputs, kernel, activation, **options)
    layers[1].weight.data *= torch.logspace(-1.5, 0, outputs)
    return layers


def efficient(activation=nn.SiLU, gate=torch.sigmoid):
    def forward(m, x):
        x = m.stem(x)
        y = m.depthwise(m.expand(x))
        y = y * gate(m.excite(m.squeeze(y.mean((2, 3), keepdim=True))))
        return m.fc((x + m.project(y)).mean((2, 3)))

    depthwise = block(16, 16, 3, activation, groups=16)
    depthwise[0].weight.data /= torch.logspace(-0.5, 0, 16).view(-1, 1, 1, 1)
    project = block(16, 8, 1, nn.Identity)
    project[0].weight.data *= torch.logspace(1, 0, 16).view(-1, 1, 1)
    excite = nn.Conv2d(4, 16, 1)
    excite.bias.data = torch.linspace(1, -2, 16)  # the widest channels' gates are nearly shut
    return Net(
        forward,
        stem=block(3, 8, activation=nn.LeakyReLU),
        expand=uneven(8, 16, 1, activation),
        depthwise=depthwise,
        squeeze=block(16, 4, 1, activation),
        excite=excite,
        project=project,
        fc=nn.Linear(8, 5),
    )


def upscaling():
    def forward(m, x):
        y = F.pixel_shuffle(m.body(m.stem(x)), 2)
        return m.last(F.pad(torch.cat([y, F.interpolate(m.skip(x), scale_factor=2)], 1), (0, 1, 2, 0)))

    return Net(forward, stem=block(3, 8), body=block(8, 16), skip=block(3, 4), last=nn.Conv2d(8, 3, 3))


def late_residuals():
    """Their sums go past the bounds of the activations before them."""

    def forward(m, x):
        x = m.stem(x)
        x = x + m.first(x)
        return m.last(x + m.second(x))

    stem = block(3, 8, activation=nn.Identity)
    stem[1].weight.data *= 4
    first, second = (block(8, 8, activation=kind) for kind in (nn.ReLU6, nn.Sigmoid))
    return Net(forward, stem=stem, first=first, second=second, last=nn.Conv2d(8, 4, 1))


NETWORKS = {
    "late_residuals": late_residuals,
    "upscaling": upscaling,
    "residual": models.residual,
    "dense": models.dense,
    "mobile": models.mobile,
    "silu": efficient,
    "hardswish": lambda: efficient(nn.Hardswish, F.hardsigmoid),
    "relu6": lambda: efficient(nn.ReLU6),
}


def exported(net, target, folder, **options):
    model = quantized(net, CALIBRATION, target=target, check=False, **options)
    assert error(model, net, IMAGES) < 0.1
    # The report's figure is from before the graph was rewritten for the target.
    actual = gpuq.compare(model, net, CALIBRATION)
    assert max(part.error for part in actual.outputs.values()) < 1.1 * model.report.error
    assert 0 < max(layer.error for layer in actual.layers.values()) < 0.15
    file = Exported(model, folder)
    loaded = gpuq.compare(gpuq.load(file.path), net, CALIBRATION).layers
    assert len(loaded) > len(actual.layers) / 2 and max(layer.error for layer in loaded.values()) < 0.15
    return file


@pytest.mark.parametrize("name", NETWORKS)
def test_onnxruntime_runs_it_all_in_int8_with_the_same_bits(name, tmp_path):
    file = exported(NETWORKS[name](), "onnxruntime", tmp_path)
    assert not (file.inexact or file.warnings or file.model.report.float_layers)
    assert file.types == {UINT8}, "without VNNI, the runtime's products with int8 saturate"
    file.assert_exact(IMAGES)
    file.assert_exact(images(1, 3, 15, 18))
    kernels = file.kernels()
    assert not FLOAT_KERNELS & set(kernels)
    assert kernels["QuantizeLinear"] == 1 and kernels["DequantizeLinear"] <= 1


@pytest.mark.parametrize("name", NETWORKS)
def test_int8_activations_give_the_same_bits_where_the_runtime_is_told_to_keep_them(name, tmp_path):
    file = exported(NETWORKS[name](), "onnxruntime:int8", tmp_path)
    assert file.types == {INT8} and not (file.inexact or file.model.report.float_layers)
    file.assert_exact(IMAGES)


def test_int8_weights_give_the_same_bits_where_the_runtime_sums_them_exactly(tmp_path):
    model = quantized(efficient(), CALIBRATION, target="onnxruntime", check=False)
    file = Exported(model, tmp_path, unsigned=False)
    assert file.types == {INT8, UINT8} and not file.inexact
    file.assert_exact(IMAGES)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_uneven_channels_are_equalized(target, tmp_path, monkeypatch):
    def forward(m, x):
        return m.last(m.depthwise(m.first(x)))

    net = Net(
        forward, first=uneven(3, 16, 3, nn.ReLU), depthwise=block(16, 16, groups=16), last=nn.Conv2d(16, 4, 1)
    )
    net.depthwise[0].weight.data /= torch.logspace(-1.5, 0, 16).view(-1, 1, 1, 1)
    model = exported(net, target, tmp_path).model
    assert "equalized" in {layer.name: layer for layer in model.layers()}["first.0"].notes
    monkeypatch.setattr("gpuq.quantizer.equalization.Families._can_stretch", lambda *_: False)
    plain = quantized(net, CALIBRATION, target=target, check=False)
    assert error(plain, net, IMAGES) > 1.4 * error(model.to(IMAGES.device), net, IMAGES)


@pytest.mark.parametrize(("target", "products"), [("onnxruntime", "QGemm"), ("tensorrt", None)])
def test_a_transformer(target, products, tmp_path):
    """A norm's features differ in size, and the weights after it even them out."""
    pytest.importorskip("onnxscript")

    def forward(m, x):
        x = m.embed(x).flatten(2).transpose(1, 2)
        x = x + m.out(F.scaled_dot_product_attention(*m.qkv(m.norm(x))[:, None].chunk(3, -1))[:, 0])
        return m.norm(x + m.down(F.gelu(m.up(m.norm(x)))))

    sizes = {"qkv": (16, 48), "out": (16, 16), "up": (16, 32), "down": (32, 16)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    net = Net(forward, embed=nn.Conv2d(3, 16, 4, 4), norm=nn.LayerNorm(16), **layers)
    net.norm.weight.data = torch.logspace(-1, 1, 16)
    for layer in (net.qkv, net.up):
        layer.weight.data *= 3 / net.norm.weight
    file = exported(net, target, tmp_path)
    assert any(layer.name.endswith(".equalize") for layer in file.model.layers())
    assert not file.warnings and (not products or file.kernels()[products] == 4)
    file.assert_close(images(2, 3, 8, 16), within=0.01)


def test_what_onnxruntime_has_no_kernel_for_stays_in_float(tmp_path):
    file = exported(models.unet(), "onnxruntime", tmp_path)
    layers = {layer.name: layer for layer in file.model.layers()}
    assert (layers["up"].kind, layers["up"].notes) == ("float", ("onnxruntime has no int8 kernel for it",))
    assert "up" in file.inexact and not file.warnings
    assert file.kernels()["QLinearConv"] == 4
    file.assert_close(images(2, 3, 13, 18), within=2e-3)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_norms_stay_in_float(target, tmp_path):
    def forward(m, x):
        x = F.silu(m.group(m.a(x)))
        x = x + F.relu(m.instance(m.b(x)))
        return m.d(m.layer(m.c(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2))

    norms = {"group": nn.GroupNorm(2, 8), "instance": nn.InstanceNorm2d(8), "layer": nn.LayerNorm(8)}
    convs = {name: nn.Conv2d(3 if name == "a" else 8, 8, 3, padding=1) for name in "abcd"}
    file = exported(Net(forward, **norms, **convs), target, tmp_path)
    assert [layer.kind for layer in file.model.layers() if layer.op.endswith("norm")] == ["float"] * 3
    assert file.model.report.int8_share == 1 and not file.warnings
    file.assert_close(images(2, 3, 9, 14), within=0.01)


def test_onnxruntime_does_not_quantize_a_layer_that_is_kept_in_float(tmp_path):
    """It rounds the weights of any convolution that lies between a dequantize and a quantize."""
    file = exported(models.residual(), "onnxruntime", tmp_path, keep_float="body.0")
    assert file.kernels()["QLinearConv"] == 2
    assert sum(layer.kind == "float" and layer.op == "conv" for layer in gpuq.load(file.path).layers()) == 1
    file.assert_close(IMAGES, within=2e-3)


@pytest.mark.parametrize("name", [*NETWORKS, "unet"])
def test_a_file_for_tensorrt_follows_its_rules(name, tmp_path):
    file = exported(NETWORKS.get(name, models.unet)(), "tensorrt", tmp_path)
    file.assert_close(IMAGES, within=0.015)  # in float, a tie may round the other way
    assert not file.warnings
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in file.proto.graph.initializer}
    producers = {node.output[0]: node for node in file.proto.graph.node}
    layers = 0
    for node in file.proto.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert zero_point.dtype == np.int8 and not zero_point.any() and (scale > 0).all()
            assert node.input[0] in constants or scale.ndim == 0
        if node.op_type == "DequantizeLinear" and node.input[0] not in constants:
            source = producers[node.input[0]]
            assert (source.op_type, source.input[1:]) == ("QuantizeLinear", node.input[1:])
        if node.op_type in ("Conv", "Gemm"):
            assert [producers[name].op_type for name in node.input[:2]] == ["DequantizeLinear"] * 2
            assert constants[node.input[2]].dtype == np.float32
            layers += 1
    assert layers >= 3


def test_tensorrt_gets_a_quantized_residual_and_no_quantizer_before_the_add(tmp_path):
    nodes = exported(models.residual(), "tensorrt", tmp_path).proto.graph.node
    producers = {node.output[0]: node.op_type for node in nodes}
    (add,) = (node for node in nodes if node.op_type == "Add" and "body" in node.name)
    assert [producers[name] for name in add.input] == ["Conv", "DequantizeLinear"]


def test_the_target_survives_saving(tmp_path):
    model = quantized(models.residual(), CALIBRATION, target="tensorrt", check=False)
    gpuq.save(model, tmp_path / "model.gpuq")
    assert Exported(gpuq.load(tmp_path / "model.gpuq"), tmp_path).proto == Exported(model, tmp_path).proto


def test_an_unknown_target():
    with pytest.raises(ValueError, match=r"target.*onnxruntime.*openvino"):
        quantized(models.residual(), CALIBRATION, target="openvino")
