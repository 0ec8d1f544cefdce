"""Bit-exact int8 neural-network kernels for NVIDIA GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuq import signals

signals.exit_on_interrupt_if_command()  # before torch, which takes seconds to import

from gpuq.core.config import Config
from gpuq.launch import use_reference
from gpuq.ops.affine import affine
from gpuq.ops.binary import add, mul, sub
from gpuq.ops.cat import cat
from gpuq.ops.conv.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    linear,
)
from gpuq.ops.convert import dequantize, quantize, requantize
from gpuq.ops.dynamic import dynamic_quantize
from gpuq.ops.lookup import lookup, make_table
from gpuq.ops.norm.functions import group_norm, instance_norm, layer_norm
from gpuq.ops.pad import pad
from gpuq.ops.pool.functions import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    global_avg_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from gpuq.ops.ranges import RangeFormula as _RangeFormula  # `torch.export.load` must find every op
from gpuq.ops.resize import resize
from gpuq.ops.shuffle import pixel_shuffle, pixel_unshuffle
from gpuq.ops.softmax import softmax
from gpuq.packing import PackedWeight, pack
from gpuq.quant import QParams, QTensor

if TYPE_CHECKING:
    from gpuq import nn, ranges
    from gpuq.exporter.api import export_onnx
    from gpuq.graph.capture import capture, warm_up
    from gpuq.graph.storage import save
    from gpuq.importers.files import load
    from gpuq.inference.compare import compare
    from gpuq.quantizer.api import quantize_model
    from gpuq.tuning.api import tune

# These are imported on first use, so that a program that only calls ops starts quickly.
_LATER = {
    "capture": "gpuq.graph.capture",
    "compare": "gpuq.inference.compare",
    "export_onnx": "gpuq.exporter.api",
    "load": "gpuq.importers.files",
    "quantize_model": "gpuq.quantizer.api",
    "save": "gpuq.graph.storage",
    "tune": "gpuq.tuning.api",
    "warm_up": "gpuq.graph.capture",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "ranges"):
        return import_module(f"gpuq.{name}")
    if name in _LATER:
        return getattr(import_module(_LATER[name]), name)
    raise AttributeError(f"module 'gpuq' has no attribute {name!r}")
