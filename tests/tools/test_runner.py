"""A case that fails, crashes or hangs costs one row."""

import os
import time
from functools import partial

from gpuq.bench import results
from gpuq.bench.cases import Case
from gpuq.bench.results import Results, Row
from gpuq.bench.runner import run_cases


def process_and_variable():
    return Row(values={"process": os.getpid(), "variable": os.environ.get("GPUQ_TEST_VARIABLE")})


def test_failures_are_recorded_and_the_rest_runs(tmp_path):
    path = tmp_path / "results.json"
    cases = [
        Case("before", process_and_variable),
        Case("raises", partial(int, "not a number")),
        Case("hangs", partial(time.sleep, 600), limit=0.1),
        Case("crashes", partial(os._exit, 7)),
        Case("after", process_and_variable, environment={"GPUQ_TEST_VARIABLE": "set"}),
    ]
    assert run_cases(cases, Results("a card", True, False), path, budget=3600) == []
    rows = results.read(path).rows
    assert rows["raises"].error.startswith("ValueError")
    assert rows["hangs"].error == "it did not finish in 0.1 s"
    assert rows["crashes"].error == "its process ended with status 7"
    assert [rows[name].values["variable"] for name in ("before", "after")] == [None, "set"]
    assert not any(os.path.exists(f"/proc/{rows[name].values['process']}") for name in ("before", "after"))


def test_a_case_that_the_budget_ends_is_left_for_later(tmp_path):
    path, earlier = tmp_path / "results.json", Results("a card", True, False, rows={"earlier": Row(1.0)})
    cases = [Case("slow", partial(time.sleep, 600)), Case("next", Row)]
    assert run_cases(cases, earlier, path, budget=0.1) == ["slow", "next"]
    assert results.read(path).rows == {"earlier": Row(1.0)}
