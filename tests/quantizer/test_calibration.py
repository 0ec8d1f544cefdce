"""Calibration data as users bring it, and the model that they keep."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gpuq.graph.infer import infer
from gpuq.quantizer import sample, spool
from tests.quantizer import models
from tests.quantizer.models import Net, block, error, images, quantized
from tests.support import DEVICE, assert_same


def test_every_form_gives_the_same_model():
    model, x, labels = block(3, 4).eval(), images(12, 3, 6, 6), torch.arange(12)
    expected, dataset = quantized(model, x)(x), TensorDataset(x.cpu(), labels)
    reused = torch.empty_like(x[:4])
    for calibration in [
        (x, labels),
        [x[:5], x[:0], x[5:].double()],
        x.cpu().numpy(),
        dataset,
        DataLoader(dataset, batch_size=5),
        (reused.copy_(part) for part in x.split(4)),
        [{"image": x.clone().requires_grad_(), "label": labels}],
    ]:
        assert_same(quantized(model, calibration)(x), expected)
    with torch.inference_mode(), torch.autocast(x.device.type):
        result = quantized(nn.DataParallel(model), x.clone())
    assert_same(result(x), expected)


def test_several_inputs():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = block(3, 3)

        def forward(self, a, b, scale=2):
            return self.conv(a) + b * scale

    model, a, b = Sum().eval(), images(8, 3, 6, 6), images(8, 3, 6, 6, seed=1)
    result = quantized(model, [(a, b, torch.arange(8))])
    assert error(result, model, a, b) < 0.03
    assert_same(quantized(model, {"b": b, "a": a})(a, b), result(a, b))


def test_all_batches_set_the_ranges_and_few_are_held(monkeypatch):
    monkeypatch.setattr(sample, "KEPT_INPUTS", (4, 4))
    model, loud, alive = block(3, 4).eval(), images(1, 3, 6, 6), []
    loud *= 7 / loud.abs().max()

    def batches():
        for seed in range(40):
            x = loud.clone() if seed == 20 else images(1, 3, 6, 6 + seed % 2, seed=seed)
            alive.append(weakref.ref(x))
            assert sum(batch() is not None for batch in alive) <= 3
            yield x

    result = quantized(model, batches())
    assert result.report.inputs == 40
    assert error(result, model, loud) < 0.03
    kept = sample.Sample(result.graph, infer(result.graph), loud.device)
    assert sum(len(x) for (x,) in kept.add((images(30, 3, 6, 6),))) == 26
    assert sum(len(x) for (x,) in kept.finish()[0]) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_users_model_is_untouched_and_not_shared(dtype):
    model, x = models.residual().to(images(1, 1).device, dtype).train(), images(8, 3, 8, 8).to(dtype)
    model.stem.eval()
    before = copy.deepcopy(model)
    result = quantized(model, x)
    assert_same(model.state_dict(), before.state_dict())
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert error(result, before.eval(), x) < 0.04


@pytest.mark.parametrize(
    ("calibration", "kind", "message"),
    [
        ([], ValueError, "holds no data"),
        ([images(2, 3, 4, 4), images(2, 3, 4, 4) * torch.nan], ValueError, "batch 1 holds NaN"),
        ([images(2, 3, 4, 4) / 0], ValueError, "batch 0 holds an infinity"),
        ([images(2, 3, 4, 4), images(2, 1, 4, 4)], ValueError, r"shape \(2, 1, 4, 4\)"),
        ([images(3, 4, 4)], ValueError, "no batch axis"),
        (["photo.jpg"], TypeError, "must hold tensors, got str"),
        ("photos/", TypeError, "calibration must be"),
    ],
)
def test_bad_calibration_names_the_cause(calibration, kind, message):
    with pytest.raises(kind, match=message):
        quantized(nn.Conv2d(3, 4, 1), calibration)


def filters(bias=True):
    return nn.Sequential(nn.Conv1d(2, 12, 5, bias=bias), nn.ReLU(), nn.Conv1d(12, 3, 5, bias=bias))


@pytest.mark.parametrize(("count", "loud", "gain"), [(60, 9, 18), (60, 1, 12), (600, 4, 15)])
def test_loud_inputs_are_data(count, loud, gain):
    model, data = filters(), images(count, 2, 40)
    data[-loud:] *= gain
    result = quantized(model, iter(data.split(50)))
    assert result.report.outliers == 0
    assert error(result, model, data[-loud:]) < 0.03


def test_a_spike_is_served_if_the_other_inputs_can_afford_it():
    model, data = models.residual(), images(16, 3, 12, 12)
    data[7, 0, 5, 5] = 35
    result = quantized(model, data)
    assert result.report.outliers == 0
    assert error(result, model, data[7:8]) < 0.05
    assert error(result, model, data[8:]) < 0.05


@pytest.mark.parametrize("spooled", [spool.FULL_BYTES, 2**16])
def test_the_error_is_that_of_all_the_data(spooled, monkeypatch):
    """Most inputs are blank and have no error, so a sample of two says little about the whole."""
    monkeypatch.setattr(sample, "KEPT_INPUTS", (2, 2))
    monkeypatch.setattr(spool, "FULL_BYTES", spooled)
    model, data = filters(), images(400, 2, 40)
    data[:300] = 0
    result = quantized(model, iter(data.split(4)))
    expected = model(data).detach()
    measured = float((result(data) - expected).square().mean().sqrt() / expected.std())
    assert result.report.error == pytest.approx(measured, rel=0.02 if spooled > data.nbytes else 0.3)


@pytest.mark.parametrize("loud", [6, 34])
def test_inputs_that_louder_ones_round_away_are_not_passed_over(loud):
    model, data = filters(), images(40, 2, 40)
    data[:loud] *= 1e3
    with pytest.raises(ValueError, match=r"the quietest tenth of the inputs|quieter than usual"):
        quantized(model, data)


@pytest.mark.parametrize("gain", [8, 12, 25])
def test_the_report_gives_the_error_of_quiet_inputs(gain):
    model, data = filters(bias=False), torch.randn(60, 2, 40).to(DEVICE)
    data[:9] *= gain
    result = quantized(model, data)
    assert error(result, model, data[9:]) < min(1.3 * result.report.error, 0.3)


def test_silence_is_no_wreck():
    data = torch.randn(60, 2, 40).to(DEVICE)
    data[:27] = 0
    assert quantized(filters(bias=False), data).report.error < 0.03
    data[:3] = 1e-3 * data[-3:]  # the biases outweigh these
    assert quantized(filters(), data).report.error < 0.05


def test_a_few_very_quiet_inputs_are_judged_alone():
    model, data = filters(bias=False), torch.randn(60, 2, 40).to(DEVICE)
    data[7:10] /= 20
    result = quantized(model, data)
    assert error(result, model, data[7:10]) < min(1.3 * result.report.error, 0.3)
    data[7:10] /= 50
    with pytest.raises(ValueError, match="over 256 times quieter than usual"):
        quantized(model, data)


def test_one_nearly_silent_input_does_not_stop_the_others():
    model, data = filters(bias=False), torch.randn(24, 2, 40).to(DEVICE)
    data[7] /= 1000
    with pytest.warns(UserWarning, match="taken for silence"):
        result = quantized(model, data)
    assert result.report.int8_share == 1 and error(result, model, data) < 0.03
    assert (result(data[7:8]) - model(data[7:8])).abs().max() < 0.03 * model(data).std()


def test_labels_of_every_kind_are_left_out():
    model, x = block(3, 4).eval(), images(6, 3, 6, 6)
    classes, expected = (x[:, :1] > 0).float(), quantized(model, x)(x)
    for calibration in [
        (x, classes[:, 0].long()),
        [x, classes.expand_as(x), torch.arange(6)],
        [{"label": classes, "image": x, "affine": torch.eye(4), "image_meta_dict": {}}],
    ]:
        assert_same(quantized(model, calibration)(x), expected)


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = block(3, 4).eval()

    def forward(self, x, mask=None, offset=None, labels=None):
        y = self.conv(x if mask is None else x * mask)
        return (y if offset is None else y + offset) if labels is None else labels


@pytest.mark.parametrize("form", ["one tuple", "tuples", "dict"])
def test_optional_inputs_are_kept(form):
    model, x, labels = Optional().eval(), images(8, 3, 6, 6), torch.arange(8)
    given = {"offset": images(8, 4, 6, 6)} if form == "dict" else {"mask": x[:, :1] > 0}
    tuples = [(x, *given.values(), labels)]
    calibration = {"one tuple": tuples[0][:2], "tuples": tuples, "dict": {"labels": labels, "x": x, **given}}
    result = quantized(model, calibration[form])
    assert models.relative(result(x, **given), model(x, **given)) < 0.03
    with pytest.raises(TypeError, match="the model takes the inputs"):
        result(x)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = block(3, 4).eval()

    def forward(self, x, t=None, gain=1.0, **more):
        y = self.conv(x * gain * more.get("mask", 1))
        return y if t is None else y + t.view(-1, 1, 1, 1) / 8


@pytest.mark.parametrize("form", ["integers", "floats", "number", "number in a dict", "keywords"])
def test_small_and_unnamed_optional_inputs_are_kept(form):
    model, x, steps = Conditioned(), images(8, 3, 6, 6), torch.arange(8).to(DEVICE)
    batch, given = {
        "integers": ((x, steps), {"t": steps.flip(0)}),
        "floats": ((x, steps / 2, steps), {"t": steps.flip(0) / 2}),
        "number": ((x, None, 2.0), {"gain": 1.5}),
        "number in a dict": ({"x": x, "gain": 2.0}, {"gain": 1.5}),
        "keywords": ({"x": x, "mask": x.flip(0) > 0, "ids": steps, "label": steps}, {"mask": x.flip(0) < 0}),
    }[form]
    result = quantized(model, [batch])
    assert [value.name for value in result.inputs] == ["x", *given]
    assert models.relative(result(x, **given), model(x, **given)) < 0.03


def test_batches_must_agree_on_their_optional_inputs():
    x = images(2, 3, 6, 6)
    with pytest.raises(ValueError, match=r"batch 1 has the inputs \['x', 'mask'\]"):
        quantized(Optional(), [{"x": x}, {"x": x, "mask": x}])


def test_calibration_runs_in_true_float32():
    seen = []

    def batches():
        seen.append(torch.backends.cudnn.conv.fp32_precision)
        yield images(2, 3, 4, 4)

    quantized(Net(lambda m, x: m.conv(x), conv=block(3, 4)), batches())
    assert seen == ["ieee"]
