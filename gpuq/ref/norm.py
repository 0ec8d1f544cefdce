"""Group and layer norm. Every sum is one of integers, so the order of its terms changes no bit."""

from math import prod

import numpy as np

from gpuq.ref.arithmetic import fma
from gpuq.ref.epilogue import Finish, round_and_limit
from gpuq.ref.values import Array, Params, Quantized


def fraction_bits(count: int) -> int:
    """What an int64 has left after the sum of `count` squares of 8-bit values."""
    return 46 - (count - 1).bit_length()


def multiplier_bits(count: int) -> int:
    """For the ratios of scales in a layer norm. Their products with 8-bit values must also fit int32."""
    return min(fraction_bits(count) // 2, 22)


def _moments(first: Array, second: Array, count: float, unit: Array, eps: float) -> tuple[Array, Array]:
    """The float64 mean and the float32 inverse of the deviation, of integers that count `unit`s."""
    share = 1 / np.float64(count)
    mean = first.astype(np.float64) * share
    variance = np.maximum(second.astype(np.float64) * share - mean * mean, 0) + eps / (unit * unit)
    return mean, 1 / np.sqrt(variance.astype(np.float32))


def _in_steps(term: Array | None, default: int, shape: tuple[int, ...], y: Params) -> Array:
    return (np.float32(default) if term is None else term.astype(np.float32).reshape(shape)) / y.scale


def group_norm(
    x: Quantized,
    weight: Array | None,
    bias: Array | None,
    residual: Quantized | None,
    y: Params,
    groups: int,
    eps: float,
    finish: Finish,
) -> Array:
    """Each channel's exact sums are brought to its group's largest scale in fixed point, and then added."""
    images, channels, *size = x.data.shape
    pixels, per_channel = prod(size), (channels, *[1] * len(size))
    centered = x.centered(np.int32).reshape(images, groups, -1, pixels)
    first, second = (term.sum(3, dtype=np.int64) for term in (centered, centered * centered))

    scale = np.broadcast_to(x.scale.reshape(-1), (channels,)).astype(np.float64).reshape(groups, -1)
    unit = scale.max(1, keepdims=True)
    count = pixels * channels // groups
    ratio, one = scale / unit, 2.0 ** fraction_bits(count)
    first, second = (
        (term * (factor * one)).astype(np.int64).sum(2, keepdims=True)
        for term, factor in ((first, ratio), (second, ratio * ratio))
    )
    mean, inverse = _moments(first, second, count * one, unit, eps)

    center = ((mean / ratio).reshape(images, *per_channel) + x.zero_point).astype(np.float32)
    gain = (inverse * ratio.astype(np.float32)).reshape(images, *per_channel)
    gain, shift = gain * _in_steps(weight, 1, per_channel, y), _in_steps(bias, 0, per_channel, y)
    added = residual and residual.centered(np.float32) * (residual.scale / y.scale)
    return round_and_limit(fma(x.data.astype(np.float32) - center, gain, shift), y, finish, added)


def layer_norm(
    x: Quantized,
    weight: Array | None,
    bias: Array | None,
    y: Params,
    axes: tuple[int, ...],
    eps: float,
    finish: Finish,
) -> Array:
    """Scales that vary along the `axes` become whole multiples of one small unit."""
    count = prod(x.data.shape[axis] for axis in axes)
    one = 2.0 ** multiplier_bits(count) if x.scale.size > 1 else 1.0
    multiplier = np.rint(x.scale / x.scale.max() * np.float32(one))
    whole, unit = x.centered() * multiplier.astype(np.int64), x.scale.max().astype(np.float64) / one
    first, second = (term.sum(axes, keepdims=True) for term in (whole, whole * whole))
    mean, inverse = _moments(first, second, count, unit, eps)

    shape = tuple(n if axis in axes else 1 for axis, n in enumerate(x.data.shape))
    standard = fma(x.centered(np.float32), multiplier, -mean.astype(np.float32)) * inverse
    steps = fma(standard, _in_steps(weight, 1, shape, y), _in_steps(bias, 0, shape, y))
    return round_and_limit(steps, y, finish)
