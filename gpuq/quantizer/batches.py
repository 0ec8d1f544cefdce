"""Calibration data as users have it, turned into checked float32 batches."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from operator import length_hint
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, IterableDataset

from gpuq.core.torch_internals import pytree
from gpuq.importers.pytorch import eager
from gpuq.quantizer.arguments import ARRAYS, Signature, is_number, taking

Batch = tuple[torch.Tensor, ...]


class Item(NamedTuple):
    """A batch as it was given, and its name in messages."""

    value: Any
    where: str


class Data:
    """Batches for `model`, which can be read once. `total` is their number, if it is known."""

    def __init__(self, data: Any, model: torch.nn.Module, argument: str) -> None:
        signature = Signature.of(model)
        data = _as_iterable(data, signature)
        self.total, self._rest = length_hint(data) or None, _read_items(data, argument)
        if (first := next(self._rest, None)) is None:
            raise ValueError(f"{argument} holds no {'data' if argument == 'calibration' else 'inputs'}")
        self.first, self.signature = first, _confirm_inputs(model, signature, first)

    def items(self) -> Iterator[Item]:
        return chain([self.first], self._rest)

    def batches(self) -> Iterator[dict[str, torch.Tensor]]:
        return _read_batches(self.items(), self.signature)


def _as_iterable(calibration: Any, signature: Signature) -> Iterable[Any]:
    if isinstance(calibration, (*ARRAYS, Mapping)) or signature.is_one_batch(calibration):
        return [calibration]
    if isinstance(calibration, Dataset) and not isinstance(calibration, IterableDataset):
        return DataLoader(calibration)
    if isinstance(calibration, (str, bytes)) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be a tensor or an iterable of batches, got {calibration!r}")
    return calibration


def _read_items(calibration: Iterable[Any], argument: str) -> Iterator[Item]:
    """Without the empty batches."""
    for index, value in enumerate(calibration):
        leaves = pytree.tree_leaves(value)
        if any(not isinstance(x, ARRAYS) or 0 not in x.shape for x in leaves):
            yield Item(value, f"{argument} batch {index}")


def _confirm_inputs(model: torch.nn.Module, signature: Signature, first: Item) -> Signature:
    """A value that may be a label is an input if the model runs with it, and reads it."""
    try:
        values, doubtful = signature.candidates(*first)
    except ValueError:  # it comes up again, unless the model takes the batch as one argument
        return signature

    def read(tried: list[str]) -> set[str] | None:
        names = [name for name in values if name not in doubtful or name in tried]
        with suppress(Exception):
            twin, device = eager.private_copy(taking(model, names)), eager.device_of(model)
            inputs = {name: as_tensor(values[name], first.where).to(device, copy=True) for name in names}
            with eager.repeatable(device), _Reads() as reads:
                twin(*inputs.values())
            return {name for name in tried if id(inputs[name]) in reads.ids}
        return None

    found = read(doubtful) if doubtful else set()
    if found is None:
        found = {name for name in doubtful if read([name])}
    return replace(signature, confirmed=frozenset(found))


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, pytree.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def check_numbers(model: torch.nn.Module, bound: dict[str, Any], example: Batch) -> None:
    """A number becomes a tensor of one value, which the model's code must treat alike."""
    if not (numbers := [name for name, value in bound.items() if is_number(value)]):
        return
    twin, inputs = eager.private_copy(model), [x.to(eager.device_of(model)) for x in example]

    def with_numbers(*tensors: torch.Tensor) -> Any:
        return twin(*(bound[name] if name in numbers else x for name, x in zip(bound, tensors)))

    if not eager.agree(eager.results(with_numbers, inputs), eager.results(twin, inputs)):
        raise ValueError(f"model gives other results if {numbers} are tensors, and a trace takes only those")


def _read_batches(items: Iterable[Item], signature: Signature) -> Iterator[dict[str, torch.Tensor]]:
    """Each batch's inputs by name, without its labels. Empty batches are skipped."""
    first = None
    for item, where in items:
        if not (batch := {name: as_tensor(x, where) for name, x in signature.bind(item, where).items()}):
            raise ValueError(f"{where} holds nothing that the model reads")
        ranks = {name: x.dim() for name, x in batch.items()}
        first = first or ranks
        if list(ranks) != list(first):
            raise ValueError(f"{where} has the inputs {list(ranks)}, but the first batch has {list(first)}")
        if ranks != first:
            shapes = [tuple(x.shape) for x in batch.values()]
            raise ValueError(
                f"{where} has shapes {shapes}, but the first batch has {[*first.values()]} dimensions"
            )
        if all(x.numel() for x in batch.values()):
            yield batch


def as_tensor(value: Any, where: str) -> torch.Tensor:
    value = torch.tensor(value) if is_number(value) else value
    if not isinstance(value, ARRAYS):
        raise TypeError(f"{where} must hold tensors, got {type(value).__name__}")
    if isinstance(value, torch.Tensor):
        x = value.detach().as_subclass(torch.Tensor)  # such as MONAI's and torchvision's images
    else:
        x = torch.from_numpy(value.copy())
    if not x.is_floating_point():
        return x
    x = x.float()
    if not x.isfinite().all():
        raise ValueError(f"{where} holds {'NaN' if x.isnan().any() else 'an infinity'}")
    return x
