"""Whole models, from a float16 batch to logits, beside float16 PyTorch."""

import gc
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import gpuq
from gpuq import catalog, launch
from gpuq.bench import fp16, networks, peers, timing, trials
from gpuq.bench.cases import Case, Setting, add_peer, assert_equal, numpy_reference, sample, skipping
from gpuq.bench.results import Row
from gpuq.gpus import TYPICAL, Gpu
from gpuq.graph.ir import Graph, map_options
from gpuq.graph.model import Model
from gpuq.inspection.roofline import roofline
from gpuq.runtime.backend import Backend
from gpuq.runtime.trace import KernelStep

# Compiling the peer takes most of a case's time.
LIMIT = 240.0
_WITH_NUMERICS = ("conv", "linear", "add", "avg_pool", "adaptive_avg_pool", "global_avg_pool", "mean")

Change = Callable[[Graph], Graph]


@dataclass(frozen=True)
class Workload:
    """`source` is a model file, a torchvision name or one of `networks`. `size` is its images' side."""

    source: str
    batch: int
    size: int | None = None

    def __str__(self) -> str:
        return f"{self.source} n{self.batch}" + (f" {self.size}x{self.size}" if self.size else "")

    def path(self, setting: Setting) -> Path:
        """The quantized model's file. Whichever process needs it first makes it."""
        if catalog.is_file(self.source):
            return Path(self.source)
        name, size = self._network(setting)
        path = setting.scratch / f"{name}-{size}.gpuq"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                gpuq.save(catalog.quantized(_float_model(name, size), size), path)
        return path

    def float_model(self, setting: Setting) -> torch.nn.Module | None:
        return None if catalog.is_file(self.source) else _float_model(*self._network(setting))

    def ready(self, setting: Setting, change: Change | None = None) -> tuple[Model, tuple[torch.Tensor, ...]]:
        """A new model on the device, and inputs for it. A file that fixes its batch size gets that."""
        model = gpuq.load(self.path(setting))
        model = (Model(change(model.graph)) if change else model).to(setting.device)
        fixed = [value.shape[0] for value in model.inputs if value.shape and 0 not in value.free]
        return model, catalog.example_inputs(model, fixed[0] if fixed else setting.batch(self.batch))

    def _network(self, setting: Setting) -> tuple[str, int]:
        return ("tiny", 8) if setting.tiny else (self.source, self.size or catalog.image_size(self.source))


@cache
def _float_model(name: str, size: int) -> torch.nn.Module:
    own = networks.BY_NAME.get(name)
    return catalog.with_random_weights(own, size) if own else catalog.float_model(name)


def cases(setting: Setting, workloads: list[Workload], group: str = "models") -> list[Case]:
    return [
        Case(
            f"{group}/{w}",
            partial(_time, w, setting),
            LIMIT,
            prepare=partial(_compile_with_peer, w, setting),
        )
        for w in workloads
    ]


def tuning_case(setting: Setting, workload: Workload, budget: float, retune: bool) -> Case:
    run = partial(_tune, workload, setting, budget, retune)
    return Case(f"tune/{workload}", run, budget + LIMIT, prepare=partial(workload.path, setting))


def variant_cases(setting: Setting, workload: Workload) -> list[Case]:
    """The model with one thing changed, beside its plain form."""
    pairs: dict[str, tuple[Change, str, Change]] = {
        "uint8": (
            partial(_with_type, torch.uint8, 119),
            "symmetric int8",
            partial(_with_type, torch.int8, 0),
        ),
        "tflite": (partial(_with_numerics, "tflite"), "onnx numerics", partial(_with_numerics, "onnx")),
        "xnnpack": (partial(_with_numerics, "xnnpack"), "onnx numerics", partial(_with_numerics, "onnx")),
    }
    return [
        Case(
            f"variants/{name} {workload}",
            partial(_time_variant, workload, change, peer, plain, setting),
            LIMIT,
            prepare=partial(_compile, workload, setting, change, plain),
        )
        for name, (change, peer, plain) in pairs.items()
    ]


def eager_case(setting: Setting, workload: Workload) -> Case:
    prepare = partial(_compile, workload, setting, None)
    return Case(f"eager/{workload}", partial(_time_eager, workload, setting), LIMIT, prepare=prepare)


def layer_seconds(model: Model, *inputs: torch.Tensor, gpu: Gpu = TYPICAL["sm90"]) -> dict[str, float]:
    """Each step's time within the model. The marks between them add to it, which shows at small batches."""
    backend = launch.backend_for(model.device)
    if backend is None:  # the reference runs node by node, so a fused step takes its layers' sum
        times = timing.step_seconds(lambda: (node.name for node, _ in model.walk(*inputs)), model.device)
        steps = model.executor(inputs, Backend(gpu)).trace.steps
        names = {step.name: step.names if isinstance(step, KernelStep) else (step.name,) for step in steps}
        return {name: sum(times.get(layer, 0.0) for layer in layers) for name, layers in names.items()}
    return timing.step_seconds(partial(model.executor(inputs, backend).stepwise, inputs), model.device)


def _compile(workload: Workload, setting: Setting, *changes: Change | None) -> None:
    for change in changes:
        _checked_result(*workload.ready(setting, change))


