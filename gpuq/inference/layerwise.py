"""Runs a quantized graph and its float source side by side, and compares each layer's result."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

import gpuq
from gpuq.graph import guards
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph
from gpuq.graph.layers import Origin, origins
from gpuq.graph.model import Model
from gpuq.graph.passes.ends import with_float_ends
from gpuq.graph.program import Program
from gpuq.inference.difference import Difference, as_float, errors_of
from gpuq.quant import RANGES, QTensor, unchecked


class LayerPairs:
    """The graphs run as they are written: lowering would pad and reorder their channels.

    `exported` is the metadata on the layers of the model that an ONNX file was exported from, or None.
    """

    def __init__(
        self, model: Graph, reference: Graph, devices: Sequence[torch.device], exported: Any
    ) -> None:
        self._labels, layers = _through_export(model, exported, reference)
        layers = layers or _sources(origins(model), reference)
        inputs = {ours.name: theirs.name for ours, theirs in zip(model.inputs, reference.inputs)}
        rounded = {n.name: inputs[n.x] for n in model.nodes if n.op == "quantize" and n.x in inputs}
        self.sources = layers and rounded | layers
        self._model, self._reference = map(_Walker, (model, reference), devices)

    def differences(self, inputs: Sequence[torch.Tensor], rows: int | None) -> dict[str, Difference]:
        """By layer, in running order, for the first `rows` of the batch."""
        if not all(guards.takes(w.graph, [x.shape for x in inputs]) for w in (self._model, self._reference)):
            return {}
        differences, waiting, uses = {}, dict[str, Any](), Counter(self.sources.values())
        expected_values = self._reference.values(inputs)
        for name, actual in self._model.values(inputs):
            if (source := self.sources.get(name)) is None:
                continue
            while source not in waiting:
                known, value = next(expected_values)
                if uses[known]:
                    waiting[known] = value
            uses[source] -= 1
            expected = waiting[source] if uses[source] else waiting.pop(source)
            if _is_real(actual) and _is_real(expected) and actual.shape == expected.shape:
                kept = slice(rows) if rows and actual.shape[:1] == inputs[0].shape[:1] else ...
                differences[self._labels.get(name, name)] = _difference(actual, expected, kept)
        return differences


def graph_of(model: Model) -> Graph:
    """The graph that takes what a call of the model takes."""
    return with_float_ends(model.graph, infer(model.graph)) if model.float_io else model.graph


class _Walker:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device, self.program = graph, device, Program(graph, infer(graph), device)

    def values(self, inputs: Sequence[torch.Tensor]) -> Iterator[tuple[str, Any]]:
        given = []
        for declared, x in zip(self.graph.inputs, inputs):
            x = x.to(self.device, declared.dtype)
            given.append(x if declared.qparams is None else unchecked(x, declared.qparams))
            yield declared.name, given[-1]
        for node, value in self.program.walk(given, []):
            yield node.name, value


def _sources(layers: Sequence[Origin], reference: Graph) -> dict[str, str]:
    """For each layer, the reference's value that it stands for: that of the last op that went into it."""
    order = {node.name: index for index, node in enumerate(reference.nodes)}
    weighted = {node.name for node in reference.nodes if node.traits.weighted}
    sources: dict[str, str] = {}
    for name, fused, _ in layers:
        known = [each for each in (name, *fused) if each in order]
        layer, _, part = name.rpartition(".")
        earlier = {layer, f"{layer}.add", f"{layer}.activation"}
        if known:
            sources[name] = max(known, key=order.__getitem__)
            weighted.difference_update(known)
        elif part in ("add", "activation") and (before := earlier & sources.keys()):
            sources[name] = sources.pop(before.pop())  # a layer's epilogue, as layers of its own
    for name, _, is_equalized in layers:
        if is_equalized:
            sources.pop(name, None)
    # Between unrelated graphs, a few names such as "add" may match by chance.
    return {} if 2 * len(weighted) > sum(node.traits.weighted for node in reference.nodes) else sources


def _through_export(model: Graph, exported: Any, reference: Graph) -> tuple[dict[str, str], dict[str, str]]:
    """For the last node of each exported layer, that layer's name and its source.

    The file has nodes named LAYER/OPERATOR for each layer, and loading it groups them anew.
    """
    try:
        layers = [Origin(str(name), tuple(map(str, fused)), flag) for name, fused, flag in exported or ()]
    except TypeError as error:
        raise ValueError("the model's metadata holds layers that are not valid") from error
    sources, order = _sources(layers, reference), {layer.name: index for index, layer in enumerate(layers)}
    ends = {}
    for node in model.nodes:
        within = {part.rpartition("/")[0] for part in (node.name, *node.fused)} & order.keys()
        if within and node.op != "dequantize":
            ends[max(within, key=order.__getitem__)] = node.name
    labels = {name: layer for layer, name in ends.items() if layer in sources}
    return labels, {name: sources[layer] for name, layer in labels.items()}


def _is_real(value: Any) -> bool:
    return isinstance(value, QTensor) or (isinstance(value, torch.Tensor) and value.is_floating_point())


def _real(value: Any) -> torch.Tensor:
    return as_float(gpuq.dequantize(value) if isinstance(value, QTensor) else value)


def _difference(actual: Any, expected: Any, kept: Any) -> Difference:
    wanted = _real(expected).to(actual.device)[kept]
    difference = Difference.of(errors_of(_real(actual)[kept], wanted), wanted)
    if not isinstance(actual, QTensor) or actual.dtype.itemsize != 1:
        return difference
    q, rank = actual.qparams, len(actual.shape)
    shape = [n if q.axis is not None and axis == q.axis % rank else 1 for axis, n in enumerate(actual.shape)]
    low, high = (_real(unchecked(actual.data.new_full(shape, end), q)) for end in RANGES[q.dtype])
    step = (high - low) / 255
    return replace(difference, clipped_values=int(((wanted < low - step) | (wanted > high + step)).sum()))
