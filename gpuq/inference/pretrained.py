"""Trained float models from timm, with the preprocessing that they were evaluated with."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from gpuq.extras import require
from gpuq.inference import classes
from gpuq.inference.preprocessing import Preprocessing

_OTHERS = "Give any other model as a .pt2 file from torch.export.save, or as an ONNX file"


def load(name: str) -> tuple[torch.nn.Module, Preprocessing]:
    """`name` is as timm takes it: `resnet18.a1_in1k`, `hf-hub:OWNER/NAME` or `local-dir:FOLDER`."""
    timm = require("timm", "timm", "Loading a model by its timm name")
    if ":" not in name:
        name = name.removeprefix("timm/")
        if not timm.is_model(name):
            raise ValueError(f"{name!r} is neither a file nor the name of a timm model. {_OTHERS}")
    try:
        model = timm.create_model(name, pretrained=True).eval()
    except Exception as error:  # the hub's client raises its own kinds
        if isinstance(error, KeyError) and error.args == ("architecture",):
            cause = f"{name!r} is not a timm model: its config.json is for another library"
            raise ValueError(f"{cause}. {_OTHERS}") from error
        raise ValueError(f"cannot load the timm model {name!r}: {error}") from error
    config = timm.data.resolve_model_data_config(model)
    channels, *size = config["input_size"]
    return model, Preprocessing(
        tuple(size),
        tuple(config["mean"]),
        tuple(config["std"]),
        config["crop_pct"],
        config["crop_mode"],
        config["interpolation"],
        channels=channels,
    )


def class_names(model: Any, name: str) -> list[str] | None:
    """As the model's configuration lists them, or ImageNet's for timm's own weights."""
    import timm.data

    config = model.pretrained_cfg
    if listed := config.get("label_names"):
        ordered = [listed[key] for key in sorted(listed, key=int)] if isinstance(listed, dict) else listed
        return list(map(str, ordered)) if len(ordered) == model.num_classes else None
    # timm goes by the number of classes, which proves nothing of someone else's weights.
    is_timms = ":" not in name or name.partition(":")[2].startswith("timm/")
    subset = timm.data.infer_imagenet_subset(model) if is_timms else None
    return classes.imagenet(subset) if subset else None


def files_read(model: Any) -> Iterator[Path]:
    """The files that timm may have taken a model from: in its local folder, or in the download caches."""
    from huggingface_hub.constants import HF_HUB_CACHE

    config = model.pretrained_cfg
    if local := config.get("file"):
        # timm picks among a folder's files by their names, and never picks a .gpuq file.
        yield from (path for path in (Path(local), *Path(local).glob("*")) if path.suffix != ".gpuq")
    if repository := config.get("hf_hub_id"):
        folder = "--".join(["models", *repository.partition("@")[0].split("/")])
        yield from Path(HF_HUB_CACHE, folder).rglob("*")
    yield from Path(torch.hub.get_dir(), "checkpoints").glob("*")
