"""A model's inputs, read in batches while earlier ones are computed."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuq.graph.ir import Input
from gpuq.inference.preprocessing import Preprocessing

_BATCHES_AHEAD = 2


class Unreadable(NamedTuple):
    name: str
    cause: str


class Batch(NamedTuple):
    """`x` has a row for each name, or is None if nothing could be read."""

    names: list[str]
    x: torch.Tensor | None
    unreadable: list[Unreadable]


class Source(ABC):
    row_shape: tuple[int, ...]  # of one input

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def files(self) -> Iterator[Path]: ...

    @abstractmethod
    def describe(self, name: str) -> str:
        """How a message refers to an input."""

    def batches(
        self, index_batches: Iterable[Sequence[int]], device: torch.device, threads: int
    ) -> Iterator[Batch]:
        """A batch for each sequence of indices."""
        pool = ThreadPoolExecutor(threads)
        ahead: deque[tuple[Sequence[int], list[Future[Any]]]] = deque()
        try:
            for indices in index_batches:
                ahead.append((indices, self._start(pool, indices)))
                if len(ahead) > _BATCHES_AHEAD:
                    yield self._finish(*ahead.popleft(), device)
            while ahead:
                yield self._finish(*ahead.popleft(), device)
        finally:
            pool.shutdown(cancel_futures=True)

    @abstractmethod
    def _start(self, pool: ThreadPoolExecutor, indices: Sequence[int]) -> list[Future[Any]]: ...

    @abstractmethod
    def _finish(self, indices: Sequence[int], reads: list[Future[Any]], device: torch.device) -> Batch: ...


class Photos(Source):
    """The files `names`, relative to `folder`. They go to the device as bytes, and become floats there."""

    def __init__(self, folder: Path, names: list[str], preprocessing: Preprocessing) -> None:
        self.folder, self.names, self.preprocessing = folder, names, preprocessing
        self.dtype = torch.float32  # or an integer type, for a model that takes plain pixels
        self.is_raw = False  # they stay bytes, for a model that has taken the preprocessing over
        size, channels = preprocessing.size, preprocessing.channels
        self.row_shape = (*size, channels) if preprocessing.channels_last else (channels, *size)

    def subfolders(self) -> set[str]:
        """Those at the top that hold images."""
        return {name.partition("/")[0] for name in self.names if "/" in name}

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def files(self) -> Iterator[Path]:
        return (self.folder / name for name in self.names)

    def describe(self, name: str) -> str:
        return f"'{name}'"

    def _start(self, pool: ThreadPoolExecutor, indices: Sequence[int]) -> list[Future[Any]]:
        from gpuq.inference import images

        return [pool.submit(images.read, self.folder / self.names[i], self.preprocessing) for i in indices]

    def _finish(self, indices: Sequence[int], reads: list[Future[Any]], device: torch.device) -> Batch:
        names, pixels, unreadable = [], [], []
        for index, read in zip(indices, reads):
            try:
                pixels.append(read.result())
                names.append(self.names[index])
            except ValueError as error:
                unreadable.append(Unreadable(self.names[index], str(error)))
        if not pixels:
            return Batch(names, None, unreadable)
        x = torch.from_numpy(np.stack(pixels)).to(device)
        if self.is_raw:
            return Batch(names, x.movedim(3, self.preprocessing.channel_axis), unreadable)
        x = self.preprocessing.normalize(x)
        if not self.dtype.is_floating_point:
            x = x.round().clamp(torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max).to(self.dtype)
        return Batch(names, x, unreadable)


class Rows(Source):
    """The rows of an .npy file, which is never in memory as a whole."""

    def __init__(self, path: Path, declared: Input) -> None:
        self.path = path
        array = self._mapped()
        self.dtype = _row_dtype(path, array.dtype, declared)
        # A file may hold a single input, without a batch axis.
        self.shape = (1, *array.shape) if array.ndim == len(declared.shape) - 1 else array.shape
        sizes = ["any" if d == 0 or d in declared.free else n for d, n in enumerate(declared.shape)]
        if len(self.shape) != len(sizes) or any(n not in ("any", m) for n, m in zip(sizes, self.shape)):
            wanted = ", ".join(map(str, sizes))
            raise ValueError(f"{str(path)!r} has shape {array.shape}, but the model takes ({wanted})")
        self.row_shape = self.shape[1:]
        if not array.size:
            raise ValueError(f"{str(path)!r} holds no values: its shape is {array.shape}")

    def __len__(self) -> int:
        return self.shape[0]

    def name(self, index: int) -> str:
        return str(index)

    def files(self) -> Iterator[Path]:
        yield self.path

    def describe(self, name: str) -> str:
        return f"row {name} of '{self.path}'"

    def _mapped(self) -> np.ndarray:
        try:
            return np.lib.format.open_memmap(self.path, "r")
        except ValueError as error:
            raise ValueError(f"{str(self.path)!r} is not a whole .npy file of numbers: {error}") from error

    def _start(self, pool: ThreadPoolExecutor, indices: Sequence[int]) -> list[Future[Any]]:
        return [pool.submit(self._read, indices)]

    def _read(self, indices: Sequence[int]) -> np.ndarray:
        # Mapped anew each time, so that pages that have been read leave this process.
        with np.errstate(over="ignore"):  # a float64 that is too large becomes infinite, and is reported
            return np.ascontiguousarray(self._mapped().reshape(self.shape)[list(indices)], self.dtype)

    def _finish(self, indices: Sequence[int], reads: list[Future[Any]], device: torch.device) -> Batch:
        rows = reads[0].result()
        # Quantizing would turn NaN into an ordinary integer, and the row into an ordinary result.
        finite = np.isfinite(rows).all(axis=tuple(range(1, rows.ndim)))
        names = [self.name(index) for index in compress(indices, finite)]
        cause = "it holds NaN, or a value that is infinite in float32"
        unreadable = [Unreadable(self.name(index), cause) for index in compress(indices, ~finite)]
        x = torch.from_numpy(rows[finite] if unreadable else rows).to(device) if names else None
        return Batch(names, x, unreadable)


def _row_dtype(path: Path, dtype: np.dtype, declared: Input) -> np.dtype:
    """Floats of any width are real values. Integers must be of the model's own type."""
    takes_floats = declared.dtype.is_floating_point or declared.qparams is not None
    if dtype.kind == "f" and takes_floats:
        return np.dtype(np.float32)
    if f"torch.{dtype.name}" == str(declared.dtype):
        return dtype.newbyteorder("=")
    own = "floats" if declared.dtype.is_floating_point else str(declared.dtype).removeprefix("torch.")
    raise TypeError(
        f"{str(path)!r} holds {dtype.name}, but the model takes {own}{' or floats' * bool(declared.qparams)}"
    )
