"""Which modules call which on the calibration data, and how much each of them multiplies."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from gpuq.graph.parts import Site
from gpuq.importers.pytorch import eager
from gpuq.importers.pytorch.export import explain
from gpuq.quantizer.parts.data import Call, run, tensors_in

Stack = tuple[str, ...]  # the paths of the modules that are running, from the model's own ""


class Survey:
    """`multiplies` are those of each stack's innermost module itself, over all the calls."""

    def __init__(self, model: nn.Module, warm_up: Call, calls: Iterable[Call]) -> None:
        self.multiplies = Counter[Stack]()
        self._first_calls: dict[Stack, int] = {}  # where each first multiplies, or else first runs
        self._modules = dict(model.named_modules())
        self._paths = {module: path for path, module in self._modules.items()}
        stack = [""]
        counter, counted, index = FlopCounterMode(display=False), 0, -1

        def count() -> None:
            nonlocal counted
            before, counted = counted, counter.get_total_flops()
            if index >= 0:
                key = tuple(stack)
                if key not in self.multiplies or (counted > before and not self.multiplies[key]):
                    self._first_calls[key] = index
                self.multiplies[key] += (counted - before) // 2

        # Functions, so that they still report here if the model runs a copy of itself.
        def entering(path: str) -> Callable[..., None]:
            def enter(*_: Any) -> None:
                count()
                stack.append(path)

            return enter

        def leave(*_: Any) -> None:
            count()
            stack.pop()

        model = eager.private_copy(model)
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                module.register_forward_pre_hook(entering(path))
                module.register_forward_hook(leave, always_call=True)
        run(model, warm_up)
        for call in calls:
            index += 1
            with counter:
                counted = 0
                try:
                    run(model, call)
                except Exception as error:
                    raise ValueError(explain("cannot run", model, tensors_in(call), error)) from error
                count()

    def callees(self, path: str) -> list[str]:
        pairs = (pair for stack in self.multiplies for pair in pairwise(stack))
        return list(dict.fromkeys(callee for caller, callee in pairs if caller == path != callee))

    def paths(self, site: Site) -> list[str]:
        """The modules that make up a site."""
        if site.span is None:
            return [site.path]
        layers: Any = self._modules[site.path]
        return [self._paths[layers[index]] for index in site.span]

    def stacks(self, site: Site) -> set[Stack]:
        """Those that run within a site."""
        if site.span is None:
            return {stack for stack in self.multiplies if site.path in stack}
        pairs = {(site.path, path) for path in self.paths(site)}
        return {stack for stack in self.multiplies if pairs.intersection(pairwise(stack))}

    def cost(self, site: Site) -> int:
        return sum(self.multiplies[stack] for stack in self.stacks(site))

    def first_call(self, site: Site) -> int:
        stacks = self.stacks(site)
        return min(
            map(self._first_calls.__getitem__, [s for s in stacks if self.multiplies[s]] or stacks or [("",)])
        )
