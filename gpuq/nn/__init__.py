"""A module for each op."""

from gpuq.nn import layers
from gpuq.nn.layers import Affine, GroupNorm, InstanceNorm, LayerNorm
from gpuq.nn.module import Module
from gpuq.nn.weighted import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Linear
from gpuq.ops.shared.declaration import LAYERS

__all__ = ["Affine", "Conv1d", "Conv2d", "Conv3d", "Linear", "Module"]
__all__ += ["ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]
__all__ += ["GroupNorm", "InstanceNorm", "LayerNorm"]
__all__ += [name for name in LAYERS if name not in __all__]


def __getattr__(name: str) -> type[layers.FunctionModule]:
    return layers.__getattr__(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *LAYERS})
