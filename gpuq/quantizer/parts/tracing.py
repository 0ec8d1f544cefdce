"""Traces one site of a model, on the calls that the model's own code makes to it."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn

from gpuq.graph.parts import Form, Setting, Site, intercept
from gpuq.importers import pytorch
from gpuq.importers.pytorch import eager
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.parts.data import Call, copied, run, tensors_in


class UnfitError(ValueError):
    """A site cannot be one part, though it may hold some."""


class _Visit(NamedTuple):
    arguments: Form
    tensors: list[torch.Tensor]
    result: Form


class SiteTrace:
    """`trials` are two calls of the model that reach the site, and `wanted` is what they return.

    Raises a TypeError or a ValueError that says why, if no graph can stand in for the site.
    """

    def __init__(
        self, model: nn.Module, site: Site, trials: Sequence[Call], wanted: Sequence[torch.Tensor]
    ) -> None:
        self._model, self._site, self._warm_up = model, site, trials[0]
        module = _extracted(model, site)
        if any(inner._forward_hooks for inner in module.modules()):
            raise UnfitError("a module within it has a forward hook")
        visits = self._observe(trials, wanted)
        example = visits[-1]
        self.arguments, self.result = example.arguments, example.result
        if objects := [*self.arguments.objects, *self.result.objects]:
            raise UnfitError(f"it takes or returns an object of type {objects[0]}")
        batches = [self._tensors(visit) for visit in visits]
        largest = max(reversed(batches), key=lambda batch: batch[0][:1].numel() if batch[0].dim() else 0)
        self._trace = pytorch.Trace(_Flat(site.path, module, self.arguments, self.result), largest)
        self.graph = self._trace.graph
        for batch in batches:
            self._trace.admit(batch)

    def settings(self, model: nn.Module) -> list[Setting]:
        """The plain attributes that the site's code reads, in a copy of the model that has not run yet."""
        twin = eager.private_copy(_extracted(self._model, self._site))
        # PyTorch's own layers have hundreds, which each call would have to check.
        paths = {
            id(m): path for path, m in twin.named_modules() if not type(m).__module__.startswith("torch.")
        }
        read: dict[tuple[str, str], None] = {}

        def noting(module: nn.Module, name: str) -> Any:
            if id(module) in paths and not name.startswith("__") and not hasattr(nn.Module, name):
                read[paths[id(module)], name] = None
            return object.__getattribute__(module, name)

        with patch.object(nn.Module, "__getattribute__", noting):
            run(twin, Call(*self.arguments.fill(self._trace.example)))
        root = model.get_submodule(self._site.path)
        owners = [(root.get_submodule(path), name) for path, name in read]
        found = [Setting(module, name, getattr(module, name, module)) for module, name in owners]
        return [each._replace(value=copy.deepcopy(each.value)) for each in found if each.holds()]

    def batches(self, calls: Sequence[Call]) -> Iterator[Batch]:
        """The site's inputs in each of these calls of the float model."""
        model, visits = eager.private_copy(self._model), list[_Visit]()
        intercept(model, self._site, _recording(visits))
        run(model, self._warm_up)
        for call in calls:
            visits.clear()
            run(model, call)
            for visit in visits:
                yield tuple(self._trace.admit(self._tensors(visit)))

    def _observe(self, trials: Sequence[Call], wanted: Sequence[torch.Tensor]) -> list[_Visit]:
        """A part only returns a result. So here a twin runs in the site's place, on copies of its inputs."""
        model, visits = eager.private_copy(self._model), list[_Visit]()
        twin = eager.private_copy(_extracted(self._model, self._site))
        intercept(model, self._site, _recording(visits, twin))
        effects = "it shares more with its caller than its arguments and its result"
        try:
            results = [y for call in trials for y in tensors_in(run(model, call))]
        except Exception as error:
            raise UnfitError(effects) from error
        if not eager.agree(wanted, results):
            raise UnfitError(effects)
        if not visits:
            raise UnfitError("it takes no tensors")
        return visits

    def _tensors(self, visit: _Visit) -> Batch:
        if (visit.arguments, visit.result) != (self.arguments, self.result):
            raise UnfitError("its lists or its other arguments differ from call to call")
        return tuple(visit.tensors)


def _recording(visits: list[_Visit], twin: nn.Module | None = None) -> Callable[..., Any]:
    """A function, so that it still reports here if the model runs a copy of itself."""

    def record(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments, tensors = Form.split(copied((args, kwargs)))
        result = original(*args, **kwargs) if twin is None else copied(twin(*copied(args), **copied(kwargs)))
        if all(x.numel() for x in tensors) and (tensors or arguments.objects):
            visits.append(_Visit(arguments, tensors, Form.split(result)[0]))
        return result

    return record


def _extracted(model: nn.Module, site: Site) -> nn.Module:
    """The site as a module that shares the model's layers. Its own hooks go on running around the part."""
    module = model.get_submodule(site.path)
    if site.span is not None:
        children: Any = list(module._modules.items())
        return nn.Sequential(OrderedDict(children[site.span.start : site.span.stop]))
    module = copy.copy(module)
    module._forward_hooks = OrderedDict()
    # Those of weight_norm and the like, which compute the module's weights, are traced as well.
    module._forward_pre_hooks = OrderedDict(
        (key, hook)
        for key, hook in module._forward_pre_hooks.items()
        if type(hook).__module__.startswith("torch.nn.utils")
    )
    return module


class _Flat(nn.Module):
    """Takes and returns only a site's tensors. The site keeps its path, and so its layers their names."""

    def __init__(self, path: str, module: nn.Module, arguments: Form, result: Form) -> None:
        super().__init__()
        self._path, self._arguments, self._result = path, arguments, result
        for name in reversed(path.split(".") if path else []):
            module, inner = nn.Module(), module
            module._modules[name] = inner
        self._modules.update(module._modules)

    def forward(self, *input: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = self._arguments.fill(input)
        layers: Any = self._modules.values()  # `children` would skip a layer that is used twice
        site = self.get_submodule(self._path) if self._path else nn.Sequential(*layers)
        form, tensors = Form.split(site(*args, **kwargs))
        if form != self._result:
            raise UnfitError("it returns a size or a number that it computes")
        return tensors
