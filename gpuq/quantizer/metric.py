"""The error of a quantized model: that of the part of its results which it gets most wrong.

A part is an output, a tensor that was joined into one, the slices of a last layer's result that are far
smaller than the others, or its results for the quietest inputs. In one figure for everything, a detector's
boxes would hide the loss of its scores.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import log, sqrt
from typing import Any, NamedTuple

import torch

from gpuq.graph.evaluate import apply, walk
from gpuq.graph.ir import Graph, Node
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.head import Head
from gpuq.quantizer.sample import is_rare
from gpuq.quantizer.statistics import Statistics

Tensor = torch.Tensor
# Slices this many times smaller than the largest lose half of their eight bits to it.
_SMALL = 16
# The quietest tenth of the inputs is a part, if it is this many times quieter than all of them together.
# Rounding errs alike for all, so above that level an overall error of 10% hides none over 30%.
_QUIET_SHARE, _QUIET = 0.1, 3
# Slices smaller than _SMALL to this power are beyond float32's 24 bits, and count as dead.
_LEVELS = 6
# Small slices are a part if this share of the inputs has them.
_COMMON = 0.25
# A nearly constant output is judged against 1% of its size, as its spread says nothing.
_LEAST_VARIANCE = 1e-4
# Fewer values than this have no spread to speak of, and are judged against their size.
_FEW_VALUES = 8
# Sums are in float64, on pieces of this many values so that no large tensor is copied.
_PIECE = 2**20


@dataclass(frozen=True)
class Part:
    """A tensor, or its slices along `axis` that are some `_SMALL ** level` times smaller than the largest.

    Along axis 0 they are inputs: the quietest tenth at level 0, and all that are so quiet at the others.
    """

    name: str
    axis: int | None = None
    level: int = 0

    def __str__(self) -> str:
        if self.axis == 0 and self.level:
            return f"{self.name} for the inputs that are over {_SMALL**self.level} times quieter than usual"
        if self.axis == 0:
            return f"{self.name} for the quietest tenth of the inputs"
        return self.name if self.axis is None else f"the small values along axis {self.axis} of {self.name}"


@dataclass(frozen=True)
class Region:
    """Where a part lies in one chunk. Its squared error is measured against `size`."""

    part: Part
    mask: Tensor | None
    size: float
    rows: int


@dataclass(frozen=True)
class Reference:
    """The float model's judged `values` for one chunk.

    `powers` has for each last layer, and each of its axes, the mean squared size of each slice.
    """

    chunk: Batch
    shapes: dict[str, torch.Size]
    powers: dict[str, list[Tensor]]
    values: dict[str, Tensor]


class _Loudness(NamedTuple):
    """The powers up to which an input is blank or among the quietest tenth, and their median."""

    blank: float
    quiet: float
    usual: float


@dataclass
class Moments:
    count: float = 0
    total: float = 0
    squares: float = 0

    def add(self, y: Tensor) -> None:
        for piece in _pieces(y):
            piece = piece.double().nan_to_num(0, 0, 0)
            self.count += piece.numel()
            self.total += float(piece.sum())
            self.squares += float(piece.square().sum())

    @property
    def variance(self) -> float:
        mean, power = (total / max(self.count, 1) for total in (self.total, self.squares))
        return (power if self.count < _FEW_VALUES else max(power - mean**2, _LEAST_VARIANCE * power)) or 1.0


class Metric:
    """`graph` is the float model on the device that does the work."""

    def __init__(self, graph: Graph, head: Head) -> None:
        self.graph, self._judged, self._last_layers = graph, head.judged(), head.last_layers
        self.names = {*self._judged, *self._last_layers}
        self._moments: dict[str, Moments] = defaultdict(Moments)
        self._input_powers: dict[str, list[float]] = defaultdict(list)

    def reference(self, chunk: Batch, statistics: Statistics | None = None) -> Reference:
        """Run the float model. With `statistics` the chunk is new, and counts toward ranges and spreads."""
        kept, powers = {}, {}
        for node, values in walk(self.graph, chunk):
            if node.name in self.names:
                kept[node.name] = values[node.name]
            if node.name in self._last_layers:
                powers[node.name] = _powers(node, values)
            if statistics is not None:
                statistics.record(node.name, values[node.name])
        if statistics is not None:
            for declared, x in zip(self.graph.inputs, chunk):
                statistics.record(declared.name, x)
            for name in self._judged:
                self._moments[name].add(kept[name])
            for name, (rows, *_) in powers.items():
                self._input_powers[name] += rows.tolist()
        return Reference(chunk, {name: y.shape for name, y in kept.items()}, powers, kept)

    def regions(self, reference: Reference) -> Iterator[Region]:
        """Called once all the data has been seen."""
        for name in self._judged:
            shape = reference.shapes[name]
            yield Region(Part(name), None, shape.numel() * self._moments[name].variance, _rows(shape))
        for name, powers in reference.powers.items():
            shape = reference.shapes[name]
            for axis, power in enumerate(powers):
                # Inputs are compared with all the others, and not only with those in their chunk.
                blank, quiet, usual = self._loudness[name]
                levels = (((power.max() if axis else usual) / power).sqrt().log() / log(_SMALL)).floor()
                found = levels[(levels >= 1) & (levels < _LEVELS)].unique().int().tolist()
                choices = {level: levels == level for level in found}
                if not axis and (tenth := (blank < power) & (power <= quiet)).any():
                    choices[0] = tenth
                for level, chosen in choices.items():
                    size = float(power[chosen].sum()) * shape.numel() / len(power)
                    mask = chosen.view(-1, *[1] * (len(shape) - axis - 1))
                    yield Region(Part(name, axis, level), mask, size, len(powers[0]))

    @cached_property
    def _loudness(self) -> dict[str, _Loudness]:
        """For each last layer."""
        bounds = {}
        for name, listed in self._input_powers.items():
            powers = torch.tensor(listed, dtype=torch.float64)
            blank = float(powers.max()) / _SMALL ** (2 * _LEVELS)
            live = powers[powers > blank].sort().values
            quiet = float(live[int(len(live) * _QUIET_SHARE)]) if len(live) else 0.0
            usual = float(live.median()) if len(live) else 0.0
            bounds[name] = _Loudness(blank, quiet if quiet * _QUIET**2 < live.mean() else 0.0, usual)
        return bounds

    def is_silence(self, part: Part) -> bool:
        """Whether these are a rare few inputs that are far quieter than usual, like pauses in speech."""
        if part.axis != 0 or not part.level:
            return False
        (blank, _, usual), powers = self._loudness[part.name], self._input_powers[part.name]
        return is_rare(sum(blank < power <= usual / _SMALL**2 for power in powers), len(powers))

    def error_on(self, reference: Reference, actual: Mapping[str, Tensor]) -> float:
        """The error in one chunk, against the data's spread, or its own if that is larger."""
        errors = [0.0]
        for name in self._judged:
            own = Moments()
            own.add(expected := reference.values[name])
            size = max(own.count, 1) * max(own.variance, self._moments[name].variance)
            errors.append(sqrt(squared_error(actual[name], expected, None) / size))
        return max(errors)

    def sizes(self, references: list[Reference]) -> dict[Part, float]:
        """The parts that these chunks have, and the squared size of each over all of them."""
        errors = Errors(self)
        for reference in references:
            errors.add(reference, None)
        return errors.sizes()


