"""Calibration data as users have it, turned into checked float32 batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from gpuq.quantizer.arguments import ARRAYS, Signature

Batch = tuple[torch.Tensor, ...]


def as_iterable(calibration: Any, signature: Signature) -> Iterable[Any]:
    if isinstance(calibration, (*ARRAYS, Mapping)) or signature.is_one_batch(calibration):
        return [calibration]
    if isinstance(calibration, Dataset) and not isinstance(calibration, IterableDataset):
        return DataLoader(calibration)
    if isinstance(calibration, (str, bytes)) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be a tensor or an iterable of batches, got {calibration!r}")
    return calibration


def read_batches(
    calibration: Iterable[Any], signature: Signature, argument: str = "calibration"
) -> Iterator[dict[str, torch.Tensor]]:
    """Each batch's inputs by name, without its labels. Empty batches are skipped."""
    first = None
    for index, item in enumerate(calibration):
        where = f"{argument} batch {index}"
        batch = {name: _tensor(value, where) for name, value in signature.bind(item, where).items()}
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


def _tensor(value: Any, where: str) -> torch.Tensor:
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
