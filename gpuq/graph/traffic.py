"""The launches and bytes of a model's call, against those of the same model in fp16. Nothing runs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from rich.filesize import decimal

from gpuq.core.torch_internals import pytree
from gpuq.gpus import Gpu
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.layers import PRODUCTS
from gpuq.graph.runner import ModelRunner
from gpuq.quant import QTensor
from gpuq.runtime.backend import Backend
from gpuq.runtime.passes import Passes
from gpuq.runtime.trace import TorchStep
from gpuq.terminal import printable

_FP16_BYTES = 2
# The ATen functions that are a norm, a pool or a resize.
_ATEN_LAYERS = re.compile(r"(batch|group|instance|layer|rms)_norm|pool|upsample|grid_sampler")
_MOST_NAMED = 5


@dataclass(frozen=True)
class StepTraffic:
    """One step of the call, which runs these `layers`. A conversion is charged to the float layer by it."""

    layers: tuple[str, ...]
    charged_to: str
    launches: int
    bytes: int
    fp16_bytes: int


@dataclass(frozen=True)
class Traffic:
    """Counts for one call on inputs of these `shapes`, with float inputs and outputs in float16.

    fp16 takes one launch for each conv, linear, norm, pool, resize and attention, and moves their inputs,
    weights and results once each. All else is free there, as if it were fused.
    """

    shapes: tuple[tuple[int, ...], ...]
    steps: tuple[StepTraffic, ...]
    fp16_launches: int
    fp16_bytes: int

    @property
    def launches(self) -> int:
        return sum(step.launches for step in self.steps)

    @property
    def bytes(self) -> int:
        return sum(step.bytes for step in self.steps)

    @property
    def ratio(self) -> float:
        """The bytes, as a multiple of fp16's."""
        return self.bytes / self.fp16_bytes if self.fp16_bytes else inf

    @property
    def excess(self) -> dict[str, int]:
        """By how many bytes layers exceed fp16, the worst first."""
        excess = Counter[str]()
        for step in self.steps:
            excess[step.charged_to] += step.bytes - step.fp16_bytes
        return dict((+excess).most_common())

    def __str__(self) -> str:
        shapes = " and ".join("x".join(map(str, shape)) for shape in self.shapes)
        text = (
            f"A call on {shapes} takes {self.launches} launches and moves {decimal(self.bytes)}. "
            f"fp16 takes {self.fp16_launches} and moves {decimal(self.fp16_bytes)}"
        )
        text += f", so this is {self.ratio:.2f} times its bytes." if self.fp16_bytes else "."
        if self.ratio < 1 or not (excess := list(self.excess.items())):
            return text
        named = ", ".join(f"{printable(name)} (+{decimal(n)})" for name, n in excess[:_MOST_NAMED])
        rest = excess[_MOST_NAMED:]
        more = f", and {len(rest)} more (+{decimal(sum(n for _, n in rest))})" if rest else ""
        return f"{text}\nint8 will not beat fp16 on bytes. The layers at fault: {named}{more}."


def count_traffic(runner: ModelRunner, shapes: Sequence[Sequence[int]], gpu: Gpu) -> Traffic:
    declared = runner.graph.inputs
    if len(shapes) != len(declared):
        raise TypeError(f"give one shape for each of the inputs {[x.name for x in declared]}, got {shapes}")
    inputs = [
        torch.empty(
            tuple(shape), dtype=torch.float16 if x.dtype.is_floating_point else x.dtype, device="meta"
        )
        for x, shape in zip(declared, shapes)
    ]
    runner = runner.path(tuple(x.shape for x in inputs))
    source = runner.source
    with Passes() as entering:
        entered, dtype = runner.interface.enter(inputs, {}, torch.device("meta"))
    attentions = _attentions(source)
    in_fp16 = _fp16_bytes(source, infer(source, shapes), {name for path in attentions for name in path})
    executor, charged_to = runner.compile(entered, dtype, Backend(gpu)), _charges(source)

    steps = [StepTraffic(("input",), "input", 1, size, 0) for size in entering.sizes]
    uncharged = dict(in_fp16)  # a layer of several steps is compared once
    names: tuple[str, ...]
    for step in executor.trace.steps:
        if isinstance(step, TorchStep):
            names, launches, size = (step.name,), len(step.passes), sum(step.passes)
        else:
            names, launches, size = (
                step.names,
                len(executor.plans[step].launches),
                executor.plans[step].traffic,
            )
        if launches:
            fp16 = sum(uncharged.pop(name, 0) for name in names)
            steps.append(StepTraffic(names, charged_to.get(names[-1], names[-1]), launches, size, fp16))
    fp16_launches = len(in_fp16) - len(attentions)
    return Traffic(tuple(map(tuple, shapes)), tuple(steps), fp16_launches, sum(in_fp16.values()))


def _fp16_bytes(graph: Graph, values: dict[str, Any], in_registers: set[str]) -> dict[str, int]:
    found = {}
    for node in filter(_is_counted, graph.nodes):
        reads = node.with_inputs(residual=None).reads if node.traits.weighted else node.reads
        tensors = [values[name] for name in {node.name, *reads} - in_registers]
        leaves = pytree.tree_leaves([x.data if isinstance(x, QTensor) else x for x in tensors])
        found[node.name] = _FP16_BYTES * sum(x.numel() for x in leaves if isinstance(x, torch.Tensor))
    return found


def _is_counted(node: Node) -> bool:
    if node.target:
        return node.function in PRODUCTS or bool(_ATEN_LAYERS.search(node.function))
    return node.traits.weighted or node.traits.resamples or node.traits.normalizes or node.op == "mean"


def _attentions(graph: Graph) -> list[list[str]]:
    """For each attention that is written as product, softmax, product: the forms that its scores take."""
    producers, found = graph.producers(), []
    for last in (node for node in graph.nodes if node.function in PRODUCTS):
        for name in last.reads:
            path = [producers.get(name)]
            while path[-1] and path[-1].reads and not _is_counted(path[-1]):
                path.append(producers.get(path[-1].reads[0]))
            nodes = [node for node in path if node]
            if any(node.traits.gives_distribution for node in nodes) and nodes[-1].function in PRODUCTS:
                found.append([node.name for node in nodes])
    return found


def _charges(graph: Graph) -> dict[str, str]:
    """For each conversion, the layer that reads its floats, or else that makes them."""
    producers, readers, found = graph.producers(), graph.readers(), {}
    for node in graph.nodes:
        if node.op in ("quantize", "dequantize"):
            neighbour: Node | None = node
            while neighbour and (neighbour is node or neighbour.traits.is_view):
                after = next(iter(readers[neighbour.name]), None)
                neighbour = producers.get(neighbour.x) if node.op == "quantize" else after
            found[node.name] = (neighbour or node).name
    return found
