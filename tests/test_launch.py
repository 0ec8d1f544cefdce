import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton.language as tl

import gpuq
from gpuq import Config, QParams, QTensor, gpus, launch
from gpuq.ops.conv import epilogue
from gpuq.ops.conv.borders import tma_rules
from gpuq.runtime.compiler import variant
from tests.support import DEVICE, assert_kernel_matches, assert_same, random_q, recorded_launches, run_python

Y = QParams(0.7, -3)


def planned(work, arch="sm90"):
    with launch.dry_run(gpus.typical(arch)) as dry:
        work()
    return [step for plan, _ in dry.calls for step in plan.launches]


def empty(*shape, qparams=Y):
    return QTensor(torch.empty(shape, dtype=qparams.dtype, memory_format=torch.channels_last), qparams)


def every_op(x, y, weights):
    for weight in weights:
        gpuq.conv2d(
            x, weight, padding="same", groups=x.shape[1] // weight.shape[1], qparams=y, activation="relu"
        )
    gpuq.quantize(gpuq.dequantize(x), y)
    gpuq.add(x, x, qparams=y, clamp=(y.zero_point, 127))
    gpuq.cat([x, x], 1, qparams=y)
    gpuq.max_pool2d(x, 3, 2, 1)
    gpuq.global_avg_pool(x, qparams=y)


@pytest.fixture(scope="module")
def weights():
    shapes = [(128, 128, 3, 3), (512, 128, 1, 1), (128, 1, 3, 3)]
    return [gpuq.pack(random_q(shape, QParams(0.01), device="cpu")) for shape in shapes]


def test_scales_and_zero_points_cause_no_compile(weights):
    def variants(scale, zero_point):
        x, y = empty(2, 128, 7, 7, qparams=QParams(scale, zero_point)), QParams(2 * scale, zero_point)
        return [variant(step) for step in planned(lambda: every_op(x, y, weights))]

    for scale, zero_point in ((1.0, 1), (16.0, 16), (0.03, -128), (1e-6, 127)):
        assert variants(scale, zero_point) == variants(0.5, 3)
    assert len(set(variants(0.5, 0)) - set(variants(0.5, 3))) == 1  # the convolution that has padding


def test_batches_share_a_handful_of_variants(weights):
    y = QParams(0.1)
    runs = [
        planned(lambda n=n: every_op(empty(n, 128, 14, 14), y, weights))
        for n in (*range(1, 36), 64, 99, 255, 256)
    ]
    for name in {step.name for steps in runs for step in steps}:
        most_per_run = max(sum(step.name == name for step in steps) for steps in runs)
        assert (
            len({variant(step) for steps in runs for step in steps if step.name == name}) <= 4 * most_per_run
        )


