"""Chooses each tensor's scales and zero points, for the least squared error at the outputs on new data.

A scale per channel rounds more finely, but one channel's range rests on little data, so new inputs clip.
Each candidate pulls the channels' ranges toward the tensor's, and is priced for both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from operator import itemgetter

import torch

from gpuq.graph.ir import Node
from gpuq.quant import QParams
from gpuq.quantizer.layout import Freedom, Layout, operands
from gpuq.quantizer.sensitivity import Sensitivity
from gpuq.quantizer.statistics import Extremes, Statistics
from gpuq.quantizer.weights import as_groups

Tensor = torch.Tensor

# A channel's range is margin * (its own + pull * the tensor's).
_MARGINS = (1, 1.2, 1.5, 2)
_PULLS = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64, 1 / 256, 1 / 4096)
# One scale is faster in a kernel, so one per channel must save this much squared error.
_WORTHWHILE = 4e-5
# The pixels that clip along with a peak.
_CLIPPED_PIXELS = 6
# The chance that a quiet channel spikes, and to what multiple of its range.
_SURPRISE, _SPIKE = 3e-6, 16
# The multiple of the tensor's range that an input which breaks the record reaches.
_RECORD = 1.3
# What rounding with feedback leaves of the weights' noise.
_WEIGHT_NOISE = 0.2
_SMALLEST_SCALE = 1e-15
# The scale of a tensor that was always zero.
_BLIND_SCALE = 1 / 32
_DEAD_SCALE = 1e-6


@dataclass(frozen=True)
class Grid:
    """int8 parameters as float vectors, with one value for the tensor or one for each index of axis 1."""

    scale: Tensor
    zero_point: Tensor

    @property
    def qparams(self) -> QParams:
        scale, zero_point = (v[:1] if (v == v[0]).all() else v for v in (self.scale, self.zero_point))
        axis = 1 if max(len(scale), len(zero_point)) > 1 else None
        return QParams(scale.tolist(), zero_point.int().tolist(), torch.int8, axis)

    @property
    def reach(self) -> Tensor:
        """How far it extends below and above zero."""
        return torch.stack([128 + self.zero_point, 127 - self.zero_point]) * self.scale

    def rounded(self, x: Tensor) -> Tensor:
        """The nearest real values that it holds."""
        scale, zero_point = along_channels(self.scale, x), along_channels(self.zero_point, x)
        return (x / scale).round_().clamp_min_(-128 - zero_point).clamp_max_(127 - zero_point).mul_(scale)


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector[0] if len(vector) == 1 else vector.view(-1, *[1] * (x.dim() - 2))


def choose_grids(layout: Layout, statistics: Statistics, sensitivity: Sensitivity) -> dict[str, Grid]:
    """A grid for each tensor that is rounded."""
    shared, grids = _shared_zero_points(layout, statistics), {}
    for name in filter(layout.rounded.__contains__, layout.values):
        seen, zero_point = statistics.extremes(name), shared.get(name)
        if zero_point is not None and not seen.whole.any():
            # A dead part of a concatenation must not take the next layer's weight steps from the live ones.
            grids[name] = Grid(torch.full_like(zero_point, _DEAD_SCALE), zero_point)
            continue
        priced = _pricing(name, layout, statistics, sensitivity)
        cost, grids[name] = min((priced(zero_point, None, m) for m in _MARGINS), key=itemgetter(0))
        if layout.freedom[name] == Freedom.TENSOR or cost <= _WORTHWHILE:
            continue
        if layout.freedom[name] == Freedom.SCALES and zero_point is None:
            zero_point = _common_zero_point(_pulled(seen, 1 / 16)[0])
        candidates = (priced(zero_point, pull, margin) for pull in _PULLS for margin in _MARGINS)
        lower, finer = min(candidates, key=itemgetter(0))
        if lower + _WORTHWHILE < cost:
            grids[name] = finer
    return grids


def _pricing(
    name: str, layout: Layout, statistics: Statistics, sensitivity: Sensitivity
) -> Callable[[Tensor | None, float | None, float], tuple[float, Grid]]:
    """From a zero point, a pull (None for one scale) and a margin, to the expected error and the grid."""
    seen = statistics.extremes(name)
    prices = sensitivity.tensors.get(name, seen.whole.new_zeros(2, 1)).double()
    independent, even = prices if prices.shape[1] == seen.channels.shape[2] else prices.mean(1)
    pixels = prod(layout.values[name].shape[2:])
    clip_price = independent * min(_CLIPPED_PIXELS / pixels, 1)
    readers = layout.integer_readers(name) if layout.freedom[name] > Freedom.TENSOR else []
    width = layout.values[name].shape[1:2]
    weight_noises = [
        _weight_noise(node, statistics, sensitivity)
        for node in readers
        if layout.mixes_channels(node)
        and node.name in sensitivity.rows
        and node.input(3) != name
        and layout.values[node.reads[0]].shape[1:2] == width
    ]

    spikes = (_SPIKE * seen.channels[0]).minimum(seen.whole[0])
    # One new input in count + 1 passes the tensor's extreme, unless that is a bound, as ReLU6's is.
    records = (
        _RECORD * seen.channels[0] * (seen.channels[0] == seen.whole[0]) * (seen.whole[0] > seen.whole[1])
    )

    def priced(zero_point: Tensor | None, pull: float | None, margin: float) -> tuple[float, Grid]:
        reach = margin * (seen.whole if pull is None else _pulled(seen, pull))
        grid = _covering(reach[0], zero_point)
        # Leave one out: what each channel's most extreme input would lose, had the others set the range.
        held_out = _squared_excess(seen.channels[0], _covering(reach[1], zero_point).reach)
        clipped = held_out * (seen.count > 1) / seen.count + _SURPRISE * _squared_excess(spikes, reach[0])
        clipped += _squared_excess(records, grid.reach) / (seen.count + 1)
        # Flat regions and faint channels round the same way at every pixel.
        total = ((independent + even) * grid.scale.double().square() / 12 + clip_price * clipped).sum()
        return float(total + sum(noise(grid.scale) for noise in weight_noises)), grid

    return priced


def _pulled(seen: Extremes, pull: float) -> Tensor:
    return (seen.channels + pull * seen.whole).minimum(seen.whole)


def _squared_excess(reach: Tensor, limit: Tensor) -> Tensor:
    return (reach - limit).clamp(min=0).double().square().sum(0)


def _weight_noise(node: Node, statistics: Statistics, sensitivity: Sensitivity) -> Callable[[Tensor], Tensor]:
    """The price of rounding a layer's weights once they carry its input's scales, judged by some rows."""
    weight = as_groups(node, statistics.graph.constants[node.reads[1]])  # type: ignore[arg-type]
    groups, outputs, inputs, _ = weight.shape
    some = slice(None, None, -(-outputs // 128))
    largest = weight[:, some].abs().amax(3)
    rows = sensitivity.rows[node.name][:, some] * outputs / largest.shape[1]

    def noise(scale: Tensor) -> Tensor:
        scale = (scale / scale.max()).expand(groups * inputs).reshape(groups, inputs)
        steps = (largest * scale[:, None]).amax(2) / 127
        spread = (sensitivity.columns[node.name] / scale.square()).sum(1)
        return _WEIGHT_NOISE * ((rows * steps.square()).sum(1) * spread).sum() / 12

    return noise


def _shared_zero_points(layout: Layout, statistics: Statistics) -> dict[str, Tensor]:
    """Tensors that are joined for a layer that mixes channels share a zero point, so joining only copies."""
    family = {name: {name} for name in layout.rounded}
    sources = {name: {name} for name in layout.rounded}
    for node in layout.graph.nodes:
        if node.name in layout.passing:
            sources[node.name] = set().union(*(sources[name] for name in operands(node)))
            if layout.freedom[node.name] < Freedom.CHANNELS:
                joined = set().union(*(family[name] for name in sources[node.name]))
                family |= dict.fromkeys(joined, joined)
    shared: dict[str, Tensor] = {}
    for name, members in family.items():
        if len(members) > 1 and name not in shared:
            reach = torch.cat([statistics.extremes(member).whole[0] for member in sorted(members)], 1)
            shared |= dict.fromkeys(members, _common_zero_point(reach))
    return shared


def _covering(reach: Tensor, zero_point: Tensor | None) -> Grid:
    """The finest grid that extends this far below and above zero."""
    below, above = reach
    if zero_point is None:
        steps = (255 * below / (below + above)).nan_to_num(128)
        # A side that holds anything gets at least one step.
        choices = torch.stack([steps.floor(), steps.ceil()]).clamp(below.sign(), 255 - above.sign()) - 128
        zero_point = choices.gather(0, _covering(reach, choices).scale.argmin(0, keepdim=True))[0]
    scale = (above / (127 - zero_point).clamp(min=1)).maximum(below / (128 + zero_point).clamp(min=1))
    return Grid(scale.where(scale > 0, _BLIND_SCALE).clamp(min=_SMALLEST_SCALE), zero_point)


def _common_zero_point(reach: Tensor) -> Tensor:
    """The one zero point under which these ranges lose the fewest bits."""
    below, above = reach.any(1).tolist()
    choices = torch.arange(-128.0 + below, 128.0 - above, device=reach.device)[:, None]
    return choices[_covering(reach, choices).scale.log().sum(1).argmin()]
