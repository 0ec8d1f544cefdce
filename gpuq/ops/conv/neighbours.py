"""Which of the ops beside a convolution its launch could take over. The cost model then decides."""

from math import gcd
from typing import Any

import torch

from gpuq.core.checks import BYTES
from gpuq.core.operand import Operand
from gpuq.ops.affine import Affine
from gpuq.ops.binary import Add, Mul
from gpuq.ops.channel_lookup import ChannelLookup
from gpuq.ops.conv.spec import Conv
from gpuq.ops.conv.staging import image_first
from gpuq.ops.convert import Quantize
from gpuq.ops.lookup import Lookup
from gpuq.ops.pool.spec import MaxPool, Pool
from gpuq.ops.shared.pixels import pitch


def can_precede(spec: Any, conv: Conv) -> bool:
    (layer,) = conv.layers
    if layer.staging == "space_to_depth":
        return isinstance(spec, ChannelLookup) or (
            isinstance(spec, Quantize) and _is_staged_alike(spec, conv)
        )
    if not layer.pointwise or conv.groups > 1 or layer.staging != "none":
        return False
    if isinstance(spec, Affine):
        return _is_batch_norm(spec) and _lies_alike(spec.x, conv)
    return isinstance(spec, Mul) and _is_gate(spec, conv)


def _is_batch_norm(spec: Affine) -> bool:
    """With a ReLU or no activation, as before the layers of DenseNet and of pre-activation ResNets."""
    has_terms = all(term is not None and term.strides == (1,) for term in (spec.weight, spec.bias))
    known = all(p.constants and p.axis in (None, 1) and p.dtype in BYTES for p in (spec.x.params, spec.y))
    return (
        has_terms
        and known
        and spec.finish.activation in (None, "relu")
        and isinstance(spec.y.zero_point, int)
    )


def _is_staged_alike(spec: Quantize, conv: Conv) -> bool:
    rounds_alike = (spec.numerics, spec.rounding) == ("onnx", "half_even") and spec.y.axis in (None, 1)
    if not (rounds_alike and spec.y.constants and conv.x.params.constants):
        return False
    return bool((spec.y.values()[1] == conv.x.params.values()[1]).all())


def _is_gate(spec: Mul, conv: Conv) -> bool:
    x, factors = image_first((spec.a, spec.b))
    per_image = factors.shape == (*x.shape[:2], *[1] * (len(x.shape) - 2)) != x.shape
    plain = spec.numerics == "onnx" and not (spec.as_uint8 or spec.finish.activation or spec.finish.clamp)
    params = (x.params, factors.params, spec.y)
    simple = all(p.constants and p.axis in (None, 1) and p.dtype == torch.int8 for p in params)
    return per_image and plain and simple and isinstance(spec.y.zero_point, int) and _lies_alike(x, conv)


def _lies_alike(x: Operand, conv: Conv) -> bool:
    """Whether the layer can load `x` as it would its own input. It may be a slice of a concatenation."""
    step = pitch(x)
    return step is not None and gcd(x.alignment, step) % conv.layers[0].alignment == 0


def can_follow(spec: Any) -> bool:
    if not isinstance(spec, Add):
        return isinstance(spec, Lookup)
    terms: tuple[Operand, ...] = (spec.a, spec.b)
    whole = all(term.shape == spec.shape and term.dtype == spec.dtype for term in terms)
    return whole and all(p.constants and p.axis is None for p in (spec.y, *(term.params for term in terms)))


def can_pool(spec: Any, conv: Any, is_alone: bool) -> bool:
    """`is_alone` says that the pool reads the conv's own result, and that nothing else does."""
    (layer,) = conv.layers
    if not isinstance(spec, MaxPool):
        return isinstance(spec, Pool) and spec.averages_images and layer.depthwise
    keeps_order = not conv.finish.curved and conv.residual is None
    return is_alone and keeps_order and layer.staging == "space_to_depth" and _halves(spec)


def _halves(pool: MaxPool) -> bool:
    """With windows of 2x2 or 3x3, each of which meets the image."""
    kernel, stride, dilation, padding = pool.window
    sides = zip(padding, pool.x.shape[2:], pool.shape[2:])
    inside = all(
        before <= 1 and 2 * (outputs - 1) - before < inputs for (before, _), inputs, outputs in sides
    )
    return kernel in ((2, 2), (3, 3)) and stride == (2, 2) and dilation == (1, 1) and inside


def can_be_shortcut(spec: Any) -> bool:
    (layer,) = spec.layers
    plain = spec.residual is None and spec.y is not None and not layer.weight_zero_points
    sliding = layer.slide.taps == 1 and not any(map(any, layer.window.padding)) and not layer.slide.spread
    return plain and sliding and spec.groups == 1 and layer.staging == "none"
