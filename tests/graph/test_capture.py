"""A captured model gives its model's results. Without a GPU, a stand-in plays the CUDA graph."""

import copy
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import gpuq
from gpuq.graph import capture
from gpuq.graph.model import Model
from tests.graph.networks import classifier, example
from tests.support import DEVICE, assert_same


@contextmanager
def stand_in_for_cuda():
    """Its replay, like the real one, reads the recorded inputs and writes over the recorded outputs."""
    record = capture._record

    def recorded(model, example, held):
        recording, frozen = record(model, example, held), copy.deepcopy(model)
        replay = mock.Mock(side_effect=lambda: recording.outputs[0].copy_(frozen(*recording.inputs)))
        return recording._replace(graph=mock.Mock(replay=replay))

    with ExitStack() as stack, gpuq.use_reference():
        for name in ("device", "current_stream", "Stream", "stream", "CUDAGraph", "graph", "Event"):
            stack.enter_context(mock.patch.object(torch.cuda, name))
        stack.enter_context(mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cuda", True))
        stack.enter_context(mock.patch.object(capture, "_record", recorded))
        yield


@pytest.fixture
def recordings():
    """Counts the recordings."""
    with ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(stand_in_for_cuda())
        yield stack.enter_context(mock.patch.object(capture, "_record", wraps=capture._record))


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


def test_other_shapes_and_types_run_the_model(model, recordings):
    captured = gpuq.capture(model, (batch(),))
    for x in (batch(1), batch(5), batch().half()):
        assert_same(captured(x), model(x))
    with pytest.raises(RuntimeError, match="no gradient"):
        captured(batch().requires_grad_())
    assert recordings.call_count == 1


def test_new_state_is_recorded_again(model, recordings):
    captured, other = gpuq.capture(model, batch()), Model(classifier(seed=1)).to(DEVICE)
    model.load_state_dict(other.state_dict())
    assert_same(captured(batch()), other(batch()))
    assert_same(copy.deepcopy(captured)(batch()), other(batch()))
    assert recordings.call_count == 3


def test_on_the_cpu_it_is_the_model(reference):
    model, x = Model(classifier()), batch().cpu()
    assert_same(gpuq.capture(model, x)(x), model(x))


def test_bad_arguments(model):
    with pytest.raises(TypeError, match="example must be a tensor"):
        gpuq.capture(model, [1])
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        gpuq.capture("resnet", batch())
