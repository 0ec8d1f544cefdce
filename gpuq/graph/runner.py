"""Runs a model: by an executor for each form of its inputs, or else node by node."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import torch

from gpuq import launch, traced
from gpuq.core.operand import VECTOR
from gpuq.core.torch_internals import is_exporting, never_compiled, real_tensors_among_fakes
from gpuq.dispatch import is_traced
from gpuq.graph.interface import Interface
from gpuq.graph.ir import Graph, Node
from gpuq.graph.layers import list_layers
from gpuq.graph.passes.callers_type import TYPING_OPS
from gpuq.graph.passes.frames import folded_layers
from gpuq.graph.passes.lower import lower
from gpuq.graph.program import Program
from gpuq.graph.tracing import trace_program
from gpuq.graph.validate import check_sizes, validate
from gpuq.ops.conv.fusion import fuse
from gpuq.ops.conv.shuffled import shuffle_in_place
from gpuq.precision import true_float32
from gpuq.runtime import tables
from gpuq.runtime.backend import Backend, DryRun
from gpuq.runtime.call import data_of
from gpuq.runtime.concat import join_in_place
from gpuq.runtime.executor import Executor
from gpuq.runtime.trace import KernelStep, Trace, has_lazy_sign, map_metas

# A model keeps the executors of this many forms of its inputs. Each holds a few kilobytes for each layer.
MAX_EXECUTORS = 256

# For the op that torch.compile calls, which can pass only a name.
_RUNNERS: "WeakValueDictionary[str, ModelRunner]" = WeakValueDictionary()


class ModelRunner:
    """All that is derived from a graph for one device. New state replaces it as a whole."""

    def __init__(self, source: Graph, float_io: bool, device: torch.device, limited: bool = False) -> None:
        values = validate(source)
        if limited:
            check_sizes(source, values)
        self.source, self.float_io, self.device = source, float_io, device
        layers = list_layers(source, values)
        self.output_qparams = tuple(getattr(values[name], "qparams", None) for name in source.output_names)

        graph, values = lower(source, values, float_io)
        folded = folded_layers(graph)
        self.layers = [
            replace(layer, kind="int8", notes=("in the first layer's table",))
            if layer.name in folded and layer.kind in ("float", "integer")
            else layer
            for layer in layers
        ]
        self.has_float_layers = any(layer.kind == "float" for layer in self.layers)
        self.interface = Interface(graph, values, device)
        self.graph = self.interface.graph
        with torch.inference_mode(False):  # a model that is built there can be traced elsewhere
            self.program = Program(self.graph, values, device)
        constants = [data_of(value) for value in self.program.constants if value is not None]
        self._constant_storages = {tensor.untyped_storage() for tensor in constants}
        self.executors: dict[Hashable, Executor] = {}
        self._captured: set[Executor] = set()  # kept alive, since a CUDA graph may read their constants
        self.name = uuid4().hex  # never used again, since the compiler's cache outlives the process
        _RUNNERS[self.name] = self
        self._others = [ModelRunner(path, float_io, device, limited) for path in source.other_paths]

    def replace(self, previous: "ModelRunner") -> None:
        """Serve the code that torch.compile made for `previous`, whose graph differs only in its numbers."""
        self.name = previous.name
        _RUNNERS[self.name] = self
        for other, earlier in zip(self._others, previous._others):
            other.replace(earlier)

    def takes(self, inputs: Sequence[torch.Tensor]) -> bool:
        return any(path.interface.takes(inputs) for path in (self, *self._others))

    def path(self, shapes: tuple[Any, ...]) -> "ModelRunner":
        """The runner of the path that takes these shapes, or else this one."""
        for path in (self, *self._others):
            if path.interface.takes_shapes(shapes):
                return path
        return self

    def enter(
        self, inputs: Sequence[Any], named: dict[str, Any]
    ) -> tuple["ModelRunner", list[Any], torch.dtype | None]:
        """The runner of the path that takes these inputs, and what its interface makes of them."""
        runner = self
        if self._others:
            given = [*inputs, *(named.get(value.name) for value in self.graph.inputs[len(inputs) :])]
            runner = self.path(tuple([getattr(x, "shape", ()) for x in given]))
        values, dtype = runner.interface.enter(inputs, named)
        return runner, values, dtype

    def __call__(self, inputs: list[torch.Tensor], dtype: torch.dtype | None) -> list[Any]:
        """The outputs, for inputs that the interface has checked."""
        wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not is_traced():
            run = self._node_by_node if wants_gradient else self.execute
            return self._fresh(run(inputs, dtype), inputs)
        compiling = torch.compiler.is_dynamo_compiling() and not is_exporting()
        if compiling and self.interface.returns_only_tensors and not wants_gradient:
            return torch.ops.gpuq.model(inputs, self.name, dtype)
        return self._node_by_node(inputs, dtype)

    @never_compiled
    def execute(self, inputs: list[torch.Tensor], dtype: torch.dtype | None) -> list[Any]:
        backend = launch.backend_for(self.device)
        if backend is None or any(type(x) is not torch.Tensor or has_lazy_sign(x) for x in inputs):
            return self._node_by_node(inputs, dtype)
        forms = [(x.shape, x.stride(), x.dtype, x.data_ptr() % VECTOR) for x in inputs]
        key = (backend, tables.generation, dtype, *forms)
        executor = self.executors.get(key)
        if executor is None:
            executor = self.compile(inputs, dtype, backend)
            if isinstance(backend, DryRun):
                zeros = partial(torch.zeros_like, device=self.device)
                return [map_metas(value.example, zeros) for value in executor.trace.outputs]
            if executor.reusable:
                if len(self.executors) >= MAX_EXECUTORS:
                    self.executors.clear()
                self.executors[key] = executor
        if not backend.runs_now():
            self._captured.add(executor)
        if not self.has_float_layers:
            return executor(inputs)
        with true_float32():
            return executor(inputs)

    def compile(
        self, inputs: Sequence[torch.Tensor], dtype: torch.dtype | None, backend: Backend
    ) -> Executor:
        """For inputs of this form, which may be meta tensors. All the kernels compile at once."""
        with torch.no_grad(), self._float_settings():
            trace = trace_program(self.program, self.interface, inputs, dtype)
            join_in_place(trace)
            separate = trace.steps
            shuffle_in_place(trace, self.device)
            fuse(trace, self.device, backend.gpu)
            try:
                return self._executor(trace, backend)
            except launch.KernelFault as fault:
                if trace.steps == separate:
                    raise
                trace.steps = separate
                executor = self._executor(trace, backend)
                warnings.warn(
                    f"gpuq fuses no layers of this model: {fault}", launch.KernelFaultWarning, stacklevel=1
                )
                return executor

    def _executor(self, trace: Trace, backend: Backend) -> Executor:
        steps = [step for step in trace.steps if isinstance(step, KernelStep)]
        plans = launch.plan_all([step.call for step in steps], self.device, backend)
        return Executor(trace, dict(zip(steps, plans)), self.device, backend)

    def walk(self, inputs: list[torch.Tensor], dtype: torch.dtype | None) -> Iterator[tuple[Node, Any]]:
        results: list[Any] = []
        steps = self.program.walk(self.interface.quantized(inputs), results)
        for _ in self.graph.nodes:
            with self._float_settings():  # not while the caller's own code runs
                step = next(steps)
            if step[0].op not in TYPING_OPS:
                yield step
        next(steps, None)
        for index, (result, node) in enumerate(zip(results, self.interface.dequantizers)):
            if node is not None:
                yield node, self.interface.finish(index, dtype, result)

    def _node_by_node(self, inputs: list[torch.Tensor], dtype: torch.dtype | None) -> list[Any]:
        with self._float_settings():
            results = self.program(self.interface.quantized(inputs))
            return [self.interface.finish(index, dtype, result) for index, result in enumerate(results)]

    def _float_settings(self) -> AbstractContextManager[Any]:
        if not self.has_float_layers:
            return nullcontext()
        if not is_traced():
            return true_float32()
        # A tracer records autocast, but not PyTorch's global switches.
        kind = self.device.type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()

    @never_compiled
    def _fresh(self, outputs: list[Any], inputs: list[torch.Tensor]) -> list[Any]:
        """Copy each output that shares memory with an input, a constant or an earlier output."""
        seen = {x.untyped_storage() for x in inputs}
        for index, y in enumerate(outputs):
            if isinstance(y, torch.Tensor):
                storage = y.untyped_storage()
                outputs[index] = y.clone() if storage in seen or storage in self._constant_storages else y
                seen.add(storage)
        return outputs


def _run_model(inputs: list[torch.Tensor], name: str, dtype: torch.dtype | None) -> list[torch.Tensor]:
    """The compiler takes each result for a plain, new tensor, as `_fake_model` gives."""
    runner = _RUNNERS[name]
    outputs = runner._fresh(runner.execute(inputs, dtype), inputs)
    return [y.clone() if y.storage_offset() or has_lazy_sign(y) else y for y in outputs]


def _fake_model(inputs: list[torch.Tensor], name: str, dtype: torch.dtype | None) -> list[torch.Tensor]:
    with real_tensors_among_fakes():
        return [y.new_empty(y.shape) for y in _RUNNERS[name]._node_by_node(inputs, dtype)]


traced.define("model", "(Tensor[] inputs, str name, ScalarType? dtype) -> Tensor[]", _run_model, _fake_model)
