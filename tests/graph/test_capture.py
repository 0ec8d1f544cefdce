"""A captured model gives its model's results. Without a GPU, a stand-in plays the CUDA graph."""

import copy
import gc
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import gpuq
from gpuq import launch
from gpuq.graph.ir import Graph, Guard, Ref
from gpuq.graph.model import Model
from gpuq.graph.recording import Pool
from gpuq.graph.samples import treats_samples_apart
from gpuq.inference.compare import named_tensors
from tests.graph.networks import classifier, example
from tests.support import DEVICE, assert_same


@contextmanager
def stand_in_for_cuda():
    """Its replay, like the real one, reads the recorded inputs and writes over the recorded outputs.

    It also spoils the outputs of the pool's other graphs, as its intermediate values may.
    """
    record, pools = Pool.record, defaultdict(list)

    def tensors(result):
        return [*named_tensors(result).values()]

    def recorded(pool, model, inputs):
        recording, frozen = record(pool, model, inputs), copy.deepcopy(model)
        outputs = tensors(recording.outputs)
        pools[pool] += outputs

        def replay():
            results = tensors(frozen(*inputs))
            for y in pools[pool]:
                y.fill_(77)
            for y, result in zip(outputs, results):
                y.copy_(result)

        return recording._replace(graph=mock.Mock(replay=replay))

    with ExitStack() as stack, mock.patch.object(launch, "cpu_backend", None):
        for name in ("device", "current_stream", "stream", "graph"):
            stack.enter_context(mock.patch.object(torch.cuda, name))
        for name in ("Stream", "CUDAGraph", "Event"):
            stack.enter_context(mock.patch.object(torch.cuda, name, side_effect=mock.Mock))
        stack.enter_context(mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cuda", True))
        stack.enter_context(mock.patch.object(Pool, "record", recorded))
        yield


@pytest.fixture
def recordings():
    """Counts the recordings."""
    with ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(stand_in_for_cuda())
        spy = mock.Mock(wraps=Pool.record)
        stack.enter_context(mock.patch.object(Pool, "record", lambda *arguments: spy(*arguments)))
        yield spy


def recorded_batches(recordings):
    return [len(call.args[2][0]) for call in recordings.call_args_list]


def chain(*steps, shape=(2, 4), guards=()):
    """A model that applies each `(op, options)` to the result of the last."""
    graph = Graph(guards=guards)
    graph.outputs = graph.input("x", shape)
    for op, options in steps:
        graph.outputs = graph.add(op, graph.outputs, **options)
    return Model(graph).to(DEVICE)


def rows(count, seed=0):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


QUANTIZE = ("quantize", {"qparams": gpuq.QParams(0.1)}), ("dequantize", {})
on_stand_in = pytest.mark.skipif(DEVICE != "cpu", reason="it reads the stand-in's calls")


@pytest.fixture
def model():
    return Model(classifier()).to(DEVICE)


def batch(size=2, seed=0):
    return example(classifier(), size, seed=seed, device=DEVICE)


def test_replays_give_fresh_results(model, recordings):
    with torch.inference_mode():
        captured = gpuq.capture(model, batch())
    first, second = captured(batch(seed=1)), captured(batch(seed=2))
    assert_same([first, second], [model(batch(seed=1)), model(batch(seed=2))])
    assert recordings.call_count == 1


def test_other_shapes_types_and_layouts_get_graphs(model, recordings):
    captured = gpuq.capture(model, (batch(),))
    inputs = [batch(1), batch(3), batch().half(), batch().contiguous(memory_format=torch.channels_last)] * 2
    assert_same([captured(x) for x in inputs], [model(x) for x in inputs])
    with pytest.raises(RuntimeError, match="no gradient"):
        captured(batch().requires_grad_())
    assert recorded_batches(recordings) == [2, 1, 4, 2, 2] and captured.graph_count == 5


def test_batches_up_to_256_share_eleven_graphs(recordings):
    model = chain(*QUANTIZE)
    captured = gpuq.capture(model, rows(1))
    inputs = [rows(n + 1, seed=n) for n in torch.randperm(256, generator=torch.manual_seed(0)).tolist()]
    assert_same([captured(x) for x in inputs], [model(x) for x in inputs])
    assert sorted(recorded_batches(recordings)) == [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256]
    assert_same(captured(rows(300)), model(rows(300)))
    assert recorded_batches(recordings)[-1] == 300


def test_the_example_is_not_padded_and_serves_smaller_batches(recordings):
    captured = gpuq.capture(chain(*QUANTIZE), rows(50))
    assert [len(captured(rows(n))) for n in (50, 33, 51)] == [50, 33, 51]
    assert recorded_batches(recordings) == [50, 64]


MIXING = {
    "softmax": [("softmax", {"dim": 0})],
    "aten softmax": [("aten", {"target": "softmax.int", "args": (0,)})],
    "flip": [("slice", {"dim": -2, "step": -1})],
    "first rows": [("slice", {"dim": 0, "stop": 6})],
    "shift": [("pad", {"pad": (0, 0, 1, -1)})],
    "mean": [("mean", {"dims": (0,), "keepdim": True})],
    "transposed": [("permute", {"dims": (1, 0)}), ("reshape", {"shape": (-1, 4)})],
    "cumsum": [("aten", {"target": "cumsum.default", "args": (0,)})],
    "float sum": [("mean", {"dims": (1,)})],
}


@pytest.mark.parametrize("steps", MIXING.values(), ids=MIXING)
def test_a_model_that_may_mix_its_samples_is_not_padded(recordings, steps):
    model = chain(*steps)
    captured = gpuq.capture(model, rows(8))
    assert_same(captured(rows(7)), model(rows(7)))
    assert recorded_batches(recordings) == [8, 7]


def test_the_batch_size_may_shape_a_result_but_not_enter_it():
    def proven(op, **options):
        graph = Graph()
        graph.add("size", graph.input("x", (2, 4)), name="n", dim=0)
        graph.outputs = graph.add(op, "x", **options)
        return treats_samples_apart(graph, [(2, 4)])

    assert proven("reshape", shape=(Ref("n"), 2, 2))
    assert not proven("reshape", shape=(2, Ref("n"), 2))
    assert not proven("aten", target="div.Tensor", args=(Ref("n"),))


def test_a_reshape_is_judged_at_the_size_of_the_call():
    graph = chain(("reshape", {"shape": (-1, 4)})).graph
    assert treats_samples_apart(graph, [(2, 4)]) and not treats_samples_apart(graph, [(2, 8)])


def test_padding_does_not_get_round_a_guard(recordings):
    is_even = Guard(("eq", ("mod", ("size", 0, 0), 2), 0), "the batch is even")
    captured = gpuq.capture(chain(*QUANTIZE, guards=(is_even,)), rows(4))
    with pytest.raises(ValueError, match="the batch is even"):
        captured(rows(3))


def test_the_caller_may_decide_on_padding(recordings):
    for module, pad_batches, count in (
        (torch.nn.ReLU(), None, 2),
        (torch.nn.ReLU(), True, 1),
        (chain(*QUANTIZE), False, 2),
    ):
        captured = gpuq.capture(module, rows(4), pad_batches=pad_batches)
        assert_same(captured(rows(3)), module(rows(3)))
        assert captured.graph_count == count
    with pytest.raises(ValueError, match="a row for each input"):
        gpuq.capture(torch.nn.Flatten(0), rows(4), pad_batches=True)(rows(3))


def test_past_the_bound_the_model_itself_runs(recordings):
    captured = gpuq.capture(torch.nn.ReLU(), rows(1), max_graphs=3)
    for n in (*range(1, 9), 2):
        assert_same(captured(rows(n)), rows(n).relu())
    assert recorded_batches(recordings) == [1, 2, 3]


@on_stand_in
def test_graphs_share_a_pool_and_a_stream_until_the_model_changes(recordings):
    captured = gpuq.capture(torch.nn.ReLU(), rows(1))
    captured(rows(2))
    captured.model = torch.nn.Tanh()
    captured(rows(2))
    first, second, renewed = (call.args for call in torch.cuda.graph.call_args_list)
    assert second[1:] == (first[0].pool(), first[2])
    assert first[1] is None and renewed[1] is None, "PyTorch refuses a pool whose graphs are all gone"


@on_stand_in
def test_a_shape_that_cannot_be_recorded_still_runs(recordings):
    captured = gpuq.capture(torch.nn.Linear(4, 2), rows(1))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        captured(rows(2)[:, :3])
    torch.cuda.graph.side_effect = RuntimeError("operation not permitted when stream is capturing")
    with pytest.warns(UserWarning, match="records no more graphs.*not permitted"):
        assert captured(rows(2)).shape == (2, 2)
    assert captured(rows(3)).shape == (3, 2) and recorded_batches(recordings) == [1, 2, 2]


def test_threads_get_their_own_results(recordings):
    model = chain(*QUANTIZE)
    captured, inputs = gpuq.capture(model, rows(8)), [rows(1 + seed % 8, seed) for seed in range(200)]
    gpuq.warm_up(captured, rows(1), batches=range(1, 9))
    with ThreadPoolExecutor(4) as threads:
        assert_same(list(threads.map(captured, inputs)), [model(x) for x in inputs])


def test_a_bound_buffer_is_read_in_place_and_never_written(recordings):
    model, buffer = chain(*QUANTIZE), rows(6)
    captured = gpuq.capture(model, rows(6))
    captured.bind(buffer)
    for seed, n in enumerate((6, 5, 3, 4)):
        buffer.copy_(rows(6, seed))
        for x in (rows(n, 9), buffer[1:], buffer[:n]):
            assert_same(captured(x), model(x))
        assert_same(buffer, rows(6, seed))
    read = [call.args[2][0] for call in recordings.call_args_list]
    assert [len(x) for x in read if x.data_ptr() == buffer.data_ptr()] == [6, 4]
    with pytest.raises(ValueError, match="no gaps"):
        captured.bind(buffer[:, :2])


def test_warm_up_records_the_largest_first_and_leaves_nothing_to_do(recordings):
    captured = gpuq.capture(chain(*QUANTIZE), rows(1))
    gpuq.warm_up(captured, rows(3), batches=range(1, 21))
    assert recorded_batches(recordings) == [1, 32, 16, 8, 4, 2]
    for n in range(1, 21):
        captured(rows(n))
    assert recordings.call_count == 6


def test_warm_up_compiles_a_plain_model():
    model = chain(*QUANTIZE)
    gpuq.warm_up(model, rows(2), rows(2).half(), batches=[1, 3])
    with mock.patch.object(launch, "plan_all", side_effect=AssertionError("it was not compiled")):
        for x in (rows(1), rows(3), rows(3).half()):
            model(x)
    with pytest.raises(ValueError, match="batches must be"):
        gpuq.warm_up(model, rows(2), batches=[0])


def test_new_state_is_recorded_again(model, recordings):
    captured, other = gpuq.capture(model, batch()), Model(classifier(seed=1)).to(DEVICE)
    model.load_state_dict(other.state_dict())
    assert_same(captured(batch()), other(batch()))
    assert_same(copy.deepcopy(captured)(batch()), other(batch()))
    assert recordings.call_count == 3


def test_a_submodule_that_is_replaced_added_or_removed_is_recorded_again(model, recordings):
    whole = torch.nn.Sequential(model, torch.nn.Identity())
    captured = gpuq.capture(whole, batch())
    changes = (
        lambda: whole.__setitem__(1, torch.nn.ReLU()),
        lambda: whole.append(torch.nn.Sigmoid()),
        lambda: whole.__delitem__(1),
        lambda: setattr(captured, "model", torch.nn.Sequential(model, torch.nn.Tanh())),
    )
    for count, change in enumerate(changes, start=2):
        change()
        assert_same(captured(batch()), captured.model(batch()))
        assert recordings.call_count == count


class Cached(torch.nn.Module):
    """Keeps a tensor for the last size that it saw, in a list and under a name, as YOLO's heads do."""

    def __init__(self):
        super().__init__()
        self.grids, self.size = [None], None

    def forward(self, x):
        if self.size != len(x):
            self.grids[0], self.size = torch.arange(len(x), device=x.device)[:, None], len(x)
        return x + self.grids[0]


def test_what_a_model_caches_for_a_size_lives_as_long_as_its_graph(recordings):
    model = Cached()
    captured, grids = gpuq.capture(model, rows(2)), []
    for n in (2, 3, 4, 2, 3):
        assert_same(captured(rows(n)), Cached()(rows(n)))
        grids.append(weakref.ref(model.grids[0]))
    gc.collect()
    assert all(grid() is not None for grid in grids) and recorded_batches(recordings) == [2, 3, 4]


def test_results_within_any_object_are_copied(recordings):
    @dataclass
    class Result:
        scores: torch.Tensor

    class Wrapping(torch.nn.Module):
        def forward(self, x):
            return Result(x + 1)

    captured = gpuq.capture(Wrapping(), rows(4), pad_batches=True)
    first, second = captured(rows(4, seed=1)), captured(rows(4, seed=2))
    assert_same([first.scores, second.scores], [rows(4, seed=1) + 1, rows(4, seed=2) + 1])
    with pytest.raises(ValueError, match="a row for each input"):
        captured(rows(3))


def test_one_decoded_photo_warms_up_batches_of_them(recordings):
    photos = torch.zeros(4, 5, 6, 3, device=DEVICE).permute(0, 3, 1, 2)
    captured = gpuq.capture(torch.nn.ReLU(), photos[0][None])
    gpuq.warm_up(captured, photos[0][None], batches=[4])
    captured(photos)
    assert recorded_batches(recordings) == [1, 4]


def test_the_reference_is_never_replayed_or_recorded(model, recordings):
    with gpuq.use_reference():
        captured = gpuq.capture(model, batch())
        assert_same(captured(batch(seed=1)), model(batch(seed=1)))
    assert recordings.call_count == 0
    captured(batch())
    assert recordings.call_count == 1


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_recording_holds_no_copy_from_autocasts_cache(recordings):
    class Spy(torch.nn.Module):
        def forward(self, x):
            cached.append(torch.is_autocast_cache_enabled())
            return x + 1

    cached, x = [], torch.ones(2, device=DEVICE)
    torch.set_autocast_enabled("cuda", True)
    try:
        captured = gpuq.capture(Spy(), x)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert cached[:4] == [False] * 4  # the warm-up calls and the recorded one
    captured(x)
    assert recordings.call_count == 2, "outside autocast the model computes in another type"


def test_on_the_cpu_it_is_the_model(reference):
    model, x = Model(classifier()), batch().cpu()
    assert_same(gpuq.capture(model, x)(x), model(x))


def test_bad_arguments(model):
    with pytest.raises(TypeError, match="example must be a tensor"):
        gpuq.capture(model, [1])
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        gpuq.capture("resnet", batch())
