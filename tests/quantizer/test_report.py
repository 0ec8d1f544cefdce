"""The report, and keeping layers in float."""

import io
import pickle
from collections import OrderedDict
from math import hypot

import pytest
from torch import nn

from tests.quantizer import models
from tests.quantizer.models import error, images, quantized


def test_the_figures_are_those_of_the_integer_model():
    model, data = models.unet(), images(32, 3, 12, 12)
    model = nn.Sequential(model.down, model.middle, model.aux)
    result = quantized(model, data)
    report, expected = pickle.loads(pickle.dumps(result)).report, model(data).detach()
    measured = float((result(data) - expected).square().mean().sqrt() / expected.std())
    assert report.error == pytest.approx(measured, rel=0.05)
    assert hypot(*report.errors.values()) == pytest.approx(measured, rel=0.35)
    assert set(report.errors) == {layer.name for layer in report.layers}


@pytest.mark.parametrize(
    ("keep", "layers"),
    [("fc", ["fc"]), (["stem.1"], ["stem.0"]), (["body"], ["body.0.0", "body.1.0"])],
)
def test_keep_float(keep, layers):
    model, data = models.residual(), images(8, 3, 8, 8)
    result = quantized(model, data, keep_float=keep)
    assert result.report.float_layers == layers
    assert result.report.int8_share < 1
    assert "kept in float on request" in str(result.report)
    assert error(result, model, data) < 0.03


def test_keep_float_refuses_an_unknown_name():
    with pytest.raises(ValueError, match="keep_float names 'bod'"):
        quantized(models.residual(), images(2, 3, 8, 8), keep_float=["bod"])


def test_names_stay_text_in_the_table_and_the_plot():
    pytest.importorskip("matplotlib")
    name = "[red]$^$"
    model = nn.Sequential(OrderedDict([(name, nn.Conv2d(3, 4, 1)), ("norm", nn.GroupNorm(2, 4))]))
    report = quantized(model, images(4, 3, 4, 4)).report
    assert name in str(report)
    figure = report.plot()
    figure.savefig(io.BytesIO())
    assert name in [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert [bar.get_width() for bar in figure.axes[0].patches] == [
        100 * report.errors.get(layer.name, 0) for layer in report.layers
    ]