@dataclass
class Errors:
    """Adds up the squared error of each part, and remembers the chunk in which it was largest."""

    metric: Metric
    worst_chunks: dict[Part, Batch] = field(default_factory=dict)
    _worst: dict[Part, float] = field(default_factory=lambda: defaultdict(float))
    _squares: dict[Part, float] = field(default_factory=lambda: defaultdict(float))
    _sizes: dict[Part, float] = field(default_factory=lambda: defaultdict(float))
    _rows: dict[Part | str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, reference: Reference, actual: Mapping[str, Tensor] | None, weight: float = 1) -> None:
        """The chunk stands for `weight` chunks of the data."""
        for name, shape in reference.shapes.items():
            self._rows[name] += weight * _rows(shape)
        for region in self.metric.regions(reference):
            part = region.part
            self._sizes[part] += weight * region.size
            self._rows[part] += weight * region.rows
            if actual is not None:
                squares = squared_error(actual[part.name], reference.values[part.name], region.mask)
                self._squares[part] += weight * squares
                if squares > self._worst[part]:
                    self._worst[part], self.worst_chunks[part] = squares, reference.chunk

    def sizes(self) -> dict[Part, float]:
        rows = self._rows
        common = {part for part in self._sizes if not part.axis or rows[part] >= _COMMON * rows[part.name]}
        judged = {part for part in common if not self.metric.is_silence(part)}
        return {part: size for part, size in self._sizes.items() if size and part in judged}

    def in_silence(self) -> float:
        """The largest error in the parts that are not judged for that reason."""
        sizes = {part: size for part, size in self._sizes.items() if size and self.metric.is_silence(part)}
        return max((sqrt(self._squares[part] / size) for part, size in sizes.items()), default=0.0)

    def by_part(self) -> dict[Part, float]:
        """Each part's root-mean-square error, as a share of its standard deviation or its size."""
        return {part: sqrt(self._squares[part] / size) for part, size in self.sizes().items()}


def _powers(node: Node, values: Mapping[str, Any]) -> list[Tensor]:
    """A layer's result is sized by the squares of the terms that it adds up.

    The result itself can be small by chance, or because terms cancel or the activation cuts it off. No
    rounding has then taken anything away from it, so it is no part of its own.
    """
    squares = {name: values[name].square() for name in node.inputs if name}
    power = apply(node.with_options(activation=None), {name: values[name] for name in node.refs} | squares)
    power = torch.atleast_2d(power)
    axes = range(power.dim())
    return [power.mean([other for other in axes if other != axis]).double() for axis in axes]


def squared_error(actual: Tensor, expected: Tensor, mask: Tensor | None) -> float:
    masks = torch.ones((), dtype=torch.bool, device=actual.device) if mask is None else mask
    total = 0.0
    for got, wanted, counted in zip(*map(_pieces, torch.broadcast_tensors(actual, expected, masks))):
        difference = (got - wanted).where(counted & wanted.isfinite(), 0)
        total += float(difference.double().nan_to_num(1e30, 1e30, 1e30).square().sum())
    return total


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    return x.chunk(-(-x.numel() // _PIECE), x.shape.index(max(x.shape))) if x.numel() > _PIECE else (x,)


def _rows(shape: torch.Size) -> int:
    return shape[0] if len(shape) > 1 else 1
