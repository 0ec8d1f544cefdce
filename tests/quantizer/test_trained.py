"""Trained models keep their accuracy on photos. benchmarks/accuracy.py measures more of both."""

import pytest
import torch

from tests.quantizer.models import quantized
from tests.support import DEVICE


# One photo more or less says little, so the logits' error is held too. Each bound is near the measured one.
@pytest.mark.parametrize(
    ("name", "photos", "least_agreed", "most_error"),
    [("resnet18.a1_in1k", 25, 23, 0.05), ("mobilenetv3_small_100.lamb_in1k", 100, 93, 0.11)],
)
@torch.no_grad()
def test_a_trained_model_agrees_with_its_source(data_dir, name, photos, least_agreed, most_error):
    pytest.importorskip("timm")
    from benchmarks.accuracy import BATCH, agreed, load, pretrained, results

    model, config = pretrained(name)
    paths = sorted((data_dir / "photos").glob("*.jpg"))
    # Without narrower ranges, this split gives MobileNetV3 its largest error.
    result = quantized(model, load(paths[2::6], config).split(BATCH))
    got, wanted = (results(each, paths[:: len(paths) // photos], config, DEVICE) for each in (result, model))
    errors = (got["logits"] - wanted["logits"]).square().mean(1).sqrt() / wanted["logits"].std()
    assert errors.median() < most_error
    assert agreed(got, wanted).sum() >= least_agreed
    assert result.report.int8_share >= 0.95
