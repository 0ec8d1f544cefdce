"""A multiply in the launch of the add that reads it gives the bits of the two apart."""

import pytest
import torch

from gpuq import QParams, launch
from gpuq.graph.model import Model
from gpuq.inspection.planning import planned_calls
from gpuq.runtime.probe import Probe
from tests.graph.blocks import excited_residual, network, no_fusion
from tests.graph.networks import example
from tests.support import DEVICE, assert_kernel_matches, present_gpu


def fused_calls(model, batch=2):
    return [call for call in planned_calls(model, batch, present_gpu()) if call.op == "mul_add"]


def gated(net, **options):
    return net.op("mul", net.x, net.constant((16, 1, 1), net.qparams()), **options)


def check(graph, count):
    model = Model(graph).to(DEVICE)
    assert len(fused_calls(model)) == count
    assert_kernel_matches(model, example(graph, device=DEVICE))


@pytest.mark.parametrize("seed", range(24))
def test_any_numerics_and_order_give_the_reference_bits(seed):
    check(excited_residual(seed), 1)


@pytest.mark.parametrize("seed", range(6))
def test_the_check_at_first_use_resizes_it(seed):
    model = Model(excited_residual(seed)).to(DEVICE)
    backend, (call,) = launch.backend_for(model.device), fused_calls(model, 3000)
    probe = Probe.of_kernels(call.call, call.plan, backend)
    assert probe.call.spec.shape[0] < 3000
    assert probe.fault(backend, ()) is None


def test_the_product_is_neither_written_nor_read():
    net = network(0, 16, size=10)
    graph = net.finish(net.op("add", gated(net), net.x))

    def traffic():
        return sum(call.traffic for call in planned_calls(Model(graph), 2, present_gpu()))

    with no_fusion():
        apart = traffic()
    assert apart - traffic() == 2 * (2 * 16 * 10 * 10)


def test_the_product_has_a_type_of_its_own():
    net = network(0, 16, dtype=torch.int8, numerics="onnx")
    product = gated(net, qparams=QParams(0.125, 3, torch.uint8))
    check(net.finish(net.op("add", net.x, product)), 1)


@pytest.mark.parametrize("factor", [(), (1,), (5, 1, 1), (7, 1), (2, 1, 1, 1)], ids=str)
def test_odd_sizes_and_any_broadcast(factor):
    net = network(len(factor), 5, size=7)
    product = net.op("mul", net.x, net.constant(factor, net.qparams()))
    check(net.finish(net.op("add", net.constant(factor[1:], net.qparams()), product)), 1)


def test_of_two_products_one_stays_apart():
    net = network(0, 16)
    check(net.finish(net.op("add", gated(net), gated(net))), 1)


def test_two_whole_factors_are_not_kept_until_the_add():
    net = network(0, 16)
    check(net.finish(net.op("add", net.op("mul", net.x, net.conv(net.x, 16)), net.x)), 0)


@pytest.mark.parametrize(("numerics", "count"), [("onnx", 1), ("tflite", 0), ("xnnpack", 0)])
def test_fixed_point_constants_for_each_channel_would_spill(numerics, count):
    net = network(0, 16, numerics=numerics)
    check(net.finish(net.op("add", gated(net, qparams=net.qparams(16)), net.x)), count)


def _returned(net, product):
    return [product, net.op("add", product, net.x)]


def _added_to_itself(net, product):
    return net.op("add", product, product)


def _transposed(net, product):
    return net.op("add", net.graph.add("permute", product, dims=(0, 1, 3, 2)), net.x)


def _rescaled(net, product):
    return net.op("add", net.graph.add("reinterpret", product, qparams=QParams(0.3, 7, net.dtype)), net.x)


def _repeated(net, product):
    return net.op("add", product, net.constant((3, 1, 1, 1, 1), net.qparams()))


@pytest.mark.parametrize("use", [_returned, _added_to_itself, _transposed, _rescaled, _repeated])
def test_a_product_that_is_used_otherwise_stays_apart(use):
    net = network(0, 16)
    check(net.finish(use(net, gated(net))), 0)
