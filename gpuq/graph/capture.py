"""Replays a model as CUDA graphs: one launch for the host, however many layers it has."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch

from gpuq import launch
from gpuq.core.operand import VECTOR
from gpuq.dispatch import is_traced
from gpuq.graph.guards import check_shapes
from gpuq.graph.model import Model, listing_inputs
from gpuq.graph.recording import Pool, Recording, Snapshot
from gpuq.graph.samples import treats_samples_apart

Inputs = Sequence[torch.Tensor]
Example = torch.Tensor | tuple[torch.Tensor, ...]

# A batch is padded to the next of these. Steps are finer from 64 on, where unused rows cost GPU time.
PADDED_BATCHES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)
# A module remembers which graph serves a call for this many forms of its inputs, and then starts afresh.
_MAX_ROUTES = 4096


def capture(
    model: torch.nn.Module, example: Example, *, max_graphs: int = 32, pad_batches: bool | None = None
) -> "Captured":
    """A module that gives `model`'s results by replaying a CUDA graph. No later call overwrites them.

    It records the example now, and other shapes as it meets them. After `max_graphs`, new shapes run `model`
    itself, as do CPU inputs and calls under `use_reference`.

    Batches up to 256 are padded so that they share graphs, if that provably changes no bit. With
    `pad_batches=True` you vouch that the model treats its samples apart, and with False nothing is padded.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(max_graphs, int) or max_graphs < 1:
        raise ValueError(f"max_graphs must be a whole number of 1 or more, got {max_graphs!r}")
    return Captured(model, _tensors(example), max_graphs, pad_batches)


def warm_up(model: torch.nn.Module, *examples: Example, batches: Iterable[int] = ()) -> None:
    """Compile and check every kernel that inputs like these need. A captured model also records its graphs.

    An example has the shape, dtype and layout of real inputs. With `batches`, it stands for each such size.
    """
    sizes = sorted(set(batches), reverse=True)
    if not examples:
        raise TypeError("warm_up needs an example input")
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"batches must be whole numbers of 1 or more, got {sizes}")
    each: Sequence[int | None] = sizes if sizes else (None,)
    calls = [(inputs, size) for inputs in map(_tensors, examples) for size in each]

    def elements(call: tuple[Inputs, int | None]) -> int:
        inputs, size = call
        return sum(x.numel() if size is None else size * x.shape[1:].numel() for x in inputs)

    def resized(x: torch.Tensor, size: int | None) -> torch.Tensor:
        if size is None:
            return x
        return x[:size] if size <= len(x) else _like(x, size)  # a bound buffer stays in place

    with torch.no_grad():
        # The largest goes first, so that the others fit in the memory that it has freed.
        for inputs, size in sorted(calls, key=elements, reverse=True):
            model(*(resized(x, size) for x in inputs))


