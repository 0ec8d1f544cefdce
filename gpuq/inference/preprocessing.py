"""How a photo becomes a model's input, and where that is known from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from math import isclose, isfinite
from typing import Any

import torch

from gpuq.graph.ir import Graph, Input
from gpuq.graph.model import Model
from gpuq.quant import RANGES

FITS = ("center", "squash")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
MAX_SIDE = 16384
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# The real ranges that models give to pixels when they treat all channels alike.
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255))


@dataclass(frozen=True)
class Preprocessing:
    """The middle `crop` of the photo is resized to `size`, and becomes `(pixel / 255 - mean) / std`.

    With `fit="center"` the longer side is cut to keep proportions. With `"squash"` it is squeezed.
    """

    size: tuple[int, ...]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    crop: float = 1.0
    fit: str = "center"
    interpolation: str = "bilinear"
    bgr: bool = False
    channels: int = 3
    channels_last: bool = False

    def __post_init__(self) -> None:
        if len(self.size) != 2 or not all(isinstance(n, int) and 1 <= n <= MAX_SIDE for n in self.size):
            raise ValueError(f"size must be a height and a width from 1 to {MAX_SIDE}, got {self.size}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(isfinite, values)):
                raise ValueError(f"{name} must be one finite number, or {self.channels}, got {values}")
        if min(self.std) <= 0:
            raise ValueError(f"std must be positive, got {self.std}")
        if not 0.01 <= self.crop <= 1:
            raise ValueError(f"crop must be from 0.01 to 1, got {self.crop}")
        for name, choices in (("fit", FITS), ("interpolation", INTERPOLATIONS), ("channels", (1, 3))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """The model's input for uint8 pixels of shape (N, height, width, channels), on their device."""
        # Tensors as divisors: CUDA multiplies by the reciprocal of a number, which changes the last bit.
        white, mean, std = (torch.tensor(v, device=pixels.device) for v in ((255.0,), self.mean, self.std))
        # A whole row of each, since the CPU is several times slower with a last axis of 3.
        mean, std = (v.expand(pixels.shape[2:]).contiguous() for v in (mean, std))
        x = (pixels.flip(-1) if self.bgr else pixels).float().div_(white).sub_(mean).div_(std)
        return x if self.channels_last else x.permute(0, 3, 1, 2)

    @property
    def channel_axis(self) -> int:
        return 3 if self.channels_last else 1

    def add_nodes(self, graph: Graph, pixels: str, dtype: torch.dtype) -> str:
        """`normalize` in a graph, for pixels whose axes are in the model's order, and an input of `dtype`."""

        def aten(target: str, *inputs: str, args: tuple[Any, ...] = ()) -> str:
            return graph.add("aten", *inputs, name="normalize", target=target, args=args)

        x = aten("flip.default", pixels, args=((self.channel_axis,),)) if self.bgr else pixels
        for function, values in (("div", (255.0,)), ("sub", self.mean), ("div", self.std)):
            term = torch.tensor(values, dtype=torch.float32).view(-1, *[1] * (3 - self.channel_axis))
            x = aten(f"{function}.Tensor", x, graph.constant(term))
        if dtype.is_floating_point:
            return x
        x = aten(
            "clamp.default", aten("round.default", x), args=(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        return aten("to.dtype", x, args=(dtype,))

    def remember_in(self, model: Model) -> None:
        """Keep this with the model, and in the file that `gpuq.save` writes."""
        model.metadata["preprocessing"] = asdict(self)

    def __str__(self) -> str:
        mean, std = (" ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return (
            f"--size {self.size[0]} {self.size[1]} --mean {mean} --std {std} --crop {self.crop:g} "
            f"--fit {self.fit} --interpolation {self.interpolation}{' --bgr' * self.bgr}"
        )


def for_input(declared: Input, metadata: Mapping[str, Any], **given: Any) -> tuple[Preprocessing, bool]:
    """The preprocessing, and whether its mean and std are a guess. `given` fields outrank the model's own."""
    known, guess = _remembered(metadata) or _from_input(declared), dict[str, Any]()
    if ("mean" in given) != ("std" in given) and "mean" not in known:
        raise ValueError("the model does not say how pixels are scaled, so give both --mean and --std")
    if "mean" not in {**known, **given}:
        guess = _IMAGENET if known["channels"] == 3 else {"mean": (0.0,), "std": (1.0,)}
    result = replace(Preprocessing(**known), **guess, **given)

    axes = (1, 2) if result.channels_last else (2, 3)
    if any(axis not in declared.free and declared.shape[axis] != n for axis, n in zip(axes, result.size)):
        fixed = tuple(declared.shape[axis] for axis in axes)
        raise ValueError(f"the model takes images of size {fixed}, got size {result.size}")
    return result, bool(guess)


def _remembered(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if "preprocessing" not in metadata:
        return {}
    try:
        stored = metadata["preprocessing"].items()
        fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored}
        return asdict(Preprocessing(**fields))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"the model's metadata holds a preprocessing that is not valid: {error}") from error


def _from_input(declared: Input) -> dict[str, Any]:
    shape = declared.shape
    if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
        raise ValueError(f"the model takes shape {shape}, which is not a batch of images: give an .npy file")
    last = shape[1] not in (1, 3)
    size, channels = (shape[1:3], shape[3]) if last else (shape[2:], shape[1])
    return {"size": size, "channels": channels, "channels_last": last, **_pixel_scale(declared)}


def _pixel_scale(declared: Input) -> dict[str, Any]:
    """The mean and std by which pixels become an 8-bit input's own integers, if it is made for that."""
    q = declared.qparams
    if q is None:
        return {"mean": (0.0,), "std": (1 / 255,)} if declared.dtype == torch.uint8 else {}
    if q.channels != 1 or q.dtype.itemsize != 1:
        return {}
    scale, steps_below_zero = float(q.scale), int(q.zero_point) - RANGES[q.dtype][0]
    ends = (-steps_below_zero * scale, (255 - steps_below_zero) * scale)
    if not any(all(isclose(a, b, abs_tol=2 * scale) for a, b in zip(ends, usual)) for usual in _PIXEL_RANGES):
        return {}
    return {"mean": (steps_below_zero / 255,), "std": (1 / (255 * scale),)}
