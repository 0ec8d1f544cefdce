"""What a model does to an image of bytes before its first convolution becomes a table for each channel.

That covers a camera frame's permute, cast, scaling, mean and deviation, swap of channels and quantize. The
table holds what those very nodes give for each byte, so no bit changes.
"""

from typing import Any

import torch

from gpuq.core.checks import BYTES
from gpuq.graph.evaluate import apply
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.channels import FIRST_LAYER_CHANNELS
from gpuq.graph.passes.rewrite import Rewriter, rewrite
from gpuq.launch import use_reference
from gpuq.ops.channel_lookup import ChannelLookup
from gpuq.quant import RANGES, QParams, QTensor, unchecked
from gpuq.runtime.call import data_of, with_data

_RANK = 4
_INDEX_TYPES = (torch.int32, torch.int64)
_CASTS = ("to.dtype", "to.dtype_layout", "_to_copy.default", "contiguous.default", "clone.default")
# For each axis of the convolution's input, the axis of an earlier value that becomes it.
Axes = tuple[int, ...]


def fold_frames(graph: Graph, values: dict[str, Any]) -> Graph:
    """Returns the same graph if it has nothing to fold."""
    producers, inputs = graph.producers(), {x.name: x for x in graph.inputs}

    def starts_at(name: str, chain: list[Node], axes: Axes) -> bool:
        if not (name in inputs or isinstance(values[name], torch.Tensor)) or values[name].dtype not in BYTES:
            return False
        if name in inputs and axes[1] not in inputs[name].free:
            return True
        # It may come with more channels than the example has, and the same ones must then be picked.
        count = values[name].shape[axes[1]]
        return _channels(graph, chain, axes, count) == _channels(graph, chain, axes, count + 1)

    def chain_to(name: str) -> tuple[list[Node], Axes]:
        """The longest one that starts from bytes."""
        nodes: list[Node] = []
        axes: Axes = tuple(range(_RANK))
        found: tuple[list[Node], Axes] = ([], axes)
        while (node := producers.get(name)) and (name := _sole_operand(node, graph)):
            if node.op == "permute":
                axes = tuple(node.options["dims"][axis] % _RANK for axis in axes)
            elif not (_picks_channels(node, axes[1], values) or _is_per_channel(node, name, axes[1], values)):
                break
            nodes = [node, *nodes]
            found = (nodes, axes) if starts_at(name, nodes, axes) else found
        return found

    chains = {node.x: chain_to(node.x) for node in graph.nodes if _is_first_layer(node, values)}
    chains = {name: found for name, found in chains.items() if not all(map(_is_free, found[0]))}

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        return _as_lookup(rewriter, *chains[node.name], values) if node.name in chains else None

    return rewrite(graph, rule) if chains else graph


def folded_layers(lowered: Graph) -> set[str]:
    """The layers that now run only as part of a table."""
    tables = [node for node in lowered.nodes if node.op == ChannelLookup.name]
    return {name for node in tables for name in node.fused} - lowered.producers().keys()


def _is_first_layer(node: Node, values: dict[str, Any]) -> bool:
    x = values.get(node.x)
    if node.op != "conv" or node.options.get("groups", 1) != 1 or not isinstance(x, QTensor):
        return False
    return len(x.shape) == _RANK and x.shape[1] <= FIRST_LAYER_CHANNELS and x.qparams.axis is None


def _is_free(node: Node) -> bool:
    return node.traits.is_free or node.op in ("permute", "identity")


def _sole_operand(node: Node, graph: Graph) -> str:
    """The one value that it reads beside constants, if there is just one."""
    names = {name for name in node.reads if name not in graph.constants}
    return names.pop() if len(names) == 1 else ""


def _picks_channels(node: Node, axis: int, values: dict[str, Any]) -> bool:
    """As a swap of red and blue does, or dropping alpha."""
    if node.op in ("slice", "gather"):
        return not node.refs and node.options["dim"] % _RANK == axis
    if node.target == "flip.default":
        return [dim % _RANK for dim in node.options["args"][0]] == [axis]
    if node.target == "index.Tensor":
        indices = node.options["args"][0]
        vectors = [values[name].dim() == 1 and values[name].dtype in _INDEX_TYPES for name in node.refs]
        return vectors == [True] and len(indices) == axis + 1 and indices[axis] is not None
    return False


def _is_per_channel(node: Node, x: str, axis: int, values: dict[str, Any]) -> bool:
    """Whether it is one function for all the pixels of a channel."""
    if not _keeps_places(node):
        return False
    if getattr(values[x], "shape", None) != getattr(values[node.name], "shape", ()):
        return False
    params = [getattr(values[name], "qparams", None) for name in (x, node.name)]
    varying = {q.axis % _RANK for q in params if q is not None and q.axis is not None}
    for name in set(node.reads) - {x, node.table}:
        shape = values[name].shape
        start = 1 if name in (node.weight, node.bias, node.slope) else _RANK - len(shape)
        varying |= {dim for dim, n in enumerate(shape, start) if n != 1}
    return varying <= {axis}


def _as_lookup(rewriter: Rewriter, chain: list[Node], axes: Axes, values: dict[str, Any]) -> Node:
    graph, last = rewriter.graph, chain[-1]
    name = _sole_operand(chain[0], graph)
    source = values[name]
    count, (low, high) = source.shape[axes[1]], RANGES[source.dtype]
    every_byte = torch.arange(low, high + 1, device="cpu").to(source.dtype).repeat(1, count, 1, 1)
    with use_reference():
        table = _result(graph, chain, with_data(source, _as_source(every_byte, axes)))

    if isinstance(source, QTensor):
        name = rewriter.add("unwrap", name, name=f"{last.name}.bytes")
    name = rewriter.add("permute", name, name=f"{last.name}.image", dims=axes)
    name = rewriter.add("wrap", name, name=f"{last.name}.wrap", qparams=QParams(1.0, 0, source.dtype))
    rows = unchecked(data_of(table).reshape(-1, 256).contiguous(), table.qparams)
    options = {"channels": _channels(graph, chain, axes, count)}
    fused = (*(name for node in chain[:-1] for name in (*node.fused, node.name)), *last.fused)
    return Node(
        ChannelLookup.name, last.name, (name, graph.constant(rows, f"{last.name}/table")), options, fused
    )


def _channels(graph: Graph, chain: list[Node], axes: Axes, count: int) -> tuple[int, ...]:
    """Of a source with `count` channels, the one behind each of the result's."""
    numbers = _as_source(torch.arange(count, device="cpu").view(1, -1, 1, 1), axes)
    return tuple(
        _result(graph, [node for node in chain if not _keeps_places(node)], numbers).flatten().tolist()
    )


def _as_source(image: torch.Tensor, axes: Axes) -> torch.Tensor:
    return image.permute([axes.index(axis) for axis in range(_RANK)])


def _result(graph: Graph, nodes: list[Node], value: Any) -> Any:
    for node in nodes:
        value = apply(node, {**graph.constants, _sole_operand(node, graph): value})
    return value


def _keeps_places(node: Node) -> bool:
    return node.traits.pointwise or node.target in _CASTS or node.op == "identity"
