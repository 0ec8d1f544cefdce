"""Models with group, instance and layer norms, from PyTorch and from ONNX files."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from tests.quantizer.models import Net, error, images, quantized
from tests.support import DEVICE, assert_kernel_matches, assert_same


def trained(norm):
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return norm


def ops(model):
    return [layer.op for layer in model.layers() if layer.kind != "view" and "quantize" not in layer.op]


def test_a_norm_takes_its_activation_and_residual(tmp_path):
    def forward(m, x):
        x = m.stem(x)
        x = m.late(x) + x
        return m.head(F.relu(m.early(x) + x) / 1.0)

    torch.manual_seed(0)
    model = Net(
        forward,
        stem=nn.Sequential(nn.Conv3d(1, 12, 2), trained(nn.GroupNorm(3, 12)), nn.SiLU()),
        late=nn.Sequential(nn.Conv3d(12, 12, 1), nn.InstanceNorm3d(12), nn.PReLU()),
        early=nn.Sequential(nn.Conv3d(12, 12, 1), trained(nn.InstanceNorm3d(12, affine=True))),
        head=nn.Sequential(
            nn.Conv3d(12, 3, 1), nn.GroupNorm(1, 3, affine=False), nn.BatchNorm3d(3), nn.Conv3d(3, 2, 1)
        ),
    )
    trained(model.head[2])
    result, x = (
        quantized(model, torch.randn(16, 1, 5, 5, 5, device=DEVICE)),
        torch.randn(1, 1, 4, 5, 6, device=DEVICE),
    )
    norms = ["group_norm", "instance_norm", "instance_norm", "group_norm"]
    assert ops(result) == [*(op for norm in norms for op in ("conv", norm)), "conv"]
    assert result.report.float_layers == []
    assert error(result, model, x) < 0.06
    gpuq.save(result, tmp_path / "model.gpuq")
    assert_same(assert_kernel_matches(gpuq.load(tmp_path / "model.gpuq").to(DEVICE), x)[0], result(x))


def test_a_norm_of_the_input_stays_in_float():
    """Rounding first would lose the quiet inputs, which the norm is there to lift."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.InstanceNorm1d(4), nn.Conv1d(4, 2, 3)).eval()
    data = images(16, 4, 20) * torch.logspace(-2, 2, 16, device=DEVICE)[:, None, None]
    assert error(quantized(model, data), model, data) < 0.03


def convnext(width=16):
    def forward(m, x):
        x = m.first(m.stem(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = x + (m.gamma * m.mlp(m.depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return m.head(x.mean((2, 3)))

    mlp = [trained(nn.LayerNorm(width)), nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width)]
    return Net(
        forward,
        stem=nn.Conv2d(3, width, 2, 2),
        first=trained(nn.LayerNorm(width)),
        depthwise=nn.Conv2d(width, width, 3, padding=1, groups=width),
        mlp=nn.Sequential(*mlp),
        gamma=torch.rand(width) + 0.5,
        head=nn.Sequential(nn.Linear(width, 24), trained(nn.LayerNorm(24)), nn.ReLU(), nn.Linear(24, 5)),
    )


def test_convnext_runs_on_images():
    torch.manual_seed(0)
    model = convnext(20)
    result, x = quantized(model, images(32, 3, 8, 8)), images(2, 3, 6, 10, seed=1)
    block = ["conv", "layer_norm", "conv", "conv"]
    assert ops(result) == ["conv", "layer_norm", *block, "global_avg_pool", "linear", "layer_norm", "linear"]
    assert result.report.float_layers == []
    assert error(result, model, x) < 0.05
    assert_kernel_matches(result, x)
    kept = quantized(model, images(32, 3, 8, 8), keep_float=["mlp.0", "mlp.3"])
    assert {"mlp.0", "mlp.3"} <= {*kept.report.float_layers}
    assert error(kept, model, x) < 0.05


def load(m, output, tmp_path):
    (tmp_path / "model.onnx").write_bytes(m.proto(output).SerializeToString())
    return gpuq.load(tmp_path / "model.onnx").to(DEVICE), torch.from_numpy(m.feeds["x0"]).to(DEVICE)


@pytest.mark.parametrize(
    ("op", "terms", "attributes"),
    [
        ("InstanceNormalization", 8, {}),
        ("GroupNormalization", 8, {"num_groups": 2}),
        ("LayerNormalization", 6, {}),
    ],
)
def test_between_an_onnx_files_quantizers_it_runs_in_int8(tmp_path, op, terms, attributes):
    from tests.importers.onnx.runtime import Model, pair, real

    m = Model()
    x = pair(m, m.input(real(2, 8, 5, 6)), 0.03, 3)
    y = m(op, x, pair(m, real(terms), 0.02, 0), real(1, terms)[0], **attributes)
    y = pair(m, m("Relu", y), 0.02, -128)
    model, x = load(m, y, tmp_path)
    (norm,) = [layer for layer in model.layers() if "norm" in layer.op]
    assert "float" not in [layer.kind for layer in model.layers()]
    assert norm.notes[0].startswith("not bit-exact")
    assert_same(model(x), torch.from_numpy(m.run(y)[0]))


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_group_norm_as_pytorch_exports_it(tmp_path, is_quantized):
    from tests.importers.onnx.runtime import Model, pair, real

    def rounded(x):
        return pair(m, x, 0.05, 3) if is_quantized else x

    m = Model()
    x = rounded(m("Conv", rounded(m.input(real(8, 16, 5, 6))), pair(m, real(16, 16, 1, 1) / 4, 0.01, 0)))
    groups = rounded(m("Reshape", x, np.array([0, 2, -1])))
    y = rounded(m("InstanceNormalization", groups, np.float32([1, 0.5]), np.float32([0, 1])))
    y = rounded(m("Reshape", y, m("Shape", x)))
    if not is_quantized:
        y = m("Conv", m("Add", m("Mul", y, real(16, 1, 1)), real(1, 16, 1, 1)), real(2, 16, 1, 1))
    model, x = load(m, y, tmp_path)
    expected = torch.from_numpy(m.run(y)[0]).to(DEVICE)
    if is_quantized:
        assert_same(model(x), expected)
    else:
        model = quantized(model, x)
        assert ops(model) == ["conv", "group_norm", "conv"]
        assert (model(x) - expected).norm() < 0.03 * expected.norm()
    assert "group_norm" in [node.op for node, _ in model.walk(x)]


@pytest.mark.parametrize("spelling", ["one op", "half last", "half first", "no gelu"])
def test_a_float_onnx_files_gelu_joins_its_layer(tmp_path, spelling):
    from tests.importers.onnx.runtime import Model, real

    m = Model()
    y = m("Conv", m.input(real(8, 4, 5, 6)), real(16, 4, 1, 1))
    gate = m("Add", m("Erf", m("Div", y, 2**0.5)), 1.0)
    y = {
        "one op": m("Gelu", y),
        "half last": m("Mul", m("Mul", y, gate), 0.5),
        "half first": m("Mul", gate, m("Mul", y, 0.5)),
        "no gelu": m("Mul", m("Mul", y, gate), 0.4),
    }[spelling]
    source, x = load(m, m("Conv", y, real(2, 16, 1, 1)), tmp_path)
    model = quantized(source, x)
    assert (ops(model) == ["conv", "conv"]) == (spelling != "no gelu")
    assert error(model, source, x) < 0.04
