"""A model that normalizes camera frames itself reads their bytes once, and keeps its bits."""

import pytest
import torch

import gpuq
from gpuq import gpus
from gpuq.graph.evaluate import evaluate
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from gpuq.inspection.planning import planned_calls
from tests.graph.blocks import no_fusion
from tests.graph.networks import Network
from tests.quantizer.models import Net
from tests.support import DEVICE, assert_kernel_matches

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def planes(x):
    return x.permute(0, 3, 1, 2)


def normalized(x):
    return (x / 255 - MEAN.view(1, 3, 1, 1)) / DEVIATION.view(1, 3, 1, 1)


FOLDED = {
    "permute first": lambda x: normalized(planes(x).float()),
    "permute last": lambda x: planes((x / 255 - MEAN) / DEVIATION).contiguous(),
    "in place": lambda x: planes(x).to(torch.float32).div(255).sub_(MEAN[:, None, None]),
    "flipped channels": lambda x: normalized(planes(x.flip(-1))),
    "indexed channels": lambda x: normalized(planes(x[..., [2, 0, 1]]).float()),
    "alpha": lambda x: normalized(planes(x[..., :3]).float()),
    "gamma": lambda x: (planes(x) / 255).sqrt().clamp(0.1, 0.9) * 2 - 1,
}
NOT_FOLDED = {
    "mirrored": lambda x: normalized(planes(x).float()).flip(-1),
    "vignette": lambda x: planes(x).float() * torch.linspace(0.5, 1, 14),
    "own mean": lambda x: planes(x).float() - x.float().mean(),
}


class Camera(torch.nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.first, self.last = (
            prepare,
            torch.nn.Conv2d(3, 16, 3, 2, 1),
            torch.nn.Conv2d(16, 4, 1),
        )

    def forward(self, frames):
        return self.last(self.first(self.prepare(frames)).relu())


def camera(prepare, channels=3):
    torch.manual_seed(0)
    frames = torch.randint(0, 256, (3, 11, 14, channels), dtype=torch.uint8)
    return gpuq.quantize_model(Camera(prepare).eval(), [frames]), frames


def first_launches(model):
    return [step.name for step in planned_calls(model, 2, gpus.typical("sm90"))[0].plan.launches]


def assert_keeps_the_graphs_bits(model, frames):
    with gpuq.use_reference():
        expected = evaluate(model.graph, frames)
    assert torch.equal(model.to(DEVICE)(frames.to(DEVICE)).cpu(), getattr(expected, "data", expected))


@pytest.mark.parametrize("name", FOLDED)
def test_the_staging_normalizes_frames(name):
    model, frames = camera(FOLDED[name], 4 if name == "alpha" else 3)
    assert first_launches(model)[0] == "space_to_depth"
    assert model.report.float_layers == []
    assert_keeps_the_graphs_bits(model, frames)
    assert_kernel_matches(model, frames.to(DEVICE))


@pytest.mark.parametrize("name", NOT_FOLDED)
def test_what_depends_on_the_place_is_no_table(name):
    model, frames = camera(NOT_FOLDED[name])
    assert not first_launches(model)
    with gpuq.use_reference():
        assert torch.equal(model(frames), evaluate(model.graph, frames))


def test_floats_that_something_else_reads_are_reported():
    model = Net(lambda m, x: (m.conv((y := planes(x) / 255) - 0.5), y), conv=torch.nn.Conv2d(3, 16, 3))
    frames = torch.arange(240, dtype=torch.uint8).view(2, 5, 8, 3)
    assert gpuq.quantize_model(model, [frames]).report.float_layers == ["div"]


def test_the_tables_run_alone_too():
    model, frames = camera(FOLDED["indexed channels"])
    with no_fusion():
        assert set(first_launches(model)) == {"elementwise"}
        assert_kernel_matches(model.to(DEVICE), frames.to(DEVICE))


def test_a_model_of_frames_is_saved_and_exported(tmp_path):
    model, frames = camera(FOLDED["flipped channels"])
    gpuq.save(model, tmp_path / "camera.gpuq")
    assert torch.equal(gpuq.load(tmp_path / "camera.gpuq")(frames), model(frames))
    assert torch.equal(torch.export.export(model, (frames,)).module()(frames), model(frames))


def test_the_staging_requantizes_a_files_uint8_input():
    net = Network(numerics="tflite")
    net.graph = Graph()
    x = net.graph.input("x", (2, 9, 8, 3), torch.uint8, gpuq.QParams(1 / 128, 127, torch.uint8))
    x = net.graph.add("permute", net.op("requantize", x), dims=(0, 3, 1, 2))
    model = Model(net.finish(net.conv(x, 16, 3, stride=2)))
    assert first_launches(model)[0] == "space_to_depth"
    frames = torch.randint(
        0, 256, (2, 9, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    assert_keeps_the_graphs_bits(model, frames)


@pytest.mark.parametrize("scale", [0.0123, 3e-19, 1e-30, 1e30])
def test_the_staging_divides_as_the_reference_does(scale):
    """On ties and their neighbours, and on values that are huge or no number. The layer passes them on."""
    ties = (torch.arange(-140, 140) + 0.5) * scale
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-45])
    x = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), odd]).view(1, 1, 18, 47)
    one = gpuq.QTensor(torch.ones(1, 1, 1, 1, dtype=torch.int8, device=DEVICE), gpuq.QParams(1.0))
    _, launches = assert_kernel_matches(gpuq.conv2d, x.to(DEVICE), one, input_qparams=gpuq.QParams(scale, 5))
    assert "space_to_depth" in [step.name for step in launches]
