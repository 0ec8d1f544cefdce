"""Opens the float models that the commands take: a timm name, an ONNX file or an exported program."""

import zipfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

import gpuq
from gpuq.core.torch_internals import pytree
from gpuq.graph.ir import Input
from gpuq.importers.files import files_read
from gpuq.inference import predict, pretrained
from gpuq.inference.sources import Source

_WEIGHTS_ONLY = (".pt", ".pth", ".bin", ".ckpt")


class FloatModel(NamedTuple):
    """`metadata` holds what is known of its preprocessing and its classes, as a saved model's does."""

    module: torch.nn.Module
    inputs: list[Input]
    metadata: dict[str, Any]
    files: Iterable[Path]

    @torch.no_grad()
    def class_count(self, source: Source, device: torch.device) -> int | None:
        declared = self.inputs[0]
        x = torch.zeros(declared.shape[0], *source.row_shape, dtype=declared.dtype, device=device)
        return predict.count_among(pytree.tree_leaves(self.module(x)), len(x))


def load(name: str, device: torch.device) -> FloatModel:
    path = Path(name)
    suffix = path.suffix.lower()
    if suffix == ".pt2":
        return _exported(path, device)
    if suffix in _WEIGHTS_ONLY and path.is_file():
        raise ValueError(
            f"{name!r} is a checkpoint, and not a whole program: write a .pt2 file with torch.export.save, "
            "or use gpuq from Python"
        )
    if path.is_file() or suffix in (".onnx", ".tflite", ".gpuq"):
        model = gpuq.load(path, float_io=True)
        return FloatModel(model.to(device), model.graph.inputs, model.metadata, files_read(path))
    module, preprocessing = pretrained.load(name)
    metadata: dict[str, Any] = {"preprocessing": asdict(preprocessing)}
    if names := pretrained.class_names(module, name):
        metadata["classes"] = names
    declared = Input("x", (1, preprocessing.channels, *preprocessing.size), free=(0, 2, 3))
    return FloatModel(module.to(device), [declared], metadata, pretrained.files_read(module))


def _exported(path: Path, device: torch.device) -> FloatModel:
    from torch.export.passes import move_to_device_pass

    from gpuq.importers.pytorch import internals
    from gpuq.importers.pytorch.translate import check_exported_for_eval

    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"cannot load {str(path)!r}: it is not a whole file from torch.export.save")
        file.seek(0)
        try:
            program = move_to_device_pass(torch.export.load(file), device)
        except Exception as error:  # its readers raise all kinds
            raise ValueError(f"cannot load {str(path)!r} as an exported program: {error}") from error
    given = program.graph_signature.user_inputs
    inputs = []
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in given and isinstance(x := node.meta["val"], torch.Tensor):
            free = tuple(axis for axis, n in enumerate(x.shape) if not isinstance(n, int))
            if 0 in free:
                allowed = program.range_constraints.get(internals.expression(x.shape[0]))
                # A batch with tight bounds runs at the example's size. PyTorch lets 1 pass a bound of 2.
                if allowed is None or allowed.lower > 2 or allowed.upper < predict.GPU_BATCH:
                    free = free[1:]
            inputs.append(Input(node.name, tuple(map(internals.example, x.shape)), x.dtype, free=free))
    check_exported_for_eval(module := program.module())
    return FloatModel(module, inputs, {}, [path])
