"""PReLU, from the functions up to whole models. test_conv.py draws it for every kernel with weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from gpuq import QParams
from tests.graph.blocks import eager_fusion
from tests.kernels import draws
from tests.quantizer.models import Net, error, images, quantized
from tests.support import DEVICE, assert_kernel_matches, assert_same, random_q

SLOPE = torch.tensor([0.25, -0.5, 2.0, 0.0], device=DEVICE)
# With powers of two, no step before the last rounds.
X, WEIGHT, Y = QParams(0.5, 3), QParams(0.125), QParams(16.0, -7)


@draws.cases(15)
def test_alone_it_equals_pytorch(rng):
    shape = [rng.randint(1, 20) for _ in range(rng.randint(2, 4))]
    x, y, keywords = draws.tensor(rng, shape), draws.qparams(rng), draws.prelu(rng, shape[1])
    result, _ = assert_kernel_matches(gpuq.affine, x, qparams=y, **keywords)
    with gpuq.use_reference():
        assert_same(result, gpuq.quantize(F.prelu(gpuq.dequantize(x), keywords["slope"].float()), y))


def test_after_a_layer_it_equals_pytorch():
    x, weight = random_q((2, 4, 4, 4), X), random_q((4, 4), WEIGHT, seed=1)
    real, real_weight = gpuq.dequantize(x), gpuq.dequantize(weight)
    options = {"qparams": Y, "activation": "prelu", "slope": SLOPE}
    on_rows = F.prelu((real @ real_weight.T).movedim(-1, 1), SLOPE).movedim(1, -1)
    assert_same(gpuq.linear(x, weight, **options), gpuq.quantize(on_rows, Y))
    filters = gpuq.QTensor(weight.data[..., None, None], WEIGHT)
    on_images = F.prelu(torch.einsum("nchw,oc->nohw", real, real_weight), SLOPE)
    assert_same(gpuq.conv2d(x, filters, **options), gpuq.quantize(on_images, Y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "prelu"}, "needs a slope"),
        ({"activation": "relu", "slope": SLOPE}, "slope needs activation='prelu'"),
        ({"activation": "prelu", "slope": SLOPE[:3]}, r"slope must have shape \(1,\) or \(4,\)"),
        ({"activation": "prelu", "slope": SLOPE.int()}, "slope must have dtype"),
        ({"activation": "prelu", "slope": 0.25}, "slope must be a plain tensor"),
    ],
)
def test_bad_slopes(options, message):
    x = random_q((2, 4))
    for function in (gpuq.affine, lambda x, **options: gpuq.linear(x, random_q((4, 4)), **options)):
        with pytest.raises((TypeError, ValueError), match=message):
            function(x, qparams=Y, **options)


def test_a_module_holds_its_slopes_and_exports():
    def layer(slope):
        return gpuq.nn.Conv2d(random_q((4, 4, 1, 1), WEIGHT), qparams=Y, activation="prelu", slope=slope)

    x, first, second = random_q((2, 4, 3, 3), X), layer(nn.Parameter(SLOPE)), layer(-SLOPE)
    assert not torch.equal(first(x).data, second(x).data)
    second.load_state_dict(first.state_dict())
    assert_same(second(x), first(x))
    assert_same(torch.export.export(second, (x,)).module()(x), first(x))


def _prelu(channels):
    layer = nn.PReLU(channels)
    nn.init.uniform_(layer.weight, -0.5, 1)
    return layer


def test_the_quantizer_fuses_it_or_runs_it_on_the_integers(tmp_path):
    def forward(m, x):
        x = m.stem(x)
        x = m.after_add(m.body(x) + x)
        return m.head(m.alone(F.max_pool2d(x, 2)))

    model = Net(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), _prelu(20)),
        body=nn.Sequential(nn.Conv2d(20, 20, 3, padding=1, groups=20), _prelu(20), nn.Conv2d(20, 20, 1)),
        after_add=_prelu(20),
        alone=nn.Sequential(nn.BatchNorm2d(20), _prelu(20)),
        head=nn.Sequential(nn.Conv2d(20, 8, 1), _prelu(1), nn.Conv2d(8, 3, 1)),
    )
    result, x = quantized(model, images(16, 3, 10, 10)), images(2, 3, 10, 10, seed=1)
    assert result.report.float_layers == []
    assert [layer.name for layer in result.report.layers if layer.op == "affine"] == ["alone.0"]
    assert error(result, model, x) < 0.04
    gpuq.save(result, tmp_path / "model.gpuq")
    with eager_fusion():
        loaded, _ = assert_kernel_matches(gpuq.load(tmp_path / "model.gpuq").to(DEVICE), x)
    assert_same(loaded, result(x))


def test_slopes_along_another_axis_stay_out_of_a_linear_layer():
    model = nn.Sequential(nn.Linear(6, 6), _prelu(6), nn.Linear(6, 2))
    data = images(16, 6, 6)
    assert error(quantized(model, data), model, data) < 0.04


@pytest.mark.parametrize("slopes", [(4, 1, 1), (1, 4, 1, 1), (1,)])
@pytest.mark.parametrize("quantized_slopes", [False, True])
@pytest.mark.parametrize("rounded_before", [False, True])
def test_an_onnx_file_runs_it_in_int8(tmp_path, slopes, quantized_slopes, rounded_before):
    from tests.importers.onnx.runtime import Model, pair, real, stored

    m = Model()
    x = pair(m, m.input(real(2, 4, 5, 5)), 0.03125, 3)
    y = m("Conv", x, m("DequantizeLinear", stored(np.int8, 4, 4, 1, 1), np.float32(2**-7)))
    slope = pair(m, real(*slopes), 0.02, 0) if quantized_slopes else real(*slopes)
    y = pair(m, m("PRelu", pair(m, y, 0.04, -5) if rounded_before else y, slope), 0.03, 9)
    (tmp_path / "model.onnx").write_bytes(m.proto(y).SerializeToString())
    model = gpuq.load(tmp_path / "model.onnx").to(DEVICE)
    assert "float" not in [layer.kind for layer in model.layers()]
    assert_same(model(torch.from_numpy(m.feeds["x0"]).to(DEVICE)), torch.from_numpy(m.run(y)[0]))
