"""A chain of pointwise ops from one 8-bit value to another becomes a lookup in a table of 256 entries."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from gpuq.core.checks import BYTES
from gpuq.graph.evaluate import apply
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.constants import Constants, is_float_cast
from gpuq.graph.passes.rewrite import Rewriter, rewrite
from gpuq.launch import use_reference
from gpuq.quant import RANGES, QParams, QTensor

# This bounds the work for each node. A GELU that is spelled out has about ten.
_LONGEST_CHAIN = 32


def fuse_tables(graph: Graph, values: Mapping[str, Any]) -> Graph:
    """Join the longest chains, such as the swish and the hard sigmoid that TFLite's converter spells out."""
    qparams = {name: x.qparams for name, x in values.items() if isinstance(x, QTensor)}

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if not _fits_table(qparams.get(node.name)):
            return None
        shape = values[node.name].shape
        lookup = as_lookup(rewriter, node, qparams, f"{node.name}/table", longest=True, rank=len(shape))
        return lookup if lookup and lookup.fused and values[lookup.x].shape == shape else None

    return rewrite(graph, rule)


def as_lookup(
    rewriter: Rewriter,
    last: Node,
    qparams: Mapping[str, QParams],
    table_name: str,
    longest: bool = False,
    rank: int = 1,
) -> Node | None:
    """The lookup that equals `last`, whose result has 8 bits, if it is a function of one such value.

    It reads the nearest such value, or with `longest` the earliest. `qparams` holds those of the quantized
    values. A constant in the chain must be one number, in at most `rank` dimensions.
    """
    constants, dequantized = rewriter.graph.constants, Constants(rewriter.graph, rewriter.nodes)
    values: dict[str, Any] = {}
    chain: list[Node] = []  # from the last node back
    waiting: set[str] = set()  # what the chain reads and does not compute
    source, length = "", 0
    node: Node | None = last
    while node and _may_join(node) and len(chain) < _LONGEST_CHAIN:
        if node.table and node.table not in constants:
            break
        found = {
            name: constants.get(name, dequantized.real(name)) for name in node.reads if name != node.table
        }
        numbers = {name: x for name, x in found.items() if x is not None}
        if any(prod(x.shape) != 1 or len(x.shape) > rank for x in numbers.values()):
            break
        values |= {name: _as_number(x) for name, x in numbers.items()}
        chain.append(node)
        waiting = waiting - {node.name} | {name for name, x in found.items() if x is None}
        latest = max(waiting, key=lambda name: rewriter.places.get(name, -1), default="")
        if len(waiting) == 1 and _fits_table(qparams.get(latest)):
            source, length = latest, len(chain)
            if not longest:
                break
        node = rewriter.nodes.get(latest)
    if not source:
        return None

    chain, q = chain[:length][::-1], qparams[source]
    low, high = RANGES[q.dtype]
    values[source] = QTensor(torch.arange(low, high + 1).to(q.dtype), q)
    values |= {node.table: constants[node.table] for node in chain if node.table}
    with use_reference():
        for node in chain:
            values[node.name] = apply(node, values)
    table = rewriter.graph.constant(values[last.name], table_name)
    fused = dict.fromkeys(name for node in chain for name in (*node.fused, node.name) if name != last.name)
    notes = dict.fromkeys(note for node in chain for note in node.notes)
    return Node("lookup", last.name, (source, table), {}, tuple(fused), tuple(notes))


def _may_join(node: Node) -> bool:
    """The entries of a table have no channels, so no integer op in it may have values for each."""
    q = node.options.get("qparams")
    per_channel = q is not None and (q.axis is not None or bool(node.weight or node.bias))
    return (node.traits.pointwise or is_float_cast(node)) and not (per_channel or node.slope)


def _fits_table(q: QParams | None) -> bool:
    return q is not None and q.dtype in BYTES and q.axis is None


def _as_number(constant: torch.Tensor | QTensor) -> Any:
    """A constant with no dimensions keeps none, since PyTorch promotes its type differently."""
    flatten = Node("flatten", "number", ("constant",), {"start": 0})
    return apply(flatten, {"constant": constant}) if len(constant.shape) > 1 else constant
