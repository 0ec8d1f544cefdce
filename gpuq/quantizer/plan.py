"""What is spared from plain int8, and why. The defaults are here, and `fallback` adds to them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch

from gpuq.graph.ir import Node
from gpuq.quantizer import ops, transformers
from gpuq.quantizer.head import Head
from gpuq.quantizer.placement import Placement
from gpuq.quantizer.statistics import Statistics
from gpuq.quantizer.targets import GPUQ, Target

# A part of an output may lose two of its eight bits to a wider part that shares its scale.
_SHARED_RANGE = 4


@dataclass(frozen=True)
class Plan:
    """`floats` gives the reason for each float layer, and `limits` the magnitude at which a tensor clips.

    The layers in `unrounded` multiply in int8, and hand on their results in float. The `target` cannot do
    that for those in `must_round`, so to spare their results is to keep them in float. The `delicate` values
    stay in float32, whatever the caller's type. A tensor in `shares` keeps that much of each channel's range.
    """

    floats: Mapping[str, str] = field(default_factory=dict)
    unrounded: frozenset[str] = frozenset()
    limits: Mapping[str, float] = field(default_factory=dict)
    delicate: frozenset[str] = frozenset()
    shares: Mapping[str, torch.Tensor] = field(default_factory=dict)
    target: Target = GPUQ
    must_round: frozenset[str] = frozenset()

    def sparing(self, floats: Iterable[str] = (), reason: str = "", unrounded: Iterable[str] = ()) -> "Plan":
        unrounded = self.unrounded.union(unrounded)
        reasons = {**dict.fromkeys([*floats, *sorted(unrounded & self.must_round)], reason), **self.floats}
        return replace(self, floats=reasons, unrounded=unrounded - self.must_round)

    def placement(self, head: Head) -> Placement:
        return Placement(head.graph, head.values, self.floats, self.unrounded, head.decoding, self.target)


def default_plan(
    head: Head, statistics: Statistics, requested: set[str], uneven: set[str], target: Target = GPUQ
) -> Plan:
    """`uneven` names the last layers in whose results one part is far smaller than the rest."""
    must_round = frozenset(node.name for node in head.graph.nodes if target.must_round(node))
    plan = Plan(target=target, must_round=must_round).sparing(requested, "kept in float on request")
    plan = plan.sparing(head.arithmetic(), "decodes the result", head.fused_decoding | uneven)
    plan = _sparing_ill_conditioned(plan, head)
    stream = transformers.streams(head.graph, head.values)
    plan = _sparing_nodes(plan, stream, "in the residual stream")
    plan = _sparing_nodes(plan, transformers.beside(head.graph, stream), "beside the residual stream")
    plan = _sparing_nodes(plan, transformers.before_attention(head.graph), "leads into attention")
    placement = plan.placement(head)
    for node in head.graph.nodes:
        if node.name in placement.integer and not target.has_kernel(node):
            plan = plan.sparing([node.name], f"{target.name} has no int8 kernel for it")
        if node.name not in placement.integer or node.traits.weighted:
            continue
        if any(map(statistics.has_infinity, (node.name, *node.activations))):
            plan = plan.sparing([node.name], "holds an infinity")
        elif (
            node.traits.concatenates and node.name in head.decoding and node.name not in placement.passthrough
        ):
            narrowest = min(statistics.min_max(name).width for name in node.reads)
            if narrowest * _SHARED_RANGE < statistics.min_max(node.name).width:
                plan = plan.sparing([node.name], "joins parts of very different sizes")
    return plan


def _sparing_ill_conditioned(plan: Plan, head: Head) -> Plan:
    """Nothing is rounded between a layer with weights and an op such as log, where 1e-6 must not become 0."""
    nodes, delicate = [], set()
    for node in reversed(head.graph.nodes):
        inputs = ops.ill_conditioned_inputs(node, head.values)
        if node.name in delicate and node.traits.weighted:
            nodes.append(node)
        elif (inputs or node.name in delicate) and not node.traits.on_sizes:
            delicate.update(node.reads if node.name in delicate else inputs)
            nodes.append(node)
    plan = _sparing_nodes(plan, nodes, "a logarithm, root, division or step needs unrounded values")
    return replace(plan, delicate=frozenset(delicate))


def _sparing_nodes(plan: Plan, nodes: list[Node], reason: str) -> Plan:
    """Those with weights still multiply in int8."""
    layers = [node.name for node in nodes if node.traits.weighted]
    floats = [node.name for node in nodes if not (node.traits.weighted or node.traits.moves)]
    return plan.sparing(floats, reason, layers)
