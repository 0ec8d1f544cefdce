"""Chooses each tensor's scales and zero points, for the least squared error at the outputs on new data.

A scale per channel rounds more finely, but one channel's range rests on little data, so new inputs clip.
Each candidate shrinks the channels' ranges toward the tensor's, and pays for both its rounding and its
clipping.

The constants marked "tuned" come from no theory. They were set by trial, and benchmarks/accuracy.py is their
test.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf, prod
from operator import itemgetter
from typing import Any

import torch

from gpuq.graph.ir import Graph, Node
from gpuq.quant import QParams
from gpuq.quantizer.ops import last_activation
from gpuq.quantizer.placement import Granularity, Placement
from gpuq.quantizer.sensitivity import Sensitivity
from gpuq.quantizer.statistics import MinMax
from gpuq.quantizer.weights import as_groups

Tensor = torch.Tensor

# The candidates: a channel's range is headroom * (its own + shrinkage * the tensor's).
_HEADROOMS = (1, 1.2, 1.5, 2)
_SHRINKAGES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64, 1 / 256, 1 / 4096)
# One scale is faster in a kernel, so one per channel must save this much squared error: that of 0.6%. Tuned.
_WORTHWHILE = 4e-5
# For an image, scales per channel also cost a pass over it, so they must save the squared error of 5%.
_WORTHWHILE_FOR_IMAGE = 0.05**2
# When a peak clips, about this many pixels around it clip too. Tuned.
_CLIPPED_PIXELS = 6
# A channel that was quiet in calibration may fire on new data: with this chance, to this many times its
# range. Tuned.
_SPIKE_CHANCE, _SPIKE_SIZE = 3e-6, 16
# A new input that exceeds the calibrated range is taken to exceed it by 30%. Tuned.
_OVERSHOOT = 1.3
# The share of the weights' rounding noise that is left after GPTQ. Tuned.
_WEIGHT_NOISE = 0.2
# Its product with the smallest weight scale, 1e-20, is still a normal float32.
_SMALLEST_SCALE = 1e-15
# A tensor that was always zero gets the range from -4 to 4, which suits normalized data.
_DEFAULT_SCALE = 1 / 32
# In a concatenation it gets this one, so that the next layer's weights keep their steps for the other parts.
_DEAD_SCALE = 1e-6


@dataclass(frozen=True)
class FakeQuant:
    """int8 parameters as float vectors, with one value for the tensor or one for each index of `axis`."""

    scale: Tensor
    zero_point: Tensor
    axis: int = 1  # or -1

    @property
    def qparams(self) -> QParams:
        scale, zero_point = (v[:1] if (v == v[0]).all() else v for v in (self.scale, self.zero_point))
        axis = self.axis if max(len(scale), len(zero_point)) > 1 else None
        return QParams(scale.tolist(), zero_point.int().tolist(), torch.int8, axis)

    @property
    def extent(self) -> Tensor:
        """How far its range extends below and above zero."""
        return torch.stack([128 + self.zero_point, 127 - self.zero_point]) * self.scale

    def __call__(self, x: Tensor) -> Tensor:
        """`x`, quantized and dequantized."""
        scale, zero_point = (along_channels(v, x, self.axis) for v in (self.scale, self.zero_point))
        return (x / scale).round_().clamp_min_(-128 - zero_point).clamp_max_(127 - zero_point).mul_(scale)

    def clip(self, x: Tensor) -> Tensor:
        below, above = (along_channels(side, x, self.axis) for side in self.extent)
        return x.clamp(-below, above)

    def narrowed(self, share: Tensor | float) -> "FakeQuant":
        """With this share of each range. Where zero points are free, the shorter side is kept."""
        if len(self.zero_point) == 1:
            return replace(self, scale=self.scale * share)
        return replace(covering(self.extent.minimum(share * self.extent.amax(0)), None), axis=self.axis)


def along_channels(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    return vector[0] if len(vector) == 1 else vector.view(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def choose_ranges(
    graph: Graph,
    placement: Placement,
    ranges: Mapping[str, MinMax],
    sensitivity: Sensitivity,
    zero_points: Mapping[str, Tensor] | None = None,
    limits: Mapping[str, Tensor] | None = None,
) -> dict[str, FakeQuant]:
    """`ranges` has what calibration saw in each tensor that is rounded.

    A target may fix `zero_points`, and set `limits` on how far a range extends below and above zero.
    """
    shared, chosen = _shared_zero_points(placement, ranges), {}
    # Steps past ReLU6's bound would be wasted, and would cost the kernel a comparison.
    bounds: dict[str, Any] = {n.name: 6 for n in graph.nodes if last_activation(n) == "relu6"}
    bounds |= limits or {}
    for name, seen in ranges.items():
        zero_point, granularity = shared.get(name), placement.granularity[name]
        if zero_point is not None and not seen.whole.any():
            chosen[name] = FakeQuant(torch.full_like(zero_point, _DEAD_SCALE), zero_point)
            continue
        zero_point = (zero_points or {}).get(name, zero_point)
        candidate = _candidates(name, seen, bounds.get(name, inf), graph, placement, sensitivity)
        cost, chosen[name] = min((candidate(zero_point, None, h) for h in _HEADROOMS), key=itemgetter(0))
        worthwhile = _WORTHWHILE_FOR_IMAGE if placement.is_image(name) else _WORTHWHILE
        if granularity == Granularity.PER_TENSOR or cost <= worthwhile:
            continue
        if granularity == Granularity.PER_CHANNEL_SCALE and zero_point is None:
            zero_point = _common_zero_point(_shrunk(seen, 1 / 16)[0])
        candidates = (candidate(zero_point, s, h) for s in _SHRINKAGES for h in _HEADROOMS)
        lower, finer = min(candidates, key=itemgetter(0))
        if lower + worthwhile < cost:
            chosen[name] = replace(finer, axis=placement.channel_axis(name))
    for name, seen in ranges.items():
        if seen.shares is not None and len(seen.shares) == len(chosen[name].scale):
            chosen[name] = chosen[name].narrowed(seen.shares)
    return chosen


def _candidates(
    name: str, seen: MinMax, bound: float, graph: Graph, placement: Placement, sensitivity: Sensitivity
) -> Callable[[Tensor | None, float | None, float], tuple[float, FakeQuant]]:
    """From a zero point, a shrinkage (None for one scale) and a headroom, to the cost and the parameters."""
    costs = sensitivity.tensors.get(name, seen.whole.new_zeros(2, 1)).double()
    independent, even = costs if costs.shape[1] == seen.channels.shape[2] else costs.mean(1)
    shape, axis = placement.values[name].shape, placement.channel_axis(name)
    # Clipped pixels all err the same way, so before a pool their errors add up and do not cancel.
    clipped_share = min(_CLIPPED_PIXELS / prod(shape[2:] if axis == 1 else shape[1:-1]), 1)
    clip_cost = (independent * clipped_share).maximum(even * clipped_share**2)
    per_channel = placement.granularity[name] > Granularity.PER_TENSOR
    weight_noises = [
        _weight_noise(node, graph, sensitivity)
        for node, read in (placement.integer_reads(name) if per_channel else [])
        if placement.mixes_channels(node)
        and node.name in sensitivity.rows
        and read == node.x
        and placement.values[read].shape[axis] == shape[axis]
    ]

    spikes = (_SPIKE_SIZE * seen.channels[0]).minimum(seen.whole[0])
    # One new input in count + 1 passes the tensor's extreme, unless that is a bound, as ReLU6's is.
    is_extreme = (seen.channels[0] == seen.whole[0]) & (seen.whole[0] > seen.whole[1])
    overshoots = (_OVERSHOOT * seen.channels[0] * is_extreme).clamp(max=bound)

    def candidate(
        zero_point: Tensor | None, shrinkage: float | None, headroom: float
    ) -> tuple[float, FakeQuant]:
        extent = (headroom * (seen.whole if shrinkage is None else _shrunk(seen, shrinkage))).clamp(max=bound)
        quantizer = covering(extent[0], zero_point)
        # Leave one out: what each channel's most extreme input would lose, had the others set the range.
        held_out = _squared_excess(seen.channels[0], covering(extent[1], zero_point).extent)
        clipped = held_out * (seen.count > 1) / seen.count + _SPIKE_CHANCE * _squared_excess(
            spikes, extent[0]
        )
        clipped += _squared_excess(overshoots, quantizer.extent) / (seen.count + 1)
        # Flat regions and faint channels round the same way at every pixel.
        total = ((independent + even) * quantizer.scale.double().square() / 12 + clip_cost * clipped).sum()
        return float(total + sum(noise(quantizer.scale) for noise in weight_noises)), quantizer

    return candidate


def _shrunk(seen: MinMax, shrinkage: float) -> Tensor:
    return (seen.channels + shrinkage * seen.whole).minimum(seen.whole)


def _squared_excess(extent: Tensor, limit: Tensor) -> Tensor:
    return (extent - limit).clamp(min=0).double().square().sum(0)


def _weight_noise(node: Node, graph: Graph, sensitivity: Sensitivity) -> Callable[[Tensor], Tensor]:
    """The cost of rounding a layer's weights once they carry its input's scales, judged by 128 rows."""
    weight = as_groups(node, graph.constants[node.weight])  # type: ignore[arg-type]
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


def _shared_zero_points(placement: Placement, ranges: Mapping[str, MinMax]) -> dict[str, Tensor]:
    """Tensors that are joined for a layer that mixes channels share a zero point, so joining only copies."""
    family = {name: {name} for name in ranges}
    sources = {name: {name} for name in ranges}
    for node in placement.graph.nodes:
        if node.name in placement.passthrough:
            sources[node.name] = set().union(*(sources[name] for name in placement.operands(node)))
            if placement.granularity[node.name] < Granularity.PER_CHANNEL:
                joined = set().union(*(family[name] for name in sources[node.name]))
                family |= dict.fromkeys(joined, joined)
    shared: dict[str, Tensor] = {}
    for name, members in family.items():
        if len(members) > 1 and name not in shared:
            extent = torch.cat([ranges[member].whole[0] for member in sorted(members)], 1)
            shared |= dict.fromkeys(members, _common_zero_point(extent))
    return shared


def covering(extent: Tensor, zero_point: Tensor | None) -> FakeQuant:
    """The smallest scale whose range extends this far below and above zero."""
    below, above = extent
    if zero_point is None:
        steps = (255 * below / (below + above)).nan_to_num(128)
        # A side that holds anything gets at least one step.
        choices = torch.stack([steps.floor(), steps.ceil()]).clamp(below.sign(), 255 - above.sign()) - 128
        zero_point = choices.gather(0, covering(extent, choices).scale.argmin(0, keepdim=True))[0]
    scale = (above / (127 - zero_point).clamp(min=1)).maximum(below / (128 + zero_point).clamp(min=1))
    return FakeQuant(scale.where(scale > 0, _DEFAULT_SCALE).clamp(min=_SMALLEST_SCALE), zero_point)


def _common_zero_point(extent: Tensor) -> Tensor:
    """The one zero point under which these ranges lose the fewest bits."""
    below, above = extent.any(1).tolist()
    choices = torch.arange(-128.0 + below, 128.0 - above, device=extent.device)[:, None]
    return choices[covering(extent, choices).scale.log().sum(1).argmin()]
