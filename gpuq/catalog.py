"""What MODEL means on the command line: a model file, or the name of a torchvision model."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType

import torch

import gpuq
from gpuq.extras import require
from gpuq.graph.model import Model
from gpuq.quant import RANGES

# These default to extra heads that only training uses, and to a slow initialization.
_FOR_INFERENCE = {
    name: {"aux_logits": False, "init_weights": False} for name in ("googlenet", "inception_v3")
}


def open_model(source: str | Path) -> Model:
    """The model in a file, or the named one with random weights, quantized. Either is on the CPU."""
    if is_file(source):
        return gpuq.load(source)
    return quantized(float_model(str(source)), image_size(str(source)))


def is_file(source: str | Path) -> bool:
    """Whether MODEL means a file, which may be missing."""
    return Path(source).is_file() or not str(source).isidentifier()


def check_exists(source: str) -> None:
    """Without the time that opening the model takes."""
    if not is_file(source):
        _torchvision_with(source)
    elif not Path(source).is_file():
        raise FileNotFoundError(f"there is no model file {source!r}")


def float_model(name: str) -> torch.nn.Module:
    """A torchvision classifier or segmenter with seeded random weights. Nothing is downloaded."""
    models = _torchvision_with(name)
    is_segmenter = name in models.list_models(models.segmentation)
    options = {"weights_backbone": None} if is_segmenter else _FOR_INFERENCE.get(name, {})
    return with_random_weights(lambda: models.get_model(name, weights=None, **options), image_size(name))


def _torchvision_with(name: str) -> ModuleType:
    models = require("torchvision.models", "bench", "A model given by its name")
    known = models.list_models(models) + models.list_models(models.segmentation)
    if name not in known:
        hint = "".join(f". Did you mean {match}?" for match in get_close_matches(name, known, 1))
        raise ValueError(f"MODEL must be a file or a torchvision model's name, got {name!r}{hint}")
    return models


def image_size(name: str) -> int:
    return 299 if name == "inception_v3" else 224


@torch.no_grad()
def with_random_weights(make: Callable[[], torch.nn.Module], size: int) -> torch.nn.Module:
    """The batch norms are set from one random batch, without which the activations fade to nothing."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = make().eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.train()
    model(random_tensor((2, 3, size, size), torch.float32))
    return model.eval()


def quantized(model: torch.nn.Module, size: int) -> Model:
    """Without the accuracy check, which random weights would fail."""
    return gpuq.quantize_model(
        model, [random_tensor((2, 3, size, size), torch.float32)], check=False, progress=False
    )


def input_forms(
    model: Model, batch: int, sizes: Sequence[Sequence[int]] = ()
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of each input at this batch size. Floats are float16, as in deployment.

    `sizes` replaces the inputs' other axes.
    """
    if batch < 1:
        raise ValueError(f"batch must be at least 1, got {batch}")
    if sizes and len(sizes) != len(model.inputs):
        raise ValueError(f"give one shape for each of the inputs {[value.name for value in model.inputs]}")
    forms = []
    for value, size in zip(model.inputs, sizes or [value.shape[1:] for value in model.inputs]):
        if value.shape and 0 not in value.free and value.shape[0] != batch:
            raise ValueError(f"batch must be {value.shape[0]}, which input {value.name!r} fixes, got {batch}")
        shape = (batch, *size) if value.shape else ()
        forms.append((shape, torch.float16 if value.dtype.is_floating_point else value.dtype))
    return forms


def example_inputs(model: Model, batch: int, seed: int = 0) -> tuple[torch.Tensor, ...]:
    """Random inputs, on the model's device."""
    return tuple(random_tensor(*form, model.device, seed) for form in input_forms(model, batch))


def random_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu", seed: int = 0
) -> torch.Tensor:
    """Normal floats, or integers over the whole range of an 8-bit type. Wider ones may index: 0 or 1."""
    generator = torch.Generator(device).manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)
    low, high = RANGES[dtype] if dtype in (torch.int8, torch.uint8) else (0, 1)
    return torch.randint(low, high + 1, shape, generator=generator, dtype=dtype, device=device)
