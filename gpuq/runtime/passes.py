"""Counts the passes over memory that PyTorch makes for some code, which may run on meta tensors."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gpuq.core.torch_internals import pytree


class Passes(TorchFunctionMode):
    """Within this block, `sizes` gains the bytes of each call that makes or fills a tensor from others.

    A call reads each argument once and writes each result once. Any copies within it are not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Iterable[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        fills = function is torch.Tensor.copy_ or "out" in (kwargs or {})
        read = [tensor for tensor in _tensors((args, kwargs)) if not (fills and tensor is result)]
        storages = {tensor.untyped_storage() for tensor in read}
        written = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in storages]
        if written and function is not torch.empty:
            self.sizes.append(sum(map(_distinct_bytes, [*dict.fromkeys(read), *written])))
        return result


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _distinct_bytes(tensor: torch.Tensor) -> int:
    return tensor.itemsize * prod(n for n, step in zip(tensor.shape, tensor.stride()) if step or not n)
