"""A model beside itself with one technique switched off, whole and layer by layer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any
from unittest import mock

from gpuq import gpus
from gpuq.bench import models
from gpuq.bench.cases import Case, Setting, skipping
from gpuq.bench.models import Workload
from gpuq.bench.results import Row
from gpuq.ops.conv import choices
from gpuq.runtime import cuda

PLAIN, UNFUSED, SERIAL = "without Gluon", "without fusion", "without dependent launch"


@contextmanager
def _plain_kernels() -> Iterator[None]:
    plain = {name: kind for name, kind in choices.KERNELS.items() if not name.startswith("hopper")}
    choices.ranking.cache_clear()
    try:
        with mock.patch.object(choices, "KERNELS", plain):
            yield
    finally:
        choices.ranking.cache_clear()


def _serial_launches() -> AbstractContextManager[Any]:
    backend = cache(lambda index: cuda.Cuda(index, gpus.present(index), dependent_launch=False))
    return mock.patch.object(cuda, "backend", backend)


# Each acts on the models that are loaded within its block.
SWITCHES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    PLAIN: _plain_kernels,
    UNFUSED: partial(mock.patch, "gpuq.graph.runner.fuse"),
    SERIAL: _serial_launches,
}


def case(setting: Setting, workload: Workload, *switches: str) -> Case:
    return Case(
        f"ablations/{workload}",
        partial(_time, workload, switches, setting),
        models.LIMIT,
        prepare=partial(_compile, workload, switches, setting),
    )


def _compile(workload: Workload, switches: tuple[str, ...], setting: Setting) -> None:
    for name in switches:
        with SWITCHES[name]():
            model, inputs = workload.ready(setting)
            model(*inputs)


def _time(workload: Workload, switches: tuple[str, ...], setting: Setting) -> Row:
    row = Row(values={"steps": {}})

    def seconds(name: str) -> float:
        model, inputs = workload.ready(setting)
        whole = models.checked_model_seconds(model, inputs, setting)
        row.values["steps"][name] = models.layer_seconds(model, *inputs, gpu=setting.gpu)
        return whole

    row.seconds = seconds("default")
    for name in switches:
        with skipping(row, name), SWITCHES[name]():
            row.peers[name] = seconds(name)
    return row
