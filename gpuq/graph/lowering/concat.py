"""Lets producers write straight into their slice of a concatenation.

Such a concatenation becomes an "allocate" node before its first producer, and a "wrap" after its last.
Nested concatenations, and those that extend one another as in DenseNet, share one buffer.
"""

from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from gpuq.graph.ir import Graph, Node, Ref
from gpuq.graph.views import select_channels
from gpuq.quant import QParams, QTensor

# These take `out`, and with `qparams` their result has the parameters that `infer` found.
WRITERS = (
    *("conv", "conv_transpose", "add", "sub", "mul", "affine", "lookup", "requantize", "quantize"),
    *("max_pool", "adaptive_max_pool", "avg_pool", "adaptive_avg_pool", "global_avg_pool"),
    *("pad", "resize", "cat"),
)


@dataclass(frozen=True)
class _Place:
    buffer: str  # the outermost concatenation
    start: int


def concat_in_place(graph: Graph, values: dict[str, Any]) -> Graph:
    """The result relies on the order of its nodes, which no later pass may change or thin out."""
    places, copied = _choose_places(graph, values)
    result = graph.with_nodes([])
    buffers: dict[str, str] = {}

    def write(node: Node, place: _Place, channels: int) -> None:
        if place.buffer not in buffers:
            whole = values[place.buffer]
            inputs = (*node.inputs, *node.refs)
            options = {"like": node, "channels": whole.shape[1], "dtype": whole.dtype}
            buffers[place.buffer] = result.add("allocate", *inputs, name=f"{place.buffer}.buffer", **options)
        result.nodes.append(node.with_options(out=Ref(part(place, channels))))

    def part(place: _Place, channels: int) -> str:
        buffer, stop = buffers[place.buffer], place.start + channels
        if channels == values[place.buffer].shape[1]:
            return buffer
        return result.add("slice", buffer, name=f"{buffer}.part", dim=1, start=place.start, stop=stop)

    for node in graph.nodes:
        if node.name in copied:
            place, q, starts = places[node.name], values[node.name].qparams, _starts(node, values)
            for must_copy, run in groupby(range(len(node.inputs)), copied[node.name].__contains__):
                if must_copy:
                    indices = list(run)
                    start, stop = starts[indices[0]], starts[indices[-1] + 1]
                    options = {**node.options, "qparams": select_channels(q, range(start, stop))}
                    inputs = tuple(node.inputs[index] for index in indices)
                    copy = Node("cat", result.fresh(f"{node.name}.copy"), inputs, options)
                    write(copy, _Place(place.buffer, place.start + start), stop - start)
            result.nodes.append(Node("wrap", node.name, (part(place, starts[-1]),), {"qparams": q}))
        elif node.name in places:
            write(node, places[node.name], values[node.name].shape[1])
        else:
            result.nodes.append(node)
    return result


def _choose_places(graph: Graph, values: dict[str, Any]) -> tuple[dict[str, _Place], dict[str, set[int]]]:
    """Where values are written, and for each concatenation in place, the inputs that it still copies."""
    producers, outputs = graph.producers(), set(graph.output_names)
    places: dict[str, _Place] = {}
    copied: dict[str, set[int]] = {}

    def writer(name: str) -> str | None:
        while name in producers and producers[name].op == "reinterpret":
            name = producers[name].reads[0]
        return name if name in producers and producers[name].op in WRITERS and name not in outputs else None

    for node in reversed(graph.nodes):
        whole = values[node.name]
        if node.op != "cat" or not _joins_channels(node, whole):
            continue
        starts = _starts(node, values)
        writers = [
            writer(name) if _agree(values[name].qparams, whole.qparams, start, stop) else None
            for name, start, stop in zip(node.reads, starts, starts[1:])
        ]
        place = places.get(node.name)
        if place is None:
            # If a later concatenation has put all these inputs side by side, this one is a view of it.
            first = places.get(writers[0] or "")
            inside = first and all(
                places.get(name or "") == _Place(first.buffer, first.start + start)
                for name, start in zip(writers, starts)
            )
            place = first if first and inside and node.name not in outputs else _Place(node.name, 0)
        left = set()
        for index, name in enumerate(writers):
            target = _Place(place.buffer, place.start + starts[index])
            if name is None or places.setdefault(name, target) != target:
                left.add(index)
        if len(left) < len(writers):
            places[node.name], copied[node.name] = place, left
    return places, copied


def _joins_channels(node: Node, whole: Any) -> bool:
    if not isinstance(whole, QTensor) or not 3 <= len(whole.shape) <= 5 or node.refs:
        return False
    return node.options.get("dim", 0) % len(whole.shape) == 1


def _starts(node: Node, values: dict[str, Any]) -> list[int]:
    return [0, *accumulate(values[name].shape[1] for name in node.reads)]


def _agree(part: QParams, whole: QParams, start: int, stop: int) -> bool:
    """Whether concatenation would copy the part's bytes as they are."""
    if (
        part.dtype != whole.dtype
        or start == stop
        or any(q.channels > 1 and q.axis != 1 for q in (part, whole))
    ):
        return False
    share = select_channels(whole, range(start, stop))
    same_scale = np.all(np.float32(part.scale) == np.float32(share.scale))
    return bool(same_scale and np.all(np.array(part.zero_point) == np.array(share.zero_point)))
