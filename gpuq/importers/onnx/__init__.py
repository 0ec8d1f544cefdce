"""Reads ONNX files: float ones, and quantized ones in the QDQ and QOperator forms."""

from pathlib import Path

from gpuq.extras import require
from gpuq.graph.ir import Graph


def read(path: Path) -> Graph:
    require("onnx", "onnx", "Reading an ONNX file")
    from gpuq.importers.onnx.file import parse
    from gpuq.importers.onnx.translate import translate

    return translate(parse(path))
