"""Models that cannot be traced whole: their largest parts are quantized, and the rest stays in PyTorch."""

import copy
import io
import pickle
import threading
from collections import OrderedDict
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from tests.quantizer.models import Net, block, error, images, quantized, relative
from tests.support import DEVICE, assert_same


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = block(3, 8), block(8, 8, stride=2)

    def forward(self, x):
        fine = self.fine(x)
        return OrderedDict(fine=fine, coarse=self.coarse(fine))


class Proposals(nn.Module):
    """Its head runs on each level, and it returns the features wherever the score is high."""

    def __init__(self):
        super().__init__()
        self.head, self.threshold = nn.Sequential(block(8, 8), nn.Conv2d(8, 1, 1)), 0.0

    def forward(self, levels):
        scores = [self.head(level)[:, 0] for level in levels.maps]
        chosen = [x.permute(0, 2, 3, 1)[y > y.mean() + self.threshold] for x, y in zip(levels.maps, scores)]
        return torch.cat(chosen), scores


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.classes = nn.Linear(8, 16), nn.Linear(16, 5)

    def forward(self, features, sharpness):
        return {"logits": self.classes(self.hidden(features["rows"]).relu()) * sharpness, "masks": None}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.proposals, self.classifier = Pyramid(), Proposals(), Classifier()
        self.unused = nn.Linear(2, 2)

    def forward(self, pictures, targets=None):
        height, width = (max(x.shape[axis] for x in pictures) for axis in (1, 2))
        batch = torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in pictures])
        rows, scores = self.proposals(SimpleNamespace(maps=list(self.backbone(batch).values())))
        return {"scores": scores, "rows": rows, **self.classifier({"rows": rows}, sharpness=2)}


def pictures(count, seed=0):
    return [images(1, 3, 10 + index, 12 - index, seed=seed + index)[0] for index in range(count)]


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    return Detector().to(DEVICE).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def result(detector):
    with gpuq.use_reference():
        return quantized(detector, ((pictures(3, seed), [{}] * 3) for seed in (0, 10, 20)))


def test_the_largest_parts_are_quantized_and_the_rest_is_named(result):
    report = result.report
    assert list(report.parts) == ["backbone", "proposals.head", "classifier"]
    assert list(report.left) == ["", "proposals", "unused"]
    assert "proposals: it takes or returns an object of type SimpleNamespace" in str(report)
    assert report.int8_share == 1 and 0 < report.error < 0.1


@pytest.mark.parametrize("count", [1, 5])
def test_it_is_called_as_the_original_was(detector, result, count):
    x = pictures(count, seed=1)
    got, wanted = result(x), detector(x)
    assert type(result) is Detector and got.keys() == wanted.keys() and got["masks"] is None
    assert all(0 < relative(*pair) < 0.08 for pair in zip(got["scores"], wanted["scores"], strict=True))
    assert 0 < relative(got["logits"], detector.classifier(got, 2)["logits"]) < 0.03
    assert isinstance(result.backbone(images(1, 3, 5, 5)), OrderedDict)


def test_no_boxes_one_box_and_arguments_that_calibration_did_not_show(detector, result):
    strict = copy.deepcopy(result)
    strict.proposals.threshold = 1e9
    assert strict(pictures(2))["logits"].shape == (0, 5)
    one = {"rows": result(pictures(1))["rows"][:1]}
    assert (
        0
        < relative(result.classifier(one, sharpness=2)["logits"], detector.classifier(one, 2)["logits"])
        < 0.05
    )
    with pytest.warns(UserWarning, match="runs 'classifier' in float"):
        assert_same(result.classifier(one, sharpness=3)["logits"], detector.classifier(one, 3)["logits"])


