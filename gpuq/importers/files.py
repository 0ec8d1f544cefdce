"""`gpuq.load`: from a file of any supported format to a model."""

import os
from importlib import import_module
from pathlib import Path

from gpuq.graph import limits, storage
from gpuq.graph.model import Model
from gpuq.terminal import printable

_SUFFIXES = {".onnx": "ONNX", ".tflite": "TFLite", ".safetensors": "gpuq", ".gpuq": "gpuq"}


def load(path: str | os.PathLike[str], *, float_io: bool | None = None) -> Model:
    """Read an ONNX file, a TFLite file or what `gpuq.save` wrote, as a module on the CPU.

    With `float_io=True`, a model with 8-bit inputs or outputs takes and returns their real values.
    By default it does as the file does. A bad file raises a ValueError that names it and the cause.
    """
    path = Path(path)
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot load {str(path)!r}: it is not a regular file")
    start, size = _head(path)
    try:
        kind = _format(path, start, size)
        if kind == "gpuq":
            return storage.read(path, float_io)
        imported = import_module(f"gpuq.importers.{kind.lower()}").read(path)
        model = Model(imported.graph, bool(float_io), limited=True)
        model.metadata = imported.metadata
        return model
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error)
        if not isinstance(error, (ValueError, OSError)):
            cause = f"unexpected {type(error).__name__}: {cause}. The fault is in the file or in gpuq"
        text = "\n".join(map(printable, cause.split("\n")))
        raise ValueError(f"cannot load {str(path)!r}: {text}") from error


def files_read(path: Path) -> list[Path]:
    """The files that `load` would read: this one, and an ONNX model's external data."""
    try:
        kind = _format(path, *_head(path))
    except ValueError:  # `load` reads no further, and says why
        return [path]
    if kind != "ONNX":
        return [path]
    return [path, *import_module("gpuq.importers.onnx.external").data_files(path)]


def _head(path: Path) -> tuple[bytes, int]:
    """The bytes that tell the format, and the file's size."""
    with path.open("rb") as file:
        return file.read(9), os.fstat(file.fileno()).st_size


def _format(path: Path, start: bytes, size: int) -> str:
    """The contents decide. The name only helps to say what is wrong."""
    if size == 0:
        raise ValueError("it is empty")
    limits.check_file(size)
    if start.startswith(b"version h"):
        raise ValueError("it is a Git LFS pointer, and not the model: run `git lfs pull`")
    named = _SUFFIXES.get(path.suffix.lower())
    if start[4:8] == b"TFL3":
        found = "TFLite"
    elif start[4:] == b"\0\0\0\0{":
        found = "gpuq"
    elif start[0] == 0x08 or named == "ONNX":  # ONNX has no signature, but usually starts with its version
        found = "ONNX"
    else:
        raise ValueError("it is not an ONNX file, a TFLite file, or a file that gpuq.save wrote")
    # `gpuq.save` takes any name, so its files open under any name.
    if named not in (None, found) and found != "gpuq":
        raise ValueError(f"its name ends in {path.suffix!r}, but its contents are in the {found} format")
    return found
