"""Nearest and bilinear resizing."""

from typing import Any

import torch

from gpuq.ops import call
from gpuq.quant import QParams, QTensor, unchecked
from gpuq.spec.resize import Resize


def resize(
    x: QTensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *,
    align_corners: bool | None = None,
    coordinates: str | None = None,
    nearest_mode: str | None = None,
    stored: str | None = None,
    qparams: QParams | None = None,
    out: torch.Tensor | None = None,
    numerics: str = "onnx",
) -> QTensor:
    """Resize as `torch.nn.functional.interpolate` does. `qparams=None` keeps the input's parameters.

    `mode` is "nearest" or "nearest-exact", over one to three spatial axes, or "bilinear", over two.
    `coordinates` and `nearest_mode` take the values of ONNX's Resize, and then sample as ONNX Runtime does.
    Under "tflite", `coordinates` is "asymmetric", "align_corners" or "half_pixel" (half_pixel_centers).

    Bilinear blends the real values and rounds to nearest. A QOperator file has ONNX Runtime blend the stored
    integers and truncate, differently in each layout: `stored="nchw"` or `"nhwc"` gives those bits.
    """
    options = (size, scale_factor, mode, align_corners, coordinates, nearest_mode, stored, numerics)
    return unchecked(call(Resize, (x,), qparams, options, out), qparams or x.qparams)
