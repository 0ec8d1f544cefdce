"""`gpuq.compare` against figures that are worked out here on all the data at once."""

import copy
from dataclasses import dataclass
from math import inf

import pytest
import torch
from torch import nn

import gpuq

pytestmark = pytest.mark.usefixtures("reference")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.second = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 1),
        )
        self.masks, self.age = nn.Conv2d(8, 4, 1), nn.Linear(8, 1)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        x = (self.second(x) + x).relu()
        masks = self.masks(x)
        return {"masks": masks, "extra": (self.age(x.mean((2, 3))), masks.argmax(1))}


def error(actual, expected):
    return pytest.approx(float((actual - expected).square().mean().sqrt() / expected.std(correction=0)), 1e-3)


def compared(actual, expected, data, **options):
    return gpuq.compare(Function(actual), Function(expected), data, **options)


@pytest.fixture(scope="module")
def heads():
    torch.manual_seed(0)
    source, x = Heads().eval(), torch.randn(14, 3, 8, 8)
    with gpuq.use_reference():
        return source, gpuq.quantize_model(source, x, check=False), x


@torch.no_grad()
def test_every_kind_of_output_and_each_layer(heads):
    source, model, x = heads
    x = torch.cat([x, 3 * x[:1]])
    training = copy.deepcopy(source).train()
    result = gpuq.compare(model, training, ((part, torch.zeros(len(part))) for part in x.split(4)))
    assert training.training and torch.equal(training.norm.running_mean, source.norm.running_mean)

    actual, expected = model(x), source(x)
    assert list(result.outputs) == ["masks", "extra[0]", "extra[1]"] and result.inputs == 15
    masks, age, labels = result.outputs.values()
    assert masks.error == error(actual["masks"], expected["masks"]) == result.layers["masks"].error
    assert age.error == error(actual["extra"][0], expected["extra"][0]) and age.agreement is None
    same = float((actual["extra"][1] == expected["extra"][1]).double().mean())
    assert masks.agreement == labels.agreement == result.agreement == pytest.approx(same) and same < 1
    assert result.most_changed[0].input == 14 and len({c.input for c in result.most_changed}) == 10
    assert {"conv", "second", "age"} < set(result.layers)
    beyond = float((x.abs() > 1.03 * x[:14].abs().max()).double().mean())
    assert result.layers["x.quantize"].clipped == pytest.approx(beyond, abs=0.01) and beyond > 0.01


def test_layers_are_paired_with_their_fused_results(heads):
    source, model, x = heads
    result = gpuq.compare(gpuq.capture(model, x), source, x, class_dim=None)
    assert all(0 < layer.error < 0.05 for name, layer in result.layers.items() if name != "age")
    assert result.outputs["masks"].agreement is None and "second" in repr(result)
    pytest.importorskip("matplotlib")
    assert len(result.plot().axes[0].patches) == len(result.layers) + 3


def test_layers_that_cannot_be_paired_are_said_to_be(heads):
    source, model, x = heads
    result = gpuq.compare(model, nn.Sequential(source), x)
    assert (
        not result.layers
        and "do not name them alike" in repr(result)
        and result.outputs["masks"].error < 0.05
    )


def test_a_small_variance_beside_a_large_mean():
    x = 1000 + torch.arange(40.0).view(40, 1) / 8
    result = compared(lambda x: x + 0.5, lambda x: x, x.split(3))
    assert result.error == error(x + 0.5, x) and result.outputs["output"].largest == 0.5


def test_changed_classes_are_named():
    x = torch.tensor([[0.0, 1, 2], [3, 1, 2]])
    result = compared(lambda x: x.clamp(max=1.5) * torch.tensor([1, 1, 1.1]), lambda x: x, x)
    assert result.agreement == 0.5
    assert [(c.input, c.reference_class, c.model_class) for c in result.most_changed] == [
        (1, 0, 2),
        (0, 2, 2),
    ]


def test_nan_is_an_error_unless_both_have_it():
    x = torch.tensor([[1.0, 4], [-1, 0]])
    assert compared(torch.log, torch.log, x).error == 0
    result = compared(torch.sqrt, torch.abs, x)
    assert (
        result.error == inf and result.most_changed[0][:3] == (1, "output", inf) and result.agreement == 0.5
    )


def test_results_whose_shapes_depend_on_the_data():
    result = compared(
        lambda x: x[x > 1], lambda x: x[x > 0], [torch.tensor([[2.0, 3]]), torch.tensor([[1.0, 3]])]
    )
    assert result.outputs["output"].other_shapes == 1 and [c.input for c in result.most_changed] == [1]


def test_no_result_of_the_same_shape_is_not_no_error():
    result = compared(lambda x: x[x > 1], lambda x: x[x > 0], [torch.tensor([[1.0, 3]])])
    assert result.error == inf and "unknown" in str(result) and "0.0%" not in str(result)


def test_outputs_are_paired_by_name_or_else_by_position():
    @dataclass
    class Pair:
        a: torch.Tensor
        b: torch.Tensor

    x = torch.rand(3, 2)
    assert compared(lambda x: {"b": -x, "a": x}, lambda x: Pair(x, -x), x).error == 0
    assert list(compared(lambda x: (x, -x), lambda x: Pair(x, -x), x).outputs) == ["a", "b"]
    with pytest.raises(ValueError, match=r"returns \['c', 'a'\], but the reference returns \['a', 'b'\]"):
        compared(lambda x: {"c": x, "a": x}, lambda x: Pair(x, -x), x)


def test_bad_arguments(heads):
    source, model, x = heads
    with pytest.raises(ValueError, match="data holds no inputs"):
        gpuq.compare(model, source, [])
    with pytest.raises(ValueError, match="data batch 0 holds NaN"):
        gpuq.compare(model, source, x * torch.nan)
    with pytest.raises(TypeError, match="reference must be a torch"):
        gpuq.compare(model, "resnet18", x)
    with pytest.raises(ValueError, match=r"shape \(14, 3, 8, 8\), but the reference's has \(14, 192\)"):
        compared(lambda x: x, lambda x: x.flatten(1), x)
