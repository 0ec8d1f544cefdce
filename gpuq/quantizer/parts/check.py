"""The error of all the parts together. Each was judged on float inputs, but errors grow from part to part.

The smallest error can change what a threshold or NMS selects. So the quantized model is made to take the
float model's decisions, and then their values can be compared one by one.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from math import sqrt
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gpuq.core.torch_internals import pytree
from gpuq.graph.parts import Part, Site, intercept
from gpuq.importers.pytorch import eager
from gpuq.quantizer.metric import Moments, squared_error
from gpuq.quantizer.parts.data import Call, copied, run, tensors_in

# The integer models really run here, which is slow on a CPU, so only this many batches do.
_BATCHES = 4
# The ways in which a tensor's values get into Python, where any code may branch on them.
_EXITS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__"}
_OUTPUT = "the model's output"


class _DivergedError(Exception):
    pass


class _Decisions(TorchFunctionMode):
    """Records each integer or boolean that is computed from floats. Given a record, it repeats those."""

    def __init__(self, record: Sequence[tuple[Any, Any]] | None = None) -> None:
        super().__init__()
        self.repeats, self.record, self.paused = record is not None, deque(record or ()), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.paused or not any(map(_is_float, pytree.tree_leaves((args, kwargs)))):
            return result
        exits = getattr(func, "__name__", "") in _EXITS
        if not exits and not any(map(_is_discrete, pytree.tree_leaves(result))):
            return result
        if not self.repeats:
            self.record.append((func, copy.deepcopy(result) if exits else copied(result)))
            return result
        asked, answer = self.record.popleft() if self.record else (None, None)
        if asked != func:
            raise _DivergedError
        if exits:
            return copy.deepcopy(answer)
        return pytree.tree_map(lambda new, old: old.clone() if _is_discrete(new) else new, result, answer)


class Chain:
    def __init__(self, model: nn.Module, parts: Sequence[Part], warm_up: Call, calls: Sequence[Call]) -> None:
        self._model = eager.private_copy(model)
        self._calls = [calls[index] for index in range(0, len(calls), -(-len(calls) // _BATCHES))]
        self._int8: Collection[Site] = ()
        self._values: list[tuple[str, torch.Tensor]] = []
        self._decisions = _Decisions()
        for part in parts:
            intercept(self._model, part.site, self._watching(part))
        run(self._model, warm_up)

    def errors(self, int8: Collection[Site]) -> dict[str, float]:
        """With these parts in int8, the error in each result of every part, and of the model."""
        squares, moments = defaultdict[str, float](float), defaultdict[str, Moments](Moments)
        for call in self._calls:
            wanted = self._run(call, (), first := _Decisions())
            with suppress(_DivergedError):  # the code follows a clock or the like
                actual = self._run(call, int8, _Decisions(first.record))
                for (name, expected), (_, y) in zip(wanted, actual):
                    if y.shape == expected.shape:
                        squares[name] += squared_error(y, expected, None)
                        moments[name].add(expected)
        # Selected values, such as the best scores, are close together, so their spread is no measure.
        sizes = {n: m.squares if n.startswith(_OUTPUT) else m.count * m.variance for n, m in moments.items()}
        return {name: sqrt(squares[name] / size) for name, size in sizes.items() if size}

    def _run(
        self, call: Call, int8: Collection[Site], decisions: _Decisions
    ) -> list[tuple[str, torch.Tensor]]:
        self._int8, self._decisions, self._values = int8, decisions, []
        with decisions:
            result = run(self._model, call)
        self._note(_OUTPUT, result)
        return self._values

    def _watching(self, part: Part) -> Callable[..., Any]:
        def watch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            was_paused, self._decisions.paused = self._decisions.paused, True
            result = part(original, *args, **kwargs) if part.site in self._int8 else original(*args, **kwargs)
            if not was_paused:  # a part that is also within another runs only if that one is in float
                self._note(f"{part.site}'s result", result)
            self._decisions.paused = was_paused
            return result

        return watch

    def _note(self, name: str, result: Any) -> None:
        floats = [y.clone() for y in tensors_in(result) if _is_float(y)]
        self._values += [(f"{name} {index}", y) for index, y in enumerate(floats)]


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _is_discrete(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point() and not value.is_complex()
