from fractions import Fraction
from math import ceil, floor

import numpy as np
import pytest
import torch

import gpuq
from gpuq import QParams, QTensor
from gpuq.ref.arithmetic import ROUNDINGS, fma
from tests.kernels import draws
from tests.support import DEVICE, assert_kernel_matches, assert_same, random_q

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def any_shape(rng):
    return [rng.choice([1, 2, 3, 5, 16, 33]) for _ in range(rng.randint(0, 3))] + [2] * rng.randint(0, 2)


def any_qparams(rng, shape, **keywords):
    axis = rng.randrange(-len(shape), len(shape)) if shape else None
    return draws.qparams(rng, channels=shape and shape[axis], axis=axis, **keywords)


def check_with_out(rng, function, *args, **keywords):
    expected, _ = assert_kernel_matches(function, *args, **keywords)
    expected = expected.data
    out = draws.laid_out(rng, torch.zeros_like(expected))
    assert function(*args, **keywords, out=out).data.data_ptr() == out.data_ptr()
    assert_same(out, expected)


@draws.cases(40)
def test_quantize(rng):
    shape = any_shape(rng)
    # Eighths land on ties.
    t = draws.laid_out(rng, ((draws.floats(rng, shape, 60)).round() / 8).to(rng.choice(FLOATS)))
    y = any_qparams(rng, shape, dtype=rng.choice([*draws.BYTES, *draws.BYTES, torch.int32]))
    rounding = rng.choice([None, None, *ROUNDINGS])
    check_with_out(rng, gpuq.quantize, t, y, rounding=rounding, numerics=rng.choice(draws.NUMERICS))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32])
@pytest.mark.parametrize("mode", ROUNDINGS)
def test_rounding_modes_at_and_beside_ties(mode, dtype):
    marks = torch.arange(-8, 9) / 2
    values = torch.cat([marks, marks.nextafter(marks + 1), marks.nextafter(marks - 1)])

    def exactly(value):
        low, high = floor(value), ceil(value)
        outward, inward = (high, low) if value > 0 else (low, high)
        if mode.startswith("half_") and value - low != Fraction(1, 2):
            return round(value)
        rules = {"even": round(value), "away": outward, "toward_zero": inward, "up": high, "down": low}
        return rules[mode.removeprefix("half_")]

    result, _ = assert_kernel_matches(gpuq.quantize, values.to(DEVICE), QParams(1.0, 3, dtype), rounding=mode)
    assert result.data.tolist() == [exactly(Fraction(value)) + 3 for value in values.tolist()]


@pytest.mark.parametrize("rounding", ["half_even", "up"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32])
def test_quantize_saturates_and_sends_nan_to_the_minimum(dtype, rounding):
    t = torch.tensor([float("inf"), 3e38, -3e38, float("-inf"), float("nan")], device=DEVICE)
    result, _ = assert_kernel_matches(gpuq.quantize, t, QParams(0.5, 100, dtype), rounding=rounding)
    limits = torch.iinfo(dtype)
    assert result.data.tolist() == [limits.max] * 2 + [limits.min] * 3


@draws.cases(30)
def test_dequantize(rng):
    shape = any_shape(rng)
    x = draws.tensor(rng, shape, any_qparams(rng, shape, dtype=rng.choice([*draws.BYTES, torch.int32])))
    check_with_out(rng, gpuq.dequantize, x, rng.choice(FLOATS))


@draws.cases(40)
def test_requantize(rng):
    shape, source = any_shape(rng), rng.choice([*draws.BYTES, torch.int32])
    x = draws.tensor(
        rng, shape, any_qparams(rng, shape, dtype=source, times=2**-24 if source == torch.int32 else 1)
    )
    y = any_qparams(rng, shape, dtype=rng.choice([*draws.BYTES, *draws.BYTES, torch.int32]))
    check_with_out(rng, gpuq.requantize, x, y, numerics=rng.choice(draws.NUMERICS))