def test_offsets_have_64_bits_only_where_needed(weights):
    def is_wide(step):
        return any(
            tl.int64 in arg.value for arg in step.args if hasattr(getattr(arg, "value", None), "_fields")
        )

    for batch, expected in ((256, False), (2**31 // (128 * 56 * 56) + 1, True)):
        x = empty(batch, 128, 56, 56)
        steps = planned(
            lambda x=x: (gpuq.conv2d(x, weights[2], groups=128, qparams=Y), gpuq.add(x, x, qparams=Y))
        )
        assert [is_wide(step) for step in steps] == [expected] * 2


def test_tma_takes_no_layer_whose_pixels_pass_int32():
    """A linear layer's rows are one axis of a tensor map, and the typical batch hides how many there are."""
    weight = gpuq.pack(random_q((16, 16), device="cpu"))
    for rows, is_refused in ((2**30, False), (2**31 - 64, True)):
        x = QTensor(torch.empty((rows, 16), dtype=torch.int8, device="meta"), Y)
        with launch.recording() as calls:
            gpuq.linear(x, weight, qparams=Y)
        assert all(holds for _, holds in tma_rules(calls[0].spec.layers[0].typical())) != is_refused


@pytest.mark.parametrize(
    ("batch", "side", "weight_shape", "kernels"),
    [
        (256, 56, (256, 64, 1, 1), ["conv_gemm_persistent"]),
        (256, 14, (256, 256, 3, 3), ["conv_gemm"]),
        (1, 1, (1000, 25088, 1, 1), ["conv_gemm"]),
    ],
)
def test_the_launcher_picks_each_path(batch, side, weight_shape, kernels):
    x, weight = empty(batch, weight_shape[1], side, side), random_q(weight_shape, QParams(0.01), device="cpu")
    assert [
        step.name for step in planned(lambda: gpuq.conv2d(x, weight, padding="same", qparams=Y))
    ] == kernels


def test_an_illegal_config_is_refused_with_its_cause(weights):
    x = empty(1, 128, 7, 7)
    with pytest.raises(ValueError, match=r"config tma 64x64x64 .* TMA needs sm90"):
        planned(lambda: gpuq.conv2d(x, weights[0], config=Config("tma", 64, 64, 64)), "sm80")
    with pytest.raises(ValueError, match="powers of two"):
        planned(lambda: gpuq.conv2d(x, weights[0], config=Config("gemm", 48, 64, 64)))


def test_an_old_card_gets_a_clear_error():
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    message = r"8\.0 \(Ampere\) or newer, but cuda:9, Tesla T4, has 7\.5"
    with (
        mock.patch("torch.cuda.get_device_properties", lambda _: card),
        pytest.raises(RuntimeError, match=message),
    ):
        gpus.present(9)


def test_importing_touches_no_gpu():
    done = run_python("-c", "import gpuq, torch; assert not torch.cuda.is_initialized()")
    assert done.returncode == 0, done.stderr


def test_a_warm_call_plans_and_folds_nothing():
    x, weight = (
        random_q((1, 16, 4, 4), channels_last=True),
        gpuq.pack(random_q((8, 16, 1, 1)), torch.ones(8, device=DEVICE)),
    )
    gpuq.conv2d(x, weight, qparams=Y)
    with mock.patch.object(launch, "plan_all", None), recorded_launches() as launches:
        gpuq.conv2d(x, weight, qparams=QParams(Y.scale, Y.zero_point))
    assert len(launches) == 1


def test_no_cache_returns_a_stale_result():
    scale, zero_point = torch.tensor(0.03, device=DEVICE), torch.tensor(3, dtype=torch.int32, device=DEVICE)
    x, bias = random_q((1, 8, 4, 4), QParams(scale, zero_point)), torch.ones(8, device=DEVICE)
    weight = random_q((8, 8, 3, 3), QParams(torch.tensor(0.02, device=DEVICE)))
    packed, seen = gpuq.pack(weight), []
    for changed in (bias, scale, zero_point, bias, weight.data, weight.qparams.scale):
        changed.data.mul_(3)  # a write that no version counter sees
        seen.append(
            [
                assert_kernel_matches(gpuq.conv2d, x, w, bias, padding=1, qparams=Y)[0].data
                for w in (weight, packed)
            ]
        )
    assert [torch.equal(old[0], new[0]) for old, new in pairwise(seen)] == [False] * 5
    assert [torch.equal(old[1], new[1]) for old, new in pairwise(seen)] == [False] * 3 + [True] * 2


def test_a_weight_keeps_a_bounded_number_of_constants():
    x, weight = random_q((1, 16)), gpuq.pack(random_q((8, 16)))
    with mock.patch.object(epilogue, "_MOST_KEPT", 5):
        for step in range(1, 8):
            assert_kernel_matches(gpuq.linear, x, weight, qparams=QParams(0.1 * step))
    assert len(weight.derived) == 5


def test_calls_from_several_threads():
    weight = gpuq.pack(random_q((8, 8, 3, 3)))

    def work(seed):
        x = random_q((1, 8, 4 + seed % 2, 4), seed=seed)
        return gpuq.max_pool2d(gpuq.conv2d(x, weight, qparams=QParams(1.0 + seed % 3)), 2)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(12)))
    with gpuq.use_reference():
        assert_same(results, [work(seed) for seed in range(12)])


OPS = {
    "requantize": lambda x, out=None: gpuq.requantize(x, QParams(0.05), out=out),
    "add": lambda x, out=None: gpuq.add(x, QTensor(x.data[:1, :, :1, :1], Y), qparams=Y, out=out),
    "cat": lambda x, out=None: gpuq.cat(
        [QTensor(part, x.qparams) for part in x.data.chunk(2, 2)[::-1]], 2, qparams=Y, out=out
    ),
    "conv": lambda x, out=None: gpuq.conv2d(
        x, random_q((16, 16, 3, 3)), padding=1, qparams=Y, residual=x, out=out
    ),
    "pool": lambda x, out=None: gpuq.avg_pool2d(x, 3, 1, 1, out=out),
}


