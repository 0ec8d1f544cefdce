"""gpuq's own model file: one safetensors file, with the graph as JSON in its metadata."""

import json
import os
import zlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from gpuq.files import replacing
from gpuq.graph import codec, limits
from gpuq.graph.infer import infer
from gpuq.graph.model import Model
from gpuq.graph.parts import check_whole
from gpuq.graph.validate import check_sizes

FORMAT_VERSION = 1


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model that `gpuq.load` or `gpuq.quantize_model` made. The file appears whole or not at all."""
    check_whole(model)
    check_name(Path(path))
    check_sizes(model.graph, infer(model.graph))  # a file that is written can be read
    structure, tensors = codec.encode(model.graph)
    tensors = {key: t.detach().to("cpu", copy=True).contiguous() for key, t in tensors.items()}
    saved = {"graph": structure, "float_io": model.float_io, "metadata": model.metadata}
    text = json.dumps(saved, separators=(",", ":"))
    metadata = {"gpuq_format": str(FORMAT_VERSION), "model": text, "checksum": checksum(text, tensors)}
    contents = safetensors.torch.save(tensors, metadata)
    limits.check_file(len(contents))
    with replacing(Path(path)) as draft:
        draft.write_bytes(contents)


def check_name(path: Path) -> None:
    """Other tools go by the suffix, and would take the file for a broken one of their own."""
    if path.suffix.lower() in (".onnx", ".tflite"):
        raise ValueError(
            f"cannot save to {str(path)!r}: gpuq writes its own format, and not {path.suffix}. "
            "Name the file .gpuq or .safetensors, or write an ONNX file with gpuq.export_onnx"
        )


def read(path: Path, float_io: bool | None) -> Model:
    """`float_io=None` keeps the saved model's."""
    try:
        opened = safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error
    with opened as file:
        metadata = file.metadata() or {}
        if "gpuq_format" not in metadata:
            raise ValueError("it is a safetensors file, but gpuq.save did not write it: it holds no graph")
        if metadata["gpuq_format"] != str(FORMAT_VERSION):
            raise ValueError(
                f"it has format version {metadata['gpuq_format'][:20]!r}, and this gpuq reads version "
                f"{FORMAT_VERSION}. A later version needs a later gpuq"
            )
        # Copies, since the file may be replaced or cut short while the model lives.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    if metadata.get("checksum") != checksum(metadata.get("model", ""), tensors):
        raise ValueError("it is damaged: its contents do not match their checksum")
    saved = json.loads(metadata["model"])
    graph = codec.decode(saved["graph"], tensors)
    model = Model(graph, bool(saved["float_io"]) if float_io is None else float_io, limited=True)
    model.metadata = dict(saved["metadata"])
    return model


def checksum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
