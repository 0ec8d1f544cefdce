"""What ONNX adds to the builder: where each value's batch lies, and what ONNX Runtime would do with it.

Every shape is inferred at two batch sizes. The difference shows which axis holds the batch.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch

from gpuq.graph.infer import infer_node
from gpuq.graph.ir import Node
from gpuq.graph.operators import OPERATORS
from gpuq.importers.builder import Builder, is_bookkeeping
from gpuq.importers.sizes import example

# How many times larger the second batch is: a prime that is unlikely to be any other size.
_GROWTH = 61
# Through these and through pools and resizes, ONNX Runtime keeps a convolution's result channels-last.
_KEEPS_LAYOUT = ("add", "sub", "mul", "affine", "cat", "slice", "require", "pad", "mean", "aten")


class Batch(Enum):
    FREE = auto()  # the file itself works at any batch size
    REPEATED = auto()  # the file is written for one size, and gpuq applies it to each sample
    FIXED = auto()  # the file mixes the samples of its one batch size


class OnnxBuilder(Builder[str]):
    """`source_op` is the type of the ONNX node being translated."""

    def __init__(self, opset: int, batch: Batch) -> None:
        super().__init__()
        self.opset, self.batch, self.source_op = opset, batch, ""
        self.source_ops: dict[str, str] = {}
        self.larger_metas: dict[str, Any] = {}  # as `metas`, at the larger batch size
        self.fixed_shapes: set[str] = set()  # constants, shape tensors, and what is made of those alone
        self.channels_last: set[str] = set()
        self.mergeable: set[str] = set()  # the file's own quantizes and dequantizes that state a zero point
        self.kept_apart: set[str] = set()  # read by a node that does nothing, but that the runtime keeps
        # The runtime rounds a Gemm's float bias at this multiple of the accumulator's scale, unless it is 0.
        self.bias_scale_ratios: dict[str, float] = {}
        self.batch_size: Any = None
        self.free_image = False

    def model_input(self, name: str, shape: list[int], dtype: torch.dtype, free: list[int]) -> str:
        self.layer = name
        name = self.add_input(name, shape, dtype, free)
        self.free_image |= any(free)
        if 0 in free:
            self.larger_metas[name] = self.metas[name].new_empty((shape[0] * _GROWTH, *shape[1:]))
            self.batch_size = self.batch_size or self.runtime_size(name, 0)
        return name

    def is_layer(self, op: str, inputs: Sequence[str | None]) -> bool:
        return not _is_conversion(op) and not (len(inputs) == 1 and inputs[0] in self.constant_names)

    def new_value(self, name: str, inputs: Sequence[str | None] = ()) -> str:
        self.larger_metas[name] = self.metas[name]
        if name in self.nodes:
            self._track(self.nodes[name])
        elif name in self.constant_names:
            self.fixed_shapes.add(name)
        return name

    def _track(self, node: Node) -> None:
        name, op, reads = node.name, node.op, node.reads
        self.source_ops[name] = self.source_op
        if self.fixed_shapes.issuperset(reads):
            self.fixed_shapes.add(name)
        if name not in self.constant_names and self.batch is not Batch.FIXED:
            self.larger_metas[name] = infer_node(node, self.larger_metas, self.graph.constants)
        if self.batch is Batch.REPEATED and any(self.batch_axis(read) is not None for read in reads):
            self._check_repeated(name)
        traits = OPERATORS[op]
        keeps_layout = _is_conversion(op) or op in _KEEPS_LAYOUT or traits.resamples or traits.normalizes
        keeps_layout = keeps_layout and not traits.on_sizes
        if op == "conv" or (keeps_layout and self.channels_last.intersection(reads)):
            self.channels_last.add(name)

    def shape_tensor(self, sizes: Any, dtype: torch.dtype = torch.int64) -> str:
        self.fixed_shapes.add(name := super().shape_tensor(sizes, dtype))
        return name

    def numbers(self, x: str | list[Any] | None) -> list[Any]:
        """The elements of a shape or a constant. Earlier opsets give the same list as an attribute."""
        return self.elements(x).flatten().tolist() if isinstance(x, str) else list(x or ())

    def shape(self, x: str) -> tuple[int, ...]:
        """The shape in the example, which on a free axis is one of many."""
        return tuple(self.metas[x].shape)

    def rank(self, x: str) -> int:
        return len(self.metas[x].shape)

    def dtype(self, x: str) -> torch.dtype:
        return self.metas[x].dtype

    def size(self, x: str, axis: int) -> Any:
        """The size of an axis as the file means it: a Size if it depends on the input's shape."""
        size, larger = self.metas[x].shape[axis], self.larger_metas[x].shape[axis]
        axis %= self.rank(x)
        is_channels = axis == 1 and x in self.channels_last
        if x in self.fixed_shapes or (size == larger and (is_channels or not self.free_image)):
            return size
        if self.batch is Batch.FREE and (size, larger) == (1, _GROWTH):
            return self.batch_size
        if self.batch is Batch.REPEATED and size != larger:
            if self.free_image and size != example(self.batch_size):
                raise ValueError("it merges the batch with another axis")
            return size
        return self.runtime_size(x, axis)

    def axis(self, x: str, axis: int) -> int:
        """An axis along which an op combines or moves values, counted from the front."""
        rank = self.rank(x)
        if not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is out of range for shape {self.shape(x)}")
        if self.batch is Batch.REPEATED and axis % rank == self.batch_axis(x):
            raise ValueError("it works along the batch")
        return axis % rank

    def spatial_axes(self, x: str) -> list[int]:
        if not 3 <= self.rank(x) <= 5:
            raise ValueError(f"its input must have 1 to 3 spatial axes, got shape {self.shape(x)}")
        return [self.axis(x, axis) for axis in range(1, self.rank(x))][1:]

    def batch_axis(self, x: str) -> int | None:
        shapes = (getattr(values[x], "shape", ()) for values in (self.metas, self.larger_metas))
        return next((axis for axis, (a, b) in enumerate(zip(*shapes)) if a != b), None)

    def _check_repeated(self, x: str) -> None:
        """The batch must survive each op, whole and on one axis."""
        if hasattr(self.metas[x], "shape"):
            axis = self.batch_axis(x)
            expected = [n * _GROWTH if i == axis else n for i, n in enumerate(self.shape(x))]
            if axis is None or list(self.larger_metas[x].shape) != expected:
                raise ValueError("it mixes the samples of a batch")


def _is_conversion(op: str) -> bool:
    """Such a node serves another, which keeps the layer's name."""
    return is_bookkeeping(op) or op in ("quantize", "dequantize")
