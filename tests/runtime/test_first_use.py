"""Before a compiled kernel gives its first result, it is compared with the reference."""

from contextlib import nullcontext
from hashlib import sha256
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import PTXASError

import gpuq
from gpuq import Config, QParams, QTensor, gpus, launch
from gpuq.graph.model import Model
from gpuq.kernels.pool import pool_tile
from gpuq.kernels.window import corner_of, locate, tap_shifts, unravel
from gpuq.packing import Derived
from gpuq.runtime import compiler
from gpuq.runtime.backend import DryRun
from gpuq.runtime.compiler import variant
from gpuq.runtime.probe import Probe
from gpuq.runtime.verdicts import Verdicts
from tests.graph import blocks
from tests.graph.networks import classifier, example
from tests.kernels import sample
from tests.support import DEVICE, assert_same, present_gpu, random_q

Y = QParams(0.9, -3)


class Machine:
    """The present back end, with a compile cache of its own. Each `start` is as a new process."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.backend = launch.backend_for(torch.empty(0, device=DEVICE).device)
        self.probes = mock.Mock(wraps=Probe.of_kernels)
        monkeypatch.setattr(Probe, "of_kernels", self.probes)
        self.start()

    def start(self, name="a card, a driver and a compiler", stored=True):
        self.probes.reset_mock()
        self.monkeypatch.setattr(launch, "_prepared", {})
        self.monkeypatch.setattr(self.backend, "verdicts", Verdicts(name, self.folder_of, stored))

    def folder_of(self, step):
        folder = self.folder / sha256(repr(variant(step)).encode()).hexdigest()
        folder.mkdir(exist_ok=True)
        return folder

    def break_launches(self, is_faulty):
        """Those launches do nothing."""
        runner = self.backend.runner
        self.monkeypatch.setattr(
            self.backend, "runner", lambda steps, *rest: runner([s for s in steps if not is_faulty(s)], *rest)
        )

    @property
    def files(self):
        return sorted(path.suffix for path in self.folder.glob("*/*"))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def conv(**keywords):
    x, weight = random_q((1, 32, 5, 5), channels_last=True), random_q((32, 32, 3, 3), QParams(0.004))
    return gpuq.conv2d(x, weight, padding=1, qparams=Y, **keywords)


def expected_of(function, *args):
    with gpuq.use_reference():
        return function(*args)


@triton.jit
def pool_windows(
    x: tl.tensor,
    out: tl.tensor,
    params: tl.tuple,
    strips: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    counted: tl.tuple,
    P: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
):
    """The max pool of 0.1.0, which Triton 3.6 and 3.8 miscompile."""
    tile, channel = pool_tile(P)
    pixel = (tile * P.block_m + tl.arange(0, P.block_m))[:, None]
    live = (pixel < strips) & (channel < P.channels)
    image, coordinates = unravel(pixel, out_size)
    corner, nothing = corner_of(coordinates, S), tl.full((), P.lowest, x.dtype.element_ty)
    total = tl.full((P.block_m, P.block_n), P.lowest, tl.int32)
    for tap in tl.range(S.taps, loop_unroll_factor=T.unroll):
        offset, inside = locate(
            image, corner, tap_shifts(tl.cast(tap, tl.int32), S.kernel, S.dilation), in_size, P.x_pitch, S
        )
        total = tl.maximum(total, tl.load(x + (offset + channel), live & inside, other=nothing).to(tl.int32))
    tl.store(out + pixel * P.out_pitch + channel, total.to(out.dtype.element_ty), live)


@pytest.mark.compiled
@pytest.mark.skipif(
    triton.__version__.split(".")[:2] not in (["3", "6"], ["3", "8"]), reason="it may be mended"
)
@pytest.mark.parametrize("zero_point", [-128, 100])
def test_the_miscompiled_max_pool_is_refused_even_on_an_input_that_hides_it(zero_point):
    if DEVICE == "cpu":
        from tests import emulation
    card = present_gpu()
    zeros = torch.zeros((1, 2, 2, 64), dtype=torch.int8, device=DEVICE).movedim(-1, 1)
    x, out = QTensor(zeros, QParams(0.1, zero_point)), torch.full_like(zeros, 7)
    message = f"{card.name} .*driver.*Triton {triton.__version__}.*pool_windows failed its check: .* differ"
    with (
        emulation.activate(card.arch, check=True) if DEVICE == "cpu" else nullcontext(),
        mock.patch("gpuq.ops.pool.spec.pool_windows", pool_windows),
        mock.patch("gpuq.ops.pool.spec._UNROLLED_SIDE", 0),  # it has one output for each thread
        mock.patch.object(launch, "_prepared", {}),
    ):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=message):
                gpuq.max_pool2d(x, 3, 1, 1, out=out)
    assert (out == 7).all() and (zeros == 0).all()


@pytest.mark.compiled
def test_every_kernel_passes_its_check(machine):
    for call in sample.calls(DEVICE, machine.backend.gpu.capability):
        call()
    assert len(machine.files) > 30 and set(machine.files) == {".passed"}


def test_a_warm_start_checks_nothing_but_another_machine_does(machine):
    state = torch.get_rng_state()
    for name, probes in (("this one", 1), ("this one", 0), ("another driver", 1)):
        machine.start(name)
        assert_same([conv(), conv()], [expected_of(conv)] * 2)
        assert machine.probes.call_count == probes
    assert torch.equal(state, torch.get_rng_state())


def test_verdicts_that_are_not_stored_leave_no_file(machine):
    machine.start(stored=False)
    conv()
    assert (machine.probes.call_count, machine.files) == (1, [])


@pytest.mark.emulated
def test_the_emulator_checks_only_when_asked_and_stores_nothing(tmp_path):
    from tests import emulation

    for check in (False, True):
        with (
            emulation.activate(present_gpu().arch, check=check),
            mock.patch.object(Probe, "of_kernels", wraps=Probe.of_kernels) as probes,
        ):
            conv()
            folders = [
                launch.cpu_backend.folder_of(step)
                for call in probes.call_args_list
                for step in call.args[1].launches
            ]
        assert probes.call_count == check and not any([*folder.glob("gpuq-*")] for folder in folders)


@pytest.mark.parametrize("explicit", [None, Config("gemm", 64, 32, 64)])
def test_a_configuration_that_fails_gives_way_and_is_remembered(machine, explicit):
    with launch.dry_run(machine.backend.gpu) as dry:
        conv(config=explicit)
    plan = dry.calls[0][0]
    machine.break_launches(lambda step: variant(step) == variant(plan.launches[0]))
    with pytest.warns(launch.KernelFaultWarning, match=f"config {plan.config}.* failed its check"):
        assert_same(conv(config=explicit), expected_of(conv))
    machine.start()
    assert_same(conv(config=explicit), expected_of(conv))
    assert machine.probes.call_count == 0


@pytest.mark.parametrize("error", [RuntimeError("PassManager::run failed"), PTXASError("internal error")])
def test_a_configuration_that_does_not_compile_gives_way(machine, monkeypatch, error):
    config = Config("gemm", 32, 16, 32, 1)

    def folder_of(step):
        if step.warps == config.warps:
            with (
                mock.patch("triton.compile", side_effect=error),
                mock.patch.object(compiler, "_compiled", {}),
            ):
                compiler.compile_launch(step, 90)
        return machine.folder_of(step)

    monkeypatch.setattr(machine.backend, "verdicts", Verdicts("a card", folder_of))
    for _ in range(2):  # before the fold kernel has a verdict, and after
        with pytest.warns(launch.KernelFaultWarning, match=f"config {config}.*{error}"):
            assert_same(conv(config=config), expected_of(conv))


def test_a_model_whose_fused_kernel_fails_runs_its_layers_apart(machine):
    machine.break_launches(lambda step: step.name == "conv_chain")
    net = blocks.network(0, 16)
    graph = net.finish(net.conv(net.conv(net.x, 16, 3), 32))
    model, x = Model(graph).to(DEVICE), example(graph, device=DEVICE)
    with (
        blocks.eager_fusion(),
        mock.patch.object(launch, "_MOST_ATTEMPTS", 2),
        pytest.warns(launch.KernelFaultWarning, match="fuses no layers.*conv_chain"),
    ):
        assert_same(model(x), expected_of(model, x))


def test_a_fault_that_all_configurations_share_raises_and_blames_none(machine, monkeypatch):
    # Freed memory may hold the right constants already.
    monkeypatch.setattr(
        "gpuq.runtime.plan.Derived",
        lambda x, *event, filled=True: Derived(x if filled else x.zero_(), *event, filled=filled),
    )
    machine.break_launches(lambda step: step.name == "fold")
    with (
        mock.patch.object(launch, "_MOST_ATTEMPTS", 2),
        pytest.raises(RuntimeError, match=r"a card, a driver and a compiler, fold, conv"),
    ):
        conv()
    assert machine.files == []


def test_a_model_is_checked_before_its_first_result(machine):
    machine.break_launches(lambda step: step.name == "pool_images")
    with pytest.raises(RuntimeError, match="pool_images failed its check"):
        Model(classifier()).to(DEVICE)(example(classifier(), device=DEVICE))


def test_a_capture_needs_a_warm_up_call(machine):
    with (
        mock.patch.object(machine.backend, "runs_now", lambda: False),
        pytest.raises(RuntimeError, match="once before the capture"),
    ):
        conv()


def probe_of(function, *args, **kwargs):
    with launch.dry_run(gpus.typical("sm90")) as dry:
        function(*args, **kwargs)
    plan, call = dry.calls[-1]
    return Probe.of_kernels(call, plan, DryRun(dry.gpu))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: gpuq.conv2d(x, random_q((64, 64, 3, 3), device="cpu"), None, 2, 1, qparams=Y),
        lambda x: gpuq.max_pool2d(x, 3, 2, 1),
        lambda x: gpuq.add(x, x, qparams=Y),
        lambda x: gpuq.resize(x, 1024, mode="bilinear"),
        lambda x: gpuq.softmax(x, 1, qparams=Y),
        gpuq.global_avg_pool,
    ],
)
def test_a_large_call_is_checked_on_a_small_one(call):
    data = torch.empty((8, 64, 512, 512), dtype=torch.int8, memory_format=torch.channels_last)
    assert probe_of(call, QTensor(data, Y)).call.operands[0].data.numel() <= data.numel() // 100


def test_a_probe_with_a_residual_is_no_shorter_than_its_window():
    x, residual = (random_q((1, 256, n, n), device="cpu", channels_last=True) for n in (64, 4))
    weight = random_q((256, 256, 3, 3), QParams(0.001), device="cpu")
    probe = probe_of(gpuq.conv2d, x, weight, dilation=30, residual=residual, qparams=Y)
    assert probe.call.operands[1].shape == probe.call.spec.shape


@pytest.mark.parametrize("scale", [1e-5, 100.0])
def test_a_fused_quantize_is_probed_on_floats_of_its_own_scale(scale):
    net = blocks.network(0, 3, dtype=torch.int8, numerics="onnx")
    x = net.graph.add("quantize", "x", qparams=QParams([scale, 2 * scale, scale], axis=1))
    graph = net.finish(net.conv(net.graph.add("reinterpret", x, qparams=QParams(0.05)), 16, 3))
    with blocks.eager_fusion():
        call = probe_of(Model(graph), example(graph)).call
    assert call.op.name == "fused"
    assert 64 < call.operands[0].abs().max() / scale < 256


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: gpuq.conv2d(x, w, None, (2, 1), ((0, 3), (2, 1)), (1, 2), qparams=Y),
        lambda x, w: gpuq.conv2d(x, w, padding="same", qparams=Y, residual=x),
        lambda x, w: gpuq.conv2d(x, w, None, (3, 2), 1, input_dilation=2),
        lambda x, w: gpuq.conv_transpose2d(x, w, None, (2, 3), 1, 1, qparams=Y),
        lambda x, w: gpuq.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x, w: gpuq.mul(x, QTensor(x.data[:, :, :1, :1], Y), qparams=Y),
    ],
)
def test_a_repeated_result_is_the_reference_on_the_repeated_inputs(call, reference):
    x, weight = random_q((7, 4, 203, 198), device="cpu"), random_q((4, 4, 3, 3), QParams(0.01), device="cpu")
    with launch.dry_run(gpus.typical("sm90")) as dry:
        call(x, weight)
    with mock.patch("gpuq.runtime.reference.run", wraps=gpuq.runtime.reference.run) as run:
        probe = Probe(dry.calls[-1][1], x.device)
    like, (expected,) = probe.call, probe.expected.values()
    assert run.call_args.args[-1].numel() < expected.numel() / 2
    assert_same(launch.call(like.op, like.operands, like.qparams, like.options), expected)
    assert len(expected.unique()) > 30
