"""The ops that exist only in graphs, and the choice of a node's form. `gpuq.ops` declares the others."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import gpuq.graph.aten
import gpuq.graph.views
import gpuq.ops.pool.mean  # noqa: F401
from gpuq.graph import detection
from gpuq.ops.shared.declaration import (
    CHANNELWISE,
    KEYWORD_INPUTS,
    OPERATORS,
    Function,
    always,
    declare,
)
from gpuq.quant import QTensor

NARROW_TYPES = (torch.float16, torch.bfloat16)


def is_integer(inputs: Sequence[Any], options: dict[str, Any]) -> bool:
    return (bool(inputs) and isinstance(inputs[0], QTensor)) or "input_qparams" in options


def form(op: str, inputs: Sequence[Any], options: dict[str, Any]) -> Function:
    """The function that runs `op` on values like these."""
    integer = is_integer(inputs, options)
    function = OPERATORS[op].integer if integer else OPERATORS[op].floating
    if function is None:
        raise TypeError(f"{op} does not take {'quantized' if integer else 'plain'} tensors")
    if isinstance(function, tuple):
        function = function[min(max(len(inputs[0].shape), 3), 5) - 3]
    keywords = tuple(role for role in OPERATORS[op].inputs[: len(inputs)] if role in KEYWORD_INPUTS)
    return partial(with_keywords, function, keywords) if integer and keywords else function


def with_keywords(function: Function, keys: tuple[str, ...], *values: Any, **options: Any) -> Any:
    """Call it with the last values as these keywords."""
    count = len(values) - len(keys)
    return function(*values[:count], **dict(zip(keys, values[count:])), **options)


def _extreme(x: torch.Tensor, *, dims: Sequence[int], keepdim: bool, largest: bool) -> torch.Tensor:
    """PyTorch refuses an empty axis. In ONNX, the largest of no values is the type's lowest."""
    if all(x.shape[dim] for dim in dims):
        return x.amax(tuple(dims), keepdim) if largest else x.amin(tuple(dims), keepdim)
    if x.is_floating_point():
        lowest, highest = -torch.inf, torch.inf
    elif x.dtype == torch.bool:
        lowest, highest = False, True
    else:
        lowest, highest = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return x.new_full(x.sum(tuple(dims), keepdim).shape, lowest if largest else highest)


def _size(x: Any, *, dim: int) -> int:
    return x.shape[dim]


def _callers_type(*inputs: torch.Tensor) -> torch.dtype:
    """That of the first input which is not float32, as for the outputs, if it is a narrower one."""
    others = [x.dtype for x in inputs if x.dtype != torch.float32]
    return others[0] if others and others[0] in NARROW_TYPES else torch.float32


def _of_type(*copies: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return copies[[copy.dtype for copy in copies].index(dtype)]


def _require(x: Any, *, holds: bool, message: str) -> Any:
    if not holds:
        raise ValueError(f"{message}, got shape {tuple(x.shape)}")
    return x


declare("amax", None, partial(_extreme, largest=True))
declare("amin", None, partial(_extreme, largest=False))
declare("detection_postprocess", None, detection.postprocess)
declare("cast", None, lambda x, *, dtype: x.to(dtype))

_free = partial(declare, is_free=True, int8="never")
_free("size", _size, _size, on_sizes=True, centered=True)
_free("require", _require, _require, moves=True, keeps_channels=always, centered=True)
_free("callers_type", None, _callers_type, on_sizes=True)
_free("of_type", None, _of_type)
_free("item", None, lambda values, *, index: values[index])
# Plain integers become a QTensor, a QTensor gives its integers, and the same integers get other parameters.
_relabel = partial(_free, pointwise=True)
_relabel("wrap", None, lambda x, *, qparams: QTensor(x, qparams))
_relabel("unwrap", lambda x: x.data, None)
_relabel("reinterpret", lambda x, *, qparams: QTensor(x.data, qparams), None, centered=True, **CHANNELWISE)
