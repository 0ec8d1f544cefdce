"""The launcher: it validates a call once, picks its kernels and configuration, and caches the plan."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from triton.errors import TritonError

from gpuq import gpus
from gpuq.core import overlap
from gpuq.core.config import Config
from gpuq.core.op import Op, Tunable
from gpuq.core.operand import SLOTS, VECTOR, dense_strides
from gpuq.core.torch_internals import never_compiled
from gpuq.kernels import INTERPRETED
from gpuq.packing import PackedWeight
from gpuq.quant import QParams, QTensor
from gpuq.runtime import cuda, probe, reference, tables
from gpuq.runtime.backend import Backend, DryRun
from gpuq.runtime.call import Call, check_values, data_of
from gpuq.runtime.interpreter import Interpreter
from gpuq.runtime.launches import tuple_like
from gpuq.runtime.plan import Plan, make_plan

# A cache that grows past this starts afresh. Plans are quick to make again, and own no folded constants.
MAX_PLANS = 4096
# When this many configurations of a layer have failed the check at first use, the fault is elsewhere.
_MOST_ATTEMPTS = 8
_KNOWN_FAULT = "it has failed before"
REFERENCE = "reference"

# What runs CPU tensors. None means the reference.
cpu_backend: Backend | None = Interpreter(gpus.INTERPRETER) if INTERPRETED else None

# REFERENCE, a DryRun, or a list that gains each call in place of running it.
_mode: ContextVar[Any] = ContextVar("gpuq_mode", default=None)
_prepared: dict[Hashable, "_Prepared"] = {}
# Plans whose constants a CUDA graph may read.
_captured: set[Plan] = set()


class KernelFault(RuntimeError):
    """A call's kernels failed the check at first use, and no others can run it."""


class KernelFaultWarning(RuntimeWarning):
    """A configuration failed the check at first use, and another took its place."""


def use_reference() -> AbstractContextManager[Any]:
    """Within this block every op runs its NumPy reference, on any device."""
    return _in_mode(REFERENCE)


def dry_run(gpu: gpus.Gpu) -> AbstractContextManager[DryRun]:
    """Within this block ops are planned for `gpu` and listed. Nothing runs: results are meaningless."""
    return _in_mode(DryRun(gpu))


def recording() -> AbstractContextManager[list[Call]]:
    """Within this block calls are only validated and listed. Their results are meta tensors."""
    return _in_mode(_Recording())


def is_overridden() -> bool:
    """Whether one of the blocks above is open."""
    return _mode.get() is not None


def backend_for(device: torch.device) -> Backend | None:
    """What would run a call on `device` now. None means the reference."""
    mode = _mode.get()
    if mode is not None:
        return mode if isinstance(mode, DryRun) else None
    return cuda.backend(device.index) if device.type == "cuda" and not INTERPRETED else cpu_backend


class _Recording(list[Call]):
    __hash__ = object.__hash__  # type: ignore[assignment]


@contextmanager
def _in_mode(mode: Any) -> Iterator[Any]:
    token = _mode.set(mode)
    try:
        yield mode
    finally:
        _mode.reset(token)


def choose(layer: Tunable, gpu: gpus.Gpu, explicit: Config | None = None) -> Config:
    """The first of: the caller's configuration, a legal one from the tuning tables, the cost model's."""
    if explicit is not None:
        if objection := layer.objection(explicit, gpu):
            raise ValueError(f"config {explicit} cannot run this layer ({layer.key}): {objection}")
        return explicit
    tuned = (config for config in tables.lookup(gpu, layer.key) if layer.objection(config, gpu) is None)
    return next(tuned, None) or layer.ranked(gpu)[0]


