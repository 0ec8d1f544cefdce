"""One or more calls of every op, as functions of a float batch of shape (N, 4, 6, 6)."""

import torch

import gpuq
from gpuq import QParams, QTensor, nn, ranges
from gpuq.ops.channel_lookup import channel_lookup
from tests.support import DEVICE, random_q

Q, Y = QParams(0.03, 3), QParams(0.11, 130, torch.uint8)
CHANNELS = QParams([0.02, 0.03, 0.05, 0.07], [0, -3, 5, 1], axis=1)
LIVE = QParams(torch.tensor(0.04, device=DEVICE), torch.tensor(-2, dtype=torch.int32, device=DEVICE))
MIXED = QParams(torch.tensor([0.02, 0.03, 0.05, 0.07], device=DEVICE), [0, -3, 5, 1], axis=1)
WEIGHT = random_q((4, 4, 3, 3), QParams([0.001, 0.002, 0.003, 0.004], axis=0), seed=1)
BIAS = torch.tensor([0.5, -1.0, 0.25, 0.0], device=DEVICE)
PACKED = gpuq.pack(WEIGHT, BIAS)
TRANSPOSED = gpuq.pack(random_q((4, 2, 2, 2), QParams([0.004, 0.002], axis=1), seed=2), groups=2)
DENSE = random_q((5, 6), QParams(torch.tensor(0.004, device=DEVICE), 120, torch.uint8), seed=3)
TABLE = random_q((256,), Y, seed=4)
TABLES = random_q((3, 256), Y, seed=5)


def batch(n=2, seed=0):
    return torch.randn(n, 4, 6, 6, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def q(t, qparams=Q):
    return gpuq.quantize(t, qparams)


def in_place(t):
    a = q(t)
    return gpuq.add(a, q(t, LIVE), qparams=Q, out=a.data)


def into_slices(t):
    whole = torch.empty(t.shape[0], 6, 6, 8, dtype=torch.int8, device=t.device).permute(0, 3, 1, 2)
    first = gpuq.quantize(t, Q, out=whole[:, :4])
    gpuq.conv2d(first, PACKED, padding=1, qparams=Q, out=whole[:, 4:])
    return QTensor(whole, Q)


CALLS = {
    "quantize": lambda t: gpuq.quantize(t, QParams([0.1, 0.2, 0.3, 0.4], 1, torch.uint8, 1), rounding="up"),
    "dequantize": lambda t: gpuq.dequantize(q(t, MIXED), torch.float16),
    "requantize": lambda t: gpuq.requantize(q(t, CHANNELS), LIVE, numerics="tflite"),
    "dynamic_quantize": gpuq.dynamic_quantize,
    "cat": lambda t: gpuq.cat([q(t), q(t, LIVE), q(t, Y)], -3, qparams=Y),
    "packed conv": lambda t: gpuq.conv2d(
        q(t), PACKED, padding="same", qparams=Y, activation=("leaky_relu", 0.2), residual=q(t, LIVE)
    ),
    "plain conv": lambda t: gpuq.conv2d(q(t), WEIGHT, BIAS, [2, 1], ((0, 1), (2, 0)), qparams=CHANNELS),
    "float input": lambda t: gpuq.conv2d(t, PACKED, qparams=Y, clamp=(3, 200), input_qparams=Q),
    "sums": lambda t: gpuq.dequantize(gpuq.conv2d(q(t), PACKED)),
    "transposed sums": lambda t: gpuq.dequantize(
        gpuq.conv_transpose2d(q(t, LIVE), TRANSPOSED, stride=2, groups=2)
    ),
    "linear": lambda t: gpuq.dequantize(gpuq.linear(q(t), DENSE)),
    "max_pool": lambda t: gpuq.max_pool2d(q(t, CHANNELS), 3, 2, ceil_mode=True),
    "avg_pool": lambda t: gpuq.avg_pool2d(q(t), 2, qparams=QParams(0.03, 3), numerics="tflite"),
    "adaptive_avg_pool": lambda t: gpuq.adaptive_avg_pool2d(q(t), (None, 4), qparams=Y),
    "adaptive_max_pool": lambda t: gpuq.adaptive_max_pool2d(q(t), (None, 4)),
    "broadcast add": lambda t: gpuq.add(gpuq.global_avg_pool(q(t)), q(t, Y), qparams=Q, activation="relu"),
    "mul": lambda t: gpuq.mul(q(t), q(t, Y), qparams=QParams(t.abs().amax() / 50)),
    "affine": lambda t: gpuq.affine(q(t), BIAS, None, qparams=Y, activation="silu"),
    "lookup": lambda t: gpuq.lookup(q(t), TABLE),
    "channel_lookup": lambda t: channel_lookup(q(t), TABLES, channels=(2, 1, 0)),
    "pad": lambda t: gpuq.pad(q(t), (1, 2, 0, -1), value=-0.5),
    "resize": lambda t: gpuq.resize(q(t), scale_factor=1.5, mode="bilinear"),
    "group_norm": lambda t: gpuq.group_norm(
        q(t, MIXED), 2, BIAS, qparams=Y, activation="silu", residual=q(t)
    ),
    "layer_norm": lambda t: gpuq.layer_norm(q(t, LIVE), 4, BIAS, BIAS, dim=1, qparams=CHANNELS),
    "pixel_shuffle": lambda t: gpuq.pixel_unshuffle(gpuq.pixel_shuffle(q(t), 2), 3, mode="DCR"),
    "softmax": lambda t: gpuq.softmax(q(t), 1, qparams=QParams(1 / 256, -128)),
    "ranges": lambda t: ranges.tf_dequantize(
        *ranges.quantized_add(ranges.tf_quantize(t, (-2, 3)), q(t, Y).data, (-2, 3), (LIVE.scale, 9.0))
    ),
    "constant ranges": lambda t: ranges.tflite_quantize(t, (-1.0, 2.5)),
    "in place": in_place,
    "into slices": into_slices,
}


def network(seed=0):
    """Floats in and out, through every kind of state that a module can hold."""
    torch.manual_seed(seed)
    hidden = QParams(0.02 + seed / 100, -seed)
    norm = torch.nn.BatchNorm2d(8).eval()
    torch.nn.init.normal_(norm.weight)
    return torch.nn.Sequential(
        nn.Conv2d.from_float(torch.nn.Conv2d(4, 8, 3), hidden, activation="relu", input_qparams=Q),
        nn.Affine.from_float(norm, QParams(torch.rand(8) / 50 + 0.01, axis=1)),
        nn.ConvTranspose2d.from_float(torch.nn.ConvTranspose2d(8, 8, 2, 2, groups=8), hidden),
        nn.AvgPool2d(2, qparams=QParams(0.02 + seed / 100, -seed), numerics="tflite"),
        nn.Lookup(random_q((256,), Y, seed, "cpu")),
        nn.Linear.from_float(torch.nn.Linear(4, 3)),
        nn.Dequantize(),
    ).to(DEVICE)
