"""Every op at a small and a large size, beside a copy of as many bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch

import gpuq
from gpuq import QParams, QTensor, launch, ranges
from gpuq.bench import peers
from gpuq.bench.cases import Case, Setting, add_peer, checked_seconds
from gpuq.bench.results import Row
from gpuq.catalog import random_tensor
from gpuq.ops.channel_lookup import channel_lookup

# (batch, channels, height, width). The large one is 256 MiB of bytes.
SHAPES = {"small": (1, 64, 56, 56), "large": (256, 256, 64, 64)}
TINY_SHAPE = (2, 16, 4, 4)
# The ops that should run at the speed of a copy.
STREAMS = ("add", "cat", "quantize", "dequantize", "max_pool2d", "avg_pool2d", "global_avg_pool")
X, OTHER, Y = QParams(0.02, -5), QParams(0.03, 7), QParams(0.05, 3)
RANGE = (-3.0, 3.0)

Call = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Data:
    """Random operands of about one size in bytes."""

    shape: tuple[int, ...]
    device: torch.device
    channels_last: bool = True

    def plain(self, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
        batch, channels, *size = self.fewer(dtype.itemsize).shape
        values = random_tensor((batch, *size, channels), dtype, self.device, seed).movedim(-1, 1)
        return values if self.channels_last else values.contiguous()

    def q(self, qparams: QParams = X, seed: int = 0) -> QTensor:
        return QTensor(self.plain(qparams.dtype, seed), qparams)

    def pair(self) -> tuple[QTensor, QTensor]:
        return self.q(), self.q(OTHER, seed=1)

    def sums(self) -> torch.Tensor:
        return (self.plain(torch.float32) * 2**28).int()

    def fewer(self, times: int) -> "Data":
        """For an op whose result is `times` as large as its input."""
        return replace(self, shape=(max(self.shape[0] // times, 1), *self.shape[1:]))

    def of_rank(self, rank: int) -> "Data":
        batch, channels, height, width = self.shape
        size = {1: (height * width,), 2: (height, width), 3: (2, height // 2, width)}[rank]
        return replace(self, shape=(batch, channels, *size))

    def weight(self, *shape: int, outputs: int | None = None, **options: Any) -> gpuq.PackedWeight:
        """With a scale that spreads the results over the range of `Y`."""
        values = random_tensor(shape, torch.int8, self.device, seed=2)
        bias = 100 * random_tensor((outputs or shape[0],), torch.int8, self.device, seed=3).int()
        return gpuq.pack(QTensor(values, QParams(0.02 / prod(shape[1:]) ** 0.5)), bias, **options)


def _conv(data: Data, rank: int = 2, side: int = 3, group_size: int | None = None, **options: Any) -> Call:
    channels = data.shape[1]
    depth = group_size or channels
    function = partial(
        getattr(gpuq, f"conv{rank}d"),
        weight=data.weight(channels, depth, *[side] * rank),
        **{"padding": side // 2, "groups": channels // depth, "qparams": Y, "activation": "relu", **options},
    )
    return function, (data.of_rank(rank).q(),)


def _conv_transpose(data: Data, rank: int) -> Call:
    channels = data.shape[1]
    weight = data.weight(channels, channels, *[2] * rank, transposed=True)
    function = partial(getattr(gpuq, f"conv_transpose{rank}d"), weight=weight, stride=2, qparams=Y)
    return function, (data.fewer(2**rank).of_rank(rank).q(),)


def _linear(data: Data) -> Call:
    features = min(16 * data.shape[1], prod(data.shape[2:]))
    rows = max(prod(data.fewer(8).shape) // features, 32)  # torch._int_mm takes no fewer
    x = QTensor(random_tensor((rows, features), torch.int8, data.device), X)
    return partial(gpuq.linear, weight=data.weight(features, features), qparams=Y), (x,)


def _linear_on_floats(data: Data) -> Call:
    """As in a transformer."""
    linear, (x,) = _linear(data)
    function = partial(linear, input_qparams=X, qparams=None, dtype=torch.float16)
    return function, (gpuq.dequantize(x, torch.float16),)


def _channel_lookup(data: Data) -> Call:
    count = data.shape[1]
    table = QTensor(random_tensor((count, 256), torch.int8, data.device), Y)
    return partial(channel_lookup, table=table, channels=tuple(range(count))), (data.q(),)


def _pool(data: Data, name: str, rank: int, *options: int) -> Call:
    pool = getattr(gpuq, f"{name}{rank}d")
    return lambda x: pool(x, *options), (data.of_rank(rank).q(),)


def _norm(data: Data, function: Callable[..., Any], **options: Any) -> Call:
    weight, bias = random_tensor((2, data.shape[1]), torch.float32, data.device)
    return partial(function, weight=weight, bias=bias, qparams=Y, **options), (data.q(),)


def _ranges_conv(data: Data) -> Call:
    packed = ranges.pack(random_tensor((data.shape[1], data.shape[1], 3, 3), torch.int8, data.device))
    limits = {"x_range": RANGE, "weight_range": (-0.1, 0.1), "out_range": (0.0, 12.0)}
    return partial(ranges.conv2d, weight=packed, padding=1, relu=True, **limits), (data.plain(torch.int8),)  # type: ignore[arg-type]


def _on_range(function: Callable[..., Any], dtype: torch.dtype, growth: int = 1) -> Callable[[Data], Call]:
    return lambda data: (partial(function, range=RANGE), (data.fewer(growth).plain(dtype),))


OPS: dict[str, Callable[[Data], Call]] = {
    "add": lambda d: (partial(gpuq.add, qparams=Y), d.pair()),
    "cat": lambda d: (lambda *xs: gpuq.cat(xs, 1, qparams=Y), d.fewer(2).pair()),
    "quantize": lambda d: (partial(gpuq.quantize, qparams=X), (d.plain(torch.float32),)),
    "dequantize": lambda d: (gpuq.dequantize, (d.fewer(4).q(),)),
    "max_pool2d": lambda d: _pool(d, "max_pool", 2, 3, 2, 1),
    "avg_pool2d": lambda d: _pool(d, "avg_pool", 2, 2),
    "global_avg_pool": lambda d: (gpuq.global_avg_pool, (d.q(),)),
    "conv2d": _conv,
    "conv2d reuse": lambda d: _conv(
        replace(d, shape=(d.shape[0], max(d.shape[1], 32), *d.shape[2:])),
        config=gpuq.Config.parse("gemm 256x64x32 w4 s3 columns64 reuse"),
    ),
    "conv2d 1x1": partial(_conv, side=1),
    "conv2d depthwise": partial(_conv, group_size=1),
    "conv2d grouped": partial(_conv, group_size=8),
    "conv2d silu": partial(_conv, side=1, activation="silu"),
    "conv2d tflite": partial(_conv, side=1, numerics="tflite"),
    "conv1d": partial(_conv, rank=1),
    "conv3d": partial(_conv, rank=3),
    **{f"conv_transpose{rank}d": partial(_conv_transpose, rank=rank) for rank in (1, 2, 3)},
    "linear": _linear,
    "float16 linear": _linear_on_floats,
    "add tflite": lambda d: (partial(gpuq.add, qparams=Y, numerics="tflite"), d.pair()),
    "add xnnpack": lambda d: (partial(gpuq.add, qparams=Y, numerics="xnnpack"), d.pair()),
    "sub": lambda d: (partial(gpuq.sub, qparams=Y), d.pair()),
    "mul": lambda d: (partial(gpuq.mul, qparams=Y), d.pair()),
    "quantize float16": lambda d: (partial(gpuq.quantize, qparams=X), (d.plain(torch.float16),)),
    "dynamic_quantize": lambda d: (gpuq.dynamic_quantize, (d.plain(torch.float32),)),
    "requantize": lambda d: (partial(gpuq.requantize, qparams=Y), (d.q(),)),
    "affine": lambda d: _norm(d, gpuq.affine, activation="relu"),
    "group_norm": lambda d: _norm(d, gpuq.group_norm, num_groups=d.shape[1] // 8, activation="fast_silu"),
    "instance_norm": lambda d: _norm(d, gpuq.instance_norm, activation="relu"),
    "layer_norm": lambda d: _norm(d, gpuq.layer_norm, normalized_shape=d.shape[1], dim=1),
    "pixel_shuffle": lambda d: (partial(gpuq.pixel_shuffle, upscale_factor=2), (d.q(),)),
    "pixel_unshuffle": lambda d: (partial(gpuq.pixel_unshuffle, downscale_factor=2), (d.q(),)),
    "lookup": lambda d: (
        partial(gpuq.lookup, table=gpuq.make_table(torch.tanh, X, Y, device=d.device)),
        (d.q(),),
    ),
    "channel_lookup": _channel_lookup,
    "max_pool1d": lambda d: _pool(d, "max_pool", 1, 2),
    "max_pool3d": lambda d: _pool(d, "max_pool", 3, 2),
    "avg_pool1d": lambda d: _pool(d, "avg_pool", 1, 2),
    "avg_pool3d": lambda d: _pool(d, "avg_pool", 3, 2),
    "adaptive_avg_pool1d": lambda d: _pool(d, "adaptive_avg_pool", 1, 7),
    "adaptive_avg_pool2d": lambda d: _pool(d, "adaptive_avg_pool", 2, 7),
    "adaptive_avg_pool3d": lambda d: _pool(d, "adaptive_avg_pool", 3, 3),
    "adaptive_max_pool1d": lambda d: _pool(d, "adaptive_max_pool", 1, 7),
    "adaptive_max_pool2d": lambda d: _pool(d, "adaptive_max_pool", 2, 7),
    "adaptive_max_pool3d": lambda d: _pool(d, "adaptive_max_pool", 3, 3),
    "pad": lambda d: (partial(gpuq.pad, pad=(1, 1, 1, 1)), (d.q(),)),
    "resize nearest": lambda d: (partial(gpuq.resize, scale_factor=2), (d.fewer(4).q(),)),
    "resize bilinear": lambda d: (partial(gpuq.resize, scale_factor=2, mode="bilinear"), (d.fewer(4).q(),)),
    "softmax": lambda d: (partial(gpuq.softmax, dim=1, qparams=QParams(1 / 256, -128)), (d.q(),)),
    "ranges.conv2d": _ranges_conv,
    "ranges.max_pool2d": lambda d: (partial(ranges.max_pool2d, kernel_size=2), (d.plain(torch.uint8),)),
    "ranges.avg_pool2d": lambda d: (partial(ranges.avg_pool2d, kernel_size=2), (d.plain(torch.uint8),)),
    "ranges.quantize": _on_range(ranges.quantize, torch.float32),
    "ranges.dequantize": _on_range(ranges.dequantize, torch.int8, 4),
    "ranges.tflite_quantize": _on_range(ranges.tflite_quantize, torch.float32),
    "ranges.tflite_dequantize": _on_range(ranges.tflite_dequantize, torch.int8, 4),
    "ranges.tf_quantize": _on_range(ranges.tf_quantize, torch.float32),
    "ranges.tf_dequantize": _on_range(ranges.tf_dequantize, torch.uint8, 4),
    "ranges.tf_requantize": lambda d: (
        partial(ranges.tf_requantize, range=RANGE, out_range=(-1, 1)),
        (d.sums(),),
    ),
    "ranges.quantized_add": lambda d: (
        lambda x, y: ranges.quantized_add(x, y, RANGE, (0.0, 1.0))[0],
        tuple(d.fewer(4).plain(torch.uint8, seed) for seed in (0, 1)),
    ),
}


def cases(setting: Setting, size: str) -> list[Case]:
    data = Data(TINY_SHAPE if setting.tiny else SHAPES[size], setting.device)
    return [
        Case(f"ops/{name} {size}", partial(_time, name, data, setting), prepare=partial(_compile, name, data))
        for name in OPS
    ]


def eager_cases(setting: Setting) -> list[Case]:
    return [
        Case(f"eager/{name} NCHW", partial(_time_eager, name, setting))
        for name in ("conv2d", "add", "max_pool2d")
    ]


def add_floor(row: Row, function: Callable[..., Any], inputs: tuple[Any, ...], setting: Setting) -> None:
    """And the least traffic and the configuration, all from the plans that the launcher makes."""
    with launch.dry_run(setting.gpu) as run:
        function(*inputs)
    plans = [plan for plan, _ in run.calls]
    row.values["bytes"] = traffic = sum(plan.spec.bytes for plan in plans)
    if setting.on_gpu:
        row.floor_seconds = setting.gpu.floor_seconds(sum(plan.spec.operations for plan in plans), traffic)
    if plans[-1].config:
        row.values["config"] = str(plans[-1].config)


def _compile(name: str, data: Data) -> None:
    function, inputs = OPS[name](data)
    function(*inputs)


def _time(name: str, data: Data, setting: Setting) -> Row:
    function, inputs = OPS[name](data)
    if function is gpuq.dynamic_quantize:  # its range depends on the whole batch, and its floor is quantize's
        row = Row(checked_seconds(function, inputs, setting, part=lambda whole: whole))
        add_floor(row, partial(gpuq.quantize, qparams=X), inputs, setting)
    else:
        row = Row(checked_seconds(function, inputs, setting))
        add_floor(row, function, inputs, setting)
    if name == "linear":
        weight = function.keywords["weight"].weight.data  # type: ignore[attr-defined]
        add_peer(row, peers.INT_MM, lambda: peers.int_mm(inputs[0].data, weight, setting))
    add_peer(row, peers.COPY, lambda: peers.copy(row.values["bytes"], setting))
    return row


def _time_eager(name: str, setting: Setting) -> Row:
    """A plain call on contiguous tensors, host time included, beside the same on channels-last ones."""

    def seconds(channels_last: bool) -> float:
        shape = TINY_SHAPE if setting.tiny else (32, *SHAPES["small"][1:])
        return checked_seconds(*OPS[name](Data(shape, setting.device, channels_last)), setting, replay=False)

    row = Row(seconds(False))
    add_peer(row, "channels-last", lambda: seconds(True))
    return row
