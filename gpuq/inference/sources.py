"""A model's inputs, read in batches while earlier ones are computed."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    def batches(self, groups: Iterable[Sequence[int]], device: torch.device, threads: int) -> Iterator[Batch]:
        """A batch for each group of indices."""
        pool = ThreadPoolExecutor(threads)
        ahead: deque[tuple[Sequence[int], list[Future[Any]]]] = deque()
        try:
            for group in groups:
                ahead.append((group, self._start(pool, group)))
                if len(ahead) > _BATCHES_AHEAD:
                    yield self._finish(*ahead.popleft(), device)
            while ahead:
                yield self._finish(*ahead.popleft(), device)
        finally:
            pool.shutdown(cancel_futures=True)

    @abstractmethod
    def _start(self, pool: ThreadPoolExecutor, group: Sequence[int]) -> list[Future[Any]]: ...

    @abstractmethod
    def _finish(self, group: Sequence[int], reads: list[Future[Any]], device: torch.device) -> Batch: ...


class Photos(Source):
    """The files `names`, relative to `folder`. They go to the device as bytes, and become floats there."""

    def __init__(self, folder: Path, names: list[str], preprocessing: Preprocessing) -> None:
        self.folder, self.names, self.preprocessing = folder, names, preprocessing

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def _start(self, pool: ThreadPoolExecutor, group: Sequence[int]) -> list[Future[Any]]:
        from gpuq.inference import images

        return [pool.submit(images.read, self.folder / self.names[i], self.preprocessing) for i in group]

    def _finish(self, group: Sequence[int], reads: list[Future[Any]], device: torch.device) -> Batch:
        names, pixels, unreadable = [], [], []
        for index, read in zip(group, reads):
            try:
                pixels.append(read.result())
                names.append(self.names[index])
            except ValueError as error:
                unreadable.append(Unreadable(self.names[index], str(error)))
        x = self.preprocessing.normalize(torch.from_numpy(np.stack(pixels)).to(device)) if pixels else None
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
        if not array.size:
            raise ValueError(f"{str(path)!r} holds no values: its shape is {array.shape}")

    def __len__(self) -> int:
        return self.shape[0]

    def name(self, index: int) -> str:
        return str(index)

    def _mapped(self) -> np.ndarray:
        try:
            return np.lib.format.open_memmap(self.path, "r")
        except ValueError as error:
            raise ValueError(f"{str(self.path)!r} is not a whole .npy file of numbers: {error}") from error

    def _start(self, pool: ThreadPoolExecutor, group: Sequence[int]) -> list[Future[Any]]:
        return [pool.submit(self._read, group)]

    def _read(self, group: Sequence[int]) -> np.ndarray:
        # Mapped anew each time, so that pages that have been read leave this process.
        return np.ascontiguousarray(self._mapped().reshape(self.shape)[list(group)], self.dtype)

    def _finish(self, group: Sequence[int], reads: list[Future[Any]], device: torch.device) -> Batch:
        return Batch([*map(self.name, group)], torch.from_numpy(reads[0].result()).to(device), [])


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
