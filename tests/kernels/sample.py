"""A call of every kernel. `python -m tests.kernels.sample` runs them, as compute-sanitizer needs."""

from functools import partial

import torch

import gpuq
from gpuq import Config, QParams
from gpuq.graph.model import Model
from gpuq.kernels import INTERPRETED
from tests.graph import blocks
from tests.graph.networks import example
from tests.kernels import sample_more
from tests.support import DEVICE, assert_kernel_matches, present_gpu, random_q


def calls(device, capability):
    """Sizes are no multiple of any tile, so that every mask has work to do."""
    y, unsigned = QParams(0.9, -128), QParams(0.02, 130, torch.uint8)

    def image(*shape, qparams=None):
        return random_q(shape, qparams, device=device, channels_last=True)

    def conv(x, *shape, weight=QParams(0.004), function=gpuq.conv2d, **keywords):  # noqa: B008
        keywords = {"padding": shape[-1] // 2, "qparams": y, "activation": "relu"} | keywords
        return partial(function, x, random_q(shape, weight, device=device), **keywords)

    x = image(2, 64, 9, 9)
    yield conv(x, 80, 64, 3, 3, config=Config("gemm", 64, 64, 64), residual=image(2, 80, 9, 9))
    yield conv(x, 48, 64, 3, 3, config=Config("gemm", 64, 32, 64, split_k=3), numerics="tflite")
    yield conv(x, 80, 64, 1, 1, config=Config("gemm", 64, 64, 64, persistent=True), activation="silu")
    yield conv(x, 48, 64, 3, 3, config=Config.parse("gemm 128x64x32 w4 s3 columns64 reuse"))
    yield conv(image(2, 24, 9, 9, qparams=unsigned), 40, 24, 3, 3, weight=QParams(0.004, 100, torch.uint8))
    yield conv(x, 64, 1, 3, 3, groups=64, stride=2, qparams=QParams([0.1] * 64, axis=1))
    yield conv(x, 64, 16, 2, 2, stride=2, padding=0, function=gpuq.conv_transpose2d)
    yield conv(torch.ones(2, 3, 21, 21, device=device).half(), 32, 3, 7, 7, stride=2, input_qparams=y)
    terms = {"numerics": "onnx:float_bias", "post_affine": (0.7, 0.3), "activation": "relu6"}
    yield conv(x, 16, 64, 1, 1, bias=torch.linspace(-1, 1, 16, device=device), **terms)
    yield conv(x, 64, 64, 1, 1, residual=x, late_residual=True, activation="silu")
    yield conv(x, 48, 64, 3, 3, activation="prelu", slope=torch.linspace(-1, 1, 48, device=device))
    floats = {"qparams": None, "dtype": torch.float16, "residual": gpuq.dequantize(x, torch.bfloat16)}
    on_load = {"input_qparams": unsigned, "config": Config("float_gemm", 64, 64, 64)}
    yield conv(gpuq.dequantize(x, torch.float16), 64, 64, 3, 3, **floats, **on_load)
    if capability >= 90:
        yield conv(x, 80, 64, 3, 3, config=Config("tma", 64, 64, 64))
    if capability == 90 and not INTERPRETED:
        for text in ("128x64x64 w4 s3 persistent reuse", "64x128x32 w8 s4"):
            yield conv(x, 80, 64, 3, 3, config=Config.parse(f"hopper {text}"), residual=image(2, 80, 9, 9))
    run_time = QParams(torch.tensor(0.5, device=device), torch.tensor(3, dtype=torch.int32, device=device))
    weight, bias = gpuq.pack(random_q((10, 70), device=device)), torch.ones(10, device=device)
    yield partial(
        gpuq.linear, random_q((3, 70), run_time, device=device), weight, bias, qparams=y, numerics="tflite"
    )
    yield partial(gpuq.max_pool2d, x, 3, 2, 1)
    yield partial(gpuq.avg_pool2d, x, 2)
    yield partial(gpuq.adaptive_avg_pool2d, x, 4, numerics="tflite")
    yield partial(gpuq.global_avg_pool, x, numerics="tflite")
    yield partial(gpuq.quantize, torch.linspace(-9, 9, 4100, device=device), run_time, rounding="half_up")
    yield partial(gpuq.dequantize, x, torch.bfloat16)
    yield partial(gpuq.requantize, x, y, numerics="xnnpack")
    for numerics in ("onnx", "tflite", "xnnpack"):
        yield partial(gpuq.add, x, x, qparams=y, activation="relu6", numerics=numerics)
    yield partial(gpuq.mul, x, image(2, 64, 1, 1), qparams=y, numerics="onnx:as_uint8")
    yield partial(gpuq.cat, [x, image(2, 16, 9, 9), image(2, 16, 9, 9, qparams=y)], 1, qparams=y)
    yield partial(gpuq.affine, x, torch.ones(64, device=device), qparams=y, activation="hardswish")
    yield partial(gpuq.lookup, x, random_q((256,), device=device))
    chains = (
        partial(blocks.bottleneck, shortcut=True),
        blocks.inverted_residual,
        blocks.strided_inverted_residual,
    )
    excited = (blocks.squeeze_excite, blocks.excited_residual)
    for block in (*chains, *excited, blocks.pooled_stem, blocks.dense_block):
        graph = block(1)
        yield partial(fused, Model(graph).to(device), example(graph, device=device))
    yield from sample_more.calls(device)


def fused(model, x):
    with blocks.eager_fusion():
        return model(x)


def run():
    """Check each call against the reference, and return what was launched."""
    return [
        step for call in calls(DEVICE, present_gpu().capability) for step in assert_kernel_matches(call)[1]
    ]


if __name__ == "__main__":
    print(f"{len(run())} launches equal the reference")
