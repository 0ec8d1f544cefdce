import json
import os
import sys
import zipfile
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch

import gpuq
from benchmarks import goals
from gpuq import gpus
from gpuq.bench import ablations, checks, fp16, peers, profile, report, results, suites, trials
from gpuq.bench.cases import Case, WrongResult
from gpuq.bench.results import Results, Row
from gpuq.cli import main, measure
from gpuq.graph.model import Model
from gpuq.inspection.planning import planned_calls
from gpuq.ops.conv import choices
from gpuq.runtime import cuda
from gpuq.tuning.results import LayerResult, Trial, Tuning
from tests.kernels.real_blocks import BLOCKS
from tests.support import run_python


@pytest.fixture
def planned(tiny, tmp_path):
    """The names of a full-size run's cases."""
    return [case.name for case in suites.measure(replace(tiny, tiny=False), tmp_path, [], 1)]


def test_the_most_valuable_cases_come_first(planned):
    groups = [name.partition("/")[0] for name in planned]
    assert groups[:8] == ["tests", "bits", "bits", "bits", "tests", "untuned", "untuned", "tune"]
    assert planned[5:7] == ["untuned/resnet50 n256", "untuned/mobilenet_v2 n256"]
    assert groups.count("layers") == 2 * 23


def test_it_goes_on_from_a_folder_that_it_only_reads(tiny, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    old, new = tmp_path / "old", tmp_path / "new"
    (old / "tuning").mkdir(parents=True)
    carried = {"tuning/card.json": "a table", "log.txt": "a log", "tests.jsonl": ""}
    for name, text in {**carried, "tuning/card.lock": ""}.items():
        (old / name).write_text(text)
        (old / name).chmod(0o444)
    earlier = tiny.no_results()
    earlier.rows = {
        "ops/add large": Row(123.0),
        "ops/cat large": Row(error="it crashed"),
        "ops/dequantize large": Row(1.0, skipped={peers.COPY: "it was missing"}),
    }
    earlier.write(old / "results.json")
    only = [f"--only=ops/{name} large" for name in ("add", "cat", "quantize", "dequantize")]
    assert main(["measure", "--tiny", f"--out={new}", f"--resume={old}", *only]) == 0

    rows = results.read(new / "results.json").rows
    assert rows["ops/add large"] == Row(123.0)
    assert all(rows[f"ops/{name} large"].speedup(peers.COPY) for name in ("cat", "quantize", "dequantize"))
    files = {str(path.relative_to(new)) for path in new.rglob("*") if path.is_file()}
    assert files == {*carried, "results.json", "results.png"}
    assert all(
        (new / name).read_text().startswith(carried[name]) and (new / name).stat().st_mode & 0o200
        for name in carried
    )
    assert results.read(old / "results.json") == earlier
    assert "Tiny shapes" in capsys.readouterr().out


def test_results_from_another_card_are_not_mixed_in(tmp_path, capsys):
    earlier = Results("A100", True, True, rows={"ops/add large": Row(1.0)})
    earlier.write(tmp_path / "results.json")
    assert main(["measure", "--tiny", f"--out={tmp_path}"]) == 1
    assert "the earlier results are from A100" in capsys.readouterr().err
    assert results.read(tmp_path / "results.json") == earlier


def test_a_repeat_that_time_does_not_reach_keeps_its_row_and_stays_due(tiny, tmp_path):
    earlier = replace(tiny.no_results(), rows={"ops/add large": Row(123.0)})
    earlier.write(tmp_path / "results.json")
    with mock.patch("gpuq.bench.runner._reports", lambda *_: (report for report in ())):
        main(["measure", "--tiny", f"--out={tmp_path}", "--only=ops/add", "--again"])
    row = results.read(tmp_path / "results.json").rows["ops/add large"]
    assert (row.seconds, row.is_complete) == (123.0, False)


def test_what_went_wrong_twice_comes_last():
    rows = {
        "twice": Row(error="no", tries=2),
        "once": Row(skipped={"a": "no"}, tries=1),
        "done": Row(tries=3),
    }
    cases = [Case(name, Row) for name in (*rows, "new")]
    assert [case.name for case in suites.unfinished(cases, rows)] == ["once", "new", "twice"]


def test_wheels_reach_other_processes_and_a_bad_one_costs_nothing_else(tmp_path, monkeypatch, capsys):
    pytest.importorskip("pip")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", "")
    (tmp_path / "broken-1-py3-none-any.whl").write_text("no archive")
    with zipfile.ZipFile(tmp_path / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "print('imported')")
        wheel.writestr("carried-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 1\n")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    measure._install(tmp_path, tmp_path / "site")
    assert "broken-1-py3-none-any.whl is not installed" in capsys.readouterr().err
    assert checks.passes([sys.executable, "-c", "import carried"], tmp_path) == Row()
    assert "imported" in (tmp_path / checks.LOG).read_text()


def test_the_first_layer_that_differs_is_named(tiny):
    walk = Model.walk

    def faulty_walk(model, x):
        for node, y in walk(model, x):
            if node.name == "block.0" and walks.call_count == 2:
                y.data[-1, -1, -1, -1] ^= 1
            yield node, y

    case = checks.bit_cases(tiny, [suites.RESNET])[0]
    assert case.run().values["compared_layers"] > 3
    with (
        mock.patch.object(Model, "walk", autospec=True, side_effect=faulty_walk) as walks,
        pytest.raises(WrongResult, match=r"block\.0 is the first layer that differs, in 1 of"),
    ):
        case.run()


def test_memcheck_can_fail_a_run_and_racecheck_cannot(tmp_path, monkeypatch):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(
        '#!/bin/sh\necho "$1 found 2 errors, caching off: $PYTORCH_NO_CUDA_MEMORY_CACHING"\nexit 1\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    memcheck, racecheck = (case.run() for case in checks.sanitizer_cases(tmp_path))
    assert memcheck.error.endswith("--tool=memcheck found 2 errors, caching off: 1")
    assert racecheck.is_complete
    assert "racecheck found 2 errors" in racecheck.advice


def test_the_profiler_gets_a_program_and_leaves_the_clocks_alone(tiny, tmp_path, monkeypatch):
    tool = tmp_path / "ncu"
    tool.write_text('#!/bin/sh\necho "$@"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert profile.case(tiny, suites.RESNET, tmp_path).run().is_complete
    *options, module, path, batch = (tmp_path / checks.LOG).read_text().splitlines()[-1].split()
    assert "--clock-control=none" in options
    assert (module, len(gpuq.load(path).inputs), batch) == ("gpuq.bench.profile", 1, "2")


def test_each_ablation_switches_its_technique_off():
    def kernels():
        return [
            call.plan.config.kernel
            for call in planned_calls(BLOCKS["bottleneck 64"](), 256, gpus.typical("sm90"))
            if call.layers
        ]

    ranking = choices.ranking
    with (
        mock.patch("gpuq.ops.conv.hopper.INTERPRETED", False),
        mock.patch.object(choices, "ranking", cache(ranking.__wrapped__)),
    ):
        assert "hopper_chain" in kernels()
        with ablations.SWITCHES[ablations.PLAIN]():
            assert "chain" in kernels() and not any("hopper" in name for name in kernels())
        with ablations.SWITCHES[ablations.UNFUSED]():
            assert "hopper" in kernels() and not any("chain" in name for name in kernels())
    with ablations.SWITCHES[ablations.SERIAL](), mock.patch.object(gpus, "present"):
        assert not cuda.backend(0).dependent_launch


def test_each_form_is_ranked_by_its_best_trial(capsys):
    times = {
        "gemm 64x64x64 w4 s3": 3.0,
        "gemm 64x32x64 w4 s3": 2.0,
        "hopper 64x64x64 w4 s3": 1.0,
        "tma 64x64x64 w4 s3": None,
    }
    layer = {"trials": [{"config": text, "seconds": seconds} for text, seconds in times.items()]}
    report.show_forms(Results("H100", True, False, rows={"tune/a": Row(values={"tuning": [layer]})}))
    rows = [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines() if "×" in line]
    assert rows == [["gemm", "1", "0", "2.00×"], ["hopper", "1", "1", "1.00×"]]


def test_tests_that_passed_do_not_run_again_and_a_broken_context_costs_one(tmp_path):
    """The second test stands for an illegal access: it ruins the process for the third."""
    pytest.importorskip("xdist")
    (tmp_path / "test_some.py").write_text("""
import sys, types
runner = types.SimpleNamespace(cuda_works=lambda: True)
sys.modules["gpuq.bench"] = types.SimpleNamespace(runner=runner)
def test_passed_before(): assert False
def test_illegal_access():
    runner.cuda_works = lambda: False
    raise RuntimeError("an illegal memory access")
def test_passed_before_not(): assert runner.cuda_works()
""")
    outcomes = tmp_path / checks.OUTCOMES
    passed = json.dumps({"test": "test_some.py::test_passed_before", "outcome": "passed"})
    outcomes.write_text(f'{passed}\n{{"test": "half a li')
    run_python("-m", "pytest", "-n1", "-p", "tests.bench.resume", f"--outcomes={outcomes}", cwd=tmp_path)
    row = checks._outcomes("test_some", tmp_path)
    assert row.values == {"passed": 2, "failed": 1}
    assert row.error.endswith(": test_some.py::test_illegal_access")
    assert "an illegal memory access" in outcomes.read_text()


def test_goals_are_judged_from_the_rows(planned, tmp_path):
    first, second = [name for name in planned if name.startswith("layers/")][:2]
    default, best = gpuq.Config("gemm", 64, 64, 64), gpuq.Config("gemm", 64, 32, 64)
    tuned = LayerResult("a", 2, [Trial(default, 1.0, 1.1), Trial(best, 2.0, 1.0)], best, 1.0)
    with mock.patch("gpuq.tuning.api.tune", return_value=Tuning("H100", True, [tuned, LayerResult("b", 1)])):
        records = trials.tune(torch.relu, None, 1.0, False)
    memory = {"peak_bytes": 3, "peer_peak_bytes": {fp16.FUSED: 10, fp16.COMPILED: 20}}
    rows = {
        "models/resnet50 n256": Row(
            2e-3, {fp16.COMPILED: 9e-3, fp16.FUSED: 6e-3}, values={"batch": 256, **memory}
        ),
        "models/resnet50 n1": Row(0.4e-3),
        first: Row(1.0, {peers.CUDNN: 0.5}),
        second: Row(1.0, {peers.CUDNN: 12.5}),
        "tune/resnet50 n256": Row(values={"tuning": records}),
        "start/resnet50 n256": Row(error="it crashed"),
    }
    Results("H100", True, False, rows=rows, planned=planned).write(tmp_path / "results.json")
    found = goals.goals(results.read(tmp_path / "results.json"))
    assert [(round(goal.value, 3), goal.verdict) for goal in found if goal.value] == [
        (3.0, "reach met"),
        (128_000, "goal met"),
        (0.4, "MISSED"),
        (2.5, "goal met, on part of the rows"),
        (0.5, "MISSED, on part of the rows"),
        (110.0, "reach met, on part of the rows"),
        (30.0, "goal met"),
    ]
    assert goals.main(tmp_path / "results.json") == 1


def test_every_goal_has_its_cases(planned):
    values = {"batch": 1, "cold_seconds": 1, "peak_bytes": 1, "peer_peak_bytes": {"a": 1}}
    values["tuning"] = [{"uses": 1, "default_seconds": 1, "best_seconds": 1}]
    row = Row(1.0, {peers.CUDNN: 1.0, peers.COPY: 1.0}, floor_seconds=1.0, values=values)
    found = goals.goals(Results("H100", True, False, rows=dict.fromkeys(planned, row), planned=planned))
    assert [goal.name for goal in found if not goal.value or not goal.complete] == []
