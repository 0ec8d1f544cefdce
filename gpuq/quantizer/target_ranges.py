"""What a target other than gpuq asks of the tensors' ranges."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from math import inf, log

import torch

from gpuq.graph.ir import Graph
from gpuq.quantizer.equalization import Families, is_copy, is_gate
from gpuq.quantizer.ops import last_activation
from gpuq.quantizer.placement import Granularity, Placement
from gpuq.quantizer.ranges import FakeQuant, choose_ranges, covering
from gpuq.quantizer.sensitivity import Sensitivity
from gpuq.quantizer.statistics import MinMax
from gpuq.quantizer.targets import GPUQ

Tensor = torch.Tensor

# Past these inputs a gate's 8 bits no longer change. A sigmoid is then within half a step of 0 or 1.
GATE_REACH = {"sigmoid": log(2 * 255), "hardsigmoid": 3.0}
# The largest result of each activation that gives no negative one.
_TOPS = {"relu": inf, "relu6": 6.0, "sigmoid": 1.0, "hardsigmoid": 1.0}
# A pooled or gated tensor gets this much room past what calibration saw, if its source has as much.
_HEADROOM = 1.5
# A gate that stayed shut in calibration may open this far.
_GATE_MARGIN = 1 / 16


def choose_for_target(
    graph: Graph, placement: Placement, ranges: Mapping[str, MinMax], sensitivity: Sensitivity
) -> dict[str, FakeQuant]:
    """As `choose_ranges`. No range passes an activation's bounds, so that a file can leave it to rounding."""
    target, producers = placement.target, graph.producers()
    if target is GPUQ:
        return choose_ranges(graph, placement, ranges, sensitivity)
    tops, bounds, zero_points, narrowed = {}, {}, {}, {}
    for name, seen in ranges.items():
        activation = last_activation(producers[name]) if placement.is_int8(name) else None
        tops[name] = _TOPS.get(activation or "", inf)
        below, above = _needed(name, placement)
        bound = bounds[name] = seen.whole.new_tensor([[below], [min(above, tops[name])]])
        narrowed[name] = replace(seen, channels=seen.channels.minimum(bound), whole=seen.whole.minimum(bound))
        if target.symmetric or activation in _TOPS:
            zero_points[name] = seen.whole.new_tensor([0 if target.symmetric else -128])

    families = Families(placement)
    placement, sensitivity = _with_families(placement, sensitivity, families)
    chosen = choose_ranges(graph, placement, narrowed, sensitivity, zero_points, bounds)
    for name, top in tops.items():  # a tensor that was always zero has a default range
        if top < inf:
            chosen[name] = replace(
                chosen[name], scale=chosen[name].scale.clamp(max=top / (127 - zero_points[name]))
            )
    for name, node in producers.items():
        if name in chosen and placement.is_int8(name) and is_copy(node):
            chosen[name] = chosen[node.x]
    for root, names in families.followers.items():
        stretched = {root: chosen[root]}
        for name in names if len(chosen[root].scale) > 1 else ():
            source = stretched[name] = next(stretched[x] for x in producers[name].reads if x in stretched)
            scale = source.scale
            if gate := families.gates.get(name):
                chosen[gate] = _gate(ranges[gate], 0 if target.symmetric else -128, int(scale.argmax()))
                scale = scale * chosen[gate].extent[1]
            if name in chosen:
                found = _following(replace(source, scale=scale), ranges[name], zero_points.get(name))
                chosen[name] = stretched[name] = found
    if target.symmetric:
        _share_across_concats(graph, placement, chosen)
    return chosen


def _needed(name: str, placement: Placement) -> tuple[float, float]:
    """How far below and above zero a tensor matters, if only a gate and the product with it read it."""
    readers = [node for node in placement.readers[name] if node and node.name in placement.integer]
    gates = {node.name: GATE_REACH[node.options["activation"]] for node in readers if is_gate(node)}
    products = [node for node in readers if node.op == "mul" and gates.keys() & set(node.reads)]
    if not gates or len(gates) + len(products) < len(placement.readers[name]):
        return inf, inf
    reach = max(gates.values())
    return reach, inf if products else reach


def _with_families(
    placement: Placement, sensitivity: Sensitivity, families: Families
) -> tuple[Placement, Sensitivity]:
    """The first tensor of a family may have a scale per channel, and pays for the others' rounding too."""
    placement, sensitivity, own = copy(placement), copy(sensitivity), sensitivity.tensors
    finer = dict.fromkeys(families.followers, Granularity.PER_CHANNEL_SCALE)
    placement.granularity, sensitivity.tensors = placement.granularity | finer, dict(own)
    for root, names in families.followers.items():
        if root in own:
            later = (own[name] for name in names if name in own and name in placement.rounded)
            sensitivity.tensors[root] = sum(later, own[root])
    return placement, sensitivity


def _gate(seen: MinMax, zero_point: int, widest: int) -> FakeQuant:
    """A channel whose gate is nearly shut has a small product, which then gets finer steps.

    Each tensor is stored under its largest scale. Those of the two factors and of the product keep their
    ratio only if they are one channel's, so the other factor's `widest` channel is the gate's too.
    """
    top = (_HEADROOM * seen.channels[0, 1] + _GATE_MARGIN).clamp(max=1)
    top[widest] = top.max()
    return FakeQuant(top / (127 - zero_point), top.new_tensor([zero_point]))


def _following(source: FakeQuant, seen: MinMax, zero_point: Tensor | None) -> FakeQuant:
    """Scales in proportion to the source's. Pools and gates give no value beyond those that they read."""
    steps = (_HEADROOM * seen.channels[0]).minimum(source.extent) / source.scale
    found = covering(steps.amax(1, keepdim=True), zero_point)
    return replace(found, scale=found.scale * source.scale)


def _share_across_concats(graph: Graph, placement: Placement, chosen: dict[str, FakeQuant]) -> None:
    """A concat commutes with rounding if its inputs have its result's scale, and they then round once."""
    for node in reversed(graph.nodes):
        if node.traits.concatenates and node.name in chosen and node.name in placement.integer:
            for name in node.reads:
                if name in chosen and placement.readers[name] == [node]:
                    chosen[name] = chosen[node.name]
