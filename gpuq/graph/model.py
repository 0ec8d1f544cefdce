"""A graph as a torch.nn.Module."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

import gpuq
from gpuq.graph import codec, program
from gpuq.graph.ir import Graph, Input, Node
from gpuq.graph.layers import Layer, list_layers
from gpuq.graph.lowering.ends import needs_exact_dtype
from gpuq.graph.lowering.lower import lower
from gpuq.graph.validate import check_sizes, validate
from gpuq.nn.module import Module
from gpuq.ops import is_traced
from gpuq.quant import QParams, QTensor
from gpuq.terminal import printable


class Model(Module):
    """It takes and returns plain tensors, at any batch size.

    `graph` is the model as it was imported or quantized, and all of its state. What runs is derived from it.
    With `float_io`, 8-bit inputs and outputs become their real values. `limited` applies a file's limits.
    """

    def __init__(self, graph: Graph, float_io: bool = False, *, limited: bool = False) -> None:
        super().__init__()
        self.graph = graph
        self.metadata: dict[str, Any] = {}  # any JSON, which `gpuq.save` keeps
        self._runner = _Runner(graph, float_io, self.device, limited)
        self.eval()

    @property
    def float_io(self) -> bool:
        return self._runner.float_io

    @property
    def inputs(self) -> list[Input]:
        """The name, example shape and dtype of each tensor that a call takes."""
        return self._runner.graph.inputs

    @property
    def input_qparams(self) -> tuple[QParams | None, ...]:
        """For each input, its parameters in the source model, or None if it is not quantized there."""
        return tuple(value.qparams for value in self.graph.inputs)

    @property
    def output_qparams(self) -> tuple[QParams | None, ...]:
        """Likewise for each output, in order."""
        return self._runner.output_qparams

    def layers(self) -> list[Layer]:
        return list(self._runner.layers)

    def forward(self, x: torch.Tensor | None = None, /, *more: torch.Tensor, **named: torch.Tensor) -> Any:
        runner = self._runner
        values, dtype = runner.enter(() if x is None else (x, *more), named)
        run = runner.traced if is_traced() else runner.eager
        if runner.has_float_layers and torch.is_autocast_enabled(runner.device.type):
            with torch.autocast(runner.device.type, enabled=False):
                return runner.leave(run(values), dtype)
        return runner.leave(run(values), dtype)

    def walk(self, *inputs: torch.Tensor) -> Iterator[tuple[Node, Any]]:
        """Run as a call does, and after each step yield its node and result, as they are stored."""
        runner, results = self._runner, list[Any]()
        values, dtype = runner.enter(inputs, {})
        yield from runner.eager.walk(values, results)
        for index, result in enumerate(results):
            result = runner.finish(index, result, dtype)
            if (node := runner.dequantizers[index]) is not None:
                yield node, result

    def extra_repr(self) -> str:
        lines = [f"{printable(value.name)}: input {value.dtype} {list(value.shape)}" for value in self.inputs]
        for layer in self.layers():
            if layer.kind != "view":
                fused = "".join(f" + {printable(name)}" for name in layer.fused)
                lines.append(f"{printable(layer.name)}{fused}: {layer.kind} {layer.op} {list(layer.shape)}")
        return "\n".join(lines)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.device != self._runner.device and self.device.type != "meta":
            self._runner = _Runner(self.graph, self.float_io, self.device)
        return self

    def _tensors(self) -> dict[str, torch.Tensor]:
        return codec.encode(self.graph)[1]

    def _restored(self, tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, Any]:
        structure, present = codec.encode(self.graph)
        copies = {
            # A float constant keeps its type, as a parameter does. A scale keeps its bits.
            key: tensor.detach().to(
                "cpu", tensor.dtype if key.endswith("scale") else present[key].dtype, copy=True
            )
            for key, tensor in tensors.items()
        }
        graph = codec.decode(structure, copies)
        return {"graph": graph, "_runner": _Runner(graph, self.float_io, device)}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "graph": codec.encode(self.graph), "_runner": self.float_io}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        structure, tensors = state["graph"]
        self.graph = codec.decode(structure, {key: tensor.cpu() for key, tensor in tensors.items()})
        self._runner = _Runner(self.graph, state["_runner"], self.device)


class _Runner:
    """All that is derived from a graph for one device. It is replaced as a whole, and never changed."""

    def __init__(self, source: Graph, float_io: bool, device: torch.device, limited: bool = False) -> None:
        values = validate(source)
        if limited:
            check_sizes(source, values)
        self.float_io, self.device = float_io, device
        self.layers = list_layers(source, values)
        self.has_float_layers = any(layer.kind == "float" for layer in self.layers)
        self.output_qparams = tuple(getattr(values[name], "qparams", None) for name in source.output_names)

        graph, values = lower(source, values, float_io)
        self.converts = needs_exact_dtype(graph)
        names, self.structure = pytree.tree_flatten(graph.outputs)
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
        self.eager, self.traced = program.build(self.graph, values, device)

    def enter(self, inputs: Sequence[Any], named: dict[str, Any]) -> tuple[list[Any], torch.dtype | None]:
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
            _check_input(value, x, self.device)
            if x.dtype != value.dtype:
                dtype = dtype or x.dtype
                x = x.to(value.dtype) if converts else x
            values.append(x if value.qparams is None else QTensor(x, value.qparams))
        return values, dtype

    def leave(self, results: list[Any], dtype: torch.dtype | None) -> Any:
        outputs = [self.finish(index, result, dtype) for index, result in enumerate(results)]
        return outputs[0] if self.structure.is_leaf() else pytree.tree_unflatten(outputs, self.structure)

    def finish(self, index: int, result: Any, dtype: torch.dtype | None) -> Any:
        """One output as the caller gets it: plain, contiguous, and sharing no memory with the model."""
        if self.dequantizers[index] is not None:
            dtype = dtype or self.result_dtypes[index]
            if is_traced() or len(result.shape) < 4:
                return gpuq.dequantize(result, dtype).contiguous()  # type: ignore[arg-type]
            out = torch.empty(result.shape, dtype=dtype, device=self.device)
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


def _check_input(declared: Input, x: Any, device: torch.device) -> None:
    name, shape = declared.name, declared.shape
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"input {name!r} must be a torch tensor, got {type(x).__name__}")
    if x.dtype != declared.dtype and not (x.is_floating_point() and declared.dtype.is_floating_point):
        wanted = "a float tensor" if declared.dtype.is_floating_point else f"of dtype {declared.dtype}"
        hint = ". With float_io=True, gpuq.load gives a model that takes floats" * bool(
            declared.qparams and x.is_floating_point()
        )
        raise TypeError(f"input {name!r} must be {wanted}, got {x.dtype}{hint}")
    if x.dim() != len(shape) or any(x.shape[d] != n for d, n in enumerate(shape) if d not in declared.free):
        sizes = ", ".join("any" if d in declared.free else str(n) for d, n in enumerate(shape))
        raise ValueError(f"input {name!r} must have shape ({sizes}), got {tuple(x.shape)}")
    if x.device != device:
        raise ValueError(
            f"input {name!r} is on {x.device}, but the model is on {device}: move one with .to()"
        )


def _views_constant(name: str, graph: Graph, producers: dict[str, Node]) -> bool:
    """Whether a value may be a constant's own memory. A view or aten op of a constant may."""
    while name in producers and producers[name].reads:
        name = producers[name].reads[0]
    return name in graph.constants
