"""Calibration batches whose size makes the model's code take another path, as `squeeze` does at a batch of 1.

Each path gets its own trace. A short last batch is too little to calibrate on, so every path reads all the
data, in batches of its own size.
"""

from collections.abc import Iterable, Iterator

import torch

from gpuq.graph import guards
from gpuq.importers.pytorch.trace import PathError, Trace
from gpuq.quantizer.batches import Batch


class Paths:
    """`others` grows as the batches are read."""

    def __init__(self, model: torch.nn.Module, first: Batch) -> None:
        self._model, self.main = model, Trace(model, first)
        self.others: list[Trace] = []

    def admit(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches for the main path."""
        for batch in batches:
            if not any(_takes(trace, batch) for trace in self.others):
                try:
                    yield tuple(self.main.admit(batch))
                    continue
                except PathError:
                    if not _fits(self.main, next(_regrouped(batch, self.main))):
                        raise
                self.others.append(Trace(self._model, batch))
            yield from (piece for piece in _regrouped(batch, self.main) if _fits(self.main, piece))


def batches_for(trace: Trace, data: Iterable[Batch]) -> Iterator[Batch]:
    yield tuple(trace.example)
    for batch in data:
        yield from (piece for piece in _regrouped(batch, trace) if _takes(trace, piece))


def _regrouped(batch: Batch, trace: Trace) -> Iterator[Batch]:
    """In batches of the trace's size. The last is filled up from the start."""
    rows, size = batch[0].shape[:1], trace.example[0].shape[:1]
    if not rows:
        yield batch
        return
    batched = [x.shape[:1] == rows and y.shape[:1] == size for x, y in zip(batch, trace.example)]
    for start in range(0, rows[0], size[0]):
        chosen = torch.arange(start, start + size[0]) % rows[0]
        yield tuple(x[chosen] if is_batched else x for x, is_batched in zip(batch, batched))


def _takes(trace: Trace, batch: Batch) -> bool:
    return guards.takes(trace.graph, [x.shape for x in batch])


def _fits(trace: Trace, batch: Batch) -> bool:
    try:
        return _takes(trace, tuple(trace.admit(batch)))
    except PathError:
        return False
