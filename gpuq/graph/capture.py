"""Replays a model as a CUDA graph: one launch for the host, however many layers it has."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch.utils import _pytree as pytree

from gpuq.graph.model import listing_inputs
from gpuq.ops import is_traced

# Calls before recording, in which kernels compile, weights are laid out, and cuDNN makes its choices.
_WARM_UP_CALLS = 3


class _Recording(NamedTuple):
    graph: Any
    inputs: list[torch.Tensor]
    outputs: list[Any]
    structure: pytree.TreeSpec
    done: Any  # the event after the last use of the buffers above
    held: list[Any]  # all that the recorded kernels read


def capture(model: torch.nn.Module, example: torch.Tensor | tuple[torch.Tensor, ...]) -> "Captured":
    """A module that gives `model`'s results, by replay where the inputs have the example's shapes and types.

    Results are copies, which no later call overwrites. Other inputs, and all on the CPU, run `model` itself.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    inputs = tuple(example) if isinstance(example, (tuple, list)) else (example,)
    if not inputs or not all(isinstance(x, torch.Tensor) for x in inputs):
        raise TypeError(f"example must be a tensor or a tuple of tensors, got {type(example).__name__}")
    return Captured(model, inputs)


class Captured(torch.nn.Module):
    """After `load_state_dict` or `.to()`, on this module or on `model`, the next call records again."""

    def __init__(self, model: torch.nn.Module, example: tuple[torch.Tensor, ...]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self._forms = _forms(example)
        self._lock = threading.Lock()
        self._recording: _Recording | None = None
        self._watched = _watch(model)
        self(*example)

    @listing_inputs
    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Any:
        if named or is_traced() or not self._replays(inputs):
            return self.model(*inputs, **named)
        with self._lock, torch.cuda.device(inputs[0].device):
            if self._recording is None or not all(map(_is_unchanged, self._watched)):
                self._recording = None  # frees its memory first
                self._watched = _watch(self.model)
                self._recording = _record(self.model, inputs, self._watched)
            graph, buffers, outputs, structure, done, _ = self._recording
            done.wait()  # the last call may have been on another stream
            for buffer, x in zip(buffers, inputs):
                buffer.copy_(x.detach())
            graph.replay()
            results = [y.clone() if isinstance(y, torch.Tensor) else y for y in outputs]
            done.record()
        return pytree.tree_unflatten(results, structure)

    def _replays(self, inputs: tuple[Any, ...]) -> bool:
        if (
            not all(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs)
            or _forms(inputs) != self._forms
        ):
            return False
        wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        elsewhere = self._recording is not None and self._recording.inputs[0].device != inputs[0].device
        if elsewhere and all(map(_is_unchanged, self._watched)):
            return False
        return not wants_gradient and not torch.cuda.is_current_stream_capturing()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._recording = None
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lock": None, "_recording": None, "_watched": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_lock": threading.Lock()})


def _forms(inputs: tuple[torch.Tensor, ...]) -> list[Any]:
    return [(x.shape, x.dtype) for x in inputs]


def _watch(model: torch.nn.Module) -> list[tuple[dict[str, Any], str, Any, int | None]]:
    """Each attribute, parameter and buffer of the model, and for a tensor the address of its memory."""
    blank = vars(torch.nn.Module())
    return [
        (holder, name, value, value.data_ptr() if isinstance(value, torch.Tensor) else None)
        for module in model.modules()
        for holder in (vars(module), module._parameters, module._buffers)
        for name, value in holder.items()
        if name not in blank
    ]


def _is_unchanged(watched: tuple[dict[str, Any], str, Any, int | None]) -> bool:
    holder, name, value, address = watched
    return (address is None or value.data_ptr() == address) and holder.get(name) is value


def _record(model: torch.nn.Module, example: tuple[torch.Tensor, ...], held: list[Any]) -> _Recording:
    # Tensors made in inference mode could not be written to outside it.
    with torch.inference_mode(False), torch.no_grad():
        inputs = [x.detach().clone() for x in example]
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                model(*inputs)
        current.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs, structure = pytree.tree_flatten(model(*inputs))
    return _Recording(graph, inputs, outputs, structure, torch.cuda.Event(), held)
