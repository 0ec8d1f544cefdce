"""The file around the layers: its axes, names and metadata, its float layers, and its errors."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from tests.exporter.support import UINT8, Exported, onnx
from tests.importers.onnx import files
from tests.importers.onnx.networks import Residual
from tests.quantizer import models
from tests.quantizer.models import Net, block, images, quantized
from tests.support import ROOT

CALIBRATION = images(8, 3, 12, 12)


def small(function, target="onnxruntime", **layers):
    return quantized(Net(function, conv=block(3, 8), **layers), CALIBRATION, target=target, check=False)


def axes(value):
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


def test_free_axes_stay_free_and_outputs_keep_their_names(tmp_path):
    Result = namedtuple("Result", "features scores")
    model = small(lambda m, x: Result(y := m.conv(x), {"best": F.max_pool2d(y, 2), "same": y}))
    model.metadata["classes"] = ["é", "<b>"]
    file = Exported(model, tmp_path)
    assert list(map(axes, file.proto.graph.input)) == [["batch", 3, "height", "width"]]
    assert [y.name for y in file.proto.graph.output] == ["features", "scores_best", "scores_same"]
    assert axes(file.proto.graph.output[1]) == ["batch", 8, "scores_best_axis_2", "scores_best_axis_3"]
    file.assert_exact(images(5, 3, 7, 20))
    assert gpuq.load(file.path).metadata["classes"] == ["é", "<b>"]


def test_the_file_refuses_the_sizes_that_the_model_does(tmp_path):
    file = Exported(small(lambda m, x: m.conv(x if x.shape[2] > 8 else -x)), tmp_path)
    file.assert_exact(images(2, 3, 9, 5))
    with pytest.raises(Exception, match="the model takes only sizes for which"):
        file(images(2, 3, 8, 5))
    with pytest.raises(ValueError, match=r"2, 3, 8, 5"):
        gpuq.load(file.path)(torch.zeros(2, 3, 8, 5))


def test_the_file_holds_the_first_batchs_path(tmp_path):
    net = Net(lambda m, x: m.conv(x).mean((2, 3)).squeeze(), conv=block(3, 8))
    file = Exported(quantized(net, CALIBRATION.split(7), target="onnxruntime", check=False), tmp_path)
    assert "refuses the shapes [(1, 3, " in file.warnings[0]
    file.assert_exact(images(3, 3, 5, 5))
    with pytest.raises(Exception, match="the model takes only sizes for which"):
        file(images(1, 3, 5, 5))


def test_a_model_that_does_not_trace_whole(tmp_path):
    def forward(m, x):
        return m.conv(x) if x.sum() > -1e9 else x

    with pytest.raises(ValueError, match="trace"):
        small(forward)
    with pytest.raises(TypeError, match="only parts"):
        gpuq.export_onnx(small(forward, "gpuq"), tmp_path / "model.onnx")


def test_several_inputs(tmp_path):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = block(3, 3)

        def forward(self, left, right):
            return self.conv(self.conv(left) + right)

    model = quantized(Pair().eval(), [(CALIBRATION, CALIBRATION.flip(0))], target="onnxruntime", check=False)
    file = Exported(model, tmp_path)
    assert [x.name for x in file.proto.graph.input] == ["left", "right"]
    file.assert_exact(images(3, 3, 6, 9), images(3, 3, 6, 9, seed=1))


def test_pytorchs_exporter_writes_the_other_float_layers(tmp_path):
    pytest.importorskip("onnxscript")

    def forward(m, x):
        y = m.conv(x).flatten(2).transpose(1, 2)
        y = F.scaled_dot_product_attention(*m.qkv(y)[:, None].chunk(3, -1))[:, 0]
        values, _ = y.topk(2, -1)
        return values.cumsum(1) / x.shape[2], y + torch.arange(y.shape[1], device=x.device)[:, None]

    file = Exported(small(forward, qkv=nn.Linear(8, 12)), tmp_path)
    file.assert_close(images(3, 3, 5, 7), within=1e-4)
    assert not file.warnings and str(ROOT).encode() not in file.path.read_bytes()


def test_a_model_for_gpuq_is_written_with_a_warning(tmp_path):
    file = Exported(quantized(models.mobile(), CALIBRATION, check=False), tmp_path)
    (warning,) = file.warnings
    assert "stem.0" in file.inexact and "stem.0" in warning and 'target="onnxruntime"' in warning
    file.assert_close(images(2, 3, 9, 14), within=5e-3)
    assert file.types == {UINT8}


def test_a_file_has_the_layer_errors_of_its_model(tmp_path):
    """With scales per channel, a ReLU is left to the quantizer after its layer."""
    net = models.mobile()
    file = Exported(quantized(net, CALIBRATION, check=False), tmp_path)
    own, loaded = (gpuq.compare(m, net, CALIBRATION).layers for m in (file.model, gpuq.load(file.path)))
    for name in [*own][1:]:
        assert loaded[name].error == pytest.approx(own[name].error, rel=0.2), name


def test_unbound_heads_need_no_sequence(tmp_path):
    def forward(m, x):
        a, b = m.conv(x).unflatten(1, (2, 4)).unbind(1)
        return a * b

    file, x = Exported(small(forward), tmp_path), images(3, 3, 5, 7)
    file.assert_close(x)
    torch.testing.assert_close([gpuq.load(file.path)(x.cpu())], file.expected(x))


def test_int8_inputs_and_outputs_keep_their_type(tmp_path):
    graph, q = Graph(), gpuq.QParams(0.3, -7)
    x = graph.input("x", (2, 256), torch.int8, q)
    wrapped = graph.add("wrap", graph.input("plain", (2, 256), torch.int8), qparams=q)
    joined = graph.add("cat", x, wrapped, dim=1, qparams=q)
    total = graph.add("add", x, wrapped, name="total", qparams=gpuq.QParams(0.6, 5))
    graph.outputs = x, joined, graph.add("unwrap", joined), graph.add("unwrap", wrapped), total
    file, x = Exported(Model(graph), tmp_path), torch.arange(-128, 128, dtype=torch.int8)[None]
    assert list(file.inexact) == ["total"] and "uint8" in file.warnings[0]
    torch.testing.assert_close(file(x, x), file.expected(x, x), rtol=0, atol=0)


@pytest.mark.parametrize(("form", "types"), [("QDQ", "s8s8"), ("QOperator", "u8s8")])
def test_a_loaded_onnx_file_keeps_its_bits_and_names(form, types, tmp_path):
    x = images(4, 3, 16, 16).cpu()
    source = files.export(files.settled(Residual(), x), x, tmp_path / "float.onnx")
    theirs = files.quantize(source, tmp_path / "theirs.onnx", x, form, types)
    file = Exported(gpuq.load(theirs), tmp_path, unsigned=types != "s8s8")
    assert not file.inexact
    torch.testing.assert_close(file(x), files.runtime_outputs(theirs, x, types), rtol=0, atol=0)
    assert file.proto.graph.output[0].name == onnx.load(theirs).graph.output[0].name


def test_a_tflite_file(data_dir, tmp_path):
    pytest.importorskip("tflite")
    model = gpuq.load(data_dir / "tflite/pretrainedResnet_quant.tflite")
    file, x = Exported(model, tmp_path), torch.randint(-128, 128, (4, 32, 32, 3), dtype=torch.int8)
    assert "rounds as TFLite does" in file.warnings[0]
    (actual,), (expected,) = file(x), file.expected(x)
    assert actual.dtype == torch.int8 and torch.equal(actual.argmax(1), expected.argmax(1))


def test_one_error_lists_all_that_cannot_be_written(tmp_path):
    pytest.importorskip("onnxscript")
    graph, path = Graph(), tmp_path / "model.onnx"
    x = graph.input("x", (2, 4))
    graph.outputs = (
        graph.add("aten", x, name="first", target="digamma.default"),
        graph.add("quantize", x, name="second", qparams=gpuq.QParams(0.1, 0, torch.int32)),
    )
    path.write_text("earlier")
    with pytest.raises(ValueError, match=r"(?s)cannot be written.*'second'.*int32.*digamma.*'first'"):
        gpuq.export_onnx(Model(graph), path)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


def test_mistakes(tmp_path):
    model = small(lambda m, x: m.conv(x))
    with pytest.raises(TypeError, match=r"quantize_model.*Conv2d"):
        gpuq.export_onnx(nn.Conv2d(1, 1, 1), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match=r"cannot be named \.gpuq"):
        gpuq.export_onnx(model, tmp_path / "model.gpuq")
    with pytest.raises(OSError, match="absent"):
        gpuq.export_onnx(model, tmp_path / "absent/model.onnx")
    assert not list(tmp_path.iterdir())
