"""Layers with a float input, residual or result. test_conv.py also draws the last two for every kernel."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gpuq
from gpuq import Config, QParams, gpus, launch
from tests.kernels import draws
from tests.kernels.test_conv import check_layer
from tests.support import DEVICE, assert_kernel_matches, assert_same, random_q

# With powers of two, every step in float32 is exact.
X, WEIGHT, Y = QParams(2**-5, 3), QParams(2**-9), QParams(2**-4, -7)


def layer(shape=(3, 5, 32), outputs=16):
    x, weight = random_q(shape, X), random_q((outputs, shape[-1]), WEIGHT, seed=1)
    residual = gpuq.dequantize(random_q((*shape[:-1], outputs), X, seed=2))
    return x, weight, residual, gpuq.dequantize(x) @ gpuq.dequantize(weight).T


@pytest.mark.parametrize("dtype", draws.FLOATS)
def test_a_float_result_is_rounded_once(dtype):
    x, weight, residual, real = layer()
    options = {"dtype": dtype, "residual": residual.to(dtype)}
    result, launches = assert_kernel_matches(gpuq.linear, x, gpuq.pack(weight), activation="relu6", **options)
    assert_same(result, F.relu6(real + residual).to(dtype))
    assert "elementwise" not in [step.name for step in launches]
    late = gpuq.linear(x, weight, activation="relu", post_affine=(0.5, 1), late_residual=True, **options)
    assert_same(late, (real.relu() / 2 + 1 + residual).to(dtype))


@pytest.mark.parametrize("numerics", ["onnx", "tflite", "xnnpack"])
def test_a_bare_float_result_is_the_dequantized_sums(numerics):
    x, weight, bias = random_q((4, 32)), random_q((8, 32), QParams(0.007)), torch.randn(8, device=DEVICE)
    sums = gpuq.linear(x, weight, bias, numerics=numerics)
    assert_same(gpuq.linear(x, weight, bias, numerics=numerics, dtype=torch.float32), gpuq.dequantize(sums))


def test_a_float_residual_joins_an_int8_result_and_may_be_overwritten():
    x, weight, residual, real = layer()
    assert_same(gpuq.linear(x, weight, residual=residual, qparams=Y), gpuq.quantize(real + residual, Y))
    expected = real + residual
    assert_same(gpuq.linear(x, weight, residual=residual, dtype=torch.float32, out=residual), expected)


@pytest.mark.parametrize("activation", [None, "relu", "hardsigmoid", "sigmoid", "gelu"])
@pytest.mark.parametrize("result", [{"qparams": Y}, {"dtype": torch.float16}])
def test_a_residual_that_is_not_finite(activation, result):
    x, weight, residual, _ = layer((1, 32))
    residual[0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e6])
    assert_kernel_matches(gpuq.linear, x, weight, residual=residual, activation=activation, **result)


@draws.cases(16)
def test_a_float_input_in_any_layer(rng):
    depth, width, side = rng.choice([16, 20, 48, 96]), rng.choice([8, 40, 64]), rng.choice([1, 3])
    floats = draws.floats(rng, (2, depth, rng.randint(1, 6), 5), 8).to(rng.choice(draws.FLOATS))
    x, params = draws.laid_out(rng, floats, rng.choice(["channels_last", None])), draws.qparams(rng)
    function, x, shape, geometry, axes = rng.choice(
        [
            (gpuq.conv2d, x, (width, depth, side, side), (rng.choice([1, 2]), side // 2), {}),
            (gpuq.conv_transpose2d, x, (depth, width, side, side), (rng.choice([1, 2]),), {"weight_axis": 1}),
            (gpuq.linear, x.movedim(1, -1), (width, depth), (), {"out_axis": -1}),
        ]
    )
    check_layer(rng, function, x, shape, width, *geometry, **axes, input_qparams=params)


@pytest.mark.parametrize("dtype", draws.FLOATS)
@pytest.mark.parametrize("params", [QParams(0.03, 5), QParams(0.25, 131, torch.uint8)])
def test_quantizing_on_load_equals_quantizing_first(dtype, params):
    x = (torch.randn(2, 5, 5, 48, device=DEVICE) * 32).round().div(8).to(dtype).movedim(-1, 1)  # with ties
    x[0, :3, 0, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    weight, config = random_q((16, 48, 3, 3), WEIGHT), Config("float_gemm", 64, 16, 64)
    options = {"padding": 1, "input_qparams": params, "config": config}
    result, launches = assert_kernel_matches(gpuq.conv2d, x, weight, **options)
    assert "elementwise" not in [step.name for step in launches]
    assert_same(result, gpuq.conv2d(gpuq.quantize(x, params), weight, padding=1))


@pytest.mark.parametrize(
    ("width", "side", "on_load"), [(64, 1, True), (2048, 1, False), (64, 3, False)], ids=str
)
def test_the_input_is_staged_where_loading_would_repeat_the_work(width, side, on_load):
    x = torch.empty(32, 28, 28, 256, dtype=torch.float16, device=DEVICE).movedim(-1, 1)
    with launch.dry_run(gpus.typical("sm90")) as dry:
        gpuq.conv2d(x, random_q((width, 256, side, side), WEIGHT), qparams=Y, input_qparams=X)
    assert (dry.calls[-1][0].config.kernel == "float_gemm") == on_load


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float16, "qparams": Y}, "qparams or dtype, not both"),
        ({"dtype": torch.float64}, "dtype must have dtype"),
        ({"dtype": torch.int8}, "dtype must have dtype"),
        ({"dtype": torch.float16, "clamp": (0, 5)}, "clamp needs qparams"),
        ({"dtype": torch.float16, "residual": torch.zeros(3, 5, 16).double()}, "residual must have dtype"),
        ({"dtype": torch.float16, "residual": torch.zeros(16)}, "residual must have the result's shape"),
        ({"residual": torch.zeros(3, 5, 16)}, "residual needs qparams or dtype"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpuq.linear(*layer()[:2], **options)


@draws.cases(12)
def test_quantizing_on_load_divides_exactly(rng):
    """Only the float32 values around each tie can tell a true quotient from a near one."""
    scale = rng.choice([rng.uniform(1, 2), 2 - 2**-23, 0.03]) * 2.0 ** rng.randint(-40, 40)
    params = QParams(scale, rng.choice([-128, 0, 127]))
    ties = (torch.arange(-256, 256, device=DEVICE) + 0.5) * scale
    x = (ties.view(torch.int32)[:, None] + torch.arange(-8, 8, device=DEVICE).int()).view(torch.float32)
    identity = gpuq.QTensor(torch.eye(16, dtype=torch.int8, device=DEVICE), QParams(1.0))
    sums = gpuq.linear(x, identity, input_qparams=params, config=Config("float_gemm", 256, 16, 32))
    with gpuq.use_reference():
        assert_same(sums.data, gpuq.quantize(x, params).data.int() - params.zero_point)


def test_a_module_takes_and_returns_floats_and_exports():
    x, weight, residual, real = layer()
    module = gpuq.nn.Linear(weight, dtype=torch.float16, input_qparams=X)
    inputs, expected = (gpuq.dequantize(x, torch.float16), residual), (real + residual).half()
    assert_same(module(*inputs), expected)
    assert_same(torch.export.export(module, inputs).module()(*inputs), expected)


def test_numpy_arrays():
    x, weight, residual, real = (value.to("cpu") for value in layer())
    options = {"input_qparams": X, "residual": residual.numpy(), "dtype": np.float16}
    result = gpuq.linear(gpuq.dequantize(x).numpy(), weight, **options)
    np.testing.assert_array_equal(result, (real + residual).half().numpy(), strict=True)
