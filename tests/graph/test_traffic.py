"""Launches and bytes against fp16's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpuq.graph.ir import Graph, Ref
from gpuq.graph.model import Model
from tests.quantizer.models import images, quantized


def convs():
    return nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 16, 1))


def test_the_counts_follow_the_input_shape():
    model = quantized(convs(), images(4, 16, 8, 8))
    assert model.report.traffic == model.traffic((4, 16, 8, 8))
    traffic, pixels = model.traffic((8, 16, 64, 64)), 8 * 64 * 64
    weights = 32 * 16 * 9 + 32 + 16 * 32 + 16
    assert traffic.fp16_bytes == 2 * (pixels * (16 + 32 + 32) + pixels // 4 * (32 + 32 + 16) + weights)
    assert traffic.fp16_launches == 3
    (pool,) = [step for step in traffic.steps if step.layers == ("2",)]
    assert (pool.launches, pool.bytes, pool.fp16_bytes) == (1, pixels * 40, pixels * 80)
    assert traffic.ratio < 1
    assert "will not beat" not in str(traffic)


def test_the_report_names_the_float_layer_at_fault():
    report = quantized(convs(), images(4, 16, 16, 16), keep_float="0").report
    assert report.traffic.ratio > 1
    assert next(iter(report.traffic.excess)) == "0"
    assert "int8 will not beat fp16 on bytes. The layers at fault: 0 (+" in report.summary()


def test_every_pass_of_pytorch_is_counted():
    graph = Graph()
    x = graph.input("x", (2, 8, 4, 4))
    weight = graph.constant(torch.ones(8))
    graph.outputs = graph.add("affine", x, weight, weight, activation="relu")
    traffic, values = Model(graph).traffic(), 2 * 8 * 4 * 4
    # To float32 and back, and a product, a sum and the ReLU between.
    assert (traffic.launches, traffic.bytes) == (5, 2 * 6 * values + 3 * 8 * values + 2 * 4 * 8)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.project, self.attend = nn.Linear(16, 48), attend

    def forward(self, x):
        return self.attend(*self.project(x).chunk(3, -1))


@pytest.mark.parametrize(
    "attend",
    [
        F.scaled_dot_product_attention,
        lambda q, k, v: (q @ k.transpose(1, 2) / 4).softmax(-1) @ v,
        lambda q, k, v: torch.einsum("bij,bjc->bic", torch.einsum("...ic,...jc", q, k).softmax(-1), v),
    ],
)
def test_attention_counts_alike_however_it_is_written(attend):
    report = quantized(Attention(attend), images(2, 24, 16), check=False).report
    linear, attention = 2 * 24 * 16 * 48, 2 * 2 * 24 * 24 * 16
    assert report.int8_share == pytest.approx(linear / (linear + attention))
    assert report.traffic.fp16_launches == 2
    assert report.traffic.fp16_bytes == 2 * (2 * 24 * (16 + 48 + 4 * 16) + 17 * 48)


def test_a_product_with_a_bias_counts_its_factors():
    graph = Graph()
    x, weight = graph.input("x", (2, 8)), graph.constant(torch.ones(8, 3))
    graph.outputs = graph.add(
        "aten", graph.constant(torch.ones(3)), target="addmm.default", args=(Ref(x), Ref(weight))
    )
    assert [layer.multiplies for layer in Model(graph).layers()] == [2 * 8 * 3]


def test_wrong_shapes_are_refused():
    model = quantized(convs(), images(2, 16, 8, 8), check=False)
    with pytest.raises(ValueError, match=r"must have shape \(any, 16, any, any\)"):
        model.traffic((1, 3, 8, 8))
    with pytest.raises(TypeError, match="one shape for each of the inputs"):
        model.traffic(1, 16, 8, 8)
