from math import prod

import pytest
import torch
from hypothesis import assume

import gpuq
from gpuq import Config, QParams, QTensor, gpus, launch
from tests.kernels import draws
from tests.support import DEVICE, assert_kernel_matches, assert_same, present_gpu, random_q

# Configurations are drawn for a whole card, even where a smaller one is emulated.
GPU = present_gpu() if DEVICE == "cuda" else gpus.typical(present_gpu().arch)
CONVS = {1: gpuq.conv1d, 2: gpuq.conv2d, 3: gpuq.conv3d}
TRANSPOSED = {1: gpuq.conv_transpose1d, 2: gpuq.conv_transpose2d, 3: gpuq.conv_transpose3d}


def legal_configs(function, *args, gpu=GPU, **kwargs):
    """All that the launcher or the tuner could pick for this call."""
    with launch.dry_run(gpu) as dry:
        function(*args, **kwargs)
    layers = dry.calls[-1][0].spec.tunables()
    configs = layers[0].candidates(gpu)
    return [c for c in configs if not any(layer.objection(c, gpu) for layer in layers)]


def check_layer(
    rng,
    function,
    x,
    weight_shape,
    channels,
    *geometry,
    weight_axis=0,
    out_axis=1,
    only="",
    gpu=GPU,
    **keywords,
):
    """Draws everything that follows the sums, and a configuration. Its form has the word `only`."""
    terms = prod(weight_shape) // channels
    count = weight_shape[weight_axis]
    params = draws.qparams(rng, times=2**-6, channels=count, axis=weight_axis, tensors=False)
    if rng.random() < 0.6:
        params = QParams(params.scale, 0, torch.int8, params.axis)
    weight = draws.tensor(rng, weight_shape, params)
    bias = rng.choice([None, draws.floats(rng, channels), draws.floats(rng, channels, 3000).int()])
    if rng.random() < 0.5 and not weight_axis:
        weight, bias = gpuq.pack(weight, rng.choice([None, bias])), None
    args = (x, weight, bias, *geometry)
    if rng.random() < 0.85:
        # Sums grow with the root of their length. This keeps most results off the type's limits.
        times = 2.0 ** (terms.bit_length() // 2 - 3)
        y = draws.qparams(rng, times=times, channels=channels, axis=out_axis)
        keywords |= {"qparams": y, "numerics": rng.choice(draws.NUMERICS), **draws.finish(rng, y.dtype)}
        if rng.random() < 0.2:
            keywords |= draws.prelu(rng, channels)
        if rng.random() < 0.2:
            keywords |= {"qparams": None, "clamp": None, "dtype": rng.choice(draws.FLOATS)}
        if rng.random() < 0.3:
            with gpuq.use_reference():
                shape = function(*args, **keywords).shape
            residual = draws.qparams(rng, times=times / 2, channels=channels, axis=out_axis)
            keywords["residual"] = draws.tensor(rng, shape, residual)
            if rng.random() < 0.4:
                floats = draws.floats(rng, shape, 4 * times).to(rng.choice(draws.FLOATS))
                keywords["residual"] = draws.laid_out(rng, floats)
    configs = legal_configs(function, *args, gpu=gpu, **keywords)
    kinds = sorted({c.form for c in configs if only in c.form})
    assume(kinds or not only)
    if only or (kinds and rng.random() < 0.8):
        kind = rng.choice(kinds)
        keywords["config"] = rng.choice([c for c in configs if c.form == kind])
    expected, _ = assert_kernel_matches(function, *args, **keywords)
    if rng.random() < 0.3:
        out = draws.laid_out(rng, torch.zeros_like(expected.data))
        function(*args, **keywords, out=out)
        assert_same(out, expected.data)


def window(rng, rank, largest_kernel=4):
    """The input's size, the kernel, stride, padding and dilation."""
    kernel = [rng.randint(1, largest_kernel if rank < 3 else 2) for _ in range(rank)]
    stride, dilation = ([rng.choice([1, 1, 2, 3]) for _ in range(rank)] for _ in range(2))
    padding = [(rng.randint(0, 3), rng.randint(0, 3)) for _ in range(rank)]
    size = [
        max((k - 1) * d + 1 - sum(p), 1) + rng.randint(0, 7 if rank < 3 else 2)
        for k, d, p in zip(kernel, dilation, padding)
    ]
    return size, kernel, stride, rng.choice([padding, padding, "same"]), dilation


@draws.cases(60)
def test_any_convolution(rng):
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3, 8])
    depth, width = (rng.choice([2, 3, 4, 5, 8, 12, 16, 24, 40][: 9 if groups < 8 else 5]) for _ in range(2))
    size, kernel, *geometry = window(rng, rank)
    x = draws.tensor(rng, (rng.randint(1, 3), groups * depth, *size))
    spread = rng.choice([1, 1, 1, 2])
    shape = (groups * width, depth, *kernel)
    check_layer(rng, CONVS[rank], x, shape, groups * width, *geometry, groups, input_dilation=spread)


