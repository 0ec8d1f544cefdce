"""Calibration batches as calls of the whole model, which may take lists of images or any other objects."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import nn

from gpuq.core.torch_internals import pytree
from gpuq.importers.pytorch import eager
from gpuq.quantizer.arguments import ARRAYS, Signature
from gpuq.quantizer.batches import Item, as_tensor

_IMAGE_AXES = 3


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Reading = Callable[[Signature, Item], Call]


def run(model: nn.Module, call: Call) -> Any:
    """The same result each time. The call's tensors are left alone."""
    device = eager.device_of(model)
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), call)
    with eager.repeatable(device):
        return model(*args, **kwargs)


def tensors_in(result: Any) -> list[torch.Tensor]:
    """Also those in the attributes of objects, such as a detector's results."""
    found, seen, waiting = [], {}, [result]
    while waiting:
        for leaf in pytree.tree_leaves(waiting.pop(0)):
            if isinstance(leaf, torch.Tensor):
                found.append(leaf)
            elif isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
                found.append(torch.from_numpy(leaf.copy()))
            elif id(leaf) not in seen and not callable(leaf):
                seen[id(leaf)] = leaf
                waiting.append(list(getattr(leaf, "__dict__", {}).values()))
    return found


def copied(nest: Any) -> Any:
    """Its tensors are plain copies, even if the model runs in inference mode."""
    with torch.inference_mode(False):
        return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), nest)


def find_reading(model: nn.Module, signature: Signature, first: Item) -> Reading | None:
    """A list may hold images, or an input and its labels. Only the model can tell."""
    for reading in (_as_images, _as_tensors, _as_one_argument, _as_arguments):
        with suppress(Exception):
            run(eager.private_copy(model), reading(signature, first))
            return reading
    return None


class Calls(Sequence[Call]):
    """The data is read once, and each part needs all of it, so it waits in a file."""

    def __init__(self, file: IO[bytes], calls: Iterable[Call]) -> None:
        self._file, self._offsets = file, []
        for call in calls:
            self._offsets.append(file.tell())
            # A view would be stored with all that it is a view of.
            pickle.dump(pytree.tree_map_only(torch.Tensor, lambda x: x.to("cpu", copy=True), call), file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[Call]:
        return map(self.__getitem__, range(len(self)))


def altered(model: nn.Module, call: Call) -> Call:
    """A call with other values, and with one more input in its batch if the model takes that."""

    def longer(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and all(isinstance(x, ARRAYS) for x in value):
            return [*value, *value[:1]]
        return torch.cat([value, value[:1]]) if isinstance(value, torch.Tensor) and value.dim() else value

    call = pytree.tree_map_only(torch.Tensor, lambda x: x * 0.9 if x.is_floating_point() else x, call)
    larger = Call(tuple(map(longer, call.args)), {name: longer(x) for name, x in call.kwargs.items()})
    with suppress(Exception):
        run(eager.private_copy(model), larger)
        return larger
    return call


def _as_images(_: Signature, item: Item) -> Call:
    """A list of images, or a single one that may have labels after it."""
    values = list(item.value) if isinstance(item.value, (list, tuple)) else [item.value]
    images = [
        x for x in values if isinstance(x, ARRAYS) and (x.ndim, x.dtype) == (_IMAGE_AXES, values[0].dtype)
    ]
    if not images or images[0] is not values[0]:
        raise TypeError(f"{item.where} must hold images of {_IMAGE_AXES} dimensions, as the first batch does")
    return Call((_checked(images, item),), {})


def _as_tensors(signature: Signature, item: Item) -> Call:
    bound = signature.bind(item.value, item.where)
    return _call(signature, pytree.tree_map_only(ARRAYS, lambda x: as_tensor(x, item.where), bound))


def _as_one_argument(_: Signature, item: Item) -> Call:
    return Call((_checked(item.value, item),), {})


def _as_arguments(signature: Signature, item: Item) -> Call:
    return _call(signature, _checked(dict(zip(signature.required, item.value)), item))


def _call(signature: Signature, bound: dict[str, Any]) -> Call:
    leading = [name for name, expected in zip(signature.required, signature.positional) if name == expected]
    return Call(tuple(bound.pop(name) for name in leading), bound)


def _checked(nest: Any, item: Item) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: as_tensor(x, item.where), nest)
