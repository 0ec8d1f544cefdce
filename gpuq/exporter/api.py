"""`gpuq.export_onnx`."""

import os
import warnings
from pathlib import Path

from gpuq.extras import require
from gpuq.files import destination, replacing
from gpuq.graph.model import Model
from gpuq.graph.parts import check_whole
from gpuq.importers.metadata import TARGET
from gpuq.terminal import printable

_NAMED_LAYERS = 3


class InexactExportWarning(UserWarning):
    """ONNX Runtime will not give gpuq's bits for an exported model."""


def export_onnx(model: Model, path: str | os.PathLike[str], *, unsigned: bool = True) -> dict[str, str]:
    """Write a model as an ONNX file in the QDQ form. The file appears whole or not at all.

    It returns the layers for which ONNX Runtime may give other bits than gpuq, each with the reason. It warns
    if that is more than float rounding, unless the model is for TensorRT. One ValueError lists all the layers
    that cannot be written.

    Weights and activations are stored as uint8, which ONNX Runtime sums exactly on every CPU. With
    `unsigned=False`, and for the targets "tensorrt" and "onnxruntime:int8", they keep the model's own types.
    """
    check_whole(model)
    path = Path(path)
    if path.suffix.lower() in (".gpuq", ".safetensors", ".tflite"):
        raise ValueError(f"cannot export to {str(path)!r}: an ONNX file cannot be named {path.suffix}")
    destination(path)  # before the work
    require("onnx", "onnx", "Writing an ONNX file")
    from gpuq.exporter.file import serialize
    from gpuq.exporter.runtime import FLOAT_ROUNDING

    contents, inexact = serialize(model, unsigned)
    with replacing(path) as draft:
        draft.write_bytes(contents)
    if shapes := [other.inputs[0].shape for other in model.graph.other_paths]:
        message = f"{path.name!r} refuses the shapes {shapes}, for which the source's code takes another path"
        warnings.warn(message, stacklevel=2)
    found = {name: reason for name, reason in inexact.items() if reason != FLOAT_ROUNDING}
    if found and model.metadata.get(TARGET) != "tensorrt":
        message = f"ONNX Runtime will not give gpuq's exact bits for {path.name!r}:\n{_by_reason(found)}"
        warnings.warn(message, InexactExportWarning, stacklevel=2)
    return inexact


def _by_reason(inexact: dict[str, str]) -> str:
    lines = []
    for reason in dict.fromkeys(inexact.values()):
        names = [printable(name) for name in inexact if inexact[name] == reason]
        more = f" and {len(names) - _NAMED_LAYERS} more" if len(names) > _NAMED_LAYERS else ""
        lines.append(f"  {', '.join(names[:_NAMED_LAYERS])}{more}: {reason}")
    return "\n".join(lines)
