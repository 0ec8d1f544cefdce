"""The reference's quantized values. Parameters are arrays that broadcast against the data."""

from typing import Any, NamedTuple

import numpy as np

# NumPy's arrays or CuPy's: the reference calls only functions that dispatch to either.
Array = Any


class Params(NamedTuple):
    """How a result is stored."""

    scale: Array
    zero_point: Array
    dtype: np.dtype


class Quantized(NamedTuple):
    """Integers that stand for `(data - zero_point) * scale`."""

    data: Array
    scale: Array
    zero_point: Array

    @property
    def params(self) -> Params:
        return Params(self.scale, self.zero_point, self.data.dtype)

    def centered(self, dtype: type = np.int64) -> Array:
        """`data - zero_point`, exact until the cast."""
        wide = np.int16 if self.data.dtype.itemsize == 1 else np.int64
        return (self.data.astype(wide) - self.zero_point.astype(wide)).astype(dtype)

    def real(self) -> Array:
        return self.centered(np.float32) * self.scale
