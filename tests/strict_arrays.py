"""A stand-in for CuPy, on the CPU. As CuPy 14's arrays do, its arrays answer NumPy's functions only by
dispatch, never turn into NumPy arrays, never mix with them, and stay arrays when they have no dimensions.
"""

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch.utils._pytree import tree_map

# What CuPy 14 has, with the arguments that the reference passes. Check its source before adding to these.
FUNCTIONS = {np.any, np.arange, np.clip, np.concatenate, np.empty_like, np.expand_dims}
FUNCTIONS |= {np.full_like, np.moveaxis, np.nan_to_num, np.ones_like, np.repeat, np.stack, np.take, np.tile}
FUNCTIONS |= {np.broadcast_to, np.where, np.zeros_like}
UFUNCS = {np.absolute, np.add, np.bitwise_and, np.ceil, np.copysign, np.divide, np.equal, np.exp, np.floor}
UFUNCS |= {np.floor_divide, np.fmax, np.fmin, np.frexp, np.greater, np.isfinite, np.ldexp, np.left_shift}
UFUNCS |= {np.less, np.less_equal, np.matmul, np.maximum, np.minimum, np.multiply, np.negative, np.remainder}
UFUNCS |= {np.right_shift, np.rint, np.sign, np.subtract, np.trunc}
UFUNCS |= {np.bitwise_or, np.greater_equal, np.invert, np.not_equal, np.sqrt}
METHODS = [
    "astype",
    "copy",
    "max",
    "min",
    "reshape",
    "sum",
    "transpose",
    "view",
    "__getitem__",
    "__setitem__",
]
PROPERTIES = ["T", "dtype", "itemsize", "ndim", "shape", "size", "strides"]


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, host):
        self._host = np.asarray(host)

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array")

    def __array_function__(self, function, types, args, kwargs):
        return _apply(function, *args, **kwargs) if function in FUNCTIONS else NotImplemented

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        known = method == "__call__" and ufunc in UFUNCS
        return _apply(ufunc, *args, **kwargs) if known else NotImplemented

    def __getattr__(self, name):
        if name not in PROPERTIES:
            raise AttributeError(name)
        return _wrapped(getattr(self._host, name))

    def __dlpack__(self, **kwargs):
        return self._host.__dlpack__(**kwargs)

    def __dlpack_device__(self):
        return self._host.__dlpack_device__()

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return map(ndarray, self._host)

    def __int__(self):
        return int(self._host)

    def __bool__(self):
        return bool(self._host)


def _unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with device arrays")
    return value._host if isinstance(value, ndarray) else value


def _wrapped(value):
    return ndarray(value) if isinstance(value, (np.ndarray, np.generic)) else value


def _apply(function, *args, **kwargs):
    args, kwargs = tree_map(_unwrapped, (args, kwargs))
    return tree_map(_wrapped, function(*args, **kwargs))


for _name in METHODS:
    setattr(ndarray, _name, lambda *args, _name=_name, **kw: _apply(getattr(np.ndarray, _name), *args, **kw))


def asarray(value, dtype=None):
    return ndarray(np.asarray(value._host if isinstance(value, ndarray) else value, dtype))


def from_dlpack(value):
    return ndarray(np.from_dlpack(value))
