"""The sliding window of convolution and pooling."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from gpuq.ref.values import Array


class Window(NamedTuple):
    """One entry per spatial axis. Padding is (before, after)."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


def taps(x: Array, window: Window, size: tuple[int, ...], fill: float = 0) -> Iterator[Array]:
    """What each tap of the window sees at the `size` output positions, in row-major order of taps.

    `x` and the results are (batch, *spatial, channels). Everything outside `x` holds `fill`.
    """
    inner = [slice(before, before + n) for (before, _), n in zip(window.padding, x.shape[1:-1])]
    extent = [
        max(part.stop, (n - 1) * stride + (k - 1) * dilation + 1)
        for part, n, k, stride, dilation in zip(inner, size, window.kernel, window.stride, window.dilation)
    ]
    padded = np.full_like(x, fill, shape=(x.shape[0], *extent, x.shape[-1]), order="C")
    padded[:, *inner] = x
    for tap in product(*map(range, window.kernel)):
        yield padded[:, *map(_positions, tap, size, window.stride, window.dilation)]


def _positions(tap: int, count: int, stride: int, dilation: int) -> slice:
    return slice(tap * dilation, tap * dilation + (count - 1) * stride + 1, stride)
