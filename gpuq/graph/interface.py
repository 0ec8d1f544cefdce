"""What stands between a model's caller and its program: the checks of inputs, and the form of outputs."""

from collections.abc import Sequence
from typing import Any

import torch

import gpuq
from gpuq.core.torch_internals import pytree
from gpuq.dispatch import is_traced
from gpuq.graph import guards
from gpuq.graph.ir import Graph, Input, Node
from gpuq.graph.passes.ends import needs_exact_dtype
from gpuq.quant import QTensor, unchecked

# Checked input shapes are remembered, up to this many.
_MAX_SHAPES = 1024


class Interface:
    """`self.graph` is the given graph without the dequantize that ends each output."""

    def __init__(self, graph: Graph, values: dict[str, Any], device: torch.device) -> None:
        self.device = device
        self.converts = needs_exact_dtype(graph)
        leaves, self.structure = pytree.tree_flatten(graph.outputs)
        names, self.absent = graph.output_names, [index for index, name in enumerate(leaves) if name is None]
        # A last dequantize is left to `finish`, which knows the type and layout that the caller gets.
        producers, readers = graph.producers(), graph.readers()
        self.dequantizers = [
            node
            if (node := producers.get(name)) and node.op == "dequantize" and readers[name] == [None]
            else None
            for name in names
        ]
        self.views_constant = [_views_constant(name, graph, producers) for name in names]
        self.graph = graph.with_nodes(node for node in graph.nodes if node not in self.dequantizers)
        self.graph.outputs = [node.reads[0] if node else name for name, node in zip(names, self.dequantizers)]
        self.result_dtypes = [getattr(values[name], "dtype", None) for name in names]
        self.returns_only_tensors = all(dtype is not None for dtype in self.result_dtypes)
        self.checked: set[Any] = set()

    def enter(
        self, inputs: Sequence[Any], named: dict[str, Any], device: torch.device | None = None
    ) -> tuple[list[Any], torch.dtype | None]:
        """The checked inputs, and the float type to answer in, if it is not the model's own."""
        declared = self.graph.inputs
        if named or len(inputs) != len(declared):
            names = [value.name for value in declared]
            if len(inputs) > len(names) or set(named) != set(names[len(inputs) :]):
                raise TypeError(
                    f"the model takes the inputs {names}, got {len(inputs)} and the names {list(named)}"
                )
            inputs = [*inputs, *(named[name] for name in names[len(inputs) :])]
        values: list[Any] = []
        dtype = None
        for value, x, converts in zip(declared, inputs, self.converts):
            if not value.shape and isinstance(x, (int, float)):
                kind = value.dtype if value.dtype.is_floating_point else None
                x = torch.full((), x, dtype=kind, device=self.device)
            _check_input(value, x, device or self.device)
            if x.dtype != value.dtype:
                dtype = dtype or x.dtype
                x = x.to(value.dtype) if converts else x
            if value.qparams is not None:
                value.qparams.check_shape(x.shape)
            values.append(x)
        self._check_shapes(tuple([x.shape for x in values]))
        return values, dtype

    def takes(self, inputs: Sequence[torch.Tensor]) -> bool:
        has_dtypes = all(_has_dtype(value, x) for value, x in zip(self.graph.inputs, inputs))
        return has_dtypes and self.takes_shapes(tuple([x.shape for x in inputs]))

    def takes_shapes(self, shapes: tuple[Any, ...]) -> bool:
        try:
            self._check_shapes(shapes)
        except (IndexError, ValueError):  # the first, if inputs are missing
            return False
        return True

    def _check_shapes(self, shapes: tuple[torch.Size, ...]) -> None:
        """Once for each new set of shapes. A tracer's symbolic sizes cannot be remembered."""
        if is_traced():
            guards.check_shapes(self.graph, shapes)
        elif shapes not in self.checked:
            guards.check_shapes(self.graph, shapes)
            if len(self.checked) >= _MAX_SHAPES:
                self.checked.clear()
            self.checked.add(shapes)

    def quantized(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        """The inputs as the graph's nodes read them."""
        return [
            x if value.qparams is None else unchecked(x, value.qparams)
            for value, x in zip(self.graph.inputs, inputs)
        ]

    def leave(self, outputs: list[Any]) -> Any:
        """The finished outputs, in the source model's structure."""
        outputs = [*outputs]
        for index in self.absent:
            outputs.insert(index, None)
        return outputs[0] if self.structure.is_leaf() else pytree.tree_unflatten(outputs, self.structure)

    def finish(self, index: int, dtype: torch.dtype | None, result: Any) -> Any:
        """One output as the caller gets it: plain, contiguous, and sharing no memory with the model."""
        if self.dequantizers[index] is not None:
            dtype = dtype or self.result_dtypes[index]
            if is_traced():
                return gpuq.dequantize(result, dtype).contiguous()  # type: ignore[arg-type]
            out = torch.empty(result.shape, dtype=dtype, device=result.device)
            return gpuq.dequantize(result, out.dtype, out=out)
        if isinstance(result, QTensor):
            result = result.data
        if not isinstance(result, torch.Tensor):
            return result
        if dtype is not None and result.is_floating_point():
            result = result.to(dtype)
        return (
            result.clone(memory_format=torch.contiguous_format)
            if self.views_constant[index]
            else result.contiguous()
        )


def _has_dtype(declared: Input, x: torch.Tensor) -> bool:
    return x.dtype == declared.dtype or (x.is_floating_point() and declared.dtype.is_floating_point)


def _check_input(declared: Input, x: Any, device: torch.device) -> None:
    name = declared.name
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"input {name!r} must be a torch tensor, got {type(x).__name__}")
    if not _has_dtype(declared, x):
        wanted = "a float tensor" if declared.dtype.is_floating_point else f"of dtype {declared.dtype}"
        hint = ". With float_io=True, gpuq.load gives a model that takes floats" * bool(
            declared.qparams and x.is_floating_point()
        )
        raise TypeError(f"input {name!r} must be {wanted}, got {x.dtype}{hint}")
    if x.device != device:
        raise ValueError(
            f"input {name!r} is on {x.device}, but the model is on {device}: move one with .to()"
        )


def _views_constant(name: str, graph: Graph, producers: dict[str, Node]) -> bool:
    """Whether a value may be a constant's own memory. A view or aten op of a constant may."""
    while name in producers and producers[name].reads:
        name = producers[name].reads[0]
    return name in graph.constants
