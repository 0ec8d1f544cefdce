"""Finds the trace that leaves the most sizes free, among those that are right for the example."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import sympy
import torch

from gpuq.graph import guards
from gpuq.graph.evaluate import evaluate
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph
from gpuq.importers.pytorch import eager, internals
from gpuq.importers.pytorch.disguise import users_of_builtins
from gpuq.importers.pytorch.export import Export, LongFormulaError, TraceError, export, reads_values
from gpuq.importers.pytorch.symbols import UnknownSizeError, is_fixed
from gpuq.importers.pytorch.translate import translate

Batch = Sequence[torch.Tensor]
Axes = Callable[[int], bool]
# By this factor at most, images are enlarged so that no feature map is a single pixel.
_LARGEST_ZOOM = 64
# A size times this prime is unlikely to equal or divide a number of channels.
_ODD_ZOOM = 11


class PathError(ValueError):
    """Two calibration batches need different traces."""


class Trace:
    """`graph` computes what `model` does in eval mode and float32, and shares no tensor with it."""

    def __init__(self, model: torch.nn.Module, example: Batch) -> None:
        self._model, self._device = model, eager.device_of(model)
        self.example = [x.to(self._device) for x in example]
        self._namespaces = users_of_builtins(partial(self._run_briefly, eager.private_copy(model)))
        self.graph = self._best()
        infer(self.graph)  # refuses a shape that depends on values

    def admit(self, batch: Batch) -> Batch:
        """Returns a calibration batch, once the graph is known to take its shapes."""
        shapes = _shapes(batch)
        if guards.takes(self.graph, shapes):
            return batch
        inputs = [x.to(self._device, declared.dtype) for x, declared in zip(batch, self.graph.inputs)]
        fits = guards.takes(replace(self.graph, guards=()), shapes)
        try:
            wanted = eager.checked_results(eager.private_copy(self._model), inputs)
        except ValueError:
            if fits:
                raise
            return batch  # the source takes one size too, and calibration cuts the batch to it or refuses it
        if fits and _gives(self.graph, inputs, wanted):
            self.graph.verified_shapes.append(shapes)
            return batch
        guard = guards.broken_guard(self.graph, shapes) if fits else None
        cause = (
            f"where {guard.message}" if guard else "whose size it uses as a plain number, as in `range(n)`"
        )
        raise PathError(
            f"calibration has {guards.describe(self.graph, shapes)}, for which the model's code takes "
            f"another path than for the first batch, {cause}"
        )

    def _run_briefly(self, model: torch.nn.Module) -> None:
        """On two samples if the model takes that, since the example may be all the calibration data."""
        rows = self.example[0].shape[:1]
        try:
            eager.checked_results(model, [x[:2] if rows == x.shape[:1] != () else x for x in self.example])
        except ValueError:
            eager.checked_results(eager.private_copy(self._model), self.example)

    def _best(self) -> Graph:
        """The first candidate that gives the model's results. Code may act differently on a symbolic size."""
        freest = None
        for graph in self._candidates():
            # Two samples are enough for the comparison.
            count = 2 if guards.takes_any_batch(graph) else None
            inputs = [x[:count] if count else x for x in self.example]
            if _gives(graph, inputs, eager.stateless_results(self._model, inputs)):
                return graph
            freest = freest or graph
        assert freest is not None
        # The exported program rounds as the model does. If it agrees, the cause is a tie, as in a top-k.
        exported = eager.results(self._fixed_export.program.module(), self.example)
        if not eager.agree(eager.stateless_results(self._model, self.example), exported):
            raise TraceError(
                "model gives other results while it is traced. Its code may catch the tracer's errors, or "
                "ask whether it is being exported"
            )
        return freest

    def _candidates(self) -> Iterator[Graph]:
        """With all axes free, then all but the channels, then only the batch, and then none."""
        true = _shapes(self.example)
        # Tracing takes a size of 1 for a constant, so a batch of 1 is first tried as 2.
        single = all(shape[:1] in ((), (1,)) for shape in true)
        tried = [tuple(shape and (2, *shape[1:]) for shape in true), true] if single else [true]
        too_long = False
        for is_free in (lambda _: True, lambda axis: axis != 1, lambda axis: axis == 0):
            for shapes in tried:
                if too_long and is_free(2):
                    continue
                try:
                    yield from self._traced(shapes, is_free)
                except (TraceError, UnknownSizeError) as error:  # a fault of the model comes up again below
                    too_long = too_long or isinstance(error.__cause__, LongFormulaError)
                    if reads_values(error.__cause__) or isinstance(error, UnknownSizeError):
                        _ = self._fixed  # if this fails too, so would all those between
        yield self._fixed

    @cached_property
    def _fixed_export(self) -> Export:
        return self._export(_shapes(self.example), lambda _: False)

    @cached_property
    def _fixed(self) -> Graph:
        return translate(self._fixed_export)

    def _traced(self, shapes: guards.Shapes, is_free: Axes) -> Iterator[Graph]:
        """Trace at these shapes, and yield the graphs that also accept the example's shapes."""
        exports = [self._export(shapes, is_free)]
        remedies = (_without_single_pixels, _without_chance_matches, _without_idle_crops)
        if (larger := next(filter(None, (remedy(exports[0]) for remedy in remedies)), None)) is not None:
            with suppress(TraceError):
                exports.insert(0, self._export(larger, is_free))
        true = _shapes(self.example)
        for graph in map(translate, exports):
            if not guards.takes(graph, true):
                continue
            traced = graph.inputs
            graph.inputs = [replace(x, shape=shape) for x, shape in zip(traced, true)]
            if guards.takes_any_batch(graph):  # with a batch of 1, passes could not tell it from a broadcast
                graph.inputs = [replace(x, shape=(x.shape[0], *shape[1:])) for x, shape in zip(traced, true)]
            yield graph

    def _export(self, shapes: guards.Shapes, is_free: Axes) -> Export:
        inputs = [x.new_empty(shape) for x, shape in zip(self.example, shapes)]  # a trace reads no values
        return export(eager.private_copy(self._model), inputs, is_free, self._namespaces)


