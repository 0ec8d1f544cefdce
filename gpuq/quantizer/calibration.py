"""Runs the float model on the calibration data, and then tries plans against it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any

import torch
from rich.progress import Progress

from gpuq.graph.evaluate import walk
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph
from gpuq.quantizer.attribution import Attribution, attribute
from gpuq.quantizer.backward import value_bytes
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.head import Head
from gpuq.quantizer.metric import Errors, Metric, Part, Reference
from gpuq.quantizer.plan import Plan
from gpuq.quantizer.sample import Sample
from gpuq.quantizer.sensitivity import Probes, Sensitivity
from gpuq.quantizer.simulation import Simulation
from gpuq.quantizer.spool import Spool
from gpuq.quantizer.statistics import Statistics

# The chunks of the sample that go through backward passes: 16 images, for a classifier.
_PROBES = 4
# The float model's results for the sample are kept up to this size. Larger ones are computed again.
_CACHED_BYTES = 2**26


class Calibration:
    """With a `file` to hold it, the data outside the sample is kept, and errors are measured on all of it."""

    def __init__(
        self,
        graph: Graph,
        batches: Iterable[Batch],
        device: torch.device,
        file: IO[bytes] | None,
        bars: Progress,
    ) -> None:
        self.head, self._bars = Head(graph, infer(graph)), bars
        self.graph = graph.with_nodes(graph.nodes)
        # Copies, because autograd refuses tensors that were made in inference mode.
        constants: dict[str, Any] = graph.constants
        self.graph.constants = {name: x.to(device, copy=x.is_inference()) for name, x in constants.items()}
        self.statistics, self.metric = Statistics(self.graph), Metric(self.graph, self.head)
        self.sample = Sample(graph, self.head.values, device)
        self._spool = None if file is None else Spool(file, device)
        for batch in batches:
            self._observe_rest(self.sample.add(batch))
        chunks, rest = self.sample.finish()
        self._observe_rest(rest)

        self._references: list[Reference] = []
        cached = 0
        for chunk in bars.track(chunks, description="Running the float model"):
            reference = self.metric.reference(chunk, self.statistics)
            cached += value_bytes(reference.values)
            self._references.append(reference if cached <= _CACHED_BYTES else _without_values(reference))
            del reference
        self._probed = self._references[:: -(-len(chunks) // _PROBES)]
        self.sensitivity = Sensitivity(self.probes())

    def uneven_layers(self) -> set[str]:
        """The last layers in whose results some slices are far smaller than the others."""
        return {part.name for part in self.metric.sizes(self._references) if part.axis}

    def probes(self, also: Batch | None = None) -> Probes:
        references = list(self._probed)
        if also is not None and not any(also is reference.chunk for reference in references):
            references.append(_without_values(self.metric.reference(also)))
        return Probes(self.metric, self.head.values, references)

    def all_probes(self) -> Probes:
        """On the whole sample, for effects that only a few of its inputs show."""
        return Probes(self.metric, self.head.values, self._references)

    def attempt(self, plan: Plan) -> "Trial":
        placement = plan.placement(self.head)
        simulation = Simulation(self.graph, placement, plan, self.statistics, self.sensitivity)
        chunks, names = [reference.chunk for reference in self._references], self.metric.names
        results = simulation.run(chunks, names, self._bars.track(self.graph.nodes, description="Quantizing"))
        errors = Errors(self.metric)
        for reference in self._references:
            errors.add(
                reference if reference.values else self.metric.reference(reference.chunk), results.pop(0)
            )
        for chunk, weight in self._bars.track(self._spool, description="Checking") if self._spool else ():
            errors.add(self.metric.reference(chunk), simulation.run([chunk], names)[0], weight)
        return Trial(self, plan, simulation, errors.by_part(), errors.worst_chunks, errors.in_silence())

    def data(self) -> Iterator[Batch]:
        """All that was kept of it."""
        yield from (reference.chunk for reference in self._references)
        yield from (chunk for chunk, _ in self._spool or ())
        yield from self.sample.outliers.values()

    def widen_ranges(self, chunk: Batch) -> None:
        """Later attempts cover this chunk too. Their errors are still those of the other data."""
        for declared, x in zip(self.graph.inputs, chunk):
            self.statistics.record(declared.name, x)
        for node, values in walk(self.graph, chunk):
            self.statistics.record(node.name, values[node.name])

    def _observe_rest(self, chunks: Iterable[Batch]) -> None:
        for chunk in chunks:
            self.metric.reference(chunk, self.statistics)
            if self._spool is not None:
                self._spool.add(chunk)


@dataclass(frozen=True)
class Trial:
    """A plan, the model that it gives, and that model's error in each part of its results."""

    calibration: Calibration
    plan: Plan
    simulation: Simulation
    errors: dict[Part, float]
    worst_chunks: dict[Part, Batch]
    error_in_silence: float

    @property
    def worst_part(self) -> Part:
        return max(self.errors, key=self.errors.__getitem__)

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    def error_on(self, chunk: Batch) -> float:
        metric = self.calibration.metric
        return metric.error_on(metric.reference(chunk), self.simulation.run([chunk], metric.names)[0])

    @property
    def focus(self) -> dict[Part, float]:
        """Each part's weight in the search for causes: the worst ones count most."""
        return {part: (error / self.error) ** 2 for part, error in self.errors.items() if error}

    @cached_property
    def probes(self) -> Probes:
        """An error may come from a few inputs, so the chunk where it is worst is probed too."""
        return self.calibration.probes(self.worst_chunks[self.worst_part] if self.error else None)

    @cached_property
    def attribution(self) -> Attribution:
        return attribute(self.simulation, self.probes, self.focus) if self.error else Attribution()


def _without_values(reference: Reference) -> Reference:
    return replace(reference, values={})
