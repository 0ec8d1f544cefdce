"""Lowering keeps every bit, and does what it is for."""

import copy
import weakref

import pytest
import torch

import gpuq
from gpuq import gpus, launch
from gpuq.graph.evaluate import evaluate
from gpuq.graph.model import Model
from gpuq.ops.conv.spec import Conv
from tests.graph.blocks import no_fusion
from tests.graph.networks import Network, example, random_graph
from tests.support import DEVICE, assert_kernel_matches, assert_same


def planned(graph):
    """The records of the ops that a GPU would run, after checking the model's bits."""
    model, x = Model(graph), example(graph)
    with gpuq.use_reference():
        expected = evaluate(graph, x)
    assert_same(copy.deepcopy(model).to(DEVICE)(x.to(DEVICE)), expected)
    with launch.dry_run(gpus.typical("sm90")) as run, no_fusion():
        model(x)
    return [plan.spec for plan, _ in run.calls]


def names(specs):
    return [spec.name for spec in specs]


def assert_wide_rows(specs):
    for spec in specs[1:]:
        if isinstance(spec, Conv):
            assert spec.x.shape[1] % 16 == spec.shape[1] % 16 == 0
            assert spec.x.alignment == 16 and spec.x.strides[1] == 1 and spec.x.strides[-1] % 16 == 0


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_keep_every_bit(seed, reference):
    graph = random_graph(seed)
    x = example(graph, 1 + seed % 3, device=DEVICE)
    assert_same(Model(graph).to(DEVICE)(x), evaluate(graph, x))


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_on_the_kernels(seed):
    graph = random_graph(seed, blocks=3)
    assert_kernel_matches(Model(graph).to(DEVICE), example(graph, 1, device=DEVICE))


def test_odd_channel_counts_cost_no_launch():
    net = Network()
    x = net.conv(net.x, 24, 3)
    x = net.conv(net.conv(net.conv(x, 72), 72, 3, groups=72), 24, residual=x)
    x = net.conv(net.conv(x, 72), 72, 3, groups=3)
    gate = net.conv(net.conv(net.op("global_avg_pool", x), 6), 72)
    specs = planned(net.finish(net.graph.add("dequantize", net.conv(net.op("mul", x, gate), 21))))
    assert names(specs) == [*["conv"] * 6, "adaptive_avg_pool", "conv", "conv", "mul", "conv", "dequantize"]
    assert specs[0].x.dtype == torch.float32, "the first convolution quantizes its input"
    assert_wide_rows(specs)


def test_an_odd_input_is_padded_once():
    net = Network(channels=9)
    specs = planned(net.finish((net.conv(net.x, 16), net.conv(net.x, 16))))
    assert names(specs) == ["quantize", "pad", "conv", "conv"]
    assert_wide_rows(specs)


def test_a_shuffle_block_moves_only_the_half_that_it_keeps():
    net = Network()
    x = net.conv(net.x, 116, qparams=net.shared)
    for _ in range(3):
        kept, rest = (net.graph.add("slice", x, dim=1, start=n, stop=n + 58) for n in (0, 58))
        x = net.shuffle(
            net.op("cat", kept, net.conv(rest, 58, qparams=net.shared), dim=1, qparams=net.shared)
        )
    specs = planned(net.finish(net.conv(x, 16)))
    assert len(specs) == 2 + 3 * 2
    assert_wide_rows(specs)


def test_producers_write_into_nested_and_growing_concatenations():
    net = Network()
    q = {"qparams": net.shared}
    features = [net.conv(net.x, 24, **q)]
    for _ in range(3):
        joined = net.op("cat", *features, dim=1, **q)
        features.append(net.op("cat", net.conv(joined, 6, **q), net.conv(joined, 16, **q), dim=1, **q))
    assert names(planned(net.finish(net.conv(net.op("cat", *features, dim=1, **q), 16)))) == ["conv"] * 8


