"""The norms' reference is close to PyTorch's floats, and their kernels equal it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import gpuq
from gpuq import QParams, QTensor
from tests.kernels import draws
from tests.kernels.views import activations, qparams, strided_like
from tests.support import DEVICE, assert_kernel_matches, assert_same, random_q

Y = QParams(0.03, -7)


def floats(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def uneven(channels, axis=1):
    """Scales that differ by a factor of 1000."""
    return QParams(torch.logspace(-3, 0, channels).tolist(), [*range(-channels, channels, 2)], axis=axis)


def assert_within_half_a_step(result, real):
    stored = (real / result.qparams.scale + result.qparams.zero_point).clamp(-128, 127)
    assert (result.data - stored).abs().max() < 0.51


@pytest.mark.parametrize("source", [QParams(0.02, 100), QParams(1e-4, 0, torch.uint8), uneven(12)])
@pytest.mark.parametrize("size", [(9,), (5, 6), (3, 4, 5)])
def test_the_reference_rounds_pytorchs_result(source, size):
    x, (weight, bias, slope) = random_q((2, 12, *size), source), floats(3, 12)
    with gpuq.use_reference():
        real, terms = gpuq.dequantize(x).double(), (weight.double(), bias.double())
        grouped = gpuq.group_norm(x, 3, weight, bias, qparams=Y, activation="silu")
        alone = gpuq.instance_norm(x, weight, bias, 1e-3, qparams=Y, activation="prelu", slope=slope)
        pixels = gpuq.layer_norm(x, 12, weight, bias, dim=1, qparams=Y)
    assert_within_half_a_step(grouped, F.silu(F.group_norm(real, 3, *terms)))
    assert_within_half_a_step(alone, F.prelu(F.group_norm(real, 12, *terms, 1e-3), slope.double()))
    assert_within_half_a_step(pixels, F.layer_norm(real.movedim(1, -1), [12], *terms).movedim(-1, 1))


def test_a_residual_comes_before_or_after_the_activation():
    x, residual = random_q((2, 4, 5, 6)), random_q((2, 4, 5, 6), QParams(0.01, 9), seed=1)
    normalized, added = F.instance_norm(gpuq.dequantize(x)), gpuq.dequantize(residual)
    for late, expected in ((False, (normalized + added).relu()), (True, normalized.relu() + added)):
        module = gpuq.nn.InstanceNorm(qparams=Y, activation="relu", late_residual=late)
        assert_within_half_a_step(assert_kernel_matches(module, x, residual)[0], expected)


def test_a_layer_norm_of_several_axes_rounds_pytorchs_result():
    x, (weight, bias) = random_q((3, 4, 5, 6)), floats(2, 5, 6)
    result, _ = assert_kernel_matches(gpuq.layer_norm, x, (5, 6), weight, bias, qparams=Y)
    assert_within_half_a_step(result, F.layer_norm(gpuq.dequantize(x), (5, 6), weight, bias))


@pytest.mark.parametrize(
    "norm", [partial(gpuq.group_norm, num_groups=1), partial(gpuq.layer_norm, normalized_shape=7, dim=1)]
)
def test_a_constant_input_gives_the_bias(norm):
    x, bias = (
        QTensor(torch.full((1, 7, 11), 125, dtype=torch.int8, device=DEVICE), QParams(1.0, -128)),
        floats(7),
    )
    result, _ = assert_kernel_matches(norm, x, bias=bias, eps=1e-12, qparams=Y)
    assert_same(result.data[0, :, 3], gpuq.quantize(bias, Y).data)
    assert_kernel_matches(norm, x, eps=0, qparams=Y)


@st.composite
def endings(draw, shape, axis, terms):
    """The keywords that all the norms share."""
    options = {"qparams": draw(qparams(shape, axis)), "eps": draw(st.sampled_from([1e-5, 0.5]))}
    for seed, name in enumerate(("weight", "bias")):
        dtype = draw(st.sampled_from([torch.float32, torch.float16, None]))
        options[name] = dtype and draw(strided_like(floats(*terms, seed=seed).to(dtype)))
    options["activation"] = draw(st.sampled_from([None, "relu", "relu6", "prelu", "fast_silu", "silu"]))
    if options["activation"] == "prelu":
        options["slope"] = floats(1 if axis is None else draw(st.sampled_from([terms[0], 1])), seed=2)
    return options | {"clamp": draw(st.sampled_from([None, (5, 90)]))}


def check_with_any_out(data, function, *args, **options):
    expected, _ = assert_kernel_matches(function, *args, **options)
    out = data.draw(strided_like(torch.zeros_like(expected.data)))
    assert_same(function(*args, **options, out=out).data, expected.data)


@draws.examples(16)
@given(data=st.data())
def test_group_norm_equals_the_reference(data):
    groups, size = data.draw(st.sampled_from([(2, 8), (1, 1), (2, 1), (3, 5), (4, 1), (20, 1), (3, 48)]))
    spatial = data.draw(st.lists(st.sampled_from([4, 1, 3, 8]), max_size=3))
    shape = [data.draw(st.integers(1, 2)), groups * size, *spatial]
    x = data.draw(activations(shape, 1))
    options = data.draw(endings(shape, 1, shape[1:2]))
    if (late := data.draw(st.sampled_from([True, False, None]))) is not None:
        options |= {"residual": data.draw(activations(shape, 1)), "late_residual": late}
    check_with_any_out(data, gpuq.group_norm, x, groups, **options)


@draws.examples(16)
@given(data=st.data())
def test_layer_norm_equals_the_reference(data):
    terms = data.draw(st.sampled_from([[96], [1], [5], [200], [3, 4]]))
    others = data.draw(st.lists(st.sampled_from([3, 1, 9]), max_size=2))
    dim = data.draw(st.integers(0, len(others)))
    shape, axis = [*others[:dim], *terms, *others[dim:]], dim if len(terms) == 1 else None
    x = data.draw(activations(shape, axis))
    check_with_any_out(data, gpuq.layer_norm, x, terms, dim=dim, **data.draw(endings(shape, axis, terms)))


@pytest.mark.parametrize(
    ("shape", "groups"), [((1, 2, 40, 40, 40), 2), ((2, 16, 50, 50), 2), ((1, 600, 3), 2), ((1, 300, 3), 300)]
)
def test_groups_that_take_several_blocks_or_tiles(shape, groups):
    x = random_q(shape, QParams([0.1, 0.7] * (shape[1] // 2), 3, axis=1), channels_last=True)
    for _ in range(2):  # the sums must start from zero again
        assert_kernel_matches(gpuq.group_norm, x, groups, qparams=Y)


def test_sums_past_int32():
    data = torch.full((1, 1, 2**17 + 16), 255, dtype=torch.uint8, device=DEVICE)
    data[..., ::5] = 240
    x = QTensor(data, QParams(0.1, 0, torch.uint8))
    for norm in (gpuq.instance_norm, partial(gpuq.layer_norm, normalized_shape=data.shape[1:])):
        result, launches = assert_kernel_matches(norm, x, qparams=Y)
        assert_within_half_a_step(result, F.instance_norm(gpuq.dequantize(x).double()))
        assert launches[-1].grid[0] * launches[-1].grid[1] > 4


@pytest.mark.parametrize("norm", [gpuq.instance_norm, partial(gpuq.layer_norm, normalized_shape=16, dim=1)])
def test_in_place_and_empty(norm):
    x = random_q((2, 16, 5, 5), channels_last=True)
    expected = norm(x, qparams=Y)
    assert_same(norm(x, qparams=Y, out=x.data), expected)
    for shape in ((0, 16, 5), (2, 16, 0)):
        assert norm(random_q(shape), qparams=Y).shape == shape


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        (partial(gpuq.group_norm, num_groups=3), "num_groups must divide"),
        (partial(gpuq.group_norm, num_groups=0), "num_groups must be at least 1"),
        (partial(gpuq.instance_norm, weight=floats(3)), r"weight must have shape \(4,\)"),
        (partial(gpuq.instance_norm, eps=-1), "eps must be"),
        (partial(gpuq.instance_norm, activation="prelu"), "needs a slope"),
        (partial(gpuq.instance_norm, late_residual=True), "needs a residual"),
        (partial(gpuq.instance_norm, residual=random_q((2, 4, 1))), "residual must have the shape"),
        (partial(gpuq.layer_norm, normalized_shape=4), "must be that of the last axes"),
        (partial(gpuq.layer_norm, normalized_shape=(4, 5), dim=2), "must be that of the axes from 2 on"),
        (partial(gpuq.layer_norm, normalized_shape=5), "per-channel parameters along axis 1"),
    ],
)
def test_bad_arguments(norm, message):
    with pytest.raises(ValueError, match=message):
        norm(random_q((2, 4, 5), uneven(4)), qparams=Y)


@pytest.mark.parametrize(
    "module",
    [
        torch.nn.GroupNorm(2, 6, eps=0.5),
        torch.nn.InstanceNorm2d(6, affine=True),
        torch.nn.InstanceNorm2d(6),
        torch.nn.LayerNorm([4, 5], bias=False),
    ],
)
def test_modules_from_float(module):
    for parameter in module.parameters():
        parameter.data = floats(*parameter.shape)
    twin = getattr(gpuq.nn, type(module).__name__.removesuffix("2d")).from_float(module, Y, activation="relu")
    x = random_q((2, 6, 4, 5))
    assert_within_half_a_step(twin(x), module(gpuq.dequantize(x)).relu())
