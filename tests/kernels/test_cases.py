"""Small inputs that other quantized runtimes have got wrong, with the right answers."""

import pytest
import torch

import gpuq
from gpuq import Config, QParams, QTensor
from tests.support import DEVICE, assert_kernel_matches, assert_same, random_q


def q(values, scale=1.0, zero_point=0, dtype=torch.int8, axis=None):
    return QTensor(torch.as_tensor(values).to(DEVICE, dtype), QParams(scale, zero_point, dtype, axis))


def values(function, *args, **kwargs):
    return assert_kernel_matches(function, *args, **kwargs)[0].data


def int32(numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 1), (16, 4), (16, 16)])
@pytest.mark.parametrize("function", [gpuq.conv2d, gpuq.conv_transpose2d])
def test_padding_stands_for_real_zero(function, channels, groups):
    x, bias = q(torch.full((1, channels, 4, 4), -128), zero_point=-128), int32(range(channels))
    sums = values(function, x, random_q((channels, channels // groups, 3, 3)), bias, padding=1, groups=groups)
    assert_same(sums, bias.view(1, -1, 1, 1).expand(1, -1, 4, 4))


def test_same_padding_puts_the_odd_one_after():
    x, weight = q(torch.ones(1, 1, 5, 5)), q(torch.ones(1, 1, 4, 4))
    assert values(gpuq.conv2d, x, weight, padding="same")[0, 0, 0].tolist() == [9, 12, 12, 9, 6]


def test_each_filter_has_its_own_zero_point():
    x = q(torch.full((1, 1, 2, 2), 130), 0.05, 128, torch.uint8)
    weight = q(torch.full((2, 1, 2, 2), 100), 0.02, [5, 90], torch.uint8, axis=0)
    assert values(gpuq.conv2d, x, weight, qparams=QParams(0.1, 128, torch.uint8)).flatten().tolist() == [
        136,
        129,
    ]


def test_products_do_not_saturate_at_16_bits():
    assert values(gpuq.linear, q([210, 198, 234], dtype=torch.uint8), q([[-81, -80, 127]])).tolist() == [
        -3132
    ]


@pytest.mark.parametrize("numerics", ["onnx", "tflite"])
@pytest.mark.parametrize(
    ("channels", "depthwise"), [(1, True), (3, True), (12, False), (24, False), (40, False)]
)
def test_the_extremes_of_real_models(channels, depthwise, numerics):
    outputs = 8 * channels if depthwise else channels
    scales = torch.logspace(-10.886, 0.255, outputs).tolist()  # 1.3e-11 to 1.8
    weight = random_q((outputs, 1 if depthwise else channels, 3, 3), QParams(scales, axis=0))
    x, bias = random_q((1, channels, 5, 5), QParams(1.0, -128)), int32([1_073_741_952] * outputs)
    keywords = {"groups": channels if depthwise else 1, "numerics": numerics}
    sums = values(gpuq.conv2d, x, weight, bias, **keywords).double().cpu()
    real = torch.nn.functional.conv2d(
        x.data.cpu().double() + 128, weight.data.cpu().double(), groups=keywords["groups"]
    )
    assert_same(sums, real + 1_073_741_952)
    result = values(gpuq.conv2d, x, weight, bias, qparams=QParams(1.0), **keywords).cpu()
    assert (result - (sums * torch.tensor(scales).view(-1, 1, 1)).clamp(-128, 127)).abs().max() <= 0.501


def test_a_bias_that_does_not_fit_is_refused():
    x, weight = q([[1]], 0.5), q([[1], [1]], 7.8e-10)
    bias = torch.tensor([5, -4.5], device=DEVICE)
    for arguments in ((weight, bias), (gpuq.pack(weight, bias),)):
        with pytest.raises(ValueError, match=r"bias\[0\] is 5.0, which does not fit int32"):
            gpuq.linear(x, *arguments, qparams=QParams(1.0))


def test_average_pool_counts_padding_as_told():
    x = q(torch.full((1, 1, 3, 3), 14), zero_point=5)
    corners = [
        values(gpuq.avg_pool2d, x, 3, 1, 1, False, counted)[0, 0, 0, 0].item() for counted in (True, False)
    ]
    assert corners == [5 + 4, 5 + 9]


def test_overhang_never_counts():
    assert values(gpuq.avg_pool1d, q([[[0, 2, 4, 6, 8, 10, 12]]]), 2, 3, ceil_mode=True).tolist() == [
        [[1, 7, 12]]
    ]


def test_tflite_averages_round_away_from_zero():
    assert values(gpuq.avg_pool1d, q([[[2, 3], [-2, -3]]]), 2, numerics="tflite").flatten().tolist() == [
        3,
        -3,
    ]


def test_quantize_rounds_ties_to_even_and_saturates():
    ties, infinity = (
        torch.tensor([0.25, 0.75, 1.25, 1.75], device=DEVICE),
        torch.tensor([torch.inf], device=DEVICE),
    )
    assert values(gpuq.quantize, ties, QParams(0.5)).tolist() == [0, 2, 2, 4]
    assert values(gpuq.quantize, infinity, QParams(1.0, 133, torch.uint8)).tolist() == [255]


def test_concat_requantizes_each_input_from_its_own_scale():
    inputs = [q([127, -127], 1 / 127), q([127, -127], 10 / 127)]
    assert values(gpuq.cat, inputs, qparams=QParams(10 / 127)).tolist() == [13, -13, 127, -127]


def test_add_in_place_on_a_new_shape_is_applied_once():
    a, b = q(torch.full((7, 13), 10)), q(torch.full((7, 13), 1))
    gpuq.add(a, b, qparams=a.qparams, out=a.data)
    assert a.data.unique().tolist() == [11]


def test_sums_are_refused_only_if_they_can_overflow():
    def layer(terms, second):
        return q(torch.tensor([127, second]).repeat(terms // 2)[None])

    gpuq.pack(layer(66_000, 127))
    gpuq.pack(layer(132_000, -127))  # the two signs cannot both work at full strength
    with pytest.raises(ValueError, match="can overflow int32: output channel 0"):
        gpuq.pack(layer(67_000, 127))
    gpuq.pack(layer(67_000, 127), input_qparams=QParams(1.0, 0))
    with pytest.raises(ValueError, match="can overflow int32"):
        gpuq.pack(layer(2, 127), int32([2**31 - 255 * 254]))


def test_a_sum_longer_than_the_tensor_cores_hold_is_split():
    # Stored as int8, these multiply as -128 * -128, whose sum passes int32. The true sum is small.
    terms = 2**17 + 512
    x = q(torch.cat([torch.zeros(terms - 1), torch.ones(1)]), dtype=torch.uint8)
    weight = q(torch.cat([torch.zeros(terms - 1), torch.tensor([255])])[None], dtype=torch.uint8)
    result, launches = assert_kernel_matches(gpuq.linear, x, weight)
    assert result.data.tolist() == [255] and launches[-1].grid[1] > 1
    with pytest.raises(ValueError, match="could pass int32"):
        gpuq.linear(x, weight, config=Config("gemm", 64, 16, 256))


FAR_APART_OPS = {
    "add": lambda x, out: gpuq.add(x, x, qparams=QParams(0.1), out=out),
    "cat": lambda x, out: gpuq.cat([x], 1, qparams=QParams(0.1), out=out),
    "max_pool": lambda x, out: gpuq.max_pool2d(x, 3, 1, 1, out=out),
    "conv": lambda x, out: gpuq.conv2d(x, random_q((16, 16, 3, 3)), padding=1, qparams=QParams(2.0), out=out),
    "pointwise": lambda x, out: gpuq.conv2d(
        x, random_q((16, 16, 1, 1)), qparams=QParams(2.0), residual=x, out=out
    ),
    "depthwise": lambda x, out: gpuq.conv2d(
        x, random_q((16, 1, 3, 3)), None, 1, 1, 1, 16, qparams=QParams(1.0), out=out
    ),
    "first_layer": lambda x, out: gpuq.conv2d(
        QTensor(x.data[:, :3], x.qparams), random_q((16, 3, 1, 1)), qparams=QParams(1.0), out=out
    ),
}


@pytest.mark.parametrize("name", FAR_APART_OPS)
def test_offsets_past_int32(name):
    """A few pixels that lie far apart in a buffer of more than 2**31 bytes, most of it never touched."""
    near, pitch = random_q((2, 16, 2, 2)), 2**31 // 6 // 16 * 16
    buffer = torch.empty(8 * pitch, dtype=torch.int8, device=DEVICE)
    data, out = (buffer.as_strided(near.shape, (4 * pitch, 1, 2 * pitch, pitch), start) for start in (0, 16))
    FAR_APART_OPS[name](QTensor(data.copy_(near.data), near.qparams), out)
    assert_same(out, values(FAR_APART_OPS[name], near, None))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAR_APART_OPS)
def test_the_last_image_of_more_than_2_to_the_31_elements(name):
    last = random_q((1, 16, 64, 64), channels_last=True)
    data = torch.empty(
        (2**15 + 1, 16, 64, 64), dtype=torch.int8, device=DEVICE, memory_format=torch.channels_last
    )
    data[-1:] = last.data
    result = FAR_APART_OPS[name](QTensor(data, last.qparams), None)
    assert_same(result.data[-1:], values(FAR_APART_OPS[name], last, None))


@pytest.mark.parametrize("shape", [(2, 1, 5, 6, 7), (2, 2, 5, 6, 7), (3, 1, 90)])
def test_one_or_two_channels_are_read_where_they_lie(shape):
    x, rank = random_q(shape, channels_last=True), len(shape) - 2
    weight = random_q((16, shape[1], *[3] * rank), QParams(0.004), seed=1)
    conv = getattr(gpuq, f"conv{rank}d")
    _, launches = assert_kernel_matches(conv, x, weight, padding=1, qparams=QParams(0.1))
    assert "elementwise" not in [step.name for step in launches]
