"""Pixel shuffle and unshuffle, one place of the block at a time."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from gpuq.ref.values import Array


def _places(channels: int, factor: int, mode: str) -> Iterator[tuple[slice, slice, slice]]:
    """For each place in a block: its channels in the small image, and its rows and columns in the large."""
    for place, (row, column) in enumerate(product(range(factor), repeat=2)):
        run = slice(place * channels, (place + 1) * channels)
        stacked = slice(place, None, factor**2) if mode == "CRD" else run
        yield stacked, slice(row, None, factor), slice(column, None, factor)


def shuffle(small: Array, shape: tuple[int, ...], factor: int, mode: str) -> Array:
    large = np.empty_like(small, shape=shape)
    for stacked, rows, columns in _places(shape[1], factor, mode):
        large[:, :, rows, columns] = small[:, stacked]
    return large


def unshuffle(large: Array, shape: tuple[int, ...], factor: int, mode: str) -> Array:
    small = np.empty_like(large, shape=shape)
    for stacked, rows, columns in _places(large.shape[1], factor, mode):
        small[:, stacked] = large[:, :, rows, columns]
    return small
