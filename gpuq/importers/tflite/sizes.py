"""The integer arithmetic that a file does on shapes. It is worked out at load, on arrays of objects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuq.graph import limits
from gpuq.graph.ir import Ref
from gpuq.importers.tflite.file import Operator

# A longer integer tensor is data, not a shape.
MAX_LENGTH = 64


def _arithmetic(function: str, reflected: bool = False) -> Callable[..., "Size"]:
    def method(self: "Size", other: Any) -> "Size":
        return Size.of(
            self.add, "scalar", function=function, args=(other, self) if reflected else (self, other)
        )

    return method


@dataclass(frozen=True)
class Size:
    """A number that follows the size of the input image. Arithmetic on it appends nodes through `add`."""

    ref: Ref
    example: int
    add: Callable[..., Any]

    @classmethod
    def of(cls, add: Callable[..., Any], *node: Any, **options: Any) -> "Size":
        value = add(*node, **options)
        return cls(Ref(value.name), _checked(value.meta), add)

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", reflected=True)

    def __neg__(self) -> "Size":
        return 0 - self


def example(size: int | Size) -> int:
    return size.example if isinstance(size, Size) else size


def strided_index(op: Operator, begin: Any, end: Any, strides: Any) -> list[Any]:
    """STRIDED_SLICE's operands as a NumPy index."""
    if not len(begin) == len(end) == len(strides) <= limits.MAX_RANK or 0 in strides:
        raise ValueError(f"begin {begin}, end {end} and strides {strides} do not make a slice")
    masks = [op.option(f"{name}Mask") for name in ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")]
    index: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides)):
        ellipsis, new, shrunk, from_start, to_end = (mask >> position & 1 for mask in masks)
        if ellipsis or new:
            index.append(... if ellipsis else None)
        elif shrunk:
            index.append(0 if from_start else int(start))
        else:
            stop = start + stop if op.option("Offset") else stop
            index.append(slice(None if from_start else start, None if to_end else stop, step))
    return index


def _reduce_prod(op: Operator, x: Any, axes: Any) -> Any:
    return np.prod(x, tuple(axes.flat), keepdims=bool(op.option("KeepDims")))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ADD": lambda op, a, b: a + b,
    "SUB": lambda op, a, b: a - b,
    "MUL": lambda op, a, b: a * b,
    "FLOOR_DIV": lambda op, a, b: a // b,
    "FLOOR_MOD": lambda op, a, b: a % b,
    "CAST": lambda op, x: x,
    "CONCATENATION": lambda op, *parts: np.concatenate(parts, op.option("Axis")),
    "PACK": lambda op, *parts: np.stack(parts, op.option("Axis")),
    "UNPACK": lambda op, x: list(np.moveaxis(x, op.option("Axis"), 0)),
    "EXPAND_DIMS": lambda op, x, axis: np.expand_dims(x, axis.item()),
    "RESHAPE": lambda op, x, shape: x.reshape(shape.tolist()),
    "GATHER": lambda op, x, index: np.take(x, index.astype(np.int64), op.option("Axis")),
    "SLICE": lambda op, x, begin, size: x[*(slice(i, None if n < 0 else i + n) for i, n in zip(begin, size))],
    "STRIDED_SLICE": lambda op, x, *bounds: x[*strided_index(op, *bounds)],
    "REDUCE_PROD": _reduce_prod,
}


def compute(op: Operator, inputs: list[np.ndarray]) -> list[np.ndarray]:
    try:
        results = FUNCTIONS[op.kind](op, *(x.astype(object) for x in inputs))
    except (TypeError, IndexError) as error:
        raise ValueError(f"it cannot take operands of shapes {[x.shape for x in inputs[:8]]}") from error
    arrays = [np.asarray(x, object) for x in (results if isinstance(results, list) else [results])]
    for array in arrays:
        if array.size > MAX_LENGTH:
            raise ValueError(f"it makes a shape of {array.size} numbers, and the limit is {MAX_LENGTH}")
        for size in array.flat:
            _checked(example(size))
    return arrays


def _checked(size: int) -> int:
    if abs(size) >= 2**63:
        raise ValueError("its arithmetic on sizes overflows")
    return size
