"""Finds the few layers whose quantization wrecks a model."""

from dataclasses import dataclass

from gpuq.graph.layers import list_layers
from gpuq.graph.operators import WEIGHTED
from gpuq.quantizer.errors import Blame
from gpuq.quantizer.layout import Layout

# Up to this output error, the whole model stays in int8.
TOLERATED_ERROR = 0.12
# From this one, the result is useless, so any share of the multiplies may go to float.
RUINOUS_ERROR = 0.3
FLOAT_MULTIPLIES = 0.05
# Float layers stay only if the error falls to what is tolerated, or to this share of what it was.
CURED_SHARE = 0.5
# A source of error is worth float layers if it is this share of all the error.
_CULPRIT = 0.05
# Beyond FLOAT_MULTIPLIES, it must be this share.
_WRECKER = 0.25


@dataclass(frozen=True)
class _Remedy:
    saves: float
    layers: frozenset[str]


def layers_to_rescue(layout: Layout, blame: Blame, error: float) -> set[str]:
    """Nothing, unless a few layers hold half of the squared error: an error spread evenly has no cure."""
    multiplies = {layer.name: layer.multiplies for layer in list_layers(layout.graph, layout.values)}
    allowance = FLOAT_MULTIPLIES * sum(multiplies.values())
    allowance -= sum(count for name, count in multiplies.items() if name not in layout.integer)
    chosen: set[str] = set()
    saved = 0.0
    for remedy in sorted(_remedies(layout, blame), key=lambda remedy: -remedy.saves):
        share = remedy.saves / blame.total
        if share < _CULPRIT:
            break
        cost = sum(multiplies[name] for name in remedy.layers - chosen)
        if cost <= max(allowance, 0) or (error > RUINOUS_ERROR and share >= _WRECKER):
            chosen |= remedy.layers
            allowance -= cost
            saved += share
    return chosen if saved >= 0.5 else set()


def _remedies(layout: Layout, blame: Blame) -> list[_Remedy]:
    producers = layout.graph.producers()
    remedies = [_Remedy(error, frozenset([name])) for name, error in blame.weights.items() if error]
    for name, error in blame.tensors.items():
        layers = {node.name for node in layout.integer_readers(name)}
        writer = producers[name] if name in layout.integer else None
        # A layer with weights can stay in int8, and hand its exact sums to float readers.
        if writer and not (layers and writer.op in WEIGHTED and writer.input(3) is None):
            layers.add(name)
        remedies += [_Remedy(error, frozenset(layers))] if error else []
    return remedies
