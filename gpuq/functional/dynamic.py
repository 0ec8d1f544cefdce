"""Dynamic quantization."""

import torch

from gpuq.functional.convert import quantize
from gpuq.ops import call
from gpuq.quant import QParams, QTensor, as_torch
from gpuq.spec.dynamic import DynamicParams


def dynamic_quantize(
    t: torch.Tensor, dtype: torch.dtype = torch.uint8, *, out: torch.Tensor | None = None
) -> QTensor:
    """Quantize over the range of `t`'s finite values and zero, as ONNX's DynamicQuantizeLinear does.

    The result's scale and zero point are tensors on `t`'s device, and are never read back.
    """
    found = as_torch(call(DynamicParams, (t,), None, (dtype,)))
    return quantize(t, QParams(found.view(torch.float32)[0], found[1], dtype), out=out)
