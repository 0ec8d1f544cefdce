"""Goes down from the whole model to the largest sites that trace, and quantizes each."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import nn

from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from gpuq.graph.parts import Part, Site, intercept
from gpuq.importers.pytorch import eager
from gpuq.importers.pytorch.trace import PathError
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.parts.data import Call, Calls, altered, run, tensors_in
from gpuq.quantizer.parts.survey import Survey
from gpuq.quantizer.parts.tracing import SiteTrace, UnfitError

Quantize = Callable[[Graph, Iterable[Batch]], Model]


class Search:
    """`left` says why each module runs in PyTorch. The `wrecked` sites trace, but cannot be quantized."""

    def __init__(self, model: nn.Module, calls: Calls, keep: list[str], quantize: Quantize) -> None:
        self.model, self.calls, self._keep, self._quantize = model, calls, keep, quantize
        self.parts: list[Part] = []
        self.left: dict[str, str] = {}
        self.wrecked: dict[Site, str] = {}
        self._visited: set[Site] = set()
        self._trials, self._trace = cache(self._run_trials), cache(self._try_tracing)
        self.warm_up = self._trials(0)[0][0]
        self.survey = Survey(model, self.warm_up, calls)

    def descend(self, path: str, reason: str) -> None:
        self.left[path] = reason
        module: Any = self.model.get_submodule(path)
        if type(module).forward is not nn.Sequential.forward or "forward" in vars(module):
            for callee in self.survey.callees(path):
                self._visit(Site(callee))
            return
        children = [Site(child) for child in self.survey.paths(Site(path, range(len(module))))]
        for traces, group in groupby(
            range(len(module)), lambda i: isinstance(self._trace(children[i]), SiteTrace)
        ):
            indices = list(group)
            run = Site(path, range(indices[0], indices[-1] + 1))
            if not traces or len(indices) == 1 or not self.survey.cost(run) or self._add(run):
                for index in indices:
                    self._visit(children[index])

    def _visit(self, site: Site) -> None:
        if site in self._visited:
            return
        self._visited.add(site)
        if not self.survey.cost(site):
            self.left[site.path] = "it has no convolution or linear layer"
        elif any(f"{site.path}.".startswith(f"{name}.") for name in self._keep):
            self.left[site.path] = "kept in float on request"
        elif reason := self._add(site):
            self.descend(site.path, reason)

    def _add(self, site: Site) -> str | None:
        """Makes the site a part, or says why to look within it."""
        if isinstance(trace := self._trace(site), str):
            return trace
        if not any(node.traits.weighted for node in trace.graph.nodes):
            self.left[str(site)] = "it has no convolution or linear layer"
            return None
        try:
            model = self._quantize(trace.graph, trace.batches(self.calls))
        except (PathError, UnfitError) as error:
            return cause_of(error)
        except ValueError as error:
            self.wrecked[site] = cause_of(error)
        else:
            self.parts.append(Part(site, model, trace.arguments, trace.result))
        return None

    def install(self, model: nn.Module) -> None:
        """Puts the parts into a copy of the model."""
        for part in self.parts:
            trace: Any = self._trace(part.site)
            intercept(model, part.site, replace(part, settings=trace.settings(model)))

    def _try_tracing(self, site: Site) -> SiteTrace | str:
        try:
            return SiteTrace(self.model, site, *self._trials(self.survey.first_call(site)))
        except (TypeError, ValueError) as error:
            return cause_of(error)

    def _run_trials(self, index: int) -> tuple[list[Call], list[torch.Tensor]]:
        """Two calls that differ, so that nothing left over from an earlier one can pass for a result."""
        trials, model = (
            [altered(self.model, self.calls[index]), self.calls[index]],
            eager.private_copy(self.model),
        )
        return trials, [y for call in trials for y in tensors_in(run(model, call))]


def cause_of(error: Exception) -> str:
    """The first sentence. The rest is advice for a model that must be traced whole."""
    return re.split(r"(?<!e\.g)\. ", str(error))[0]
