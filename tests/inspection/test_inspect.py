import json
from dataclasses import replace
from math import prod
from unittest import mock

import pytest
import torch

import gpuq
from benchmarks import targets
from gpuq import catalog, gpus
from gpuq.cli import main
from gpuq.inspection.figures import figures
from gpuq.inspection.layers import LayerReport
from gpuq.inspection.machine_code import MachineCode
from gpuq.inspection.planning import planned_calls
from gpuq.inspection.tables import print_figures, print_layers
from tests.inspection.models import resnet_start
from tests.support import run_python


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """From the command, for a user who has the interpreter switched on."""
    path = tmp_path_factory.mktemp("inspect") / "model.safetensors"
    gpuq.save(resnet_start(), path)
    done = run_python("-m", "gpuq", "inspect", path, "--batch=256", "--json", "--strict", interpret=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def layers(report):
    return [
        LayerReport(**{**layer, "kernels": [MachineCode(**kernel) for kernel in layer["kernels"]]})
        for layer in report["layers"]
    ]


def test_a_sample_of_layers_meets_resnet50s_targets(report):
    missed = {goal.name for goal in targets.goals(report) if goal.verdict != "reach met"}
    # The first layer weighs too much in so short a model.
    assert missed <= {"useful tensor-core multiplies"}


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"tile_loads": {"narrow": 1}}, 0),
        ({"spilled_bytes": 8}, 1),
        ({"approximate_divisions": 1}, 1),
        ({"serialized": True}, 1),
        ({"tensor_core": None}, 1),
    ],
)
def test_strict_fails_on_faults_and_not_on_slow_code(layers, capsys, change, status):
    conv = next(layer for layer in layers if layer.kind == "dense")
    changed = [replace(conv, kernels=[replace(kernel, **change) for kernel in conv.kernels])]
    with (
        mock.patch("gpuq.cli.inspect.INTERPRETED", False),
        mock.patch("gpuq.catalog.open_model", return_value=resnet_start(16)),
        mock.patch("gpuq.inspection.layers.inspect_calls", return_value=changed),
    ):
        assert main(["inspect", "model", "--strict"]) == status
        assert ("FAILED" in capsys.readouterr().out) == bool(status)
        assert main(["inspect", "model"]) == 0


def test_a_model_is_counted_at_another_shape(layers, capsys):
    model = catalog.quantized(torch.nn.Conv2d(3, 64, 7, 2, 3), 16)
    with (
        mock.patch("gpuq.cli.inspect.INTERPRETED", False),
        mock.patch("gpuq.catalog.open_model", return_value=model),
        mock.patch("gpuq.inspection.layers.inspect_calls", return_value=layers) as inspect_calls,
    ):
        assert main(["inspect", "model", "--batch=2", "--shape=3x64x96"]) == 0
    assert str(model.traffic((2, 3, 64, 96))) in capsys.readouterr().out
    assert inspect_calls.call_args.args[0][0].operations == 2 * 2 * 32 * 48 * 64 * 3 * 7 * 7


def test_each_layer_is_described(layers):
    first, _, last, to_nchw = layers
    assert [layer.kind for layer in layers] == ["first", "dense", "dense", None]
    assert last.name == "3x3 + 1x1"
    assert (to_nchw.op, to_nchw.kernels, to_nchw.traffic) == ("copy", [], 2 * 256 * 64 * 56 * 56)
    assert {layer.kernels[-1].tensor_core for layer in (first, last)} == {"IGMMA"}
    assert first.kernels[0].tensor_core is None
    assert sorted(last.kernels[0].tile_loads.values()) == [16, 16]  # TMA, and the residual
    assert last.traffic == 3 * 256 * 64 * 56 * 56 + 10 * 64 * 64 + 2 * 4 * 64
    assert last.floor_seconds == pytest.approx(last.traffic / 3.0e12)
    assert first.operations == 2 * 256 * 64 * 112 * 112 * 3 * 49
    assert first.traffic > 256 * (2 * 3 * 224 * 224 + 64 * 56 * 56) * 1.2  # its input is staged


def test_layers_that_read_or_return_floats_are_described(tmp_path):
    padded = torch.nn.Conv2d(32, 32, 3, padding=1)
    source = torch.nn.Sequential(padded, torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(32 * 64, 10))
    model = gpuq.quantize_model(source.eval(), torch.randn(4, 32, 8, 8), check=False)
    gpuq.save(model, tmp_path / "model.gpuq")
    done = run_python("-m", "gpuq", "inspect", tmp_path / "model.gpuq", "--json", "--strict", "--traceback")
    assert done.returncode == 0, done.stderr
    first, last = (layer for layer in json.loads(done.stdout)["layers"] if layer["kind"])
    assert first["plain_ending"] and first["main_loops"] and not last["plain_ending"]


def test_names_from_a_file_stay_text(layers, capsys):
    print_layers(layers)
    print_figures(figures(layers, 256))
    assert r"pool [bold]\x1b[2J" in capsys.readouterr().out


def test_faults_in_a_kernel_are_found():
    done = run_python("-m", "tests.inspection.faulty_kernel")
    assert done.returncode == 0, done.stderr
    code = json.loads(done.stdout)
    assert code["spilled_bytes"] > 0
    assert code["approximate_divisions"] > 0
    assert list(code["tile_loads"].values()) == [1]
    assert code["tensor_core"] is None


def test_a_wait_that_ptxas_adds_is_found():
    done = run_python("-m", "tests.inspection.waiting_kernel")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [False, True]


@pytest.fixture(scope="module")
def resnet50():
    pytest.importorskip("torchvision")
    return catalog.open_model("resnet50")


def test_resnet50_keeps_to_its_launches_traffic_and_useful_multiplies(resnet50):
    calls = planned_calls(resnet50, 256, gpus.typical("sm90"))
    calls = [call for call in calls if call.plan.spec.dtype != torch.float16]
    launches = [step for call in calls for step in call.plan.launches]
    assert len(launches) <= 40
    assert 13e6 < sum(call.traffic for call in calls) / 256 <= 21e6
    assert 0.85 <= sum(call.operations for call in calls) / (2 * sum(s.multiplies for s in launches)) <= 1


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90"])
def test_one_image_takes_few_launches_and_fills_the_card(resnet50, arch):
    gpu = gpus.typical(arch)
    calls = planned_calls(resnet50, 1, gpu)
    assert sum(len(call.plan.launches) for call in calls) <= 55
    idle = [c.name for c in calls if c.layers and 2 * prod(c.plan.launches[-1].grid) < gpu.processors]
    assert not idle
