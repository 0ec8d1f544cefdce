"""`gpuq.tune`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gpuq import gpus, terminal
from gpuq.core import checks
from gpuq.core.torch_internals import pytree
from gpuq.ops.conv.fusion import heeding_only
from gpuq.runtime import tables
from gpuq.tuning.results import LayerResult, Trial, Tuning
from gpuq.tuning.search import Search
from gpuq.tuning.workload import Workload, record


def tune(
    target: Callable[..., Any],
    *args: Any,
    budget: float = 120.0,
    candidates: int = 32,
    retune: bool = False,
    arch: str = "sm90",
    progress: bool = True,
    **kwargs: Any,
) -> Tuning:
    """Tune the convolutions and linear layers that `target(*args, **kwargs)` calls: a model's, or one op.

    Up to `candidates` configurations of each layer are checked against the reference and timed, for about
    `budget` seconds in all. Each layer is saved when it is done, and a later call carries on from there
    unless `retune` is set. On CPU tensors nothing is measured or saved: the result holds the cost model's
    ranking for a typical card of `arch`.
    """
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, got {budget!r}")
    checks.integer("candidates", candidates, 1)
    deadline = time.monotonic() + budget
    if isinstance(target, torch.nn.Module):  # its float layers do run, and may work in place
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    work, gpu = partial(target, *args, **kwargs), gpus.typical(arch)
    workloads = record(work, gpu)
    devices = {workload.device for workload in workloads}
    if len(devices) > 1:
        raise ValueError(f"target must run on one device, got {sorted(map(str, devices))}")
    if not devices or (device := devices.pop()).type != "cuda":
        return Tuning(gpu.name, False, [_ranking(workload, candidates) for workload in workloads])
    gpu = gpus.present(device.index)
    with torch.cuda.device(device), torch.no_grad():
        return measure_all(work, gpu, deadline, candidates, retune, progress)


def _ranking(workload: Workload, count: int) -> LayerResult:
    trials = [Trial(config, workload.estimate(config)) for config in workload.candidates[:count]]
    return LayerResult(workload.key, workload.uses, trials, trials[0].config)


def measure_all(
    work: Callable[[], Any], gpu: gpus.Gpu, deadline: float, count: int, retune: bool, progress: bool
) -> Tuning:
    """A fused layer that loses is planned apart, which brings new layers to tune."""

    def beyond(known: set[str]) -> list[Workload]:
        with heeding_only(known if retune else None):  # one that lost in an earlier run gets another chance
            return [workload for workload in record(work, gpu) if workload.key not in known]

    tuning = measure(beyond(set()), gpu, deadline, count, retune, progress)
    while time.monotonic() < deadline and (new := beyond({layer.key for layer in tuning.layers})):
        tuning.layers += measure(new, gpu, deadline, count, retune, progress).layers
    return tuning


def measure(
    workloads: list[Workload], gpu: gpus.Gpu, deadline: float, count: int, retune: bool, progress: bool
) -> Tuning:
    stored = tables.read(tables.user_path(gpu))  # a damaged table stops the run before it starts
    tuning = Tuning(gpu.name, True, [LayerResult(workload.key, workload.uses) for workload in workloads])
    pending = []
    for workload, result in zip(workloads, tuning.layers):
        entry = None if retune else stored.get(workload.key)
        entry = entry if entry and workload.is_legal(entry.config) else None
        if entry:
            result.best, result.best_seconds = entry.config, entry.microseconds / 1e6
        if not entry or entry.tried < len(workload.candidates[:count]):
            pending.append((workload, result, entry))

    with terminal.progress(progress) as bars:
        bar = bars.add_task("Tuning", total=len(pending))
        for done, (workload, result, entry) in enumerate(pending):
            now = time.monotonic()
            if done and now > deadline:
                break
            # The default is timed again on resuming, so that the gain compares times of one run.
            known = [workload.candidates[0], *([entry.config] if entry else [])]
            configs = list(dict.fromkeys([*known, *workload.candidates[entry.tried if entry else 0 : count]]))
            search = Search(workload)
            for trial in search.run(
                configs, now + (deadline - now) / (len(pending) - done), least=len(known) + 1
            ):
                bars.update(bar, description=f"{workload.key}: {trial.config}")
            result.trials = search.trials
            if best := search.best:
                result.best, result.best_seconds = best.config, best.seconds
                seen = {trial.config for trial in search.trials}
                tried = entry.tried if entry else 0
                while tried < len(workload.candidates) and workload.candidates[tried] in seen:
                    tried += 1
                new = tables.Entry(best.config, round(1e6 * (best.seconds or 0), 2), tried)
                tuning.path = tables.save(gpu, {layer.key: new for layer in workload.layers})
            bars.advance(bar)
    return tuning
