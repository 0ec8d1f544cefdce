"""Fused layers give the bits of the separate ones, in every form that the pass can make."""

import random
import re
from dataclasses import replace

import pytest

from gpuq import Config, gpus, launch
from gpuq.graph.model import Model
from gpuq.inspection.planning import planned_calls
from gpuq.ops.conv.choices import kernel_for
from gpuq.ops.conv.fused import Fused
from gpuq.runtime.probe import Probe
from tests.graph import odd_blocks
from tests.graph.blocks import (
    averaged,
    bottleneck,
    dense_block,
    eager_fusion,
    inverted_residual,
    network,
    pooled_stem,
    squeeze_excite,
    stem,
    strided_inverted_residual,
    table,
)
from tests.graph.networks import Network, example
from tests.kernels.real_blocks import BLOCKS as BLOCKS_AT_SIZE
from tests.support import DEVICE, assert_kernel_matches, present_gpu


@pytest.fixture
def eager():
    with eager_fusion():
        yield


# Each with the words that the key of one of its fused layers has.
BLOCKS = {
    "bottleneck": (bottleneck, ["link0(", "residual", "link1("]),
    "shortcut": (lambda seed: bottleneck(seed, shortcut=True), ["link0(", "shortcut(", "link1("]),
    "imported add": (lambda seed: bottleneck(seed, imported=True), ["link0(", "then-", "link1("]),
    "imported shortcut": (lambda seed: bottleneck(seed, True, True), ["shortcut(", "then-"]),
    "inverted residual": (inverted_residual, ["c1>1", "link0(", "link1("]),
    "5x5": (lambda seed: inverted_residual(seed, 5), ["k5x5", "link0("]),
    "halo": (strided_inverted_residual, ["kept link0(", "s2x2", "link1("]),
    "squeeze-excite": (squeeze_excite, ["gated"]),
    "dense block": (dense_block, ["affine"]),
    "table": (table, ["then-lookup"]),
    "stem": (stem, []),
    "pooled stem": (pooled_stem, ["max-pool"]),
    "averaged": (averaged, ["mean-pool"]),
}


def fused_calls(model, batch, gpu):
    return [call for call in planned_calls(model, batch, gpu) if call.call and call.call.op is Fused]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", BLOCKS)
def test_a_fused_block_gives_the_reference_bits(eager, name, seed):
    build, words = BLOCKS[name]
    graph = build(seed)
    model, batch = Model(graph).to(DEVICE), 1 + seed % 3
    keys = [call.layers[0].key for call in fused_calls(model, batch, present_gpu())]
    assert any(all(word in key for word in words) for key in keys), keys
    assert_kernel_matches(model, example(graph, batch, device=DEVICE))


@pytest.mark.parametrize("build", odd_blocks.KEYS, ids=lambda build: build.__name__)
def test_an_odd_block_gives_the_reference_bits(eager, build):
    graph = build()
    model, batch = Model(graph).to(DEVICE), graph.inputs[0].shape[0]
    keys = [call.layers[0].key for call in fused_calls(model, batch, present_gpu())]
    assert any(re.search(odd_blocks.KEYS[build], key) for key in keys), keys
    assert_kernel_matches(model, example(graph, batch, device=DEVICE))


@pytest.mark.parametrize("seed", range(4, 8))
@pytest.mark.parametrize("name", ["bottleneck", "shortcut", "inverted residual", "pooled stem", "averaged"])
def test_any_candidate_of_a_fused_kernel_gives_the_reference_bits(eager, name, seed):
    model, gpu = Model(BLOCKS[name][0](seed)).to(DEVICE), present_gpu()
    call = max(fused_calls(model, 3, gpu), key=lambda call: len(call.layers[0].links))
    config = random.Random(seed).choice(call.plan.spec.tunables()[0].candidates(gpu))
    assert re.search("chain|pool|mean", config.kernel)
    assert Probe(call.call, model.device).fault(launch.backend_for(model.device), [config]) is None


@pytest.mark.parametrize(("seed", "height", "width"), [(5, 2, 2), (6, 1, 2), (7, 2, 1)])
def test_any_patch_of_a_halo_chain_gives_the_reference_bits(eager, seed, height, width):
    model = Model(strided_inverted_residual(seed)).to(DEVICE)
    (call,) = fused_calls(model, 7, present_gpu())
    config = Config("halo_chain", 64, 32, height, stages=1, columns=width)
    assert Probe(call.call, model.device).fault(launch.backend_for(model.device), [config]) is None


