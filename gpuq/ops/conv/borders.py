"""The table that corrects the sums at an image's borders, for the kernels that load by TMA."""

from math import prod

from gpuq.core.operand import VECTOR
from gpuq.kernels.borders import Borders
from gpuq.ops.conv import weights
from gpuq.ops.conv.kernel import Rules, Tensors
from gpuq.ops.conv.layer import Layer
from gpuq.runtime.launches import cdiv
from gpuq.runtime.plan import Builder

_MOST_CASES = 256


def tma_rules(layer: Layer) -> Rules:
    is_transposed = layer.slide.spread or layer.arrangement.transposed_groups or layer.phase
    yield "TMA runs no transposed layer", not is_transposed
    yield "TMA needs int8 rows of 16 bytes", layer.alignment == VECTOR and not layer.unsigned
    yield "TMA runs no gate, affine or shortcut", not (layer.gated or layer.affine or layer.shortcut)
    yield "TMA's coordinates have 32 bits", not layer.huge
    yield "the padding is too wide for TMA", prod(map(prod, cuts(layer))) <= _MOST_CASES


def cuts(layer: Layer) -> tuple[tuple[int, int], ...]:
    """For each axis, how many counts of taps (0 included) can fall before the image, and after it."""
    return tuple(
        (min(cdiv(max(before, 0), dilation), kernel) + 1, min(cdiv(max(after, 0), dilation), kernel) + 1)
        for kernel, _, dilation, (before, after) in zip(*layer.window)
    )


def border_share(layer: Layer) -> float:
    """Of the outputs, about how many load a correction."""
    axes = zip(layer.out_size, layer.window.stride, layer.window.padding)
    inner = prod(max(1 - sum(padding) / (stride * n), 0) for n, stride, padding in axes)
    return (1 - inner) * (layer.padding == "row")


def borders(layer: Layer, tensors: Tensors, builder: Builder) -> Borders | None:
    if layer.padding != "row":
        return None
    packed, key = builder.packed(tensors.weight), ("border sums", layer.arrangement, cuts(layer))
    sums = builder.derive(tensors.weight, key, lambda: weights.border_sums(packed, layer, cuts(layer)))
    return Borders(sums, tensors.x.params.zero_point, layer.in_size)
