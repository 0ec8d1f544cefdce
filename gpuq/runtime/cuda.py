"""Runs launches on a CUDA device, with as little work per call as Python allows."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from copy import copy
from functools import cache, cached_property
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from gpuq import gpus
from gpuq.core import torch_internals
from gpuq.core.operand import Operand
from gpuq.runtime.backend import Backend
from gpuq.runtime.compiler import compile_launch, for_each_variant, parameter_types, ptxas_version, variant
from gpuq.runtime.launches import Counters, Descriptor, Launch, Multiple
from gpuq.runtime.verdicts import Verdicts

# A launch remembers its arguments for this many sets of addresses. PyTorch's allocator repeats a few.
_MOST_BINDINGS = 16
# Triton 3.8 added a parameter that this back end does not use.
_UNUSED = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
_ENTER_HOOK, _EXIT_HOOK = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
_NO_HOOKS = (None, None, None)
# What a call binds: its stream, whether a profiler listens, and the addresses of its counters and slots.
_STREAM, _PROFILED, _COUNTERS, _FIRST_SLOT = range(4)


class Cuda(Backend):
    """One device. A test's emulator overrides the members that call the CUDA runtime."""

    current_device = staticmethod(torch_internals.current_device)
    current_stream = staticmethod(torch_internals.current_raw_stream)

    def __init__(self, index: int, gpu: gpus.Gpu, dependent_launch: bool = True) -> None:
        super().__init__(gpu)
        self.index, self.dependent_launch = index, dependent_launch
        self._counters: dict[int, torch.Tensor] = {}
        self._loaded: dict[Hashable, CompiledKernel] = {}

    @cached_property
    def verdicts(self) -> Verdicts | None:  # type: ignore[override]
        return Verdicts(self.describe(_driver_version()), self.folder_of)

    def describe(self, driver: str) -> str:
        compiler = f"Triton {triton.__version__}, ptxas {ptxas_version(self.gpu.capability)}"
        return f"{self.gpu.name} ({self.gpu.arch}), driver {driver}, {compiler}, torch {torch.__version__}"

    def folder_of(self, step: Launch) -> Path:
        kernel = self.load(step)
        return Path(kernel.metadata_group[f"{kernel.name}.cubin"]).parent

    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.index)

    def runs_now(self) -> bool:
        if self.current_device() == self.index:  # selecting it again takes microseconds
            return not torch.cuda.is_current_stream_capturing()
        with self.selected():
            return not torch.cuda.is_current_stream_capturing()

    def record_event(self) -> Any:
        return torch.cuda.current_stream(self.index).record_event() if self.runs_now() else None

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.index).synchronize()

    def zeros(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32, device=torch.device("cuda", self.index))

    def counters(self, stream: int, count: int) -> torch.Tensor:
        """A stream's launches take turns with one set. A graph may replay on any stream, so has its own."""
        if not self.runs_now():
            return self.zeros(count)
        kept = self._counters.get(stream)
        if kept is None or kept.shape[0] < count:
            kept = self._counters[stream] = self.zeros(count)
        return kept

    def runner(self, launches: list[Launch], ready: Sequence[Any] = ()) -> "Runner":
        return Runner(self, launches, ready)

    def compile(self, launches: Iterable[Launch]) -> None:
        driver = triton.runtime.driver.active

        def build(step: Launch) -> None:
            with suppress(Exception):  # `load` meets the same error, where its caller knows what to do
                kernel = self._launchable(step)
                driver.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 runs gcc, and caches the result

        for_each_variant([step for step in launches if variant(step) not in self._loaded], build)

    def load(self, step: Launch) -> CompiledKernel:
        """The kernel on this device. Its launcher takes a flat list of the run-time parameters."""
        if (key := variant(step)) not in self._loaded:
            kernel = self._launchable(step)
            with self.selected():
                kernel._init_handles()
            self._loaded.setdefault(key, kernel)
        return self._loaded[key]

    def _launchable(self, step: Launch) -> CompiledKernel:
        """With flat parameters, or Triton would unpack tuples and encode tensor maps on every call."""
        compiled = compile_launch(step, self.gpu.capability)
        kernel = copy(compiled)
        kernel.src = SimpleNamespace(signature=dict(enumerate(parameter_types(step))), constants={})
        kernel.tensor_map_layouts = compiled.metadata.tensordesc_meta or ()
        is_dependent = self.dependent_launch and "griddepcontrol.wait" in compiled.asm["ptx"]
        kernel.metadata = compiled.metadata._replace(tensordesc_meta=None, launch_pdl=is_dependent)
        return kernel