class _Form(NamedTuple):
    """What a graph fixes of an input. Only a bound buffer has an `address`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    axis_order: tuple[int, ...]
    address: int | None


class _Graphs:
    """All that is dropped when the model changes."""

    def __init__(self, snapshot: Snapshot, device: torch.device) -> None:
        self.snapshots, self.pool = [snapshot], Pool(device)
        self.recordings: dict[tuple[_Form, ...], Recording] = {}
        self.routes: dict[Hashable, Recording | None] = {}
        self.may_pad: dict[Hashable, bool] = {}  # by the inputs' shapes without their batch
        self.has_failed = False


class Captured(torch.nn.Module):
    """After new state, a new submodule, `.to()` or a change of autocast, it records again."""

    def __init__(
        self, model: torch.nn.Module, example: Inputs, max_graphs: int, pad_batches: bool | None
    ) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.max_graphs, self.pad_batches = max_graphs, pad_batches
        self._lock = threading.Lock()
        self._graphs: _Graphs | None = None
        self._bound: dict[int, torch.Tensor] = {}
        if _can_replay(example):
            with torch.cuda.device(example[0].device):
                self._graphs = _Graphs(Snapshot(self), example[0].device)
                self._record(self._graphs, example, None)
        else:
            model(*example)

    @property
    def graph_count(self) -> int:
        return len(self._graphs.recordings) if self._graphs else 0

    def bind(self, *buffers: torch.Tensor) -> None:
        """Keep these tensors. A call on one, or on its first rows, then reads it in place, with no copy."""
        for buffer in _tensors(buffers):
            is_dense = torch.empty_like(buffer, device="meta").stride() == buffer.stride()
            if not buffer.dim() or not is_dense or buffer.data_ptr() % VECTOR:
                raise ValueError(
                    f"a buffer must have a batch axis, no gaps, and an address that is a multiple of {VECTOR}"
                )
            with self._lock:
                self._bound.setdefault(buffer.data_ptr(), buffer.detach())

    def _is_bound(self, x: torch.Tensor) -> bool:
        """Whether `x` is a bound buffer or its first rows."""
        buffer = self._bound.get(x.data_ptr())
        return (
            buffer is not None
            and (x.shape[1:], x.stride(), x.dtype) == (buffer.shape[1:], buffer.stride(), buffer.dtype)
            and len(x) <= len(buffer)
        )

    @listing_inputs
    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Any:
        if named or is_traced() or not _can_replay(inputs):
            return self.model(*inputs, **named)
        failure = None
        with self._lock, torch.cuda.device(inputs[0].device):
            if self._graphs is None or not self._graphs.snapshots[-1].is_unchanged():
                self._forget()  # frees their memory first
                self._graphs = _Graphs(Snapshot(self), inputs[0].device)
            graphs, recording = self._graphs, None
            try:
                recording = self._route(graphs, inputs)
            except RuntimeError as error:  # out of memory, or code that a graph cannot hold
                failure = str(error)
            if recording is not None:
                return graphs.pool.replay(recording, inputs)
        result = self.model(*inputs)  # raises, if the fault lies in the inputs
        if failure is not None:
            graphs.has_failed = True
            warnings.warn(f"gpuq.capture records no more graphs for this model: {failure}", stacklevel=1)
        return result

    def _route(self, graphs: _Graphs, inputs: Inputs) -> Recording | None:
        if any(x.device != graphs.pool.device for x in inputs):
            return None
        key = tuple([(x.shape, x.stride(), x.dtype, self._address(x)) for x in inputs])
        if key not in graphs.routes:
            if len(graphs.routes) >= _MAX_ROUTES:
                graphs.routes.clear()
            graphs.routes[key] = self._choose(graphs, inputs)
        return graphs.routes[key]

    def _choose(self, graphs: _Graphs, inputs: Inputs) -> Recording | None:
        """The smallest graph that can serve the inputs, or a new one if there is room."""
        if exact := graphs.recordings.get(self._forms(inputs, None)):
            return exact
        sizes = self._padded_sizes(inputs)
        recorded = (graphs.recordings.get(self._forms(inputs, size)) for size in sizes)
        if (larger := next(filter(None, recorded), None)) and self._pads(
            graphs, inputs, len(larger.inputs[0])
        ):
            return larger
        if graphs.has_failed or len(graphs.recordings) >= self.max_graphs:
            return None
        pads = sizes and self._pads(graphs, inputs, sizes[-1])
        return self._record(graphs, inputs, sizes[-1] if pads else None)

    def _padded_sizes(self, inputs: Inputs) -> range:
        """The larger batches that would not waste too much."""
        batches = {x.shape[:1] for x in inputs}
        if len(batches) != 1 or not inputs[0].dim() or not 0 < (rows := len(inputs[0])) < PADDED_BATCHES[-1]:
            return range(0)
        limits = [len(self._bound[x.data_ptr()]) for x in inputs if self._is_bound(x)]
        return range(rows + 1, min([next(n for n in PADDED_BATCHES if n >= rows), *limits]) + 1)

    def _pads(self, graphs: _Graphs, inputs: Inputs, size: int) -> bool:
        if self.pad_batches is False or not isinstance(self.model, Model):
            return bool(self.pad_batches)
        graph, shapes = self.model.graph, [x.shape for x in inputs]
        if len(inputs) != len(graph.inputs):
            return False
        try:
            check_shapes(graph, shapes)
            check_shapes(graph, [_shape(x, size) for x in inputs])
        except ValueError:
            return False
        if (rows := tuple(shape[1:] for shape in shapes)) not in graphs.may_pad:
            graphs.may_pad[rows] = self.pad_batches or treats_samples_apart(graph, shapes)
        return graphs.may_pad[rows]

    def _record(self, graphs: _Graphs, inputs: Inputs, size: int | None) -> Recording:
        with torch.inference_mode(False):
            buffers = [
                self._bound[x.data_ptr()][: size or len(x)] if self._is_bound(x) else _like(x, size)
                for x in inputs
            ]
        recording = graphs.pool.record(self.model, buffers)
        # A model may cache tensors for the size that it last saw, as a detector does with its grid.
        graphs.snapshots.append(Snapshot(self))
        graphs.recordings[self._forms(inputs, size)] = recording
        return recording

    def _forms(self, inputs: Inputs, size: int | None) -> tuple[_Form, ...]:
        return tuple(_Form(_shape(x, size), x.dtype, _axis_order(x), self._address(x)) for x in inputs)

    def _address(self, x: torch.Tensor) -> int | None:
        return x.data_ptr() if self._bound and self._is_bound(x) else None

    def _forget(self) -> None:
        if self._graphs is not None:
            self._graphs.pool.finish()
        self._graphs = None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        with self._lock:
            self._forget()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lock": None, "_graphs": None, "_bound": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_lock": threading.Lock()})


def _tensors(example: Any) -> tuple[torch.Tensor, ...]:
    inputs = tuple(example) if isinstance(example, (tuple, list)) else (example,)
    if not inputs or not all(isinstance(x, torch.Tensor) for x in inputs):
        raise TypeError(f"example must be a tensor or a tuple of tensors, got {type(example).__name__}")
    return inputs


def _can_replay(inputs: Sequence[Any]) -> bool:
    if not inputs or not all(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
        return False
    if launch.is_overridden():  # by `use_reference` or a dry run
        return False
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return not wants_gradient and not torch.cuda.is_current_stream_capturing()


def _shape(x: torch.Tensor, size: int | None) -> tuple[int, ...]:
    return tuple(x.shape) if size is None else (size, *x.shape[1:])


def _axis_order(x: torch.Tensor) -> tuple[int, ...]:
    """Outermost first. A float layer's last bits may depend on it."""
    first = int(x.shape[:1] == (1,))  # the stride of a batch of one means nothing
    return (*range(first), *sorted(range(first, x.dim()), key=x.stride().__getitem__, reverse=True))


def _like(x: torch.Tensor, size: int | None) -> torch.Tensor:
    """A dense copy of `x` in its layout, with its rows repeated or cut to `size`."""
    copy = torch.empty_permuted(_shape(x, size), _axis_order(x), dtype=x.dtype, device=x.device)
    rows = x.detach() if size is None else x.detach()[torch.arange(size, device=x.device) % len(x)]
    return copy.copy_(rows)
