"""Pixel shuffle and unshuffle, one place of the block at a time."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from gpuq.ref.values import Array


def _places(large: tuple[int, ...], factor: int, mode: str) -> Iterator[tuple[slice, Any]]:
    """For each place in a block: its channels in the small image, and its pixels in the large."""
    channels, rank = large[1], len(large) - 2
    for place, starts in enumerate(product(range(factor), repeat=rank)):
        run = slice(place * channels, (place + 1) * channels)
        stacked = slice(place, None, factor**rank) if mode == "CRD" else run
        yield stacked, (..., *(slice(start, None, factor) for start in starts))


def shuffle(small: Array, shape: tuple[int, ...], factor: int, mode: str) -> Array:
    large = np.empty_like(small, shape=shape)
    for stacked, pixels in _places(shape, factor, mode):
        large[pixels] = small[:, stacked]
    return large


def unshuffle(large: Array, shape: tuple[int, ...], factor: int, mode: str) -> Array:
    small = np.empty_like(large, shape=shape)
    for stacked, pixels in _places(large.shape, factor, mode):
        small[:, stacked] = large[pixels]
    return small