@draws.cases(70)
def test_add_sub_and_mul(rng):
    shape = any_shape(rng)
    shapes = [
        shape,
        [rng.choice([n, 1]) for n in shape[rng.randint(0, len(shape)) :]] if rng.random() < 0.6 else shape,
    ]
    rng.shuffle(shapes)
    a, b = (draws.tensor(rng, part, any_qparams(rng, part)) for part in shapes)
    function = rng.choice([gpuq.add, gpuq.sub, gpuq.mul])
    y = any_qparams(rng, shape, times=8 if function is gpuq.mul else 1)
    check_with_out(
        rng, function, a, b, qparams=y, numerics=rng.choice(draws.NUMERICS), **draws.finish(rng, y.dtype)
    )


@pytest.mark.parametrize("narrow", [(1, 2), (3, 1)])
@pytest.mark.parametrize("numerics", draws.NUMERICS)
def test_a_broadcast_operand_of_fewer_values_than_a_word(narrow, numerics):
    a, y = random_q((3, 2)), QParams(0.05, 3)
    b = random_q(narrow, seed=1)
    assert_kernel_matches(gpuq.add, a, b, qparams=y, numerics=numerics)
    assert_kernel_matches(gpuq.mul, b, a, qparams=y, numerics=numerics)
    expanded = QTensor(b.data.expand(3, 2), b.qparams)
    assert_kernel_matches(gpuq.affine, expanded, torch.tensor([0.5, -2.0], device=DEVICE), None, qparams=y)


@draws.cases(30)
def test_affine(rng):
    shape = [2, rng.choice([1, 3, 32]), *any_shape(rng)[:2]]
    x, y = draws.tensor(rng, shape, any_qparams(rng, shape)), any_qparams(rng, shape)
    weight, bias = (rng.choice([None, draws.laid_out(rng, draws.floats(rng, shape[1]))]) for _ in range(2))
    check_with_out(rng, gpuq.affine, x, weight, bias, qparams=y, **draws.finish(rng, y.dtype))


@draws.cases(15)
def test_lookup(rng):
    x, y = draws.tensor(rng, any_shape(rng)), draws.qparams(rng, times=0.05)
    table = gpuq.make_table(torch.abs, x.qparams, y, device=DEVICE)
    result, _ = assert_kernel_matches(gpuq.lookup, x, QTensor(draws.laid_out(rng, table.data), y))
    assert_same(result.data, gpuq.quantize(gpuq.dequantize(x).abs(), y).data)


@pytest.mark.parametrize(
    "name", ["relu", "relu6", "leaky_relu", "hardswish", "hardsigmoid", "sigmoid", "silu"]
)
def test_fused_activations_are_torchs_functions(name):
    x = QTensor(torch.arange(-128, 128, device=DEVICE).to(torch.int8).view(256, 1), QParams(0.0625))
    one, y = QTensor(torch.ones_like(x.data[:1]), QParams(1.0)), QParams(0.04, -100)
    expected = getattr(torch.nn.functional, name)(gpuq.dequantize(x))
    zero = QTensor(torch.zeros_like(one.data), one.qparams)
    for function, args in ((gpuq.linear, [one]), (gpuq.mul, [one]), (gpuq.add, [zero]), (gpuq.affine, [])):
        result, _ = assert_kernel_matches(function, x, *args, qparams=y, activation=name)
        torch.testing.assert_close(gpuq.dequantize(result), expected, rtol=0, atol=0.501 * y.scale)


def test_fma_rounds_once():
    # The exact sum lies just above a float32 tie, and float64 rounds it onto that tie.
    a, b, c = np.float32([2**-12 + 2**-35]), np.float32([2**-12 - 2**-35]), np.float32([1 + 2**-23])
    assert (a.astype(np.float64) * b + c).astype(np.float32) == np.float32(1 + 2**-22)
    assert fma(a, b, c) == c


