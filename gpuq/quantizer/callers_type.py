"""Chooses the float values that follow the caller into float16 or bfloat16. The rest stay in float32."""

import re
from collections.abc import Collection
from contextlib import suppress
from math import inf
from typing import Any

import torch

from gpuq.core.torch_internals import pytree, schema
from gpuq.graph import aten
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.layers import PRODUCTS, list_layers
from gpuq.quantizer.ops import has_floats, is_float, is_join
from gpuq.quantizer.placement import Placement
from gpuq.quantizer.statistics import Statistics

# A tensor's peak must lie within these. New data may then be 4 times larger, and values 2**-6 of the peak are
# still normal numbers in float16.
_LEAST, _MOST = 2.0**6 * torch.finfo(torch.float16).tiny, torch.finfo(torch.float16).max / 4
# Beside pointwise ops, views and products, PyTorch has these in both types on every device.
_ATEN = re.compile(
    r"(layer|group|instance|rms)_norm|_?(log_|safe_)?softmax|pixel_(un)?shuffle|upsample_\w+d"
    r"|masked_fill|roll|flip|repeat|stack|glu|prelu|mean|sum|amax|index|index_select|gather"
)
# These need an angle's absolute precision. Near a time step of 1000, bfloat16's values lie 4 apart.
_PERIODIC = ("sin", "cos", "tan")


def in_callers_type(placement: Placement, statistics: Statistics, delicate: Collection[str]) -> set[str]:
    """The names of the float graph's values. For an int8 one, it is the type in which float ops read it."""
    graph, values = placement.graph, placement.values
    growing = _growing_sums(graph, values)

    def fits(name: str, least: float = _LEAST) -> bool:
        tensors = pytree.tree_leaves(values[name])
        if name in delicate or name in growing or not all(map(is_float, tensors)):
            return False
        peak = statistics.peak(name) if is_float(values[name]) else 0  # a view's parts are judged one by one
        return peak in (0, inf) or least < peak < _MOST

    chosen = {x.name for x in graph.inputs if fits(x.name)}
    for node in graph.nodes:
        reads = [name for name in node.reads if has_floats(values[name])]
        # What is computed from constants and sizes alone, such as a position's encoding, stays in float32.
        is_reached = chosen.intersection(reads) or (node.traits.is_view and node.x in graph.constants)
        # A faint term is lost in a sum anyway, but a faint factor is not.
        least = 0 if node.op in ("add", "sub") or is_join(node) else _LEAST
        follows = is_reached and _has_narrow_form(node, values) and all(fits(name, least) for name in reads)
        if (follows or node.name in placement.integer) and fits(node.name):
            chosen.add(node.name)

    wanted = set(graph.output_names)  # a value that only float32 ops read would just be converted back
    for node in reversed(graph.nodes):
        if node.name in placement.integer:
            wanted.update(name for name in node.activations if not placement.is_int8(name))
        elif node.name in chosen and node.name in wanted:
            wanted.update(node.reads)
    return chosen & wanted


def _growing_sums(graph: Graph, values: dict[str, Any]) -> set[str]:
    """The sums that have more terms on a larger input, as a Gram matrix does. Calibration bounds none."""
    terms, found = _terms(graph, values), set[str]()
    for length in {x.shape[axis] for x in graph.inputs for axis in x.free} if terms else ():
        shapes = [
            [2 * n if axis in x.free and n == length else n for axis, n in enumerate(x.shape)]
            for x in graph.inputs
        ]
        with suppress(ValueError):  # the model does not take that size
            found.update(
                name for name, n in _terms(graph, infer(graph, shapes)).items() if n != terms.get(name)
            )
    return found


def _terms(graph: Graph, values: dict[str, Any]) -> dict[str, int]:
    """How many terms each of ATen's sums and products adds up, but for averages that a softmax weights."""
    terms, shares = dict[str, int](), dict[str, int]()
    for node, layer in zip(graph.nodes, list_layers(graph, values)):
        result = values[node.name]
        if not is_float(result) or node.function == "scaled_dot_product_attention":
            continue
        if node.traits.gives_distribution:
            dim, *_ = node.options.get("args") or [node.options.get("dim", -1)]
            shares[node.name] = result.size(dim) if result.dim() else 1
        elif layer.kind == "view" and node.x in shares:
            shares[node.name] = shares[node.x]
        elif node.function in ("sum", *PRODUCTS):
            count = (values[node.x].numel() if node.function == "sum" else layer.multiplies) // result.numel()
            if count not in map(shares.get, node.reads):
                terms[node.name] = count
    return terms


def _has_narrow_form(node: Node, values: dict[str, Any]) -> bool:
    """Whether the op runs in both types, and gives its result in that of its inputs."""
    for option in pytree.tree_leaves(node.options):
        # A mask's fill may be huge, and yet reach no result in calibration.
        if isinstance(option, torch.dtype) or (isinstance(option, float) and _MOST < abs(option) < inf):
            return False
    if node.function in _PERIODIC:
        return False
    if not node.target:
        is_volume_pool = node.op == "avg_pool" and values[node.name].dim() == 5
        return node.op != "detection_postprocess" and not is_volume_pool  # the CPU lacks it
    is_view = any(result.alias_info for result in schema(aten.resolve(node.target)).returns)
    is_pointwise = node.traits.pointwise and not node.function.startswith("special_")
    return is_view or is_pointwise or node.function in PRODUCTS or bool(_ATEN.fullmatch(node.function))
