import json
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import gpuq
from gpuq import Config, QParams, gpus, launch
from gpuq.bench import timing
from gpuq.graph.model import Model
from gpuq.ops.conv.choices import SEPARATE
from gpuq.runtime import tables
from gpuq.runtime.probe import Probe
from gpuq.tuning import api
from gpuq.tuning.workload import record
from tests.graph import blocks
from tests.graph.networks import example
from tests.support import assert_same, present_gpu, random_q, run_python

GPU = present_gpu()
X, Y = random_q((1, 32, 6, 6), channels_last=True), QParams(0.3, -3)
WEIGHT = random_q((32, 32, 3, 3), QParams(0.004))
UNUSUAL = Config("gemm", 16, 16, 32, 2, 2)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUQ_TUNING_DIR", str(tmp_path))
    return tables.user_path(GPU)


def conv(**keywords):
    return gpuq.conv2d(X, WEIGHT, padding=1, qparams=Y, **keywords)


def chosen(**keywords):
    with launch.dry_run(GPU) as dry:
        conv(**keywords)
    return dry.calls[0][0].config


def measure(work=conv, count=4, budget=1e3, retune=False):
    """The part of `tune` that follows its finding a GPU, on whatever runs kernels here."""
    return api.measure(record(work, GPU), GPU, time.monotonic() + budget, count, retune, False)


def test_the_fastest_candidate_is_saved_and_then_launched(table):
    (workload,) = record(conv, GPU)
    winner, default = workload.candidates[2], chosen()
    with mock.patch.object(timing, "seconds", lambda run, *_, **__: 1e-6 if run.args == (winner,) else 3e-6):
        tuning = measure()
    (layer,) = tuning.layers
    assert (layer.trials[0].config, layer.default_seconds, layer.best_seconds) == (default, 3e-6, 1e-6)
    assert json.loads(table.read_text())["layers"] == {
        layer.key: {"config": str(winner), "microseconds": 1, "tried": 4}
    }
    assert chosen() == winner != default
    assert "3.00x" in str(tuning) and str(table) in str(tuning)


def test_tuning_resumes_where_its_budget_ended():
    def two_layers():
        conv()
        gpuq.linear(random_q((1, 32)), random_q((16, 32)), qparams=Y)

    with mock.patch("os.sched_getaffinity", lambda _: {0}):
        first = measure(two_layers, budget=0)
    assert [len(layer.trials) for layer in first.layers] == [2, 0]
    second = measure(two_layers)
    again = {trial.config for trial in second.layers[0].trials} & {
        trial.config for trial in first.layers[0].trials
    }
    assert again <= {
        first.layers[0].trials[0].config,
        first.layers[0].best,
    }
    assert len(second.layers[0].trials) > len(again) and second.layers[1].trials
    assert [layer.trials for layer in measure(two_layers).layers] == [[], []]
    assert all(layer.trials for layer in measure(two_layers, count=1, retune=True).layers)


@pytest.mark.parametrize("apart_is_faster", [False, True])
def test_a_fused_layer_is_timed_both_ways(apart_is_faster):
    def seconds(run, operands, **_):
        result = run(*operands)
        is_apart = not isinstance(run, partial)
        results.setdefault(is_apart, result)
        return 1e-6 if is_apart == apart_is_faster else 2e-6

    graph, results = blocks.table(1), {}
    work = partial(Model(graph).to(X.device), example(graph, device=X.device))
    with mock.patch.object(timing, "seconds", seconds):
        tuning = api.measure_all(work, GPU, time.monotonic() + 1e3, 1, False, False)
    assert_same(results[True], results[False])
    assert [layer.best == SEPARATE for layer in tuning.layers] == (
        [True, False] if apart_is_faster else [False]
    )
    with launch.dry_run(GPU) as dry:
        work()
    assert ("lookup" in [call.op.name for _, call in dry.calls]) == apart_is_faster

    apart_is_faster = False
    with mock.patch.object(timing, "seconds", seconds):
        api.measure_all(work, GPU, time.monotonic() + 1e3, 1, True, False)
    assert "then-lookup" in record(work, GPU)[0].key, "retuning times a layer that was separated again"


def skips_a_write(run, out):
    kept = out[0, 5, 2, 2].clone()
    run()
    out[0, 5, 2, 2] = kept


def writes_past_the_end(run, out):
    run()
    out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()


def does_not_compile(run, out):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (skips_a_write, "1 of 1152 outputs differ"),
        (writes_past_the_end, "outside"),
        (does_not_compile, "shared"),
    ],
)
def test_a_faulty_candidate_is_reported_and_skipped(fault, message):
    faulty, real_run = record(conv, GPU)[0].candidates[1], Probe.run

    def run(self, plan, backend, tensors):
        if plan.config == faulty:
            return fault(lambda: real_run(self, plan, backend, tensors), tensors[-1])
        return real_run(self, plan, backend, tensors)

    with mock.patch.object(Probe, "run", run):
        tuning = measure(count=3)
    trials = tuning.layers[0].trials
    assert [trial.seconds is None for trial in trials[:3]] == [False, True, False]
    assert message in trials[1].failure and message in str(tuning)


