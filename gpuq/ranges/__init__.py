"""Ops on plain tensors that take (min, max) ranges in place of scales.

The names without a prefix are nGraph's. `quantized_add` and the `tf_` conversions are TensorFlow's, and the
`tflite_` ones TFLite's. A bound is a number, or a tensor that is read on its device at each call.
"""

from gpuq.ranges.ngraph import avg_pool2d, conv2d, dequantize, max_pool2d, pack, quantize
from gpuq.ranges.tensorflow import quantized_add, tf_dequantize, tf_quantize, tf_requantize
from gpuq.ranges.tflite import tflite_dequantize, tflite_qparams, tflite_quantize

__all__ = [
    "avg_pool2d",
    "conv2d",
    "dequantize",
    "max_pool2d",
    "pack",
    "quantize",
    "quantized_add",
    "tf_dequantize",
    "tf_quantize",
    "tf_requantize",
    "tflite_dequantize",
    "tflite_qparams",
    "tflite_quantize",
]
