import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import gpuq
from tests.cli.conftest import normalized, small_classifier

SCALING = ("--mean", 0.4, 0.5, 0.6, "--std", 0.2, 0.3, 0.25)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected.numpy(force=True)) / np.linalg.norm(expected.numpy(force=True))


def is_int8(path):
    return {layer.kind for layer in gpuq.load(path).layers() if layer.multiplies} == {"int8"}


def export(pixels, **options):
    pytest.importorskip("onnx")
    files = pytest.importorskip("tests.importers.onnx.files")
    return files.export(small_classifier(), normalized(pixels), "float.onnx", **options)


def test_from_a_timm_name_to_results(command, timm_model, photos):
    import timm
    from PIL import Image

    assert "Calibrated on 11 inputs" in command("quantize", timm_model, photos, "--out", "m.gpuq").out
    assert not command("run", "m.gpuq", photos, "--out", "y.npy").err
    model = timm.create_model(timm_model, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([transform(Image.open(path)) for path in sorted(photos.iterdir())])
    assert relative_error(np.load("y.npy"), model(x)) < 0.15


@pytest.mark.parametrize("any_batch", [True, False])
def test_from_an_onnx_file_to_results(command, photos, pixels, any_batch):
    source = export(pixels, any_batch=any_batch)
    (photos / "zz.jpg").touch()
    assert "zz.jpg" in command("quantize", source, photos, "--out", "m.gpuq", *SCALING, status=3).err
    command("run", "m.gpuq", photos, "--out", "y.npy", status=3)
    assert is_int8("m.gpuq")
    assert relative_error(np.load("y.npy"), small_classifier()(normalized(pixels))) < 0.03


@pytest.mark.parametrize("target", [None, "tensorrt"])
def test_to_an_onnx_file(command, photos, pixels, target):
    pytest.importorskip("onnxscript")
    source, options = export(pixels), ("--target", target) if target else ()
    Path("names.txt").write_text("a\nb\nc\nd\ne\n")
    printed = command(
        "quantize", source, photos, "--out", "m.onnx", "--classes", "names.txt", *SCALING, *options
    )
    assert not printed.err
    assert not command("run", "m.onnx", photos, "--out", "y.npy").err  # it remembers the preprocessing
    metadata = gpuq.load("m.onnx").metadata
    assert is_int8("m.onnx") and metadata["classes"] == list("abcde")
    assert metadata["target"] == (target or "onnxruntime")
    assert relative_error(np.load("y.npy"), small_classifier()(normalized(pixels))) < 0.03


def test_the_count_is_spread_over_all_inputs(command, pixels, monkeypatch):
    np.save("x.npy", x := normalized(pixels).numpy())
    seen, quantize_model = [], gpuq.quantize_model

    def spy(model, calibration, **options):
        seen.extend(calibration)
        return quantize_model(model, seen, **options)

    monkeypatch.setattr(gpuq, "quantize_model", spy)
    command("quantize", export(pixels), "x.npy", "--out", "m.gpuq", "--count", 3, "--no-check")
    np.testing.assert_array_equal(torch.cat(seen).cpu(), x[[0, 3, 7]])
    assert is_int8("m.gpuq")


def test_rows_of_nan_do_not_calibrate(command, pixels):
    source, x = export(pixels), normalized(pixels).numpy()
    np.save("clean.npy", x[:8])
    x[8:, 0, 0, 0] = np.nan
    np.save("x.npy", x)
    assert "on 8 inputs" in command("quantize", source, "x.npy", "--out", "a", "--no-check", status=3).out
    command("quantize", source, "clean.npy", "--out", "b", "--no-check")
    assert torch.equal(*(gpuq.load(name)(normalized(pixels)) for name in "ab"))


def test_mistakes(command, saved, photos, pixels):
    source = export(pixels)
    before = Path(source).read_bytes()
    assert "overwrite" in command("quantize", source, photos, "--out", source, status=1).err
    assert "own format" in command("quantize", source, photos, "--out", "int8.tflite", status=1).err
    assert "absent.onnx" in command("quantize", "absent.onnx", photos, "--out", "m", status=1).err
    assert "quantized already" in command("quantize", saved.path, photos, "--out", "m", status=1).err
    for path in photos.iterdir():
        path.write_bytes(b"")
    assert "no input could be read" in command("quantize", source, photos, "--out", "m", status=1).err
    assert Path(source).read_bytes() == before and not Path("m").exists()


@pytest.mark.parametrize("free", [True, False])
def test_from_an_exported_program_to_results(command, photos, pixels, free):
    shapes = [{0: torch.export.Dim.DYNAMIC}] if free else None
    program = torch.export.export(small_classifier(), (normalized(pixels[:4]),), dynamic_shapes=shapes)
    torch.export.save(program, "float.pt2")
    Path("names.txt").write_text("a\nb\nc\nd\ne\n")
    command(
        "quantize", "float.pt2", photos, "--out", "m.gpuq", "--classes", "names.txt", "--count", 9, *SCALING
    )
    command("run", "m.gpuq", photos, "--out", "y.npy", "--batch", 5)
    assert is_int8("m.gpuq") and gpuq.load("m.gpuq").metadata["classes"] == list("abcde")
    assert relative_error(np.load("y.npy"), small_classifier()(normalized(pixels))) < 0.03
    figures = json.loads(command("eval", "m.gpuq", photos, "--against", "float.pt2", "--json").out)
    assert figures["inputs"] == 11 and len(figures["layers"]) == 3
    assert 0 < figures["layers"]["3"]["error"] == pytest.approx(figures["outputs"]["output"]["error"], 1e-3)


def test_a_program_with_a_bounded_batch_to_an_onnx_files_layers(command, photos, pixels):
    pytest.importorskip("onnxscript")
    shapes = [{0: torch.export.Dim("batch", min=3, max=6)}]
    program = torch.export.export(small_classifier(), (normalized(pixels[:4]),), dynamic_shapes=shapes)
    torch.export.save(program, "float.pt2")
    command("quantize", "float.pt2", photos, "--out", "m.onnx", "--no-check", *SCALING)
    command("run", "m.onnx", photos, "--out", "y.npy")
    figures = json.loads(command("eval", "m.onnx", photos, "--against", "float.pt2", "--json").out)
    assert figures["inputs"] == 11 and "0" in figures["layers"] and not figures["notes"]
    error = figures["outputs"]["output"]["error"]
    assert 0 < figures["layers"]["3"]["error"] == pytest.approx(error, 1e-3)


def test_a_program_from_training_mode_is_refused(command, saved, photos, pixels):
    net = torch.nn.Sequential(small_classifier(), torch.nn.Dropout())
    torch.export.save(program := torch.export.export(net, (normalized(pixels),)), "float.pt2")
    assert "export it again" in command("eval", saved.path, photos, "--against", "float.pt2", status=1).err
    with pytest.raises(ValueError, match="'1' calls dropout as in training"):
        gpuq.compare(gpuq.load(saved.path), program, normalized(pixels))


def test_a_model_that_takes_camera_frames(command, photos, pixels):
    class Camera(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_classifier()

        def forward(self, frames):
            return self.net(frames.permute(0, 3, 1, 2) / 255)

    frames = torch.from_numpy(pixels)
    torch.export.save(torch.export.export(Camera(), (frames,)), "float.pt2")
    assert not command("quantize", "float.pt2", photos, "--out", "m.gpuq").err
    command("run", "m.gpuq", photos, "--out", "y.npy")
    assert relative_error(np.load("y.npy"), Camera()(frames)) < 0.03
    assert "agreement" in command("eval", "m.gpuq", photos, "--against", "float.pt2").out


def test_a_piped_report_keeps_names_whole(command, photos, pixels):
    name = "backbone_" * 20
    model = torch.nn.Sequential(OrderedDict({name: small_classifier()}))
    torch.export.save(torch.export.export(model, (normalized(pixels),)), "float.pt2")
    assert f"{name}.3 " in command("quantize", "float.pt2", photos, "--out", "m", *SCALING).out


def test_files_that_are_no_program(command, photos):
    torch.save(small_classifier().state_dict(), "weights.pth")
    assert "is a checkpoint" in command("quantize", "weights.pth", photos, "--out", "m", status=1).err
    Path("weights.pth").rename("weights.pt2")
    assert "weights.pt2" in command("quantize", "weights.pt2", photos, "--out", "m", status=1).err
    Path("empty.pt2").touch()
    assert "not a whole file" in command("quantize", "empty.pt2", photos, "--out", "m", status=1).err


def test_an_unknown_name(command, photos):
    pytest.importorskip("timm")
    Path("other").mkdir()
    Path("other/config.json").write_text('{"architectures": ["ResNetForImageClassification"]}')
    assert "not a timm model" in command("quantize", "local-dir:other", photos, "--out", "m", status=1).err
    assert "neither a file nor" in command("quantize", "resnet19", photos, "--out", "m", status=1).err