def test_the_tuners_inputs_give_results_that_can_be_wrong():
    (workload,) = record(conv, GPU)
    (expected,) = Probe(workload.call, workload.device).expected.values()
    assert len(expected.unique()) > 30


def test_a_fatal_error_ends_the_run_and_names_its_configuration():
    faulty, real_run = record(conv, GPU)[0].candidates[1], Probe.run
    backend, error = launch.backend_for(X.device), RuntimeError("CUDA error: an illegal memory access")

    def run(self, plan, *args):
        if plan.config == faulty:
            patches.enter_context(mock.patch.object(backend, "synchronize", side_effect=error))
        return real_run(self, plan, *args)

    message = f"config {faulty}.* fatal CUDA error.* illegal memory access"
    with (
        ExitStack() as patches,
        mock.patch.object(Probe, "run", run),
        pytest.raises(RuntimeError, match=message),
    ):
        measure(count=3)


def test_tuning_never_touches_the_users_tensors():
    before = X.data.clone()
    for out in (X.data, torch.zeros_like(X.data)):
        kept = out.clone()
        gpuq.tune(
            gpuq.conv2d, X, WEIGHT, padding=1, qparams=Y, residual=X, out=out, candidates=2, progress=False
        )
        measure(lambda out=out: conv(residual=X, out=out), count=2, retune=True)
        assert_same((out, X.data), (kept, before))


def test_on_the_cpu_there_are_estimates_and_no_table(tmp_path):
    x, weight = X.to("cpu"), WEIGHT.to("cpu")
    tuning = gpuq.tune(gpuq.conv2d, x, weight, qparams=Y, arch="sm89", candidates=5)
    assert [(t.seconds, t.estimate > 0) for t in tuning.layers[0].trials] == [(None, True)] * 5
    assert "Estimates" in str(tuning) and not list(tmp_path.iterdir())


def test_the_order_of_choosing(table, tmp_path, monkeypatch):
    key, default = record(conv, GPU)[0].key, chosen()
    shipped, user, explicit = (replace(UNUSUAL, stages=stages) for stages in (1, 2, 3))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    tables.SHIPPED.mkdir()
    tables.save(GPU, {key: tables.Entry(shipped, 1.0, 1)}).rename(tables.SHIPPED / table.name)
    assert chosen() == shipped != default
    tables.save(GPU, {key: tables.Entry(user, 1.0, 1)})
    assert (chosen(), chosen(config=explicit)) == (user, explicit)
    tables.save(GPU, {key: tables.Entry(replace(UNUSUAL, block_k=16), 1.0, 1)})  # not legal
    assert chosen() == shipped


def test_a_saved_table_replaces_cached_plans():
    packed = gpuq.pack(WEIGHT)
    gpuq.conv2d(X, packed, padding=1, qparams=Y)
    tables.save(GPU, {record(conv, GPU)[0].key: tables.Entry(UNUSUAL, 1.0, 1)})
    gpuq.conv2d(X, packed, padding=1, qparams=Y)
    assert [ready.plan.config == UNUSUAL for ready in packed.plans.values()] == [False, True]


def test_a_table_of_format_1_opens(table):
    entry = '{"config": "gemm 64x32x128 w4 s3 split2 ptx", "microseconds": 4.5, "tried": 32}'
    table.write_text(f'{{"format": 1, "gpu": "H100", "layers": {{"n1 7x7 c512>512 k3x3 s1x1": {entry}}}}}')
    config = Config("gemm", 64, 32, 128, 4, 3, split_k=2, ptx=True)
    assert tables.read(table) == {"n1 7x7 c512>512 k3x3 s1x1": tables.Entry(config, 4.5, 32)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 1, "layers": {"a": {"con', "damaged"),
        ("[]", "damaged"),
        (
            '{"format": 1, "layers": {"a": {"config": "fast", "microseconds": 1, "tried": 1}}}',
            "at 'a'.* got 'fast'",
        ),
        ('{"format": 1, "layers": {"a b": 1, "a  b": 2}}', "stands twice"),
        ('{"format": 2}', "has format 2"),
    ],
)
def test_a_bad_table_is_named_and_never_overwritten(table, text, cause):
    table.write_text(text)
    with pytest.warns(UserWarning, match=f"{table}.*{cause}"):
        conv()
    with pytest.raises(ValueError, match=f"{table}.*{cause}"):
        measure()
    assert table.read_text() == text


def test_two_processes_that_save_at_once_lose_nothing():
    script = """if True:
        import os
        from gpuq import Config, gpus
        from gpuq.runtime import tables
        child = os.fork()
        for i in range(25):
            tables.save(gpus.INTERPRETER, {f"{child} {i}": tables.Entry(Config("gemm", 64, 64, 64), 1.0, 1)})
        os.wait() if child else os._exit(0)
    """
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
    assert len(tables.read(tables.user_path(gpus.INTERPRETER))) == 50
