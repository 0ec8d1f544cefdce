"""Sorts the calibration data, which is read once, into a sample to fit on, the rest, and corrupt inputs."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gpuq.graph.evaluate import last_reads
from gpuq.graph.guards import broken_guard, takes_any_batch
from gpuq.graph.ir import Graph
from gpuq.quantizer.backward import value_bytes
from gpuq.quantizer.batches import Batch

# The sample's size: 64 images of 3 x 224 x 224, as the docs' figures come from 50.
KEPT_VALUES = 64 * 3 * 224 * 224
KEPT_INPUTS = (2, 256)
# The whole sample goes through each layer together, and its live tensors may come to this. ResNet-50 fits.
KEPT_BYTES = 5 * 2**27
# The sample runs in this many pieces, if it is full.
_CHUNKS = 16

# An input is loud if its peak is this many times the usual one, which leaves the others 5 of their 8 bits.
_LOUD = 8
# At this ratio they keep 2 bits.
_ABSURD = 64
# Loud or quiet inputs count like any others if there is more than one, and more than this share. Among fewer
# than ten inputs, one is no rarity.
_RARE, _FEWEST_INPUTS = 0.02, 10
# In a spike, at most this share of the values is over twice the usual peak.
_SPIKE = 0.01
# Until the data ends, this many loud inputs wait for the verdict. The usual peak is that of the latest
# inputs.
_SUSPECTS, _LATEST = 32, 1024


@dataclass(frozen=True, eq=False)
class _Unit:
    """One input, or one batch if the model's result depends on the batch's size."""

    tensors: Batch
    peaks: list[float]
    place: int


class Sample:
    """Reservoir sampling. `values` holds the shape of every value of the graph."""

    def __init__(self, graph: Graph, values: dict[str, Any], device: torch.device) -> None:
        self.graph, self.inputs, self.device = graph, graph.inputs, device
        self.splits = takes_any_batch(graph)
        example = sum(values[declared.name].numel() for declared in graph.inputs)
        self._room = min(KEPT_VALUES, KEPT_BYTES * example // max(_live_bytes(graph, values), 1))
        self.seen = 0
        self.outliers: dict[int, Batch] = {}  # by their places in the data
        self._kept: list[_Unit] = []
        self._suspects: list[_Unit] = []
        self._peaks: list[list[float]] = []
        self._random = random.Random(0)

    def add(self, batch: Batch) -> Iterator[Batch]:
        """Take in a batch, and yield the inputs that find no place or lose theirs, in chunks."""
        dropped = []
        for tensors in self._units(batch):
            peaks = [float(x.abs().max()) if x.is_floating_point() else 0.0 for x in tensors]
            unit = _Unit(tensors, peaks, self.seen)
            self.seen += 1
            self._peaks.append(unit.peaks)
            room = min(max(self._room // _values(unit), KEPT_INPUTS[0]), KEPT_INPUTS[1])
            if len(self._kept) < room and len(self._kept) == self.seen - 1:
                self._kept.append(_copy(unit))
                continue
            if (slot := self._random.randrange(self.seen)) < len(self._kept):
                unit, self._kept[slot] = self._kept[slot], _copy(unit)
            dropped.append(unit)
        usual = _usual(self._peaks[-_LATEST:]) if dropped else []
        loud = [unit for unit in dropped if _loudness(unit.peaks, usual) > _LOUD]
        suspects = sorted([*self._suspects, *map(_copy, loud)], key=lambda u: -_loudness(u.peaks, usual))
        self._suspects = suspects[:_SUSPECTS]
        return self._chunks([*(unit for unit in dropped if unit not in loud), *suspects[_SUSPECTS:]])

    def finish(self) -> tuple[list[Batch], list[Batch]]:
        """The sample, and the other inputs that have been held back, in chunks."""
        if not self._kept:
            raise ValueError(f"calibration holds no full batch of shape {self.inputs[0].shape}")
        outliers = self._outliers()
        if outliers.issuperset(self._kept):
            outliers.remove(self._kept[0])
        self.outliers = dict(sorted((unit.place, next(self._chunks([unit]))) for unit in outliers))
        kept, rest = ([u for u in units if u not in outliers] for units in (self._kept, self._suspects))
        self._kept, self._suspects = [], []
        return list(self._chunks(kept)), list(self._chunks(rest))

    def _outliers(self) -> set[_Unit]:
        """Loud inputs are corrupt only if they are rare, and are either a spike or absurdly large."""
        usual = _usual(self._peaks)
        loud = sum(_loudness(peaks, usual) > _LOUD for peaks in self._peaks)
        if not is_rare(loud, self.seen):
            return set()
        return {
            unit
            for unit in (*self._kept, *self._suspects)
            for x, peak, typical in zip(unit.tensors, unit.peaks, usual)
            if peak > _LOUD * typical
            and (peak > _ABSURD * typical or (x.abs() > 2 * typical).sum() <= max(1, _SPIKE * x.numel()))
        }

    def _units(self, batch: Batch) -> Iterable[Batch]:
        for declared, x in zip(self.inputs, batch):
            fixed = [axis for axis in range(1, x.dim()) if axis not in declared.free]
            if x.dim() != len(declared.shape) or any(x.shape[axis] != declared.shape[axis] for axis in fixed):
                raise ValueError(
                    f"calibration has a batch of shape {tuple(x.shape)}, "
                    f"but the model's input {declared.name!r} is like {declared.shape}"
                )
        batch = tuple(x.to(declared.dtype) for declared, x in zip(self.inputs, batch))
        if not all(x.dim() and len(x) == len(batch[0]) for x in batch):
            return [batch]
        is_free = all(0 in declared.free for declared in self.inputs)
        if not self.splits and is_free and broken_guard(self.graph, [x.shape for x in batch]) is None:
            return [batch]
        size = 1 if self.splits else self.inputs[0].shape[0]
        return [unit for unit in zip(*(x.split(size) for x in batch)) if len(unit[0]) == size]

    def _chunks(self, units: Iterable[_Unit]) -> Iterator[Batch]:
        by_shape = defaultdict(list)
        for unit in units:
            by_shape[tuple(x.shape for x in unit.tensors)].append(unit)
        for alike in by_shape.values():
            joins = self.splits and all(x.shape[:1] == (1,) for x in alike[0].tensors)
            size = max(self._room // _CHUNKS // _values(alike[0]), 1) if joins else 1
            for start in range(0, len(alike), size):
                yield tuple(map(self._joined, zip(*(unit.tensors for unit in alike[start : start + size]))))

    def _joined(self, parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
        x = torch.cat([part.to(self.device) for part in parts]) if parts[1:] else parts[0].to(self.device)
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def is_rare(count: int, inputs: int) -> bool:
    return inputs >= _FEWEST_INPUTS and count <= max(1, _RARE * inputs)


def _live_bytes(graph: Graph, values: dict[str, Any]) -> int:
    """The most that the layers' results hold at one time, for the example input."""
    live: dict[str, int] = {}
    most = 0
    for node, freed in zip(graph.nodes, last_reads(graph.nodes, graph.output_names)):
        live[node.name] = value_bytes(values[node.name])
        for name in freed:  # a chunk's inputs are freed as its result is written
            live.pop(name, None)
        most = max(most, sum(live.values()))
    return most


def _usual(peaks: list[list[float]]) -> list[float]:
    """For each of the model's inputs, the peak that four in five stay within, blank ones aside."""
    ranked = [sorted(filter(None, column)) or [0.0] for column in zip(*peaks)]
    return [column[(len(column) - 1) * 4 // 5] for column in ranked]


def _loudness(peaks: list[float], usual: list[float]) -> float:
    return max((peak / typical for peak, typical in zip(peaks, usual) if typical), default=0)


def _values(unit: _Unit) -> int:
    return sum(x.numel() for x in unit.tensors)


def _copy(unit: _Unit) -> _Unit:
    """A loader may reuse its buffers, and a view would keep its whole batch alive."""
    return _Unit(tuple(x.clone() for x in unit.tensors), unit.peaks, unit.place)
