"""Split-K's counters: launches that can run at the same time must never share them."""

from unittest import mock

import pytest
import torch

import gpuq
from gpuq import Config, QParams, gpus
from gpuq.runtime import cuda
from tests.runtime.test_cuda import captured
from tests.support import assert_kernel_matches, assert_same, random_q


def split_layer():
    weight = gpuq.pack(random_q((96, 256, 3, 3), QParams(0.001)))
    config = Config("gemm", 32, 32, 64, split_k=9)
    return lambda x: gpuq.conv2d(x, weight, padding=1, qparams=QParams(0.3), config=config).data


def images(count):
    return [random_q((1, 256, 7, 7), seed=seed, channels_last=True) for seed in range(count)]


def test_each_stream_and_each_graph_has_its_own():
    device = cuda.Cuda(0, gpus.typical("sm90"))
    device.zeros = lambda count: torch.zeros(count, dtype=torch.int32)
    with mock.patch.object(device, "runs_now", return_value=True):
        first, other = device.counters(1, 8), device.counters(2, 8)
        assert device.counters(1, 4) is first
        assert len(device.counters(2, 9)) == 9
    with mock.patch.object(device, "runs_now", return_value=False):
        graphs = [device.counters(1, 8) for _ in range(2)]
    assert len({tensor.data_ptr() for tensor in (first, other, *graphs)}) == 4


def test_a_launch_leaves_them_ready_for_the_next():
    layer = split_layer()
    for x in images(2):
        _, launches = assert_kernel_matches(layer, x)
        assert [step.name for step in launches if step.name != "fold"] == ["conv_gemm"]


@pytest.mark.gpu
def test_streams_and_graphs_run_a_split_sum_at_once():
    layer, inputs = split_layer(), images(4)
    expected = [layer(x) for x in inputs]
    graphs, streams = [captured(layer, x) for x in inputs[:2]], [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = [[] for _ in inputs]
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # so that all four queues are full when they start
    for _ in range(100):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if index < len(graphs):
                    graphs[index][0].replay()
                results[index].append(
                    graphs[index][1].clone() if index < len(graphs) else layer(inputs[index])
                )
    torch.cuda.synchronize()
    assert_same(results, [[y] * 100 for y in expected])