def alternatives(layers: Sequence[Tunable], gpu: gpus.Gpu) -> list[Config]:
    """What can run all these layers, in the cost model's order, but with each kind and each tile early."""
    ranked = [c for c in layers[0].ranked(gpu) if not any(layer.objection(c, gpu) for layer in layers)]
    kinds = {(c.form, c.stages > 1): c for c in reversed(ranked)}
    tiles = {(c.kernel, c.persistent, c.reuse, c.block_m, c.block_n, c.warps): c for c in reversed(ranked)}
    best_kinds, best_tiles = (sorted(best.values(), key=ranked.index) for best in (kinds, tiles))
    mixed = [config for pair in zip(ranked, best_tiles) for config in pair]
    return list(dict.fromkeys([*best_kinds, *mixed, *ranked]))


def plan_all(calls: Sequence[Call], device: torch.device, backend: Backend) -> list[Plan]:
    """A plan for each call, with its kernels compiled and checked."""
    plans = []
    for call in calls:
        layers = call.spec.tunables() if call.result.numel else ()
        configs = [choose(layer, backend.gpu, call.config) for layer in layers]
        plans.append(make_plan(call, device, backend, configs))
        if isinstance(backend, DryRun):
            backend.calls.append((plans[-1], call.without_data()))
    backend.compile([step for plan in plans for step in plan.all_launches])
    return [_checked(call, plan, backend) for call, plan in zip(calls, plans)]


def _checked(call: Call, plan: Plan, backend: Backend) -> Plan:
    """The check at first use: this plan or the next one, whose kernels have matched the reference here."""
    if backend.verdicts is None or (fault := _fault(call, plan, backend)) is None:
        return plan
    layers = call.spec.tunables()
    others = (c for c in alternatives(layers, backend.gpu) if c != plan.config) if layers else ()
    failed, problem = (
        [plan],
        f"on {backend.verdicts.machine}, {probe.describe(plan)} failed its check: {fault}",
    )
    for config in islice(others, _MOST_ATTEMPTS - 1):
        other = make_plan(call, plan.device, backend, [config] * len(layers))
        if _fault(call, other, backend) is None:
            for each in failed:
                with suppress(TritonError):  # there is no kernel to put the verdict beside
                    backend.verdicts.add_failure(each.launches)
            if fault != _KNOWN_FAULT:
                warnings.warn(f"gpuq uses config {config}: {problem}", KernelFaultWarning, stacklevel=1)
            return other
        failed.append(other)
    raise KernelFault(f"gpuq cannot run this {call.op.name}: {problem}. Try another Triton or driver.")


def _fault(call: Call, plan: Plan, backend: Backend) -> str | None:
    verdicts = backend.verdicts
    assert verdicts is not None
    try:
        if all(map(verdicts.has_passed, plan.all_launches)):
            return None
        if verdicts.has_failed(plan.launches):
            return _KNOWN_FAULT
    except TritonError as error:  # it does not compile, or does not fit the card
        return probe.failure(error, backend, probe.describe(plan))
    if not backend.runs_now():
        raise RuntimeError(
            f"gpuq checks {probe.describe(plan)} before its first use, which a CUDA graph cannot record: "
            "make the same call once before the capture, or use gpuq.capture"
        )
    # On one processor, each persistent block of a small call still walks over several tiles.
    small_card = replace(backend.gpu, processors=1)
    fault = probe.Probe.of_kernels(call, plan, backend).fault(backend, plan.configs, small_card)
    if fault is None:
        verdicts.add_passes(plan.all_launches)
    return fault


class _Prepared:
    """A plan, with all that a call needs of it at hand."""

    def __init__(self, call: Call, device: torch.device) -> None:
        spec, self.backend = call.spec, backend_for(device)
        if self.backend is None:
            self.plan, self.run = Plan(spec, call.result, device), None
        else:
            (self.plan,) = plan_all([call], device, self.backend)
            self.run = self.plan.runner(self.backend)
        self.shape, self.strides, self.dtype, self.device = spec.shape, spec.strides, spec.dtype, device
        self.scratches = [(scratch.span, scratch.dtype) for scratch in self.plan.scratches]
        leaves = [leaf for qparams in call.params.values() for leaf in qparams.leaves]
        self.reads_params = bool(leaves)
        # A change to a tensor on the host can be checked without waiting for a GPU.
        others = [value for value in call.operands[spec.input_count or 0 :] if type(value) is torch.Tensor]
        self.checks_values = any(tensor.is_cpu for tensor in (*leaves, *others))


