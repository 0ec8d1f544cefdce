"""Which cases `gpuq bench` and `gpuq measure` run, the most valuable first."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gpuq
from gpuq import catalog
from gpuq.bench import checks, host, layers, models, networks, ops, start
from gpuq.bench.cases import Case, Setting
from gpuq.bench.models import Workload
from gpuq.bench.results import Row

RESNET, MOBILENET, LATENCY = Workload("resnet50", 256), Workload("mobilenet_v2", 256), Workload("resnet50", 1)
# Each tuned workload, and its share of the time for tuning.
TUNED = {RESNET: 0.4, MOBILENET: 0.25, LATENCY: 0.2, Workload("resnet50", 32): 0.15}
UNTUNED = [
    Workload("resnet18", 32),
    Workload("efficientnet_b0", 64),
    Workload("regnet_y_800mf", 64),
    Workload("unet", 32),
    Workload("resnet50", 37, size=199),
    Workload("mobilenet_v3_large", 100, size=161),
]


def bench(setting: Setting, sources: list[str], batches: list[int]) -> list[Case]:
    """The given models, or else everything. The CPU's reference runs only what is small."""
    is_slow = not setting.on_gpu and not setting.tiny
    for source in set(sources) - set(networks.BY_NAME):
        catalog.check_exists(source)
    if sources:
        sizes = batches or ([1] if is_slow else [1, 32, 256])
        cases = models.cases(
            setting, [Workload(source, batch) for source in dict.fromkeys(sources) for batch in sizes]
        )
    elif is_slow:
        cases = [
            *host.cases(setting),
            *models.cases(setting, [Workload("resnet18", 1)]),
            *ops.cases(setting, ("small",)),
        ]
    else:
        workloads = [
            Workload(name, n)
            for name in ("resnet50", "mobilenet_v2", "resnet18")
            for n in batches or [256, 1]
        ]
        cases = [*host.cases(setting), *models.cases(setting, workloads), *layers.cases(setting)]
        cases += ops.cases(setting, ("large",) if setting.tiny else ("large", "small"))
    return _in_environment(setting, cases)


def measure(setting: Setting, folder: Path, files: list[str], tuning_seconds: float) -> list[Case]:
    tuned = partial(_in_environment, setting, GPUQ_TUNING_DIR=str(folder / "tuning"))
    untuned = partial(_in_environment, setting, GPUQ_TUNING_DIR=str(folder / "no tuning"))
    every_op = ops.cases(setting, ("large", "small"))
    streams = [case for case in every_op if case.name in {f"ops/{name} large" for name in ops.STREAMS}]
    tuning = [
        Case(
            f"tune/{workload}",
            partial(_tune, workload, setting, share * tuning_seconds),
            tuning_seconds + 120,
        )
        for workload, share in TUNED.items()
    ]
    others = models.cases(setting, UNTUNED, "untuned")
    uint8, *numerics = models.variant_cases(setting, RESNET)
    loaded = models.cases(setting, [Workload(file, batch) for file in files for batch in (1, 64)], "files")
    eager = [models.eager_case(setting, Workload("resnet50", 32)), *ops.eager_cases(setting)]
    # Every goal gets a figure before the suite starts, each part of which can take most of a run's budget.
    return [
        *tuned([*checks.bit_cases(setting), *host.cases(setting), *streams, *tuning]),
        *tuned([*models.cases(setting, [RESNET, MOBILENET, LATENCY]), start.case(setting, RESNET)]),
        *untuned([uint8, others[0]]),
        *tuned([*layers.cases(setting), *checks.sanitizer_cases(setting, folder)]),
        *untuned([*others[1:], *numerics, *loaded, *eager, *checks.suite_cases(setting, folder)]),
        *untuned([case for case in every_op if case not in streams and not setting.tiny]),
    ]


def selected(cases: list[Case], wanted: list[str]) -> list[Case]:
    """Those whose name starts with one of `wanted`, or all."""
    for prefix in wanted:
        if not any(case.name.startswith(prefix) for case in cases):
            groups = ", ".join(dict.fromkeys(case.name.partition("/")[0] for case in cases))
            raise ValueError(f"--only must start a case's name, got {prefix!r}. The groups are {groups}")
    return [case for case in cases if not wanted or case.name.startswith(tuple(wanted))]


def _in_environment(setting: Setting, cases: list[Case], **environment: str) -> list[Case]:
    environment["TRITON_INTERPRET"] = str(int(setting.tiny and not setting.on_gpu))
    return [replace(case, environment=environment) for case in cases]


def _tune(workload: Workload, setting: Setting, budget: float) -> Row:
    model, (example,) = workload.ready(setting)
    tuning = gpuq.tune(model, example, budget=budget, retune=True, progress=False)
    return Row(values={"layers": [_tuning_record(layer) for layer in tuning.layers]})


def _tuning_record(layer: Any) -> dict[str, Any]:
    """With each trial's estimate and time, to which the cost model can be fitted."""
    trials = [{**vars(trial), "config": str(trial.config)} for trial in layer.trials]
    best = layer.best and str(layer.best)
    return {**vars(layer), "best": best, "default_seconds": layer.default_seconds, "trials": trials}
