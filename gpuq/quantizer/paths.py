"""Calibration batches whose size makes the model's code take another path, as `squeeze` does at a batch of 1.

Each path gets its own trace. Its own batches may be too few to calibrate on, so every path reads all the
data, cut or repeated to its own sizes.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import NamedTuple

import torch

from gpuq.graph import guards
from gpuq.importers.pytorch.trace import PathError, Trace
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.spool import Spool

# Each path costs a whole quantization, and a copy of the layers.
_MOST_PATHS = 16


class Path(NamedTuple):
    trace: Trace
    own: Spool

    def batches(self, data: Iterable[Batch]) -> Iterator[Batch]:
        """Its own, and then the main path's `data`."""
        yield from (batch for batch, _ in self.own)
        for batch in data:
            yield from _adapted(batch, self.trace)


class Paths:
    """`others` grows as the batches are read. Their batches wait in `files`."""

    def __init__(self, model: torch.nn.Module, first: Batch, files: ExitStack) -> None:
        self._model, self._files, self.main = model, files, Trace(model, first)
        self.others: list[Path] = []

    def admit(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches for the main path."""
        for batch in batches:
            if (path := self._path_of(batch)) is None:
                yield batch
            else:
                path.own.add(batch)
                yield from _adapted(batch, self.main)

    def _path_of(self, batch: Batch) -> Path | None:
        """None for the main one."""
        for path in self.others:
            if _takes(path.trace, batch):
                return path
        try:
            self.main.admit(batch)
            return None
        except PathError as error:
            for path in self.others:
                if _fits(path.trace, batch):
                    return path
            if len(self.others) + 1 == _MOST_PATHS:
                raise ValueError(
                    f"{error}. A model holds at most {_MOST_PATHS} paths, so bring the data to fewer sizes"
                ) from None
        file = self._files.enter_context(TemporaryFile())  # noqa: SIM115
        self.others.append(Path(Trace(self._model, batch), Spool(file, torch.device("cpu"))))
        return self.others[-1]


def _adapted(batch: Batch, trace: Trace) -> Iterator[Batch]:
    """Another path's batch, in sizes that the trace takes. Integers may be lengths, so they bar a cut."""
    for piece in _regrouped(batch, trace):
        if not _takes(trace, piece) and (len(piece) == 1 or all(x.is_floating_point() for x in piece)):
            piece = tuple(map(_resized, piece, trace.example))
        if _takes(trace, piece):
            yield piece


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


def _resized(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Cropped or tiled, which keeps the scale of an image's features."""
    for axis, size in enumerate(like.shape):
        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x


def _takes(trace: Trace, batch: Batch) -> bool:
    return guards.takes(trace.graph, [x.shape for x in batch])


def _fits(trace: Trace, batch: Batch) -> bool:
    try:
        return _takes(trace, tuple(trace.admit(batch)))
    except PathError:
        return False
