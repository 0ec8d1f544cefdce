"""Biases at the edge of int32.

A trained network has nearly dead channels, with tiny weights and an ordinary bias. ONNX Runtime's quantizer
scales them until the bias only just fits, so some input could overflow the sum, and `gpuq.pack` refuses
that. Such a channel hardly varies, so a smaller bias under a larger scale gives the same results.
"""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.rewrite import remove_dead
from gpuq.packing import channel_shape
from gpuq.quant import QParams, QTensor

_LARGEST = 2**31 - 1
# Room for the float32 rounding of a sum and of its multiplier.
_MARGIN = 2**12
_INEXACT = "a bias is reduced so that no sum overflows int32, and may differ by one step"


class _Channel(NamedTuple):
    """`exact` says that the new bias and weight scale give the old results."""

    bias: int
    scale: Any
    exact: bool


def shrink_biases(graph: Graph) -> Graph:
    at_risk = {node for node in graph.nodes if _has_large_bias(node, graph)}
    if not at_risk:
        return graph
    unbiased = (node.with_inputs(bias=None) if node in at_risk else node for node in graph.nodes)
    values, result = infer(graph.with_nodes(unbiased)), graph.with_nodes([])
    for node in graph.nodes:
        result.nodes.append(_shrunk(node, values[node.reads[0]].qparams, result) if node in at_risk else node)
    return remove_dead(result)


def _has_large_bias(node: Node, graph: Graph) -> bool:
    traits = node.traits
    if not traits.weighted or (traits.transposed and node.options["groups"] > 1):
        return False
    bias: Any = graph.constants.get(node.bias)
    return bias is not None and bias.dtype == torch.int32 and bool((bias.long().abs() > 2**30).any())


def _shrunk(node: Node, x: QParams, graph: Graph) -> Node:
    weight: Any = graph.constants[node.weight]
    bias: Any = graph.constants[node.bias]
    q, y, axis = weight.qparams, node.options.get("qparams"), int(node.traits.transposed)
    zero_points = torch.tensor(q.zero_point, dtype=torch.int16).reshape(channel_shape(q, len(weight.shape)))
    rows = (weight.data - zero_points).movedim(axis, 0).flatten(1)
    max_sums = (255 * torch.maximum(rows.clamp(min=0).sum(1), -rows.clamp(max=0).sum(1))).tolist()
    biases, scales = bias.tolist(), np.resize(np.float32(q.scale), len(rows))
    exact = True
    for channel, max_sum in enumerate(max_sums):
        if abs(biases[channel]) + max_sum <= _LARGEST or max_sum > _LARGEST // 4:
            continue
        if y is None:  # a float result has no steps to preserve
            biases[channel], exact = _reduced(biases[channel], max_sum), False
            scales[channel] *= int(bias[channel]) / biases[channel]
        else:
            y_scale = np.resize(np.float32(y.scale), len(rows))[channel]
            found = _equivalent(biases[channel], max_sum, np.float32(x.scale), scales[channel], y_scale)
            biases[channel], scales[channel], exact = found.bias, found.scale, exact and found.exact
    inputs = (
        node.inputs[0],
        graph.constant(QTensor(weight.data, QParams(scales, q.zero_point, q.dtype, axis)), node.weight),
        graph.constant(torch.tensor(biases, dtype=torch.int32), node.bias),
        *node.inputs[3:],
    )
    return replace(node, inputs=inputs, notes=node.notes if exact else (*node.notes, _INEXACT))


def _reduced(bias: int, max_sum: int) -> int:
    return int(math.copysign(_LARGEST - max_sum - _MARGIN, bias))


def _equivalent(bias: int, max_sum: int, x_scale: Any, scale: Any, y_scale: Any) -> _Channel:
    """A bias that cannot overflow, and its weight scale. The sum of products lies within `max_sum` of 0."""

    def result(total: int, weight_scale: Any) -> float:
        with np.errstate(all="ignore"):
            return np.clip(np.rint(np.float32(total) * (x_scale * weight_scale / y_scale)), -256, 256)

    safe = _reduced(bias, max_sum)
    low, high = result(min(bias, safe) - max_sum, scale), result(max(bias, safe) + max_sum, scale)
    if low == high:
        return _Channel(safe, scale, True)
    # The result steps up at some sum. Keep that step at the same sum.
    larger, totals = scale * np.float32(bias / safe), range(-(2**33), 2**33)
    level = max(result(bias, scale), low + 1)
    old, new = (bisect_left(totals, level, key=partial(result, weight_scale=s)) for s in (scale, larger))
    aligned = bias + new - old
    if abs(aligned) + max_sum > _LARGEST:
        return _Channel(safe, larger, False)
    ends = [result(aligned + end, larger) == result(bias + end, scale) for end in (-max_sum, max_sum)]
    return _Channel(aligned, larger, high == low + 1 and all(ends))