@pytest.mark.parametrize("shift", [0, 1, 16, 4096, -4096])
@pytest.mark.parametrize("name", OPS)
def test_an_out_that_overlaps_an_input(name, shift):
    source = random_q((2, 16, 16, 20), channels_last=True)
    buffer = torch.zeros(3 * source.data.numel(), dtype=torch.int8, device=DEVICE)
    data, out = (buffer.as_strided(source.shape, source.data.stride(), 8192 + at) for at in (0, shift))
    with gpuq.use_reference():
        expected = OPS[name](source)
    OPS[name](QTensor(data.copy_(source.data), source.qparams), out)
    assert_same(out, expected.data)


@pytest.mark.parametrize("name", OPS)
def test_a_channel_slice_is_written_and_nothing_beside_it(name):
    buffer = random_q((2, 48, 4, 4), channels_last=True)
    expected, x = buffer.data.clone(), QTensor(buffer.data[:, :16], buffer.qparams)
    expected[:, 19:35] = OPS[name](x).data
    OPS[name](x, buffer.data[:, 19:35])
    assert_same(buffer.data, expected)


@pytest.mark.parametrize("name", OPS)
def test_an_empty_batch(name):
    with recorded_launches() as launches:
        assert OPS[name](random_q((0, 16, 4, 4))).shape == (0, 16, 4, 4)
    assert not launches


def test_results_are_channels_last():
    x = random_q((2, 16, 4, 4))
    for result in (
        *(op(x).data for op in OPS.values()),
        gpuq.dequantize(x),
        gpuq.quantize(x.data.float(), Y).data,
    ):
        assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.gpu
def test_a_call_on_packed_weights_never_synchronizes():
    x, bias = random_q((2, 32, 8, 8)), torch.ones(32, device=DEVICE)
    weight = gpuq.pack(random_q((32, 32, 3, 3), QParams([0.01] * 32, 5, axis=0)))
    run_time = QParams(torch.tensor(0.5, device=DEVICE))

    def call(weight):
        return [gpuq.conv2d(x, weight, bias, padding=1, qparams=y).data for y in (QParams(0.5), run_time)]

    call(gpuq.pack(weight.weight))  # the check at first use waits, once for each kernel
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = call(weight)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(*results)


def test_the_launcher_can_pick_tma_from_sm90_on():
    weight = gpuq.pack(random_q((64, 64, 3, 3), QParams(0.01), device="cpu"))

    def work():
        for batch in (8, 32, 256):
            gpuq.conv2d(empty(batch, 64, 56, 56, qparams=QParams(0.1)), weight, padding=1, qparams=Y)

    assert ["conv_tma" in {step.name for step in planned(work, arch)} for arch in ("sm89", "sm100")] == [
        False,
        True,
    ]


def test_parameters_that_are_written_inline_go_to_the_device_once():
    x, uploads = random_q((1, 4, 2, 2)), mock.Mock(wraps=gpuq.quant._constant_tensor)
    gpuq.requantize(x, QParams([0.1, 0.2, 0.3, 0.4], axis=1))
    with mock.patch("gpuq.quant._constant_tensor", uploads):
        result = gpuq.requantize(x, QParams([0.1, 0.2, 0.3, 0.4], axis=1))
    assert uploads.call_count == 0
    with gpuq.use_reference():
        assert_same(result, gpuq.requantize(x, result.qparams))


def test_constants_that_a_cuda_graph_reads_outlive_the_cache_of_plans():
    x, y = random_q((1, 4, 2, 2)), QParams([0.5, 0.2, 0.3, 0.4], axis=1)
    gpuq.requantize(x, y)
    scales = weakref.ref(y.constants_on(x.device)[0].untyped_storage())
    with mock.patch.object(launch.backend_for(x.device), "runs_now", lambda: False):
        gpuq.requantize(x, QParams(y.scale, axis=1))
    del y
    launch._prepared.clear()
    gc.collect()
    assert scales() is not None
