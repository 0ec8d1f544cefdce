"""Which sizes a traced model takes, and that it goes on refusing the others."""

import copy
import numbers

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuq
from gpuq.graph import guards
from gpuq.graph.ir import Guard
from gpuq.graph.model import Model
from gpuq.importers.pytorch import Trace
from gpuq.quantizer import paths
from tests.importers.pytorch.support import Net, noise, quantized, relative_error, takes, traced
from tests.quantizer import models


def by_parity(net, x):
    return net.conv(x) if x.shape[2] % 2 == 0 else -net.conv(x)


def pooled_if_needed(net, x):
    y = F.max_pool2d(net.conv(x), 8)
    return y if y.shape[2] == 1 else y.mean(2, keepdim=True)


def rows(net, x):
    return net.conv(x).reshape(x.shape[0], x.shape[2], -1)


def crop_mean(net, x):
    y = net.conv(x)[:, :, :6]
    return y.sum(2) / y.shape[2]


def padded_to_four(net, x):
    height, width = x.shape[2:]
    y = F.avg_pool2d(net.conv(F.pad(x, (0, -width % 4, 0, -height % 4))), 4)
    return F.interpolate(y, scale_factor=4)[..., :height, :width]


# A function, then the (batch, height, width) that it is traced at, some that it takes, and some it refuses.
CONDITIONS = {
    "above one": (lambda n, x: n.conv(x) * (2 if x.shape[0] > 1 else 1), (4, 8, 8), [(2, 5, 1)], [(1, 8, 8)]),
    "just one": (lambda n, x: n.conv(x) * (2 if x.shape[0] > 1 else 1), (1, 8, 8), [(1, 5, 3)], [(2, 8, 8)]),
    "square": (
        lambda n, x: n.conv(x) * (2 if x.size(2) == x.size(3) else 1),
        (2, 8, 8),
        [(1, 3, 3)],
        [(2, 8, 9)],
    ),
    "parity": (by_parity, (1, 8, 8), [(3, 2, 5)], [(1, 7, 8)]),
    "known from a pool": (pooled_if_needed, (2, 8, 8), [(1, 15, 9)], [(2, 16, 8)]),
    "squeeze": (
        lambda n, x: n.conv(x).mean(2, True).squeeze(),
        (2, 8, 8),
        [(3, 1, 2)],
        [(1, 8, 8), (2, 8, 1)],
    ),
    "squeeze the batch": (lambda n, x: n.conv(x).squeeze(0).softmax(0), (1, 8, 8), [(1, 3, 4)], [(2, 8, 8)]),
    "squeeze a pooled axis": (lambda n, x: n.conv(x).mean(3, True).squeeze(3), (2, 8, 8), [(1, 1, 1)], []),
    "split": (
        lambda n, x: torch.cat(n.conv(x).split(4, 2)[::-1], 2),
        (2, 8, 8),
        [(1, 6, 3)],
        [(2, 9, 8), (2, 4, 8)],
    ),
    "crop": (crop_mean, (2, 8, 8), [(1, 6, 2), (3, 20, 8)], [(2, 5, 8)]),
    "as high as its channels": (rows, (2, 4, 6), [(2, 4, 3), (1, 7, 5)], []),
    "half as high as its channels": (rows, (1, 2, 6), [(2, 4, 3), (1, 7, 5)], []),
    "padded and cropped": (padded_to_four, (2, 8, 12), [(1, 5, 16), (3, 7, 9), (1, 4, 4)], []),
    "no crop": (crop_mean, (2, 4, 8), [(1, 6, 2)], [(2, 7, 8)]),
    "second image": (lambda n, x: n.conv(x) - n.conv(x)[1], (3, 8, 8), [(2, 4, 4)], [(1, 8, 8)]),
    "length": (lambda n, x: n.conv(x).view(len(x), -1) / len(x), (1, 8, 8), [(3, 4, 5)], []),
    "loop": (lambda n, x: sum(n.conv(x)[i] for i in range(len(x))), (1, 8, 8), [(1, 4, 5)], [(2, 8, 8)]),
    "type of a size": (lambda n, x: n.conv(x) + isinstance(x.size(2), int), (2, 8, 8), [(1, 9, 3)], []),
    "too small": (lambda n, x: F.unfold(n.conv(x), 4), (2, 8, 8), [(1, 4, 4)], [(2, 3, 8)]),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_condition_on_sizes_is_kept(name):
    function, example, taken, refused = CONDITIONS[name]
    net = Net(function)
    model = traced(net, example[0], 3, *example[1:])
    found = [size for size in (example, *taken, *refused) if takes(model, net, size[0], 3, *size[1:])]
    assert found == [example, *taken]


def matches(x):
    match x.shape[2]:
        case int(height) if height > 10:
            return True
    return False


# Each is false at a height of 8, so a trace that saw a symbol would agree with the model there.
TALL = {
    "isinstance": lambda x: isinstance(x.size(2), int) and x.size(2) > 10,
    "abstract type": lambda x: isinstance(x.size(2), numbers.Integral) and x.size(2) > 10,
    "float": lambda x: isinstance(x.size(2) / 2, float) and x.size(2) > 10,
    "type": lambda x: type(x.size(2)) is int and x.size(2) > 10,
    "name of the type": lambda x: type(x.size(2)).__name__ == "int" and x.size(2) > 10,
    "type of a tensor": lambda x: type(x) is torch.Tensor and x.size(2) > 10,
    "match": matches,
    "identity": lambda x: (x.size(2) > 10) is True,
    "str": lambda x: str(x.size(2)) == "12",
    "f-string": lambda x: f"{x.size(2):03d}" in {"012"},
    "text of a shape": lambda x: "12" in repr(x.shape[2:3]),
}


@pytest.mark.parametrize("name", TALL)
def test_a_size_acts_as_a_plain_number(name):
    net = Net(lambda n, x: n.conv(x) * (2 if TALL[name](x) else 1))
    model = traced(net, 2, 3, 8, 8)
    assert not takes(model, net, 2, 3, 12, 8)
    assert takes(model, net, 3, 3, 8, 5)
    assert not {"type", "len"} & globals().keys()


def test_a_size_in_a_message_stays_free():
    def checked(net, x):
        torch._assert(x.shape[2] % 2 == 0, f"the height of {x.shape} is odd")
        return net.conv(x)

    net = Net(checked)
    assert takes(traced(net, 2, 3, 8, 8), net, 1, 3, 12, 5)


@pytest.mark.parametrize("name", ["residual", "mobile", "shuffle", "unet"])
def test_a_cnn_traced_down_to_one_pixel_takes_any_size(name):
    net = nn.Sequential(nn.AvgPool2d(4), getattr(models, name)()).eval().requires_grad_(False)
    model = traced(net, 1, 3, 8, 8)
    assert all(takes(model, net, *shape) for shape in [(1, 3, 8, 8), (1, 3, 36, 9), (5, 3, 64, 44)])


def test_attention_takes_a_batch_of_one():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    net = Net(lambda n, x: n.layer(n.conv(x).flatten(2).transpose(1, 2)), layer=layer)
    assert takes(traced(net, 2, 3, 4, 4), net, 1, 3, 5, 2)


def test_a_channels_last_input_has_a_free_height():
    net = Net(lambda n, x: n.conv(x.permute(0, 3, 1, 2)))
    model = traced(net, 2, 8, 8, 3)
    assert model.inputs[0].free == (0, 1, 2)
    assert takes(model, net, 1, 5, 9, 3)


def test_two_inputs_must_agree():
    class Difference(nn.Module):
        def forward(self, a, b):
            return (a - b).sum(0) / a.shape[0]

    x = noise(3, 4)
    model = Model(Trace(Difference(), [x, x]).graph)
    assert torch.equal(model(torch.ones(5, 2), torch.zeros(5, 2)), torch.ones(2))
    with pytest.raises(ValueError, match=r"'a' of shape \(1, 2\) and 'b' of shape \(5, 2\)"):
        model(torch.ones(1, 2), torch.zeros(5, 2))


class TestCalibratedSizes:
    def test_a_batch_of_one(self):
        net, data = Net(lambda n, x: n.conv(x).squeeze(0).softmax(0)), noise(4, 3, 8, 8).split(1)
        assert relative_error(quantized(net, data), net, data[0]) < 0.05

    def test_a_size_beyond_a_guard_is_taken_if_it_gives_the_models_results(self, tmp_path):
        net, data = Net(lambda n, x: n.conv(x)[:, :, :6].relu()), [noise(4, 3, 8, 8), noise(4, 3, 5, 8)]
        gpuq.save(quantized(net, data), tmp_path / "model.gpuq")
        model = gpuq.load(tmp_path / "model.gpuq")
        assert max(relative_error(model, net, x) for x in data) < 0.05

    @pytest.mark.parametrize("heights", [(8, 7, 8, 5), (7, 8, 8, 8)])
    def test_an_image_size_that_takes_another_path_works(self, heights):
        net = Net(by_parity)
        # Ranges from the odd heights alone would clip the inputs below.
        model = quantized(net, [noise(4, 3, height, 8) / (8 if height % 2 else 1) for height in heights])
        assert model.report.other_shapes == ((4, 3, heights[1], 8),)
        for x in (noise(2, 3, height, 6) for height in (*heights, 9, 10)):
            assert model.takes(x) and relative_error(model, net, x) < 0.05

    def test_another_path_is_counted_and_compared(self):
        net = Net(lambda n, x: n.conv(x.expand(-1, 3, -1, -1) if x.shape[1] == 1 else x))
        data = [noise(4, 3, 8, 8), noise(4, 1, 8, 8)]
        model = quantized(net, data)
        assert model.traffic((2, 1, 8, 8)).launches > 0
        assert 0 < gpuq.compare(model, net, data, progress=False).error < 0.05

    def test_a_size_that_is_a_plain_number_has_a_path_for_each_value_up_to_a_limit(self, monkeypatch):
        net = Net(lambda n, x: F.avg_pool2d(n.conv(x), (int(x.shape[2]), 1)))
        data = [noise(4, 3, height, 8) for height in (4, 6, 3)]
        model = quantized(net, data)
        assert max(relative_error(model, net, x) for x in data) < 0.05
        monkeypatch.setattr(paths, "_MOST_PATHS", 2)
        with pytest.raises(ValueError, match=r"'x' of shape \(4, 3, 3, 8\).*at most 2 paths"):
            quantized(net, data)

    @pytest.mark.parametrize(
        ("function", "sizes"),
        [
            (lambda n, x: n.conv(x) * (2 if len(x) > 1 else -1), [4, 4, 1]),
            (lambda n, x: n.conv(x) * (2 if len(x) > 1 else -1), [1, 4, 4]),
            (lambda n, x: n.conv(x) / int(x.shape[0]), [4, 3, 2]),
        ],
    )
    def test_a_batch_size_that_takes_another_path_works(self, function, sizes):
        net, x = Net(function), noise(9, 3, 4, 4)
        x[-1] /= 4  # ranges from the last batch alone would clip the others
        model = quantized(net, x.split(sizes))
        assert max(relative_error(model, net, x[1 : 1 + size]) for size in sizes) < 0.05
        assert model.report.other_shapes == tuple((n, 3, 4, 4) for n in dict.fromkeys(sizes))[1:]

    def test_another_path_is_saved_copied_and_compiled(self, tmp_path):
        net, x = Net(lambda n, x: n.conv(x).mean((2, 3), keepdim=True).squeeze()), noise(9, 3, 4, 4)
        model, twin = (quantized(net, data.split(4)) for data in (x, x * 3))
        assert relative_error(model, net, x[:1]) < 0.05 and "The shape (1, 3, 4, 4) takes" in str(
            model.report
        )
        gpuq.save(model, tmp_path / "model.gpuq")
        twin.load_state_dict(model.state_dict())
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        for other in (gpuq.load(tmp_path / "model.gpuq"), twin, copy.deepcopy(model), compiled):
            assert all(torch.equal(other(x=x[:size]), model(x[:size])) for size in (3, 1))

    def test_a_short_last_batch_that_the_source_cannot_take_is_left_out(self):
        net, x = Net(lambda n, x: n.conv(x).view(4, 64)), noise(9, 3, 4, 4)
        assert relative_error(quantized(net, x.split(4)), net, x[:4]) < 0.05

    def test_a_batch_that_the_model_cuts_in_two_stays_whole(self):
        net, x = Net(lambda n, x: torch.sub(*n.conv(x).chunk(2))), noise(6, 3, 8, 8)
        assert relative_error(quantized(net, x), net, x) < 0.05


@pytest.fixture(scope="module")
def model():
    return quantized(Net(by_parity), noise(4, 3, 8, 8))


class TestStoredGuards:
    @staticmethod
    def saved(model, folder):
        gpuq.save(model, folder / "model.gpuq")
        return gpuq.load(folder / "model.gpuq")

    def test_they_survive_saving_and_copying(self, model, tmp_path):
        restored = quantized(Net(lambda n, x: n.conv(x)), noise(4, 3, 8, 8))
        restored.load_state_dict(model.state_dict())
        for twin in (self.saved(model, tmp_path), copy.deepcopy(model), restored):
            assert torch.equal(twin(noise(1, 3, 4, 5)), model(noise(1, 3, 4, 5)))
            with pytest.raises(ValueError, match=r"\(1, 3, 5, 4\).*x.shape\[2\].*test_sizes.py, line"):
                twin(noise(1, 3, 5, 4))

    def test_an_exported_model_keeps_them(self, model):
        x, free = noise(2, 3, 8, 8), torch.export.Dim.AUTO
        program = torch.export.export(model, (x,), dynamic_shapes=[{0: free}]).module()
        assert torch.equal(program(noise(3, 3, 8, 8)), model(noise(3, 3, 8, 8)))
        with pytest.raises(ValueError, match="does not take"):
            torch.export.export(model, (noise(2, 3, 7, 8),))

    def test_a_compiled_model_keeps_them(self, model):
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
        assert torch.equal(compiled(noise(2, 3, 6, 8)), model(noise(2, 3, 6, 8)))
        with pytest.raises(Exception, match="does not take"):
            compiled(noise(2, 3, 7, 8))

    def test_they_are_checked_once_for_each_shape(self, model, monkeypatch):
        checked = []
        monkeypatch.setattr(guards, "check_shapes", lambda _, shapes: checked.append(shapes[0][3]))
        for width in (11, 12, 11, 12, 11):
            model(noise(1, 3, 2, width))
        assert checked == [11, 12]

    @pytest.mark.parametrize(
        "holds",
        ["1 == 1", ("eval", "1"), ("size", 0, 9), ("eq", "a", "a"), ("pow", 99, 64), (), ("lt", 2, 1)],
    )
    def test_a_malformed_one_is_refused(self, model, holds):
        graph = model.graph.with_nodes(model.graph.nodes)
        graph.guards = (Guard(holds, "text"),)
        with pytest.raises(ValueError, match="guard on the inputs' sizes is malformed"):
            Model(graph)