def test_copies_and_state_dicts_give_the_same_bits(detector, result):
    x, file = pictures(2), io.BytesIO()
    torch.save(result.state_dict(), file)
    file.seek(0)
    other = quantized(detector, [picture * 3 for picture in pictures(2)], check=False)
    assert not torch.equal(other(x)["scores"][0], result(x)["scores"][0])
    other.load_state_dict(torch.load(file))
    for twin in (other, copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert_same(twin(x)["logits"], result(x)["logits"])
    with pytest.raises(RuntimeError, match=r"Missing key.*backbone\.gpuq\."):
        other.load_state_dict(detector.state_dict())


def test_the_parts_follow_its_device_and_type(result):
    moved = copy.deepcopy(result).to("meta")
    assert {x.device.type for x in moved.state_dict().values()} == {"meta"}
    x = pictures(2)
    double = copy.deepcopy(result).double()([picture.double() for picture in x])["scores"][0]
    assert double.dtype == torch.float64 and relative(double, result(x)["scores"][0]) < 1e-3


def test_the_original_is_untouched_and_the_result_is_no_file(detector, result, tmp_path):
    assert not any("forward" in vars(module) or module._forward_hooks for module in detector.modules())
    assert not {p.data_ptr() for p in detector.parameters()} & {p.data_ptr() for p in result.parameters()}
    with pytest.raises(TypeError, match=r"only parts of this Detector are quantized.*state_dict"):
        gpuq.save(result, tmp_path / "model.gpuq")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="already quantized"):
        quantized(result, [pictures(2)])


