"""Whole models, from a float16 batch to logits, beside compiled float16 PyTorch."""

import gc
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

import torch

import gpuq
from gpuq import catalog
from gpuq.bench import networks, peers, timing
from gpuq.bench.cases import Case, Setting, add_peer, assert_equal, sample, skipping
from gpuq.bench.results import Row
from gpuq.graph.ir import Graph, map_options
from gpuq.graph.model import Model
from gpuq.inspection.roofline import roofline

# Compiling the peer takes most of a case's time.
_LIMIT = 400.0
_WITH_NUMERICS = ("conv", "linear", "add", "avg_pool", "adaptive_avg_pool", "global_avg_pool", "mean")


@dataclass(frozen=True)
class Workload:
    """`source` is a model file, a torchvision name or "unet". `size` overrides a named model's image size."""

    source: str
    batch: int
    size: int | None = None

    def __str__(self) -> str:
        return f"{self.source} n{self.batch}" + (f" {self.size}x{self.size}" if self.size else "")

    def built(self, setting: Setting) -> tuple[Graph, torch.nn.Module | None]:
        """The quantized graph, and the float model if there is one."""
        if catalog.is_file(self.source):
            return gpuq.load(self.source).graph, None
        return (
            _built("tiny", 8)
            if setting.tiny
            else _built(self.source, self.size or catalog.image_size(self.source))
        )

    def ready(
        self, setting: Setting, change: Callable[[Graph], Graph] = lambda graph: graph
    ) -> tuple[Model, tuple[torch.Tensor, ...]]:
        """A new model on the device, and inputs for it."""
        model = Model(change(self.built(setting)[0])).to(setting.device)
        return model, catalog.example_inputs(model, setting.batch(self.batch))


@cache
def _built(name: str, size: int) -> tuple[Graph, torch.nn.Module]:
    own = networks.BY_NAME.get(name)
    model = catalog.with_random_weights(own, size) if own else catalog.float_model(name)
    return catalog.quantized(model, size).graph, model


def cases(setting: Setting, workloads: list[Workload], group: str = "models") -> list[Case]:
    return [Case(f"{group}/{workload}", partial(_time, workload, setting), _LIMIT) for workload in workloads]


def variant_cases(setting: Setting, workload: Workload) -> list[Case]:
    """The model with one thing changed, beside its plain form."""
    pairs: dict[str, tuple[Callable[[Graph], Graph], str, Callable[[Graph], Graph]]] = {
        "uint8": (
            partial(_with_type, torch.uint8, 119),
            "symmetric int8",
            partial(_with_type, torch.int8, 0),
        ),
        "tflite": (partial(_with_numerics, "tflite"), "onnx numerics", partial(_with_numerics, "onnx")),
        "xnnpack": (partial(_with_numerics, "xnnpack"), "onnx numerics", partial(_with_numerics, "onnx")),
    }
    return [
        Case(f"variants/{name} {workload}", partial(_time_variant, workload, *pair, setting), _LIMIT)
        for name, pair in pairs.items()
    ]


def eager_case(setting: Setting, workload: Workload) -> Case:
    return Case(f"eager/{workload}", partial(_time_eager, workload, setting), _LIMIT)


def layer_seconds(model: Model, *inputs: torch.Tensor) -> dict[str, float]:
    """Each layer's time within the model. The marks between them add to it, which shows at small batches."""
    return timing.step_seconds(lambda: (node.name for node, _ in model.walk(*inputs)), model.device)


def _seconds(model: Model, inputs: tuple[torch.Tensor, ...], setting: Setting, replay: bool = True) -> float:
    """A sample must equal the reference, and what is timed must equal a plain call."""
    few = sample(inputs) if all(0 in value.free for value in model.inputs) else inputs
    plain = model(*inputs)  # first, since only a shape's first call compiles on all cores
    with gpuq.use_reference():
        expected = model(*few)
    # Float layers may give other bits at another batch size.
    is_exact = few is not inputs and all(layer.kind != "float" for layer in model.layers())
    assert_equal(sample(plain) if is_exact else model(*few), expected)
    return timing.seconds(
        model,
        inputs,
        budget=5 * setting.budget,
        rotate=False,
        replay=replay,
        check=partial(assert_equal, expected=plain),
    )


def _time(workload: Workload, setting: Setting) -> Row:
    float_model, before = workload.built(setting)[1], _allocated(setting)
    model, inputs = workload.ready(setting)
    row = Row(_seconds(model, inputs, setting), values={"batch": setting.batch(workload.batch)})
    row.values["peak_bytes"] = _peak_bytes(model, inputs, before, setting)
    layers = roofline(model, row.values["batch"], setting.gpu).layers
    row.floor_seconds = sum(layer.floor_seconds for layer in layers) if setting.on_gpu else None

    def peer(float_model: torch.nn.Module) -> float:
        torch.compiler.reset()  # frees the last model, and keeps under the limit of recompiles
        before = _allocated(setting)
        x = inputs[0].clone(memory_format=torch.channels_last)
        compiled = peers.compiled_fp16(float_model, setting)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            seconds = peers.fp16_model(compiled, float_model, x, setting)
            row.values["fp16_peak_bytes"] = _peak_bytes(compiled, (x,), before, setting)
        return seconds

    if float_model is not None and (setting.on_gpu or setting.tiny):
        add_peer(row, peers.COMPILED_FP16, partial(peer, float_model))
    with skipping(row, "the time of each layer"):
        seconds = layer_seconds(model, *inputs)
        row.values["layers"] = [{**asdict(layer), "seconds": seconds[layer.name]} for layer in layers]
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
    gc.collect()
    torch.cuda.reset_peak_memory_stats(setting.device)
    model(*inputs)
    return torch.cuda.max_memory_allocated(setting.device) - before


def _time_variant(
    workload: Workload,
    change: Callable[[Graph], Graph],
    peer: str,
    plain: Callable[[Graph], Graph],
    setting: Setting,
) -> Row:
    row = Row(_seconds(*workload.ready(setting, change), setting))
    add_peer(row, peer, lambda: _seconds(*workload.ready(setting, plain), setting))
    return row


def _time_eager(workload: Workload, setting: Setting) -> Row:
    model, inputs = workload.ready(setting)
    return Row(
        _seconds(model, inputs, setting, replay=False), {"graph replay": _seconds(model, inputs, setting)}
    )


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
