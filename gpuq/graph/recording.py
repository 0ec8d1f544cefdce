"""CUDA graphs of one model, which share a memory pool."""

import copy
import threading
from collections.abc import Sequence
from numbers import Number
from types import NoneType
from typing import Any, NamedTuple

import torch

from gpuq.core.torch_internals import pytree

# Calls before recording, in which kernels compile, weights are laid out, and cuDNN makes its choices.
_WARM_UP_CALLS = 3
# PyTorch allows one capture at a time in a process.
_CAPTURING = threading.Lock()


class Recording(NamedTuple):
    graph: Any
    inputs: Sequence[torch.Tensor]
    outputs: list[Any]
    structure: pytree.TreeSpec

    @property
    def has_a_row_for_each_input(self) -> bool:
        rows = self.inputs[0].shape[:1]
        return all(
            y.shape[:1] == rows if isinstance(y, torch.Tensor) else isinstance(y, (NoneType, Number, str))
            for y in self.outputs
        )


class Pool:
    """Its graphs may replay in any order, since they never overlap and each one's results are copied at once.

    No graph is dropped alone: that would free the cuBLAS workspace of the stream that all were recorded on.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream()  # the allocator reuses a block only on the stream that freed it
        self._done = torch.cuda.Event()  # after the last use of the pool and of the input buffers
        self._graphs: list[Any] = []

    def record(self, model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Recording:
        """The graph reads `inputs` where they lie, which is outside the pool."""
        # Tensors made in inference mode could not be written to outside it.
        # Autocast's cache would hold copies of weights that are freed when its block ends.
        kind, enabled = autocast_state()
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        self._done.wait(self._stream)  # a replay on any stream uses this one's cuBLAS workspace
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cuda", kind, enabled, cache_enabled=False),
            torch.cuda.stream(self._stream),  # also restores the stream, which a failed capture does not
        ):
            for _ in range(_WARM_UP_CALLS):
                model(*(x.clone() for x in inputs))  # a model may write to its input
            shared, graph = self._graphs[0].pool() if self._graphs else None, torch.cuda.CUDAGraph()
            self._graphs.append(graph)
            with _CAPTURING, torch.cuda.graph(graph, shared, self._stream, capture_error_mode="thread_local"):
                outputs, structure = pytree.tree_flatten(model(*inputs))
        current.wait_stream(self._stream)
        return Recording(graph, inputs, outputs, structure)

    def replay(self, recording: Recording, inputs: Sequence[torch.Tensor]) -> Any:
        """`inputs` may have fewer rows than were recorded. The caller keeps other threads out."""
        rows = None if inputs[0].shape == recording.inputs[0].shape else len(inputs[0])
        if rows is not None and not recording.has_a_row_for_each_input:
            raise ValueError("pad_batches=True needs a model whose outputs all have a row for each input")
        self._done.wait()  # the last call may have been on another stream
        for buffer, x in zip(recording.inputs, inputs):
            if buffer.data_ptr() != x.data_ptr():
                _first(rows, buffer).copy_(x.detach())
        recording.graph.replay()
        # Any other object, such as a dataclass, may hold tensors too.
        results = [
            _first(rows, y).clone() if isinstance(y, torch.Tensor) else copy.deepcopy(y)
            for y in recording.outputs
        ]
        self._done.record()
        return pytree.tree_unflatten(results, recording.structure)

    def finish(self) -> None:
        """Wait for the last replay, so that its memory may be freed."""
        self._done.synchronize()


def _first(rows: int | None, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if rows is None else tensor[:rows]


def autocast_state() -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")


class Snapshot:
    """Holds each attribute, parameter, buffer and submodule of a model, to tell if a recording is stale.

    It also keeps alive all that the recorded kernels read, even what later leaves a list or a dict.
    """

    def __init__(self, owner: torch.nn.Module) -> None:
        blank = vars(torch.nn.Module()).keys() - {"training"}
        modules = [*owner.modules()][1:]
        registries: list[Any] = [owner._modules]
        registries += [each for m in modules for each in (m._parameters, m._buffers, m._modules)]
        self.registries = [(registry, [*registry]) for registry in registries]
        self.entries: list[tuple[Any, ...]] = [
            (holder, name, value, value.data_ptr() if isinstance(value, torch.Tensor) else None)
            for holder in (*registries, *map(vars, modules))
            for name, value in holder.items()
            if name not in blank
        ]
        self.contents = pytree.tree_leaves([value for _, _, value, _ in self.entries])
        self.autocast = autocast_state()

    def is_unchanged(self) -> bool:
        return (
            self.autocast == autocast_state()
            and all([*registry] == names for registry, names in self.registries)
            and all(
                holder.get(name) is value and (address is None or value.data_ptr() == address)
                for holder, name, value, address in self.entries
            )
        )
