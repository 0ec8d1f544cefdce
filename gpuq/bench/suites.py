"""Which cases `gpuq bench` and `gpuq measure` run, the most valuable first."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from gpuq import catalog
from gpuq.bench import ablations, checks, host, layers, models, networks, ops, profile, start
from gpuq.bench.cases import Case, Setting
from gpuq.bench.models import Workload
from gpuq.bench.results import Row

RESNET, MOBILENET = Workload("resnet50", 256), Workload("mobilenet_v2", 256)
EFFICIENTNET, LATENCY = Workload("efficientnet_b0", 256), Workload("resnet50", 1)
# Each tuned workload, and its share of the time for tuning.
TUNED = {RESNET: 0.4, MOBILENET: 0.2, LATENCY: 0.2, EFFICIENTNET: 0.2}
NEVER_TUNED = [
    Workload("resnet18", 32),
    Workload("unet", 32),
    Workload("detector", 32, size=320),
    Workload("convnext_tiny", 64),
    Workload("regnet_y_800mf", 64),
    Workload("densenet121", 64),
    Workload("resnet34", 37, size=199),
    Workload("mobilenet_v3_large", 100, size=161),
]
TABLES = "tuning"


def bench(setting: Setting, sources: list[str], batches: list[int]) -> list[Case]:
    """The given models, or else everything. The CPU's reference runs only what is small."""
    is_slow = not setting.on_gpu and not setting.tiny
    for source in set(sources) - set(networks.BY_NAME):
        catalog.check_exists(source)
    if sources:
        sizes = batches or ([1] if is_slow else [1, 32, 256])
        stages = [models.cases(setting, [Workload(s, n) for s in dict.fromkeys(sources) for n in sizes])]
    elif is_slow:
        stages = [host.cases(setting), models.cases(setting, [Workload("resnet18", 1)])]
        stages.append(ops.cases(setting, "small"))
    else:
        names = ("resnet50", "mobilenet_v2", "resnet18")
        stages = [
            host.cases(setting),
            models.cases(setting, [Workload(name, n) for name in names for n in batches or [256, 1]]),
            layers.cases(setting, 256),
            layers.cases(setting, 32),
            ops.cases(setting, "large"),
            [] if setting.tiny else ops.cases(setting, "small"),
        ]
    return _in_stages(setting, stages)


def measure(
    setting: Setting, folder: Path, files: list[str], tuning_seconds: float, retune: bool = False
) -> list[Case]:
    tuned, untuned = partial(_with_tables, folder / TABLES), partial(_with_tables, setting.scratch / TABLES)
    large = ops.cases(setting, "large")
    streams = [case for case in large if case.name in {f"ops/{name} large" for name in ops.STREAMS}]
    uint8, *numerics = models.variant_cases(setting, RESNET)
    memcheck, racecheck = checks.sanitizer_cases(folder)
    kernel_tests = "tests/test_vectors.py" if setting.tiny else "tests/kernels"

    def unless_tiny(*cases: Case) -> list[Case]:
        """These have no tiny form, or `gpuq bench --tiny` covers them."""
        return [] if setting.tiny else list(cases)

    stages = [
        untuned(
            *unless_tiny(checks.sample_case(folder)),
            *checks.bit_cases(setting, [RESNET, MOBILENET]),
            checks.suite_case(setting, folder, "kernels", kernel_tests),
            *models.cases(setting, [RESNET, MOBILENET], "untuned"),
        ),
        tuned(
            *(models.tuning_case(setting, w, share * tuning_seconds, retune) for w, share in TUNED.items())
        ),
        tuned(*models.cases(setting, list(TUNED)))
        + untuned(*streams, uint8, *unless_tiny(memcheck), start.case(setting, RESNET)),
        untuned(
            ablations.case(setting, RESNET, ablations.PLAIN, ablations.UNFUSED),
            ablations.case(setting, LATENCY, ablations.SERIAL, ablations.PLAIN),
            *unless_tiny(*(ablations.case(setting, w, ablations.UNFUSED) for w in (MOBILENET, EFFICIENTNET))),
        )
        + tuned(*unless_tiny(profile.case(setting, RESNET, folder))),
        tuned(*layers.cases(setting, 256, tune=True, retune=retune)),
        untuned(
            *models.cases(setting, NEVER_TUNED, "untuned"),
            *numerics,
            *models.cases(setting, [Workload(file, n) for file in files for n in (1, 64)], "files"),
            models.eager_case(setting, Workload("resnet50", 32)),
            *ops.eager_cases(setting),
            *unless_tiny(*host.cases(setting)),
        ),
        tuned(*layers.cases(setting, 32, tune=True, retune=retune)),
        untuned(*unless_tiny(checks.suite_case(setting, folder, "all", "tests"), racecheck)),
        untuned(*unless_tiny(*(case for case in large if case not in streams))),
        untuned(*unless_tiny(*ops.cases(setting, "small"))),
    ]
    return _in_stages(setting, stages)


def selected(cases: list[Case], wanted: list[str]) -> list[Case]:
    """Those whose name starts with one of `wanted`, or all."""
    for prefix in wanted:
        if not any(case.name.startswith(prefix) for case in cases):
            groups = ", ".join(dict.fromkeys(case.name.partition("/")[0] for case in cases))
            raise ValueError(f"--only must start a case's name, got {prefix!r}. The groups are {groups}")
    return [case for case in cases if not wanted or case.name.startswith(tuple(wanted))]


def unfinished(cases: list[Case], rows: dict[str, Row]) -> list[Case]:
    """What has gone wrong twice comes last, so that it cannot keep the other cases waiting for ever."""
    left = [case for case in cases if case.name not in rows or not rows[case.name].is_complete]
    return sorted(left, key=lambda case: case.name in rows and rows[case.name].tries >= 2)


def _with_tables(folder: Path, *cases: Case) -> list[Case]:
    return [replace(case, environment=case.environment | {"GPUQ_TUNING_DIR": str(folder)}) for case in cases]


def _in_stages(setting: Setting, stages: list[list[Case]]) -> list[Case]:
    """Without a GPU nothing is compiled, so there is nothing to prepare."""
    interpret = {"TRITON_INTERPRET": str(int(setting.tiny and not setting.on_gpu))}
    cases = {
        case.name: replace(
            case,
            environment=interpret | case.environment,
            stage=index,
            prepare=case.prepare if setting.on_gpu else None,
        )
        for index, stage in enumerate(stages)
        for case in stage
    }
    return list(cases.values())