@cache
def backend(index: int) -> Cuda:
    return Cuda(index, gpus.present(index))


class Runner:
    def __init__(self, device: Cuda, launches: list[Launch], ready: Sequence[Any]) -> None:
        self.device, self.ready = device, ready
        self.launches = launches  # they own the tensors whose addresses are among the arguments
        self.slots = sorted({operand.slot for step in launches for operand in step.operands})
        self.binders = [_Binder(step, device, self.slots) for step in launches]
        self.streams_that_waited: set[int] = set()
        self.counters = max((step.counters for step in launches), default=0)

    def __call__(self, slots: Sequence[Any]) -> None:
        device = self.device
        if device.current_device() != device.index:
            with device.selected():
                return self(slots)
        stream = device.current_stream(device.index)
        # A capture cannot wait for outside work, and `torch.cuda.graph` has synchronized already.
        if stream not in self.streams_that_waited and device.runs_now():
            for event in self.ready:
                event.wait()
            self.streams_that_waited.add(stream)
        counters = device.counters(stream, self.counters) if self.counters else None
        state: list[Any] = [stream, bool(_ENTER_HOOK.calls), 0 if counters is None else counters.data_ptr()]
        for slot in self.slots:  # a comprehension costs a call of its own before Python 3.12
            state.append(slots[slot].data_ptr())
        for binder in self.binders:
            key = binder.key(state)
            binder.launch(*(binder.known.get(key) or binder.bind(key, state)))


class _Binder:
    """Makes a launch's arguments from what a call binds."""

    def __init__(self, step: Launch, device: Cuda, slots: list[int]) -> None:
        self.kernel, self.grid = device.load(step), step.grid
        self.launch: Callable[..., None] = self.kernel.run
        self.known: dict[Hashable, tuple[Any, ...]] = {}
        self.parameters: list[Any] = []
        # The parameters that a call fills in: the position, the place of the address, the offset, a TMA map.
        self.open: list[tuple[int, int, int, Callable[[int], Any] | None]] = []
        layouts = iter(self.kernel.tensor_map_layouts)
        for arg in step.parameters:
            base, encode = arg, None
            if isinstance(arg, Descriptor):
                base, encode = arg.base, _encoder(arg, next(layouts))
            if isinstance(base, Operand):
                offset = base.offset * base.dtype.itemsize
                self.open.append((len(self.parameters), _FIRST_SLOT + slots.index(base.slot), offset, encode))
            elif isinstance(base, Counters):
                self.open.append((len(self.parameters), _COUNTERS, 0, None))
            elif isinstance(base, torch.Tensor):
                base = encode(base.data_ptr()) if encode else base.data_ptr()
            self.parameters.append(base.value if isinstance(base, Multiple) else base)
            if isinstance(arg, Descriptor):
                self.parameters += (*arg.shape, *arg.strides)
        self.key = itemgetter(_STREAM, _PROFILED, *{place for _, place, _, _ in self.open})

    def bind(self, key: Hashable, state: list[Any]) -> tuple[Any, ...]:
        stream, kernel, parameters = state[_STREAM], self.kernel, self.parameters.copy()
        for position, place, offset, encode in self.open:
            parameters[position] = encode(state[place] + offset) if encode else state[place] + offset
        hooks = (
            (kernel.launch_metadata(self.grid, stream), _ENTER_HOOK, _EXIT_HOOK)
            if state[_PROFILED]
            else _NO_HOOKS
        )
        if len(self.known) >= _MOST_BINDINGS:
            self.known.clear()
        bound = self.known[key] = (
            *self.grid,
            stream,
            kernel.function,
            kernel.packed_metadata,
            *hooks,
            *parameters,
        )
        return bound


def _encoder(descriptor: Descriptor, layout: Any) -> Callable[[int], Any]:
    """A function from an address to the tensor map for TMA."""
    aligned = SimpleNamespace(data_ptr=int, dtype=descriptor.base.dtype)
    checked = TensorDescriptor(aligned, [*descriptor.shape], [*descriptor.strides], [*descriptor.block])

    def encode(address: int) -> Any:
        placed = SimpleNamespace(**{**vars(checked), "base": SimpleNamespace(data_ptr=address.__int__)})
        return make_tensordesc_arg(placed, layout, *_UNUSED)[0]

    return encode


def _driver_version() -> str:
    """The library's own file name has it. CUDA's API tells only the version of CUDA."""
    return " ".join(sorted(set(re.findall(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text()))))