@draws.cases(30)
def test_layers_of_real_networks(rng):
    """Aligned int8 rows, where the TMA, persistent and split forms apply."""
    depth, width, side = (
        rng.choice([16, 32, 48, 64, 160]),
        rng.choice([16, 40, 64, 144]),
        rng.choice([1, 3, 3, 5]),
    )
    params = draws.qparams(rng, dtype=torch.int8)
    x = draws.tensor(
        rng, (rng.randint(1, 3), depth, rng.randint(1, 9), rng.randint(1, 9)), params, "channels_last"
    )
    dilation = rng.choice([1, 1, 2])
    padding = [(side // 2 * dilation + rng.randint(0, 1), side // 2 * dilation)] * 2 if side > 1 else 0
    check_layer(rng, gpuq.conv2d, x, (width, depth, side, side), width, 1, padding, dilation)


@draws.cases(16)
def test_rows_that_share_their_loads(rng):
    groups, depth, width = rng.choice([1, 1, 2]), rng.choice([64, 64, 128]), rng.choice([40, 64, 144])
    kernel = rng.choice([(3, 3), (3, 3), (5, 1), (2, 4)])
    padding = rng.choice([0, [(rng.randint(0, 2), rng.randint(0, 2)) for _ in kernel]])
    stride, dilation = rng.choice([(1, 1), (1, 1), (2, 1), ((1, 3), (1, 2))])
    x = draws.tensor(rng, (rng.randint(1, 3), groups * depth, rng.randint(5, 11), rng.randint(7, 11)))
    shape, geometry = (groups * width, depth, *kernel), (stride, padding, dilation, groups)
    check_layer(rng, gpuq.conv2d, x, shape, groups * width, *geometry, only="reuse", gpu=gpus.typical("sm89"))


@draws.cases(25)
def test_first_layers(rng):
    depth, width = rng.randint(1, 4), rng.choice([8, 24, 64])
    size, kernel, _, padding, dilation = window(rng, 2, largest_kernel=7)
    shape, params, keywords = (rng.randint(1, 2), depth, *size), draws.qparams(rng), {}
    x = draws.tensor(rng, shape, params)
    if rng.random() < 0.5:
        dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
        x, keywords = draws.laid_out(rng, draws.floats(rng, shape, 8).to(dtype)), {"input_qparams": params}
    stride = [rng.choice([1, 2, 2, 4]) for _ in range(2)]
    check_layer(rng, gpuq.conv2d, x, (width, depth, *kernel), width, stride, padding, dilation, **keywords)


@draws.cases(35)
def test_depthwise(rng):
    rank, channels, multiplier = (
        rng.choice([1, 2, 2, 2, 3]),
        rng.choice([2, 3, 16, 24, 40]),
        rng.choice([1, 1, 1, 2, 8]),
    )
    size, kernel, *geometry = window(rng, rank, largest_kernel=rng.choice([3, 3, 5, 9]))
    x = draws.tensor(rng, (rng.randint(1, 2), channels, *size), draws.qparams(rng, channels=channels))
    outputs, spread = channels * multiplier, rng.choice([1, 1, 1, 2])
    check_layer(
        rng, CONVS[rank], x, (outputs, 1, *kernel), outputs, *geometry, channels, input_dilation=spread
    )


@draws.cases(30)
def test_transposed(rng):
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 2, 4])
    depth, width = rng.choice([1, 3, 16, 24]), rng.choice([1, 5, 16])
    kernel, stride = ([rng.randint(1, most if rank < 3 else 2) for _ in range(rank)] for most in (4, 3))
    dilation = rng.choice([1, 1, 1, 2])
    padding = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in range(rank)]
    extra = [rng.randrange(step) for step in stride]
    size = [rng.randint(5, 6) if rank < 3 else 5 for _ in range(rank)]
    x = draws.tensor(rng, (rng.randint(1, 2), groups * depth, *size))
    geometry = (stride, padding, extra, groups, dilation)
    shape = (groups * depth, width, *kernel)
    check_layer(rng, TRANSPOSED[rank], x, shape, groups * width, *geometry, weight_axis=1)


@draws.cases(25)
def test_linear(rng):
    leading = [rng.choice([1, 3, 7]) for _ in range(rng.randint(0, 3))]
    features, outputs = rng.choice([1, 3, 16, 70, 256, 1000]), rng.choice([1, 10, 48, 130])
    x = draws.tensor(rng, (*leading, features), layout=rng.choice([None, "contiguous"]))
    check_layer(rng, gpuq.linear, x, (outputs, features), outputs, out_axis=-1)


