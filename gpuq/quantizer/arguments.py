"""Matches what a calibration batch holds to the arguments of the model, and leaves out the labels."""

import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gpuq.core.torch_internals import pytree
from gpuq.graph.model import Model

ARRAYS = (torch.Tensor, np.ndarray)
# What torchvision, MONAI and Hugging Face call the right answers. Models take them only to compute a loss.
_LABEL = re.compile(r"(\w+_)?(labels?|targets?)|gt(_\w+)?|(start|end)_positions")
# What they call the input, where the model's argument has another name.
_INPUT = re.compile(r"images?|imgs?|inputs?|pixel_values|x|data")


@dataclass(frozen=True)
class Signature:
    """The model's `required` and `optional` inputs. The `positional` ones are in the order of a call.

    Some values in a batch may be labels or inputs. They are inputs if their names are `confirmed`.
    """

    required: list[str]
    optional: list[str]
    positional: list[str]
    defaults: dict[str, Any] = field(default_factory=dict)
    takes_keywords: bool = False
    confirmed: frozenset[str] = frozenset()

    @staticmethod
    def of(model: torch.nn.Module) -> "Signature":
        if isinstance(model, Model):
            names = [declared.name for declared in model.graph.inputs]
            return Signature(names, [], names)
        parameters = list(inspect.signature(model.forward).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        first = [p.name for p in parameters[:1] if p.kind != p.VAR_KEYWORD]
        required = [p.name for p in named if p.default is p.empty] or first
        optional = [p.name for p in named if p.name not in required and not _LABEL.fullmatch(p.name)]
        positional = [p.name for p in parameters if p.kind < p.KEYWORD_ONLY]
        takes_keywords = any(p.kind == p.VAR_KEYWORD for p in parameters)
        return Signature(required, optional, positional, {p.name: p.default for p in named}, takes_keywords)

    def bind(self, item: Any, where: str) -> dict[str, Any]:
        """The inputs in one batch, in the order of the model's arguments."""
        values, doubtful = self.candidates(item, where)
        return {name: x for name, x in values.items() if name not in doubtful or name in self.confirmed}

    def candidates(self, item: Any, where: str) -> tuple[dict[str, Any], list[str]]:
        """All that may be an input, and the names of those that may be labels instead."""
        if isinstance(item, Mapping):
            return self._from_mapping(item, where)
        values = list(item) if isinstance(item, (tuple, list)) else [item]
        if values and isinstance(values[0], (tuple, list, Mapping)):
            return self.candidates(values[0], where)
        if len(values) < len(self.required):
            raise ValueError(
                f"{where} holds {len(values)} values, but the model's inputs are {self.required}"
            )
        bound, doubtful = dict(zip(self.required, values)), []
        for index in range(len(bound), min(len(values), len(self.positional))):
            name, value = self.positional[index], values[index]
            if value is None:
                continue
            if isinstance(value, bool) and isinstance(self.defaults.get(name), bool):
                bound |= {} if value == self.defaults[name] else {name: value}
                continue
            if name not in self.optional or not (isinstance(value, ARRAYS) or is_number(value)):
                break
            is_sure = self.defaults[name] is None and isinstance(value, ARRAYS)
            if not is_sure or (index == len(values) - 1 and _looks_like_labels(value, name)):
                if not _may_be_input(value, name, self.defaults[name]):
                    break
                doubtful.append(name)
            bound[name] = value
        return bound, doubtful

    def _from_mapping(self, item: Mapping[str, Any], where: str) -> tuple[dict[str, Any], list[str]]:
        optional = {name: item[name] for name in self.optional if item.get(name) is not None}
        missing = [name for name in self.required if name not in item]
        found = {}
        if len(missing) == 1:
            taken = (*self.required, *optional)
            keys = [k for k, v in item.items() if _holds_arrays(v) and k not in taken]
            keys = [key for key in keys if not _LABEL.fullmatch(str(key))]
            usual = [key for key in keys if _INPUT.fullmatch(str(key))]
            keys = usual or [key for key in keys if _is_float(item[key])] or keys
            found = {missing[0]: keys[0]} if len(keys) == 1 else {}
        if missing and not found:
            raise ValueError(f"{where} has the keys {list(item)}, but the model's inputs are {self.required}")
        bound = {name: item[found.get(name, name)] for name in self.required} | optional
        others = {
            key: value
            for key, value in item.items()
            if self.takes_keywords and key not in (*bound, *found.values(), *self.defaults)
            if str(key).isidentifier()
            and not _LABEL.fullmatch(key)
            and (isinstance(value, ARRAYS) or is_number(value))
        }
        return bound | others, list(others)

    def is_one_batch(self, calibration: Any) -> bool:
        """Whether this is (inputs..., labels...), and not a sequence of batches."""
        if not isinstance(calibration, (tuple, list)) or not calibration:
            return False
        first, *rest = calibration
        if isinstance(first, (tuple, list)) and len(rest) == 1 and isinstance(rest[0], (tuple, list)):
            # A detector's images, and a dict of targets for each.
            return all(isinstance(x, ARRAYS) and isinstance(y, Mapping) for x, y in zip(first, rest[0]))
        if not all(isinstance(item, ARRAYS) for item in calibration):
            return False
        return len(self.required) > 1 or (bool(rest) and all(_is_another_kind(first, item) for item in rest))


def taking(model: torch.nn.Module, names: Sequence[str]) -> torch.nn.Module:
    """The same module, with these arguments first: a trace passes its inputs by position."""
    if Signature.of(model).positional[: len(names)] == list(names):
        return model
    kind: Any = type(model)

    def forward(self: torch.nn.Module, *inputs: torch.Tensor) -> Any:
        return kind.forward(self, **dict(zip(names, inputs)))

    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in ("self", *names)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    twin = copy.copy(model)
    twin.__class__ = type(kind.__name__, (kind,), {"forward": forward})
    return twin


def _looks_like_labels(value: Any, argument: str) -> bool:
    """A tuple's last value may be the labels, or an optional input."""
    return value.ndim < 2 or not (_is_float(value) or "mask" in argument or "bool" in str(value.dtype))


def _may_be_input(value: Any, argument: str, default: Any) -> bool:
    """Labels are mostly integers, so these fill no argument that is made for a float or a mask."""
    array = np.asarray(value) if is_number(value) else value
    if argument in ("y", "lbl") or not (default is None or is_number(default)):
        return False
    if _is_float(array):
        return True
    if default is None:
        return array.ndim < 2 and ("mask" not in argument or "bool" in str(array.dtype))
    return isinstance(default, int) and not array.ndim


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _holds_arrays(value: Any) -> bool:
    """An array, or a list of them."""
    values = value if isinstance(value, (tuple, list)) else [value]
    return bool(values) and all(isinstance(x, ARRAYS) for x in values)


def _is_another_kind(first: Any, other: Any) -> bool:
    """Whether `other` goes with the batch `first`, as its classes or masks, and is no further batch."""
    if not first.ndim or first.shape[:1] != other.shape[:1]:
        return False
    if first.ndim != other.ndim or _is_float(first) != _is_float(other):
        return True
    whole = bool((other % 1 == 0).all())
    if first.ndim > 1 and other.shape[1] == 1 < first.shape[1]:
        return whole or bool(other.min() >= 0)
    return whole and bool(other.any() and (first % 1 != 0).any())


def _is_float(value: Any) -> bool:
    return "float" in str(pytree.tree_leaves(value)[0].dtype)
