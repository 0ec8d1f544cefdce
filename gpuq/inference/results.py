"""Writes results as they come, to a file that appears whole or not at all."""

import csv
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from gpuq.files import destination, replacing_together
from gpuq.inference import classes
from gpuq.inference.names import as_csv_cell, as_line

FORMATS = (".csv", ".npy", ".npz")
MAX_CSV_COLUMNS = 50_000


class Results:
    """Rows wait in nameless files beside `path`: memory stays flat, and a killed run leaves nothing."""

    def __init__(self, path: Path, top: int | None, files: ExitStack) -> None:
        self.path, self.top, self.count = path, top, 0
        self._format, self._files = path.suffix.lower(), files
        self._names = self._spool("w+", encoding="utf-8", errors="surrogateescape", newline="")
        self._outputs: dict[str, tuple[IO[bytes], np.dtype, tuple[int, ...]]] = {}
        self._longest_name = 1

    def add(self, names: list[str], outputs: dict[str, np.ndarray]) -> None:
        if not self._outputs:
            self._check(outputs)
            self._outputs = {key: (self._spool("w+b"), y.dtype, y.shape[1:]) for key, y in outputs.items()}
        csv.writer(self._names).writerows([name] for name in names)
        for key, y in outputs.items():
            self._outputs[key][0].write(y.tobytes())
        self._longest_name = max(self._longest_name, *map(len, names))
        self.count += len(names)

    def save(self, needs_names: bool) -> None:
        """`needs_names` says that a row's position does not tell which input it is for.

        An .npy file has no place for names, so they go to a text file beside it. One that is there from an
        earlier run is always rewritten, or it would describe rows that are gone.
        """
        write = {".csv": self._write_csv, ".npy": self._write_npy, ".npz": self._write_npz}[self._format]
        writers = {self.path: write}
        if (names := names_file(self.path)) and (needs_names or names.exists()):
            writers = {names: self._write_names, **writers}
        with replacing_together(list(writers)) as drafts:
            for write, draft in zip(writers.values(), drafts):
                write(draft)

    def _spool(self, mode: str, **options: Any) -> IO[Any]:
        return self._files.enter_context(TemporaryFile(mode, dir=destination(self.path).parent, **options))

    def _check(self, outputs: dict[str, np.ndarray]) -> None:
        if len(outputs) > 1 and self._format != ".npz":
            raise ValueError(f"the model has {len(outputs)} outputs, so --out must be an .npz file")
        row = next(iter(outputs.values()))[0]
        if self.top and not classes.count(row.shape):
            raise ValueError(f"--top needs one score for each class, but a result has shape {row.shape}")
        if self._format == ".csv" and row.size > MAX_CSV_COLUMNS and not self.top:
            raise ValueError(f"results of shape {row.shape} do not fit a CSV row: use an .npy or .npz file")

    def _read_names(self) -> Iterator[str]:
        self._names.seek(0)
        return (row[0] for row in csv.reader(self._names))

    def _copy_array(self, key: str, file: IO[bytes]) -> None:
        spool, dtype, shape = self._outputs[key]
        _write_header(file, dtype, (self.count, *shape))
        spool.seek(0)
        shutil.copyfileobj(spool, file)

    def _write_names(self, path: Path) -> None:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{as_line(name)}\n" for name in self._read_names())

    def _write_npy(self, path: Path) -> None:
        with path.open("wb") as file:
            self._copy_array(next(iter(self._outputs)), file)

    def _write_npz(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            with archive.open("inputs.npy", "w", force_zip64=True) as file:
                dtype = np.dtype(f"U{self._longest_name}")
                _write_header(file, dtype, (self.count,))
                file.writelines(np.array(name, dtype).tobytes() for name in self._read_names())
            for key in self._outputs:
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    self._copy_array(key, file)

    def _write_csv(self, path: Path) -> None:
        spool, dtype, shape = next(iter(self._outputs.values()))
        spool.seek(0)
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(",".join(["input", *_csv_columns(shape, self.top)]) + "\n")
            for name in self._read_names():
                row = np.frombuffer(spool.read(prod(shape) * dtype.itemsize), dtype)
                cells = _class_cells(row, self.top) if classes.count(shape) else row
                file.write(",".join([as_csv_cell(name), *map(str, cells)]) + "\n")


def names_file(path: Path) -> Path | None:
    """Where the names of the rows go, if the file has no place for them."""
    return path.with_suffix(".names.txt") if path.suffix.lower() == ".npy" else None


def _csv_columns(shape: tuple[int, ...], top: int | None) -> list[str]:
    if top:
        ranks = range(1, min(top, prod(shape)) + 1)
        return [f"{column}_{rank}" for rank in ranks for column in ("class", "score")]
    if classes.count(shape):
        return ["class", *(f"output_{index}" for index in range(prod(shape)))]
    return ["_".join(["output", *map(str, index)]) for index in np.ndindex(shape)]


def _class_cells(row: np.ndarray, top: int | None) -> list[Any]:
    """The best class and every value, or the `top` classes and their values. NaN has no best class."""
    best = classes.best(row, top or 1)
    if np.isnan(row).any():
        return ["", np.nan] * len(best) if top else ["", *row]
    return [cell for index in best for cell in (index, row[index])] if top else [best[0], *row]


def _write_header(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
