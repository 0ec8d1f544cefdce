"""Runs an op's reference on the call's tensors."""

from typing import Any

import numpy as np
import torch

from gpuq.packing import channel_shape
from gpuq.quant import QParams, QTensor
from gpuq.ref.values import Array, Params, Quantized
from gpuq.spec.op import Op


def run(spec: Op, operands: tuple[Any, ...], qparams: QParams | None, out: torch.Tensor) -> None:
    if out.numel() == 0:
        return
    y = None if qparams is None else _params(qparams, out.dim())
    # Saturation gives infinities and NaN a defined result, so they are no cause for a warning.
    with np.errstate(all="ignore"):
        result = spec.reference([_operand(value) for value in operands], y)
    out.copy_(torch.from_numpy(np.asarray(result)).view(out.shape))


def _operand(value: Any) -> Any:
    if isinstance(value, QTensor):
        data, params = _array(value.data), _params(value.qparams, value.data.dim())
        return (data, params) if value.data.is_floating_point() else Quantized(data, *params[:2])
    return None if value is None else _array(value)


def _params(qparams: QParams, rank: int) -> Params:
    def shaped(value: Any, dtype: type) -> Array:
        values = np.asarray(_array(value) if isinstance(value, torch.Tensor) else value, dtype)
        return values.reshape(() if values.size == 1 else channel_shape(qparams, rank))

    dtype = np.dtype(str(qparams.dtype).removeprefix("torch."))
    return Params(shaped(qparams.scale, np.float32), shaped(qparams.zero_point, np.int32), dtype)


def _array(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