@never_compiled
def call(
    op: type[Op],
    operands: tuple[Any, ...],
    qparams: QParams | None,
    options: Any,
    out: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """Run `op`. Its plan is kept with its first packed weight, if it has one, and so dies with that."""
    mode, cache = _mode.get(), _prepared
    try:
        # One pass builds the plan's key, and lists the tensors where `Operand.slot` will look for them.
        forms = [op, options, config, mode, cpu_backend, tables.generation, qparams and qparams.key]
        slots: list[Any] = []
        for value in (*operands, out):
            if type(value) is QTensor:
                forms.append(value.qparams.key)
                value = value.data
            slots += (value, None, None)
            if value is None:
                forms.append(None)
            elif type(value) is not PackedWeight:
                forms += (value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % VECTOR)
            elif cache is _prepared:
                cache = value.plans
                forms.append(PackedWeight)
            else:
                forms.append(value)
        key = tuple(forms)
        ready = cache.get(key)
    except (AttributeError, TypeError):
        if not _is_hashable(options) and _is_hashable(frozen := _frozen(options)):
            return call(op, operands, qparams, frozen, out, config)
        Call(op, operands, qparams, options, out, config).result  # noqa: B018 (validation names the bad argument)
        raise

    if ready is None:
        request = Call(op, operands, qparams, options, out, config)
        if isinstance(mode, _Recording) or (operands and getattr(data_of(operands[0]), "is_meta", False)):
            return _on_meta(request, mode)
        spec, _, device = request.spec, request.result, request.common_device()
        check_values(spec, operands, qparams)
        ready = _Prepared(request, device)
        if isinstance(mode, DryRun):
            result = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
            # A vector may be a scale that a later op checks.
            return out if out is not None else result.fill_(1) if result.dim() < 2 else result
        if ready.plan.reusable:
            if len(cache) >= MAX_PLANS:
                cache.clear()
            cache[key] = ready
    elif ready.checks_values:
        check_values(ready.plan.spec, operands, qparams)

    if out is None:
        out = torch.empty_strided(ready.shape, ready.strides, dtype=ready.dtype, device=ready.device)
    elif ready.run is not None and overlap.endangers(out, operands, op.in_place, qparams):
        return out.copy_(call(op, operands, qparams, options, None, config))
    if ready.run is None:
        reference.run(ready.plan.spec, operands, qparams, out)
        return out
    slots[-SLOTS] = out
    if ready.reads_params:
        for index, q in enumerate((*(getattr(value, "qparams", None) for value in operands), qparams)):
            if q is not None and q.leaves:
                slots[index * SLOTS + 1 : (index + 1) * SLOTS] = q.leaves_on(ready.device)
    if ready.plan.owns_constants and not ready.backend.runs_now():  # type: ignore[union-attr]
        _captured.add(ready.plan)
    for size, dtype in ready.scratches:
        slots.append(torch.empty(size, dtype=dtype, device=ready.device))
    ready.run(slots)
    return out


def _on_meta(request: Call, mode: Any) -> torch.Tensor:
    spec, result = request.spec, request.out
    if result is None:
        # A concatenation of channels-last inputs stays so in a model, whatever its rank.
        joins = isinstance(mode, _Recording) and any(
            request.described[i].strides[1] == 1 for i in spec.copies()
        )
        strides = dense_strides(spec.shape, channels_last=True) if joins else spec.strides
        result = torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device="meta")
    if isinstance(mode, _Recording):
        mode.append(replace(request, out=result))
    return result


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _frozen(value: Any) -> Any:
    """Lists and NumPy arrays as tuples, which can be part of a key."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple_like(value, map(_frozen, value)) if isinstance(value, (list, tuple)) else value
