"""The graph under construction, for every format. A format's subclass adds its conventions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch

from gpuq.graph import aten, limits
from gpuq.graph.infer import infer_node, on_meta
from gpuq.graph.ir import Graph, Node, Ref, map_options
from gpuq.graph.operators import OPERATORS
from gpuq.graph.passes.simplify import fold_constants
from gpuq.importers.propagation import propagate
from gpuq.importers.sizes import Size, are_fixed
from gpuq.quant import QParams, QTensor

# A value as a format's rules hold it: its name in the graph, or an object whose `str` is that name.
V = TypeVar("V")
# Scales, axes and shapes are short. The limit keeps a hostile file from making the importer compute much.
MAX_PARAMETER_ELEMENTS = 2**20


class Builder(Generic[V]):
    """`layer` is the name of the source's layer that is being translated. New nodes are named after it."""

    separator = "."
    # Whether each result's shape is inferred, and checked against the limits for files.
    infers_shapes = True

    def __init__(self) -> None:
        self.graph, self.layer = Graph(), ""
        self.nodes: dict[str, Node] = {}
        self.metas: dict[str, Any] = {}  # each value for the example inputs, as a meta tensor or a number
        self.constant_names: set[str] = set()  # the values that depend on no input
        self._folded: dict[str, Any] = {}
        self._sizes: dict[str, Size] = {}
        self._arrays: dict[str, np.ndarray] = {}

    # What a format may override.

    def is_layer(self, op: str, inputs: Sequence[V | None]) -> bool:
        """Whether such a node takes the layer's name. Others are named as parts of the layer."""
        return not is_bookkeeping(op)

    def part_name(self, part: str) -> str:
        return f"{self.layer}{self.separator}{part}"

    def new_value(self, name: str, inputs: Sequence[V | None] = ()) -> V:
        """What rules get for an input, a constant or a node that has just been added."""
        return cast(V, name)

    # Inputs, constants and nodes.

    def add_input(
        self, name: str, shape: list[int], dtype: torch.dtype, free: list[int], qparams: QParams | None = None
    ) -> V:
        if self.infers_shapes:
            limits.check_size(f"input {name!r}", shape, dtype.itemsize)
        name = self.graph.input(name or "input", shape, dtype, qparams, free)
        data = torch.empty(shape, dtype=dtype, device="meta")
        self.metas[name] = QTensor(data, qparams) if qparams else data
        return self.new_value(name)

    def constant(self, value: torch.Tensor | QTensor, name: str | None = None) -> V:
        name = self.graph.constant(value, self.part_name("constant") if name is None else name)
        self.constant_names.add(name)
        self._folded[name] = value
        if self.infers_shapes:
            self.metas[name] = on_meta(value)
        return self.new_value(name)

    def add(self, op: str, *inputs: V | None, **options: Any) -> V:
        """Append a node. Its options may hold Sizes."""
        if len(self.graph.nodes) >= limits.MAX_NODES:
            raise ValueError(f"the model has more than the limit of {limits.MAX_NODES} layers")
        names = [None if x is None else str(x) for x in inputs]
        name = self.layer if self.is_layer(op, inputs) else self.part_name(op)
        name = self.graph.add(op, *names, name=name, **_with_refs(options))
        node = self.nodes[name] = self.graph.nodes[-1]
        if self.constant_names.issuperset(node.reads):
            self.constant_names.add(name)
        if self.infers_shapes or OPERATORS[op].on_sizes:
            self.metas[name] = infer_node(node, self.metas, self.graph.constants)
            limits.check_value(f"its result {name!r}", self.metas[name])
        return self.new_value(name, inputs)

    def aten(self, target: str, *inputs: V, args: Iterable[Any] = (), **kwargs: Any) -> V:
        """An op from PyTorch's library. It takes quantized inputs as the integers that they store."""
        return self.add("aten", *map(self.plain, inputs), target=target, args=tuple(args), kwargs=kwargs)

    def pad(self, x: V, sides: dict[int, Any], **options: Any) -> V:
        """`sides` holds (before, after) by dim. Every spatial dim is listed, as PyTorch's mirroring needs."""
        dims = reversed(range(min(*sides, 2), len(self.metas[str(x)].shape)))
        return self.add("pad", x, pad=[n for dim in dims for n in sides.get(dim, (0, 0))], **options)

    def follows_channels(self, x: V, slope: V) -> bool:
        """Whether the constant `slope` varies along axis 1 alone when it is broadcast to the float32 `x`."""
        image, slopes = self.metas[str(x)], self.metas[str(slope)]
        rank = len(image.shape)
        if str(slope) not in self.constant_names or not image.dtype == slopes.dtype == torch.float32:
            return False
        if rank < max(len(slopes.shape), 2):
            return False
        channels = (*[1] * rank, *slopes.shape)[1 - rank]
        return slopes.numel() == channels and channels in (1, image.shape[1])

    def prelu(self, x: V, slope: V) -> V:
        """`slope` holds one value, or one for each index of axis 1, in any shape."""
        slopes = self.contents(slope)
        if slopes is not None and slopes.numel() == 1 and slopes.isfinite():
            return self.add("affine", x, activation=("leaky_relu", slopes.item()))
        vector = (
            self.add("reshape", slope, shape=(-1,)) if slopes is None else self.constant(slopes.flatten())
        )
        return self.add("affine", x, None, None, vector, activation="prelu")

    def product(self, x: V, dims: Sequence[int], keepdim: bool) -> V:
        for dim in sorted(dims, reverse=True):
            x = self.aten("prod.dim_int", x, args=(dim, keepdim), dtype=self.metas[str(x)].dtype)
        return x

    def qparams(self, x: V) -> Any:
        """None for a plain tensor."""
        return getattr(self.metas.get(str(x)), "qparams", None)

    def with_qparams(self, x: V, qparams: QParams | None) -> V:
        """The same integers under other parameters, or under none."""
        if self.qparams(x) == qparams:
            return x
        if qparams is None:
            return self.add("unwrap", x)
        return self.add("reinterpret" if self.qparams(x) else "wrap", x, qparams=qparams)

    def plain(self, x: V) -> V:
        return self.with_qparams(x, None)

    # Sizes.

    def runtime_size(self, x: V, dim: int) -> Size:
        return self._size("size", x, dim=dim)

    def scalar(self, function: str, *args: Any) -> Any:
        """One of the graph's scalar functions. The result is a number, unless an argument is a Size."""
        if are_fixed(*args):
            return aten.scalar(function=function, args=args)
        return self._size("scalar", function=function, args=args)

    def _size(self, op: str, *inputs: V, **options: Any) -> Size:
        key = repr((*map(str, inputs), _with_refs(options)))  # as text, 2 and 2.0 differ
        if key not in self._sizes:
            name = str(self.add(op, *inputs, **options))
            self._sizes[key] = Size(name, self.metas[name], self.scalar)
        return self._sizes[key]

    def shape_tensor(self, sizes: Any, dtype: torch.dtype = torch.int64) -> V:
        """A tensor of one size or a list of them. Its nodes drop out, unless the model uses it as data."""
        array = np.array(sizes, object)
        if are_fixed(*array.flat):
            return self.constant(torch.tensor(sizes, dtype=dtype))
        parts = [self.aten("full.default", args=((1,), n), dtype=dtype) for n in array.flat]
        result = self.add("reshape", self.add("cat", *parts, dim=0), shape=array.shape)
        self._arrays[str(result)] = array
        return result

    # What is known of a value while the graph is built.

    def contents(self, x: V | str) -> Any:
        """The tensor that a value always holds, or None if it depends on an input or on chance."""
        if str(x) in self.constant_names and (nodes := self._unfolded(str(x))):
            read = {name: self._folded[name] for node in nodes for name in node.reads if name in self._folded}
            part = Graph(constants=read, nodes=nodes, outputs=tuple(node.name for node in nodes))
            self._folded |= fold_constants(part).constants
        return self._folded.get(str(x))

    def parameter(self, x: V | str) -> Any:
        """The contents of a value that must be a constant, and cheap to compute."""
        if str(x) not in self.constant_names:
            raise ValueError(f"{str(x)!r} must be a constant, but depends on the model's input")
        for node in self._unfolded(str(x)):
            self._check_short(node.name)
        return self.contents(x)

    def elements(self, x: V | str) -> np.ndarray:
        """A value that follows from constants and shapes, as an array of Python numbers and Sizes."""
        self._check_short(name := str(x))
        if name in self.constant_names:
            value = self.parameter(name)
            return np.array((value.data if isinstance(value, QTensor) else value).tolist(), object)
        if name not in self._arrays:
            if name not in self.nodes or (result := propagate(self, self.nodes[name])) is None:
                raise ValueError(
                    f"{name!r} must follow from constants and shapes, but depends on the input's data"
                )
            self._arrays[name] = np.array(result, object).reshape(self.metas[name].shape)
        return self._arrays[name]

    def _unfolded(self, name: str) -> list[Node]:
        """The nodes that must still run to compute a constant, in running order."""
        found: dict[str, Node] = {}
        stack = [name]
        while stack:
            if stack[-1] in self._folded or stack[-1] in found:
                stack.pop()
                continue
            node = self.nodes[stack[-1]]
            if missing := [read for read in node.reads if read not in self._folded and read not in found]:
                stack += missing
            else:
                found[node.name] = node
        return list(found.values())

    def _check_short(self, name: str) -> None:
        shape = tuple(getattr(self.metas[name], "shape", ()))
        if math.prod(shape) > MAX_PARAMETER_ELEMENTS:
            raise ValueError(
                f"{name!r} has shape {shape}, past the limit of {MAX_PARAMETER_ELEMENTS} parameters"
            )


def is_bookkeeping(op: str) -> bool:
    """Whether the op only computes a size, or changes the parameters that integers are read under."""
    traits = OPERATORS[op]
    return traits.on_sizes or (traits.is_free and traits.pointwise)


def _with_refs(options: dict[str, Any]) -> dict[str, Any]:
    return map_options(options, Size, lambda size: Ref(size.name))