def test_concatenation_copies_only_what_it_must():
    net = Network()
    other = gpuq.QParams(0.11, 7)
    a, b = net.conv(net.x, 16, qparams=net.shared), net.conv(net.x, 16, qparams=other)
    specs = planned(net.finish(net.op("cat", a, a, b, dim=1, qparams=net.shared)))
    assert names(specs) == ["quantize", "conv", "conv", "cat"]
    assert len(specs[-1].inputs) == 2


def test_parameters_side_by_side_need_no_copy():
    net = Network()
    x = net.conv(net.x, 16)
    parts = (
        net.conv(x, 2, qparams=gpuq.QParams(0.1, 3)),
        net.conv(x, 3, qparams=gpuq.QParams([1, 2, 3], 0, axis=1)),
    )
    joined = net.op("cat", *parts, dim=1, qparams=gpuq.QParams([0.1, 0.1, 1, 2, 3], [3, 3, 0, 0, 0], axis=1))
    assert names(planned(net.finish(net.conv(joined, 5, groups=5))))[:4] == ["conv"] * 4


@pytest.mark.parametrize("numerics", ["onnx", "tflite"])
def test_unsigned_models_are_signed_inside(numerics):
    net = Network(dtype=torch.uint8, numerics=numerics, quantized_input=True)
    x = net.conv(net.graph.add("max_pool", net.conv(net.x, 16, clamp=(3, 200)), kernel_size=2), 16)
    x = net.op("avg_pool", net.op("add", x, net.conv(x, 16, 3, groups=16)), kernel_size=2)
    specs = planned(net.finish(net.conv(x, 16)))
    assert [spec.dtype for spec in specs] == [torch.int8] * 6 + [torch.uint8]


@pytest.mark.parametrize("numerics", ["onnx", "tflite", "xnnpack"])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        *[(op, {"activation": a}) for op in ("add", "sub", "mul") for a in (None, "relu6", "hardswish")],
        ("cat", {"dim": 1}),
        ("requantize", {}),
        ("softmax", {"dim": 2}),
        ("mean", {"dims": (1,)}),
        ("avg_pool", {"kernel_size": 2, "stride": 1}),
        ("adaptive_avg_pool", {"output_size": 40}),
        ("resize", {"scale_factor": 2, "mode": "bilinear"}),
    ],
)
def test_formulas_that_see_stored_values_keep_their_bits(op, options, numerics, reference):
    for seed in range(4):
        net = Network(seed, torch.uint8, numerics, channels=6, size=48, quantized_input=True)
        count = 2 if op in ("add", "sub", "mul", "cat") else 1
        tables = [net.constant((256,), net.random.choice((net.shared, net.qparams()))) for _ in range(count)]
        views = net.x, net.graph.add("permute", net.x, dims=(0, 1, 3, 2))
        inputs = [net.graph.add("lookup", view, table) for view, table in zip(views, tables)]
        graph = net.finish(net.graph.add("dequantize", net.op(op, *inputs, **options)))
        assert_same(Model(graph)(example(graph)), evaluate(graph, example(graph)))


def test_values_are_dropped_after_their_last_read(reference):
    net = Network()
    x = net.x
    for _ in range(6):
        x = net.conv(x, 16)
    graph, results = net.finish(x), []
    for _, result in Model(graph).walk(example(graph)):
        results.append(weakref.ref(result.data))
        assert sum(result() is not None for result in results) <= 2
    assert len(results) == 6


@pytest.mark.parametrize("zero_point", [-128, -100])
def test_zeros_are_a_max_pools_padding_only_if_nothing_is_below_them(zero_point, reference):
    net = Network()
    y = net.conv(net.x, 16, 3, qparams=gpuq.QParams(0.05, zero_point))
    graph = net.finish(net.graph.add("max_pool", net.graph.add("pad", y, pad=(1, 2, 1, 0)), kernel_size=2))
    model, x = Model(graph), example(graph)
    assert ("pad" in [node.op for node, _ in model.walk(x)]) == (zero_point > -128)
    assert torch.equal(model(x), evaluate(graph, x).data)
