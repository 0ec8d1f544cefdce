"""Calibration data as users have it, turned into checked float32 batches."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from gpuq.graph.model import Model

Batch = tuple[torch.Tensor, ...]
_ARRAYS = (torch.Tensor, np.ndarray)


def input_names(model: torch.nn.Module) -> list[str]:
    """The arguments that a call of the model must give."""
    if isinstance(model, Model):
        return [declared.name for declared in model.graph.inputs]
    parameters = list(inspect.signature(model.forward).parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.name for p in positional if p.default is p.empty] or [p.name for p in parameters[:1]]


def as_iterable(calibration: Any, inputs: int) -> Iterable[Any]:
    if isinstance(calibration, (*_ARRAYS, Mapping)) or _is_one_batch(calibration, inputs):
        return [calibration]
    if isinstance(calibration, Dataset) and not isinstance(calibration, IterableDataset):
        return DataLoader(calibration)
    if isinstance(calibration, (str, bytes)) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be a tensor or an iterable of batches, got {calibration!r}")
    return calibration


def read_batches(calibration: Iterable[Any], names: list[str]) -> Iterator[Batch]:
    """Each batch's inputs, without its labels. Empty batches are skipped."""
    ranks = None
    for index, item in enumerate(calibration):
        where = f"calibration batch {index}"
        batch = tuple(_tensor(value, where) for value in _inputs(item, names, where))
        ranks = ranks or [x.dim() for x in batch]
        if [x.dim() for x in batch] != ranks:
            shapes = [tuple(x.shape) for x in batch]
            raise ValueError(f"{where} has shapes {shapes}, but the first batch has {ranks} dimensions")
        if all(x.numel() for x in batch):
            yield batch


def _is_one_batch(calibration: Any, inputs: int) -> bool:
    """Whether this is (inputs..., labels...), and not a sequence of batches."""
    if not isinstance(calibration, (tuple, list)) or not calibration:
        return False
    arrays = all(isinstance(item, _ARRAYS) for item in calibration)
    return arrays and (
        inputs > 1 or (len(calibration) == 2 and calibration[1].ndim < 2 < calibration[0].ndim)
    )


def _inputs(item: Any, names: list[str], where: str) -> list[Any]:
    if isinstance(item, Mapping):
        if all(name in item for name in names):
            return [item[name] for name in names]
        floats = [
            v for v in item.values() if isinstance(v, _ARRAYS) and torch.as_tensor(v).is_floating_point()
        ]
        if len(floats) == len(names) == 1:
            return floats
        raise ValueError(f"{where} has the keys {list(item)}, but the model's inputs are {names}")
    values = list(item) if isinstance(item, (tuple, list)) else [item]
    if values and isinstance(values[0], (tuple, list, Mapping)):
        return _inputs(values[0], names, where)
    if len(values) < len(names):
        raise ValueError(f"{where} holds {len(values)} values, but the model's inputs are {names}")
    return values[: len(names)]


def _tensor(value: Any, where: str) -> torch.Tensor:
    if not isinstance(value, _ARRAYS):
        raise TypeError(f"{where} must hold tensors, got {type(value).__name__}")
    x = value.detach() if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
    if not x.is_floating_point():
        return x
    x = x.float()
    if not x.isfinite().all():
        raise ValueError(f"{where} holds {'NaN' if x.isnan().any() else 'an infinity'}")
    return x
