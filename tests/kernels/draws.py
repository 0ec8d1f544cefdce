"""Seeded random cases. Each is built from one generator, so a failing seed reproduces it."""

import math

import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from gpuq import QParams, QTensor
from gpuq.quant import RANGES
from tests.support import DEVICE, random_q

# The options --share and --seed set these.
SHARE, SEED = 1.0, 0

BYTES = (torch.int8, torch.uint8)
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
NUMERICS = ("onnx", "tflite", "xnnpack")
# Powers of two expose tie rules, and decimals the order of operations.
SCALES = (0.5, 0.25, 0.125, 0.03125, 0.03, 0.1, 0.07, 0.2)
ACTIVATIONS = (
    None,
    None,
    "relu",
    "relu6",
    ("leaky_relu", 0.2),
    "hardswish",
    "hardsigmoid",
    "sigmoid",
    "silu",
    "fast_silu",
    "gelu",
)
LAYOUTS = (
    "channels_last",
    "channels_last",
    "contiguous",
    "channel_slice",
    "odd_offset",
    "strided",
    "reversed",
)


def examples(count):
    """Run a Hypothesis test on `count` examples, or on the share of them that was asked for."""

    def decorate(test):
        test = settings(max_examples=math.ceil(SHARE * count), phases=[Phase.generate])(test)
        return seed(SEED)(test) if SEED else test

    return decorate


def cases(count):
    """Run the test on `count` generators, which it takes as `rng`."""
    return lambda test: examples(count)(given(rng=st.randoms(use_true_random=True))(test))


def qparams(rng, *, dtype=None, times=1.0, channels=None, axis=1, tensors=True):
    """Sometimes per channel if there are `channels`, and sometimes run-time values if `tensors`."""
    dtype = dtype or rng.choice(BYTES)
    low, high = RANGES[dtype]
    count = channels if channels and rng.random() < 0.4 else 1
    scale = [rng.choice(SCALES) * times for _ in range(rng.choice([1, count, count]))]
    zeros = [0, low, high, low + 128, rng.randint(low, high), rng.randint(low + 100, low + 156)]
    zero_point = [rng.choice(zeros) for _ in range(rng.choice([1, count]))]
    if tensors and rng.random() < 0.2:
        scale = torch.tensor(scale, device=DEVICE).squeeze()
    if tensors and rng.random() < 0.2:
        zero_point = torch.tensor(zero_point, dtype=rng.choice([dtype, torch.int32]), device=DEVICE).squeeze()
    return QParams(scale, zero_point, dtype, axis if count > 1 else None)


def laid_out(rng, tensor, layout=None):
    """The same values in memory that is arranged as users' tensors are."""
    layout = layout or rng.choice(LAYOUTS)
    dims = list(range(tensor.dim()))
    if layout == "contiguous" or not dims:
        return tensor
    if layout == "odd_offset":
        return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    order = dims[::-1] if layout == "reversed" else [0, *dims[2:], *dims[1:2]]
    moved = tensor.permute(order)
    size, start = moved.shape[-1], rng.choice([3, 16])
    part = {"channel_slice": slice(start, start + size), "strided": slice(0, 2 * size, 2)}.get(layout)
    target = moved.new_zeros((*moved.shape[:-1], 2 * size + 16))[..., part] if part else moved.contiguous()
    return target.copy_(moved).permute([order.index(dim) for dim in dims])


def tensor(rng, shape, params=None, layout=None):
    params = params or qparams(rng)
    return QTensor(laid_out(rng, random_q(shape, params, rng.getrandbits(31)).data, layout), params)


def floats(rng, shape, spread=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(rng.getrandbits(31))) * spread).to(
        DEVICE
    )


def prelu(rng, channels):
    """The keywords for a PReLU."""
    slope = floats(rng, rng.choice([1, channels, channels])).to(rng.choice(FLOATS))
    return {"activation": "prelu", "slope": laid_out(rng, slope)}


def finish(rng, dtype):
    """The keywords for an activation and a clamp."""
    clamp = sorted(rng.randint(*RANGES[dtype]) for _ in range(2)) if rng.random() < 0.25 else None
    return {"activation": rng.choice(ACTIVATIONS), "clamp": clamp}