@torch.no_grad()
def _compile_with_peer(workload: Workload, setting: Setting) -> None:
    from torch._inductor import config

    model, inputs = workload.ready(setting)
    _checked_result(model, inputs)
    if (float_model := workload.float_model(setting)) is not None:
        # Other processes are using the GPU, so Inductor must not keep what its own timings choose now.
        with config.patch(autotune_local_cache=False):
            fp16.compiled(float_model, setting.device)(inputs[0].clone(memory_format=torch.channels_last))


def _tune(workload: Workload, setting: Setting, budget: float, retune: bool) -> Row:
    model, (x,) = workload.ready(setting)
    return Row(values={"tuning": trials.tune(model, x, budget, retune)})


def _checked_result(model: Model, inputs: tuple[torch.Tensor, ...]) -> Any:
    """The result of a plain call, once a sample has equalled the reference."""
    few = sample(inputs) if all(0 in value.free for value in model.inputs) else inputs
    result = model(*inputs)  # first, since only a shape's first call compiles on all cores
    with numpy_reference():
        expected = model(*few)
    # Float layers may give other bits at another batch size.
    is_exact = few is not inputs and all(layer.kind != "float" for layer in model.layers())
    assert_equal(sample(result) if is_exact else model(*few), expected)
    return result


def checked_model_seconds(
    model: Model, inputs: tuple[torch.Tensor, ...], setting: Setting, replay: bool = True
) -> float:
    check = partial(assert_equal, expected=_checked_result(model, inputs))
    return timing.seconds(model, inputs, budget=5 * setting.budget, rotate=False, replay=replay, check=check)


def _time(workload: Workload, setting: Setting) -> Row:
    before = _allocated(setting)
    model, inputs = workload.ready(setting)
    row = Row(checked_model_seconds(model, inputs, setting), values={"batch": (*inputs[0].shape, 1)[0]})
    with skipping(row, "the time of each layer"):
        row.values["peak_bytes"] = _peak_bytes(model, inputs, before, setting)
        layers = roofline(model, row.values["batch"], setting.gpu).layers
        row.floor_seconds = sum(layer.floor_seconds for layer in layers) if setting.on_gpu else None
        seconds = layer_seconds(model, *inputs, gpu=setting.gpu)
        row.values["layers"] = [{**asdict(layer), "seconds": seconds[layer.name]} for layer in layers]

    def peer(name: str, float_model: torch.nn.Module) -> float:
        torch.compiler.reset()  # frees the last model, and keeps under the limit of recompiles
        before = _allocated(setting)
        x = inputs[0].clone(memory_format=torch.channels_last)
        fast = fp16.FORMS[name](float_model, setting.device)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            peak = _peak_bytes(fast, (x,), before, setting)
            seconds = peers.fp16_model(fast, float_model, x, setting)
        row.values.setdefault("peer_peak_bytes", {})[name] = peak
        return seconds

    if (float_model := workload.float_model(setting)) is not None:
        for name in list(fp16.FORMS) if setting.on_gpu else [fp16.COMPILED] * setting.tiny:
            add_peer(row, name, partial(peer, name, float_model))
    row.peers = dict(sorted(row.peers.items(), key=lambda item: item[1]))  # the faster is the main one
    return row


def _allocated(setting: Setting) -> int:
    gc.collect()
    return torch.cuda.memory_allocated(setting.device) if setting.on_gpu else 0


@torch.no_grad()
def _peak_bytes(
    model: Callable[..., Any], inputs: tuple[Any, ...], before: int, setting: Setting
) -> int | None:
    """Of a warm call: weights, input and activations. Only a GPU's allocator counts them."""
    if not setting.on_gpu:
        return None
    model(*inputs)
    gc.collect()
    torch.cuda.reset_peak_memory_stats(setting.device)
    model(*inputs)
    return torch.cuda.max_memory_allocated(setting.device) - before


def _time_variant(
    workload: Workload,
    change: Change,
    peer: str,
    plain: Change,
    setting: Setting,
) -> Row:
    row = Row(checked_model_seconds(*workload.ready(setting, change), setting))
    add_peer(row, peer, lambda: checked_model_seconds(*workload.ready(setting, plain), setting))
    return row


def _time_eager(workload: Workload, setting: Setting) -> Row:
    model, inputs = workload.ready(setting)
    row = Row(checked_model_seconds(model, inputs, setting, replay=False))
    add_peer(row, "graph replay", lambda: checked_model_seconds(model, inputs, setting))
    return row


def _with_type(dtype: torch.dtype, zero_point: int, graph: Graph) -> Graph:
    """Every 8-bit activation keeps its scale, and gets this type and zero point."""

    def changed(q: gpuq.QParams) -> gpuq.QParams:
        return q if q.dtype == torch.int32 else gpuq.QParams(q.scale, zero_point, dtype, q.axis)

    return graph.with_nodes(
        replace(n, options=map_options(n.options, gpuq.QParams, changed)) for n in graph.nodes
    )


def _with_numerics(numerics: str, graph: Graph) -> Graph:
    return graph.with_nodes(
        n.with_options(numerics=numerics) if n.op in _WITH_NUMERICS else n for n in graph.nodes
    )
