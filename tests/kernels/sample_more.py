"""A call of each kernel for pad, resize, norms, softmax, dynamic quantization and ranges, to be compiled."""

from functools import partial

import torch

import gpuq
from gpuq import QParams, ranges
from gpuq.dispatch import call
from gpuq.ops.dynamic import DynamicParams
from gpuq.ranges.bounds import fold
from tests.support import random_q


def calls(device):
    signed, unsigned = QParams(0.03, 3), QParams(0.03, 130, torch.uint8)
    per_channel = QParams([0.03] * 64, [3] * 64, axis=1)
    x, u, c = (random_q((2, 64, 9, 9), q, 0, device, True) for q in (signed, unsigned, per_channel))
    yield partial(gpuq.pad, c, (1, 2, 1, 2), value=1.0)
    yield partial(gpuq.pad, x, (1, 2, 1, 2), "reflect")

    yield partial(gpuq.resize, x, 18)
    bilinear = partial(gpuq.resize, size=18, mode="bilinear")
    yield partial(bilinear, c)
    yield partial(bilinear, x, stored="nhwc")
    yield partial(bilinear, u, numerics="tflite")

    weight = torch.linspace(-1, 1, 64, device=device)
    yield partial(gpuq.group_norm, c, 8, weight, qparams=signed, activation="fast_silu", residual=x)
    yield partial(gpuq.layer_norm, c, 64, weight, dim=1, qparams=unsigned)

    logits = random_q((8, 1001), signed, device=device)
    for numerics in ("onnx", "tflite"):
        yield partial(gpuq.softmax, logits, qparams=QParams(1 / 256, -128), numerics=numerics)

    t = torch.ones(9999, device=device)
    # A dry run leaves scales that a kernel finds uninitialized, so these two stop short of using them.
    yield partial(call, DynamicParams, (t,), None, DynamicParams.Options(torch.uint8))
    yield partial(fold, "ngraph_quantize_scale", 0.0, t[0], 127.0)

    sums = u.data.int()
    yield partial(ranges.quantized_add, u.data, u.data, (0, 1), (-1, 1))
    yield partial(ranges.tf_quantize, t, (0, t[0]))
    yield partial(ranges.tf_dequantize, sums, (-1, 1))
    yield partial(ranges.tf_requantize, sums, (-9, 9), (-1, 1))