def _shapes(batch: Batch) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(x.shape) for x in batch)


def _gives(graph: Graph, inputs: Batch, wanted: list[torch.Tensor]) -> bool:
    try:
        return eager.agree(wanted, eager.results(partial(evaluate, graph), inputs))
    except (IndexError, RuntimeError, ValueError):
        return False


def _inputs(traced: Export) -> list[torch.Tensor]:
    names = traced.program.graph_signature.user_inputs
    return [node.meta["val"] for node in traced.written.find_nodes(op="placeholder") if node.name in names]


def _without_chance_matches(traced: Export) -> list[tuple[int, ...]] | None:
    """Larger input shapes, if a reshape found that a free size equals or divides a fixed one.

    PyTorch works out a view by matching its lengths with the tensor's, so `y.reshape(B, H, -1)` fixes H if
    y happens to have H channels.
    """
    matched = set()
    for decision in traced.decisions:
        condition = decision.condition
        if decision.op in ("reshape", "view") and isinstance(condition, sympy.Eq):
            size, number = condition.args
            divides = type(size).__name__ == "Mod" and size.args[0].is_number
            if number.is_number and (number != 0 or divides):
                matched |= size.free_symbols
    inputs = _inputs(traced)
    if not any(internals.first_symbols(n) & matched for x in inputs for n in x.shape[1:]):
        return None

    def larger(axis: int, size: Any) -> int:
        grows = axis and (not is_fixed(size) or internals.first_symbols(size) & matched)
        return internals.example(size) * (_ODD_ZOOM if grows else 1)

    return [tuple(larger(axis, size) for axis, size in enumerate(x.shape)) for x in inputs]


def _without_idle_crops(traced: Export) -> list[tuple[int, ...]] | None:
    """Input shapes one larger, if a crop cut nothing, as after padding a size that needed none.

    PyTorch notes that such a crop is contiguous, which would tie the trace to such sizes.
    """
    equal = [d.condition for d in traced.decisions if d.op == "slice" and isinstance(d.condition, sympy.Eq)]
    if not (tied := set().union(*(condition.free_symbols for condition in equal))):
        return None
    return [
        tuple(internals.example(n) + bool(internals.first_symbols(n) & tied) for n in x.shape)
        for x in _inputs(traced)
    ]


def _without_single_pixels(traced: Export) -> list[tuple[int, ...]] | None:
    """Larger input shapes if a feature map has a free size of 1, which ties a trace to small inputs."""
    tensors = [x for node in traced.written.nodes if isinstance(x := node.meta.get("val"), torch.Tensor)]
    inputs = _inputs(traced)
    free = {internals.expression(n): n for x in inputs for n in x.shape if not is_fixed(n)}
    symbols = {symbol: internals.example(n) for symbol, n in free.items() if symbol.is_Symbol}
    batches = {internals.expression(x.shape[0]) for x in inputs if x.dim()}
    sizes = {internals.expression(n) for x in tensors for n in x.shape if not is_fixed(n)}
    single = [size for size in sizes if size.free_symbols <= symbols.keys() and size.subs(symbols) == 1]
    for zoom in (2**power for power in range(1, _LARGEST_ZOOM.bit_length())) if single else ():
        larger = {symbol: n if symbol in batches else n * zoom for symbol, n in symbols.items()}
        if all(size.subs(larger) > 1 for size in single):
            return [tuple(int(internals.expression(n).subs(larger)) for n in x.shape) for x in inputs]
    return None
