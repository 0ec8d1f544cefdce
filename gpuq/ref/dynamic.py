"""The parameters of dynamic quantization."""

import numpy as np

from gpuq.ref.values import Array


def dynamic_params(x: Array, lowest: int) -> Array:
    """Two int32: the bits of the scale, and the zero point. The range holds 0 and every finite value."""
    x = x.astype(np.float32, copy=False).reshape(-1)
    finite = np.concatenate([np.where(np.isfinite(x), x, 0), np.zeros_like(x, shape=1)])
    low, high = finite.min(keepdims=True), finite.max(keepdims=True)
    scale = np.minimum(high - low, np.finfo(np.float32).max) / 255
    scale = np.where(scale == 0, 1, scale)
    zero_point = np.rint(np.clip(-low / scale, 0, 255)).astype(np.int32) + lowest
    return np.concatenate([scale.view(np.int32), zero_point])