def test_expanded_inputs():
    row = random_q((1, 16, 1, 5))
    x = QTensor(row.data.expand(3, 16, 4, 5), row.qparams)
    weight, y = random_q((8, 16, 3, 3), QParams(0.01)), QParams(0.5)
    for function in (
        lambda x: gpuq.add(x, x, qparams=y),
        lambda x: gpuq.cat([x, x], 2, qparams=y),
        lambda x: gpuq.max_pool2d(x, 2),
        lambda x: gpuq.conv2d(x, weight, qparams=y),
    ):
        assert_same(assert_kernel_matches(function, x)[0], function(QTensor(x.data.contiguous(), x.qparams)))


@draws.cases(25)
def test_int8_that_stands_for_uint8_keeps_every_bit(rng):
    def twin(x):
        if isinstance(x, QParams):
            return QParams(x.scale, x.zero_point - 128)
        return QTensor((x.data.int() - 128).to(torch.int8), twin(x.qparams))

    a_params, b_params, y = (draws.qparams(rng, dtype=torch.uint8, tensors=False) for _ in range(3))
    a, b = (draws.tensor(rng, (2, 8, 6, 6), params) for params in (a_params, b_params))
    numerics, y = rng.choice(draws.NUMERICS), rng.choice([y, a_params])
    function, args, keywords = rng.choice(
        [
            *[
                (f, [a, b], {"activation": rng.choice(draws.ACTIVATIONS)})
                for f in (gpuq.add, gpuq.sub, gpuq.mul)
            ],
            (gpuq.avg_pool2d, [a], {"kernel_size": 2}),
            (gpuq.global_avg_pool, [a], {}),
        ]
    )
    with gpuq.use_reference():
        expected = function(*args, qparams=y, numerics=numerics, **keywords)
    keywords |= {"qparams": twin(y), "numerics": numerics + ":as_uint8"}
    assert_same(assert_kernel_matches(function, *map(twin, args), **keywords)[0], twin(expected))


@pytest.mark.parametrize("scale", [2e-8, 1e-9, 1e-40])
@pytest.mark.parametrize("numerics", ["tflite", "xnnpack"])
def test_fixed_point_add_saturates_at_any_ratio(numerics, scale):
    a, b = random_q((50, 8)), random_q((50, 8), seed=1)
    result, _ = assert_kernel_matches(gpuq.add, a, b, qparams=QParams([scale] * 8, axis=1), numerics=numerics)
    assert_same(result.data, ((a.data.int() + b.data - 6) * 128).clamp(-128, 127).to(torch.int8))


@pytest.mark.parametrize("y_scale", [3e-7, 0.004, 0.31])
def test_fixed_point_add_of_every_difference_at_any_ratio_of_the_terms(y_scale):
    scales = [0.1, 0.05, 0.2, 0.0999999, 0.037, 1.7, 1e-5, 1e-11, 1e9]
    a = torch.arange(-128, 128, dtype=torch.int8, device=DEVICE).expand(2, len(scales), -1)
    b = random_q(a.shape, QParams(0.1, 3))
    for zero_point in (-128, 127):
        terms = gpuq.QTensor(a, QParams(scales, zero_point, axis=1)), b
        y = QParams([y_scale * max(10 * scale, 1) for scale in scales], 5, axis=1)
        assert_kernel_matches(gpuq.add, *terms, qparams=y, numerics="tflite")
        assert_kernel_matches(gpuq.add, *terms, qparams=QParams(y_scale), numerics="tflite")


def test_a_view_with_a_lazy_sign():
    t = torch.tensor([1j, -2j], device=DEVICE).conj().imag
    assert assert_kernel_matches(gpuq.quantize, t, QParams(1.0))[0].data.tolist() == [-1, 2]


def test_a_tensor_subclass_is_compiled_for_its_own_alignment():
    class Image(torch.Tensor):
        pass

    t = torch.ones(67, device=DEVICE)[3:].as_subclass(Image)
    _, (step,) = assert_kernel_matches(gpuq.quantize, t, QParams(0.77))
    assert step.args[0][1].alignment == 4
