"""Each op's form in the file computes what gpuq does, at the example's size and at another."""

import pytest
import torch

import gpuq
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from gpuq.graph.operators import OPERATORS
from gpuq.ref.pad import MODES
from tests.exporter.support import Exported
from tests.graph.networks import Network, example
from tests.support import random_q

X, Y = gpuq.QParams(0.02, 3), gpuq.QParams(0.07, -5)
UNEVEN = ((0, 2), (1, 0))
COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
CURVES = ("relu", "relu6", ("leaky_relu", 0.2), "hardswish", "hardsigmoid", "sigmoid", "silu", "gelu")
RAMP = torch.linspace(-1, 1, 4)


def weight(*shape, axis=0):
    return random_q(
        shape, gpuq.QParams(torch.linspace(1e-3, 3e-3, shape[axis]).tolist(), axis=axis), 1, "cpu"
    )


def other(*shape):
    return random_q(shape, X, 2, "cpu")


CASES = [
    ("conv", [weight(4, 2, 3, 3), RAMP], {"padding": UNEVEN, "groups": 2}),
    ("conv", [weight(6, 4, 4, 2)], {"padding": "same", "stride": 2}),
    ("conv", [weight(6, 4, 3, 3)], {"dilation": (1, 2), "clamp": (-20, 9)}),
    *[("conv", [weight(4, 4, 1, 1), RAMP, "x"], {"activation": curve}) for curve in CURVES],
    ("conv", [weight(4, 4, 1, 1), None, None, RAMP], {"activation": "prelu"}),
    ("conv", [weight(4, 4, 1, 1), RAMP, "x"], {"activation": "relu", "late_residual": True}),
    ("conv", [weight(4, 4, 1, 1)], {"activation": "relu", "post_affine": (2.0, -1.0)}),
    ("conv", [weight(4, 4, 1, 1), RAMP], {"numerics": "onnx:float_bias"}),
    ("conv", [weight(4, 4, 3, 3), RAMP], {"qparams": None}),
    (
        "conv",
        [weight(4, 4, 1, 1), RAMP, "x"],
        {"qparams": None, "dtype": torch.float32, "activation": "relu"},
    ),
    ("conv_transpose", [weight(4, 3, 3, 3, axis=1)], {"padding": UNEVEN, "stride": 2, "output_padding": 1}),
    ("linear", [weight(4, 8), RAMP], {"activation": "relu6"}),
    ("linear", [weight(4, 8), RAMP], {"qparams": None, "dtype": torch.float32}),
    ("max_pool", [], {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool", [], {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}),
    ("avg_pool", [], {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool", [], {"kernel_size": 2, "padding": "same", "count_include_pad": False}),
    ("adaptive_avg_pool", [], {"output_size": (3, 2)}),
    ("adaptive_max_pool", [], {"output_size": (3, 2)}),
    ("global_avg_pool", [], {}),
    *[("mean", [], {"dims": dims}) for dims in ((2, 3), (1,))],
    *[(op, [other(4, 1, 1)], {"activation": "silu"}) for op in ("add", "sub", "mul")],
    ("affine", [RAMP, RAMP], {"activation": "hardsigmoid"}),
    ("lookup", [other(256)], {}),
    ("requantize", [], {}),
    ("cat", ["x"], {"dim": 2}),
    ("softmax", [], {"dim": 1, "beta": 0.5, "qparams": gpuq.QParams(1 / 256, -128)}),
    ("pad", [], {"pad": (1, -2, 0, 3), "value": 1.0}),
    *[("pad", [], {"pad": (1, 3, 2, 0), "mode": mode}) for mode in MODES],
    ("pad", [], {"pad": (-1, 20, 9, -2), "mode": "reflect"}),
    ("resize", [], {"scale_factor": 2}),
    ("resize", [], {"size": (9, 5), "mode": "bilinear", "align_corners": True}),
    *[("resize", [], {"size": (10, 5), "mode": "bilinear", "coordinates": c}) for c in COORDINATES],
    *[
        ("resize", [], {"scale_factor": (2, 0.75), "coordinates": c, "nearest_mode": mode})
        for c, mode in zip(COORDINATES, ("round_prefer_floor", "ceil", "floor", "round_prefer_ceil"))
    ],
    ("group_norm", [RAMP, RAMP, "x"], {"num_groups": 2, "activation": "silu", "late_residual": True}),
    ("group_norm", [], {"num_groups": 1, "eps": 0.5}),
    ("instance_norm", [None, RAMP, None, RAMP], {"activation": "prelu"}),
    ("layer_norm", [RAMP, RAMP, RAMP], {"normalized_shape": (4,), "dim": 1, "activation": "prelu"}),
    ("layer_norm", [None, None, RAMP.repeat(2)], {"normalized_shape": (8,), "activation": "prelu"}),
    *[("pixel_shuffle", [], {"upscale_factor": 2, "mode": mode}) for mode in ("CRD", "DCR")],
    *[("pixel_unshuffle", [], {"downscale_factor": 2, "mode": mode}) for mode in ("CRD", "DCR")],
    ("reshape", [], {"shape": (None, 2, -1)}),
    ("flatten", [], {"start": 1, "end": 2}),
    ("unsqueeze", [], {"dim": -1}),
    ("permute", [], {"dims": (0, -1, 1, 2)}),
    ("slice", [], {"dim": 2, "start": -2, "step": -2}),
    ("gather", [torch.tensor([3, 0, 0])], {"dim": 1}),
]


def single(op, others, options):
    graph = Graph()
    x = graph.add("quantize", graph.input("input", (2, 4, 6, 8), free=(0, 2)), name="x", qparams=X)
    inputs = [value if value is None or isinstance(value, str) else graph.constant(value) for value in others]
    options = {"qparams": Y, **options} if OPERATORS[op].rounds else options
    y = graph.add(op, x, *inputs, name="layer", **options)
    graph.outputs = y if "dtype" in options else graph.add("dequantize", y)
    return Model(graph)


@pytest.mark.parametrize(("op", "others", "options"), CASES)
def test_an_op_is_exact_or_is_named_and_within_a_step(op, others, options, tmp_path):
    file = Exported(single(op, others, options), tmp_path)
    for x in (2 * torch.randn(2, 4, 6, 8), 2 * torch.randn(3, 4, 10, 8)):
        if not file.inexact:
            file.assert_exact(x)
            continue
        assert list(file.inexact) == ["layer"] and "layer" in file.warnings[0]
        q = options.get("qparams", Y)
        (actual,), (expected,) = file(x), file.expected(x)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1.01 * q.scale if q else 1e-5)
        assert (actual - expected).abs().mean() < 0.1 * (q or Y).scale


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(seed, tmp_path):
    """They have uint8, weight zero points and scales per channel. In float, a tie may round the other way."""
    net = Network(seed, (torch.int8, torch.uint8)[seed % 2], quantized_input=seed % 3 == 0)
    values = [net.x]
    for _ in range(3):
        values.append(net.block(values[-1], values))
    file = Exported(Model(net.finish(values[-1])), tmp_path)
    x = example(net.graph, batch=3)
    (actual,), (expected,) = file(x), file.expected(x)
    assert (actual == expected).float().mean() >= (0.95 if file.inexact else 1)