def test_the_check_at_first_use_repeats_a_halo_chain_by_its_stride():
    model, gpu = BLOCKS_AT_SIZE["inverted 16, strided"]().to(DEVICE), gpus.typical("sm90")
    (call,) = fused_calls(model, 256, gpu)
    assert call.plan.config.kernel == "halo_chain"
    probe = Probe(call.call, model.device, {0: 1, 2: 38, 3: 26})
    assert probe.fault(launch.backend_for(model.device), call.plan.configs) is None


@pytest.mark.parametrize("seed", range(12))
def test_any_graph_gives_the_reference_bits_with_all_that_can_fuse(eager, seed):
    net = network(seed, 16)
    values = [net.x]
    for _ in range(5):
        values.append(net.block(values[-1], values))
        if net.random.random() < 0.6:
            values.append(net.conv(values[-1], net.random.choice((16, 24, 40))))
    graph = net.finish([values[-1], net.random.choice(values[1:])])
    assert_kernel_matches(Model(graph).to(DEVICE), example(graph, device=DEVICE))


@pytest.mark.parametrize("build", [lambda: averaged(2), lambda: averaged(3), lambda: pooled_stem(1, 45)])
def test_the_check_at_first_use_resizes_a_pooled_layer(eager, build):
    model, gpu = Model(build()).to(DEVICE), present_gpu()
    backend, (call,) = launch.backend_for(model.device), fused_calls(model, 9, gpu)
    probe = Probe.of_kernels(call.call, call.plan, backend)
    assert call.layers[0].pool and probe.call.spec.shape != call.plan.spec.shape
    assert probe.fault(backend, call.plan.configs) is None


def test_a_persistent_block_gates_each_of_its_tiles(eager):
    model, gpu = Model(squeeze_excite(0)).to(DEVICE), replace(present_gpu(), processors=1)
    (call,) = (call for call in fused_calls(model, 40, gpu) if call.layers[0].gated)
    config = Config("gemm", 64, 32, 32, stages=2, persistent=True)
    kernel = kernel_for(call.layers[0], config, gpu)
    assert kernel.row_tiles > kernel.blocks_per_column
    assert Probe(call.call, model.device).fault(launch.backend_for(model.device), [config], gpu) is None


@pytest.mark.parametrize("options", [{"activation": "silu"}, {"post_affine": (-1.0, 0.0)}], ids=str)
def test_sums_are_not_pooled_if_the_epilogue_changes_their_order(eager, options):
    net = network(0, 3, numerics="onnx")
    graph = net.finish(net.graph.add("max_pool", net.conv(net.x, 16, 3, **options), kernel_size=2))
    model = Model(graph).to(DEVICE)
    assert not any(call.layers[0].pool for call in fused_calls(model, 2, present_gpu()))
    assert_kernel_matches(model, example(graph, device=DEVICE))


def test_a_result_that_is_needed_before_the_chain_would_end_is_not_fused(eager):
    net = network(0, 16)
    first = net.conv(net.x, 16, 3)
    pooled = net.graph.add("max_pool", first, kernel_size=3, stride=1, padding=1)
    graph = net.finish(net.conv(first, 16, residual=pooled))
    model = Model(graph).to(DEVICE)
    assert not fused_calls(model, 2, present_gpu())
    assert_kernel_matches(model, example(graph, device=DEVICE))


def test_the_cost_model_fuses_a_large_batch_and_not_one_image():
    net = Network(channels=128, size=56, quantized_input=True)
    net.weight_zero_points = False
    model, gpu = Model(net.finish(net.conv(net.conv(net.x, 128, 3, stride=2), 512))), gpus.typical("sm90")
    assert [len(fused_calls(model, batch, gpu)) for batch in (1, 256)] == [0, 1]


def test_walk_and_layers_show_every_layer_of_a_fused_model(eager):
    graph = bottleneck(0)
    model, x = Model(graph).to(DEVICE), example(graph, device=DEVICE)
    model(x)
    names = {node.name for node in graph.nodes}
    assert names <= {layer.name for layer in model.layers()} & {node.name for node, _ in model.walk(x)}