@pytest.mark.parametrize(
    ("weight_shape", "groups", "config", "kernels"),
    [
        ((64, 64, 3, 3), 1, Config("gemm", 64, 64, 64), ["conv_gemm"]),
        ((64, 64, 3, 3), 1, Config("gemm", 64, 32, 64, split_k=3), ["conv_gemm"]),
        ((64, 64, 3, 3), 1, Config("tma", 64, 64, 64), ["conv_tma"]),
        ((64, 64, 1, 1), 1, Config("gemm", 64, 64, 32, persistent=True), ["conv_gemm_persistent"]),
        ((64, 1, 3, 3), 64, None, ["conv_depthwise"]),
    ],
)
def test_each_path_runs_its_kernel(weight_shape, groups, config, kernels):
    if config and config.kernel == "tma" and GPU.capability < 90:
        pytest.skip("TMA needs sm90")
    x, weight = random_q((2, 64, 9, 9), channels_last=True), gpuq.pack(random_q(weight_shape, QParams(0.002)))
    keywords = {"padding": "same", "groups": groups, "qparams": QParams(0.25, -3), "config": config}
    gpuq.conv2d(x, weight, **keywords)  # folds the constants
    result, launches = assert_kernel_matches(gpuq.conv2d, x, weight, **keywords)
    assert [step.name for step in launches] == kernels
    assert len(result.data.unique()) > 10


def test_persistent_blocks_walk_over_many_tiles():
    x = random_q((1, 32, 30 * present_gpu().processors, 63), channels_last=True)
    config = Config("gemm", 64, 16, 32, persistent=True)
    _, launches = assert_kernel_matches(
        gpuq.conv2d, x, random_q((32, 32, 1, 1), QParams(0.01)), config=config
    )
    step = launches[-1]
    assert 2 * step.grid[0] * 64 * 16 < step.multiplies // 32


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_reference_sums_as_torch_does(rank, reference):
    def real(x):
        return x.data.cpu().double() - x.qparams.zero_point

    x, weight = random_q((2, 6, *[7] * rank)), random_q((6, 3, *[3] * rank), QParams(0.1, 200, torch.uint8))
    functional = torch.nn.functional
    for ours, theirs, geometry in (
        (CONVS[rank], getattr(functional, f"conv{rank}d"), (2, 1, 2, 2)),
        (TRANSPOSED[rank], getattr(functional, f"conv_transpose{rank}d"), (2, 1, 1, 2, 2)),
    ):
        assert_same(
            ours(x, weight, None, *geometry).data.double(), theirs(real(x), real(weight), None, *geometry)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 32, 256])
@pytest.mark.parametrize(
    ("side", "weight_shape", "stride", "groups"),
    [
        (224, (64, 3, 7, 7), 2, 1),
        (56, (64, 64, 3, 3), 1, 1),
        (56, (256, 64, 1, 1), 1, 1),
        (28, (256, 256, 3, 3), 2, 1),
        (7, (512, 2048, 1, 1), 1, 1),
        (56, (144, 1, 3, 3), 2, 144),
        (28, (256, 8, 3, 3), 1, 32),
    ],
)
def test_full_size_layers(batch, side, weight_shape, stride, groups):
    x = random_q((batch, weight_shape[1] * groups, side, side), QParams(0.03, -128), channels_last=True)
    weight = gpuq.pack(random_q(weight_shape, QParams(0.002)))
    y = QParams(0.01 * prod(weight_shape[1:]) ** 0.5, -128)
    assert_kernel_matches(
        gpuq.conv2d, x, weight, None, stride, weight_shape[2] // 2, 1, groups, qparams=y, activation="relu"
    )


def test_output_padding_at_stride_1_in_every_form():
    x, weight = random_q((1, 32, 6, 6), channels_last=True), random_q((32, 16, 3, 3))
    keywords = {"padding": 2, "output_padding": 1, "dilation": 2}
    forms = {c.form: c for c in legal_configs(gpuq.conv_transpose2d, x, weight, **keywords)}
    for config in forms.values():
        assert_kernel_matches(gpuq.conv_transpose2d, x, weight, **keywords, config=config)


@pytest.mark.parametrize(
    "multiplier", [0.75, 0.5, 0.4899, 0.3, 0.25, 0.125, 0.011, 2.0**-9, 2.0**-24, 2.0**-33]
)
def test_fixed_point_ties_and_extremes_on_both_sides_of_one_half(multiplier):
    """Sums of every remainder around zero, and biases up to the ends of int32."""
    x = QTensor(torch.arange(-128, 128, device=DEVICE).to(torch.int8).reshape(1, 1, 16, 16), QParams(1.0))
    weight = QTensor(torch.ones((16, 1, 1, 1), dtype=torch.int8, device=DEVICE), QParams(multiplier))
    biases = [
        sign * size for size in (0, 200, 256, 768, 2**23, 3 * 2**23, 2**30, 2**31 - 200) for sign in (1, -1)
    ]
    bias = torch.tensor(biases, dtype=torch.int32, device=DEVICE)
    assert_kernel_matches(gpuq.conv2d, x, weight, bias, qparams=QParams(1.0, 3), numerics="tflite")