def test_compare_takes_lists_of_images_and_optional_inputs():
    class Each(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = block(3, 4)

        def forward(self, pictures, unused=None, gain=None):
            return [{"scores": self.conv(x[None]) * (1 if gain is None else gain)} for x in pictures]

    model = Each().eval()
    result = quantized(model, [pictures(3)], check=False)
    for data in ([(pictures(3), [{}] * 3)], [{"pictures": pictures(3), "gain": torch.tensor(2.0)}]):
        comparison = gpuq.compare(result, model, data, progress=False)
        assert comparison.inputs == 3 and 0 < comparison.outputs["scores"].error < 0.05


def test_keep_float_names_parts_and_their_layers(detector):
    report = quantized(
        detector, [pictures(2)], keep_float=["classifier", "backbone.fine"], check=False
    ).report
    assert list(report.parts) == ["backbone", "proposals.head"]
    floats = {layer.name: layer.multiplies for layer in report.layers if layer.kind == "float"}
    assert floats["backbone.fine.0"] == 2 * 11 * 12 * 8 * 27 and floats["classifier.hidden"] > 0
    with pytest.raises(ValueError, match="keep_float names 'neck'"):
        quantized(detector, [pictures(2)], keep_float="neck")


def by_sign(_, x):
    return x if x.sum() > -1e9 else -x


def test_neighbours_in_a_sequential_are_one_part():
    model = nn.Sequential(
        *block(3, 8), nn.Conv2d(8, 8, 1), Net(by_sign), nn.ReLU(), nn.Conv2d(8, 4, 1)
    ).eval()
    x = images(4, 3, 8, 8)
    result = quantized(model, x)
    assert list(result.report.parts) == ["[0:4]", "[5:7]"] and len(result) == len(model)
    assert 0 < error(result, model, x) < 0.05
    twin = pickle.loads(pickle.dumps(result))
    twin.load_state_dict(result.state_dict())
    assert_same(twin(x), result(x))


def test_a_shape_that_depends_on_values_is_left_to_pytorch():
    model = Net(lambda m, x: m.conv(x)[x[:, 0, 0, 0] > 0], conv=block(3, 4)).eval()
    x = images(8, 3, 6, 6)
    assert 0 < error(quantized(model, x), model, x) < 0.03


def test_the_report_says_what_stopped_the_whole_trace():
    model = Net(lambda m, x: by_sign(m, m.conv(x)), conv=block(3, 4))
    reason = quantized(model, images(2, 3, 6, 6), check=False).report.left[""]
    assert "test_parts.py, line" in reason and reason.endswith("depends on the values in a tensor")


def test_an_attribute_that_cannot_be_copied_is_named():
    model = Net(lambda m, x: m.conv(x), conv=block(3, 4))
    model.conv.runner = SimpleNamespace(lock=threading.Lock())
    with pytest.raises(TypeError, match=r"its attribute 'conv\.runner'.*set it to None"):
        quantized(model, images(2, 3, 6, 6))


def locked(m, x):
    with m.lock:
        return m.conv(x)


def test_a_lock_is_copied_as_a_new_one():
    model, x = Net(locked, conv=block(3, 4)).eval(), images(2, 3, 6, 6)
    model.lock = threading.Lock()
    assert 0 < error(quantized(model, x), model, x) < 0.03


class Yolo(Net):
    """As in ultralytics, its first call leaves a predictor behind, which holds a float copy."""

    __module__, predictor = "ultralytics.engine.model", None

    def forward(self, x):
        self.predictor = self.predictor or SimpleNamespace(
            lock=threading.Lock(), conv=copy.deepcopy(self.conv)
        )
        return by_sign(self, self.predictor.conv(x))


def test_a_yolo_that_has_predicted():
    model, x = Yolo(None, conv=block(3, 4)).to(DEVICE).eval(), images(2, 3, 6, 6)
    wanted, predictor = model(x), model.predictor
    assert 0 < relative(quantized(model, x)(x), wanted) < 0.03 and model.predictor is predictor


def normalized_if_possible(m, x):
    y = m.conv(x)
    with suppress(Exception):
        return y / y.abs().max().item() if y.any() else y
    return y


def decoded_unless_exported(m, x):
    return m.conv(x) if torch.compiler.is_compiling() else m.conv(x).sigmoid()


@pytest.mark.parametrize("function", [normalized_if_possible, decoded_unless_exported])
def test_code_that_acts_otherwise_in_a_trace_stays_in_pytorch(function):
    model, x = Net(function, conv=block(3, 4)).eval(), images(4, 3, 6, 6)
    result = quantized(model, x)
    assert 0 < error(result, model, x) < 0.03 and "while it is traced" in result.report.left[""]


class Tempered(nn.Module):
    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.conv, self.shape, self.note = block(3, 4), None, ""

    def forward(self, x):
        if self.shape != x.shape:
            self.shape = x.shape
        return self.conv(x) / self.temperature


def test_a_part_follows_its_attributes():
    model, x = Net(lambda m, x: by_sign(m, m.head(x)), head=Tempered()).eval(), images(4, 3, 6, 6)
    result = copy.deepcopy(quantized(model, x))
    int8 = result(x)
    result.head.temperature = model.head.temperature = 4.0
    with pytest.warns(UserWarning, match="runs 'head' in float for a value of 'temperature'"):
        assert_same(result(x), model(x))
    result.head.temperature, result.head.note = 1.0, "not read"
    assert_same(result(x), int8)


def test_a_flag_in_a_batch_is_an_argument():
    class Flagged(Net):
        def forward(self, x, soft=False):
            return self.conv(x).softmax(1) if soft else self.conv(x)

    model, x = Flagged(None, conv=block(3, 4)).eval(), images(4, 3, 6, 6)
    assert 0 < relative(quantized(model, [(x, True)])(x, True), model(x, True)) < 0.03
    assert [value.name for value in quantized(model, [(x, False)]).inputs] == ["x"]


def leaves_features(m, x):
    m.features = m.first(x)
    return m.second(m.features)


def test_a_module_that_leaves_a_value_for_its_caller_is_no_part():
    body = Net(leaves_features, first=block(3, 4), second=block(4, 4))
    model = Net(lambda m, x: by_sign(m, m.body(x)) + m.body.features, body=body).to(DEVICE).eval()
    x, other = images(4, 3, 6, 6), images(4, 3, 6, 6, seed=1)
    model(x)
    result = quantized(model, x)
    assert list(result.report.parts) == ["body.first", "body.second"]
    assert error(result, model, other) < 0.1


def test_forward_hooks_go_on_running():
    taps, body = {}, nn.Sequential(block(3, 4), block(4, 4))
    body[0].register_forward_hook(lambda _, __, y: taps.update(early=y))
    model = Net(lambda m, x: by_sign(m, m.body(x)) + taps["early"], body=body).eval()
    assert 0 < error(quantized(model, images(4, 3, 6, 6)), model, images(3, 3, 6, 6, seed=1)) < 0.1


def amplifies(m, x):
    """The second layer reads only the first one's small deviation from a float twin."""
    y = m.first(x)
    deviation = y - F.conv2d(x, m.first.weight, m.first.bias) * 0.998
    return m.second(deviation[deviation.mean((1, 2, 3)) > -1e9])


def test_the_check_judges_the_parts_together():
    x = images(8, 3, 6, 6)
    model = Net(amplifies, first=nn.Conv2d(3, 4, 1), second=nn.Conv2d(4, 16, 3, bias=False)).eval()
    assert error(quantized(model, x, check=False), model, x) > 0.3
    result = quantized(model, x)
    assert list(result.report.parts) == ["second"] and "all parts in int8" in result.report.left["first"]
    assert error(result, model, x) < 0.05
    model.second = nn.Conv2d(4, 1, 1, bias=False)
    with pytest.raises(ValueError, match=r"over half of the model's multiplies.*'first'"):
        quantized(model, x)
