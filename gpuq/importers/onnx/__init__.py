"""Reads ONNX files: float ones, and quantized ones in the QDQ and QOperator forms."""

from pathlib import Path

from gpuq.extras import require
from gpuq.importers.metadata import Imported


def read(path: Path) -> Imported:
    require("onnx", "onnx", "Reading an ONNX file")
    from gpuq.importers.onnx.file import parse
    from gpuq.importers.onnx.translate import translate

    file = parse(path)
    return Imported(translate(file), file.metadata)
