"""The launcher: it validates a call once, picks its kernels and configuration, and caches the plan."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gpuq import gpus, overlap
from gpuq.kernels import INTERPRETED
from gpuq.packing import PackedWeight
from gpuq.plans import tables
from gpuq.plans.config import Config
from gpuq.plans.steps import PLANNERS, Builder, Launch
from gpuq.quant import QParams, QTensor
from gpuq.runners import cuda, interpreter, reference
from gpuq.runners.compiler import compile_all
from gpuq.spec.op import Op
from gpuq.spec.operand import SLOTS, VECTOR, Operand
from gpuq.validation import all_qparams, check, check_values, common_device, target

# A cache that grows past this starts afresh. Plans are quick to make again, and own no folded constants.
MAX_PLANS = 4096
# A packed weight and its bias leave their slots empty: a plan holds what it needs of them.
_WEIGHT_SLOTS = (None,) * (2 * SLOTS)


@dataclass(frozen=True)
class Request:
    """The arguments of a call other than its tensors, with which the tuner can repeat it."""

    operand_qparams: tuple[QParams | None, ...]
    qparams: QParams | None
    options: tuple[Any, ...]


@dataclass(eq=False)
class Plan:
    """How one form of call runs. The reference's plans have no launches."""

    spec: Op
    device: torch.device
    result: Operand
    request: Request = field(init=False)  # set in a dry run only
    launches: list[Launch] = field(default_factory=list)
    scratches: list[Operand] = field(default_factory=list)
    config: Config | None = None
    run: Callable[[list[Any]], None] | None = None  # None for the reference
    reads_params: bool = False  # some scale or zero point is a tensor
    checks_values: bool = False  # some are on the host, where a change to them can be checked
    reusable: bool = True

    def __post_init__(self) -> None:
        # What every call allocates, worked out once.
        self.shape, self.strides, self.dtype = self.spec.shape, self.spec.strides, self.spec.dtype
        self.scratch_forms: list[tuple[int, torch.dtype]] = []


@dataclass(eq=False)
class DryRun:
    """The plan of each call, as `gpu` would run it, and the call's packed weight."""

    gpu: gpus.Gpu
    calls: list[tuple[Plan, PackedWeight | None]] = field(default_factory=list)


_mode: ContextVar[DryRun | str | None] = ContextVar("gpuq_mode", default=None)
_plans: dict[Hashable, Plan] = {}


def use_reference() -> AbstractContextManager[Any]:
    """Within this block every op runs its NumPy reference, on any device."""
    return _in_mode("reference")


def dry_run(gpu: gpus.Gpu) -> AbstractContextManager[DryRun]:
    """Within this block ops are planned for `gpu` and recorded. Nothing runs: results are meaningless."""
    return _in_mode(DryRun(gpu))


def compile_ahead(work: Callable[[], Any], device: torch.device) -> None:
    """Compile, on all cores, the kernels that `work` is about to ask for one after another."""
    if device.type == "cuda" and _mode.get() is None and not INTERPRETED and not _is_capturing(device):
        with dry_run(gpus.present(device.index)) as dry:
            work()
        steps = [step for plan, _ in dry.calls for step in plan.launches]
        compile_all(steps, dry.gpu.capability, device.index)


@contextmanager
def _in_mode(mode: Any) -> Iterator[Any]:
    token = _mode.set(mode)
    try:
        yield mode
    finally:
        _mode.reset(token)


def call(
    op: type[Op],
    operands: tuple[Any, ...],
    qparams: QParams | None,
    options: tuple[Any, ...],
    out: torch.Tensor | None = None,
    packed: PackedWeight | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """Run `op`. A packed weight and its bias count as two more operands, after the others."""
    mode = _mode.get()
    cache = _plans if packed is None else packed.plans
    try:
        # One pass builds the plan's key, and lists the tensors where `Operand.slot` will look for them.
        forms = [op, options, config, mode, tables.generation, qparams and qparams.key]
        slots: list[Any] = []
        for value in (*operands, out):
            if type(value) is QTensor:
                forms.append(value.qparams.key)
                value = value.data
            slots += (value, None, None)
            if value is None:
                forms.append(None)
            else:
                forms += (value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % VECTOR)
        if packed is not None:
            slots[-SLOTS:-SLOTS] = _WEIGHT_SLOTS
        key: Hashable = tuple(forms)
        plan = cache.get(key)
    except (AttributeError, TypeError):
        if not _is_hashable(options) and _is_hashable(frozen := _frozen(options)):
            return call(op, operands, qparams, frozen, out, packed, config)
        # Some argument has the wrong type, and validation can name it.
        target(check(op, _with_weight(operands, packed), qparams, options), out, 0)
        _check_config(config)
        raise

    if plan is None:
        on_meta = bool(operands) and getattr(getattr(operands[0], "data", None), "is_meta", False)
        plan = None if on_meta else _plan(op, operands, qparams, options, out, packed, config, mode, slots)
        if plan is None or isinstance(mode, DryRun):
            result = _unplanned(plan, op, operands, qparams, options, packed)
            return result if out is None else out
        if plan.reusable:
            if len(cache) >= MAX_PLANS:
                cache.clear()
            cache[key] = plan
    elif plan.checks_values:
        check_values(plan.spec, operands, qparams, packed)

    if out is None:
        out = torch.empty_strided(plan.shape, plan.strides, dtype=plan.dtype, device=plan.device)
    elif plan.run is not None and overlap.endangers(out, operands, op.in_place, qparams):
        return out.copy_(call(op, operands, qparams, options, None, packed, config))
    if plan.run is None:
        reference.run(plan.spec, _with_weight(operands, packed), qparams, out)
        return out
    slots[-SLOTS] = out
    if plan.reads_params:
        _add_params(slots, operands, qparams, plan.device)
    for size, dtype in plan.scratch_forms:
        slots.append(torch.empty(size, dtype=dtype, device=plan.device))
    plan.run(slots)
    return out


def _unplanned(
    plan: Plan | None, op: type[Op], operands: tuple[Any, ...], qparams: Any, options: Any, packed: Any
) -> torch.Tensor:
    """The result of a call that does not run: on meta tensors, or in a dry run."""
    spec = plan.spec if plan else check(op, _with_weight(operands, packed), qparams, options)
    result = torch.empty_strided(
        spec.shape, spec.strides, dtype=spec.dtype, device=plan.device if plan else "meta"
    )
    return result.fill_(1) if result.dim() < 2 else result  # it may be a scale that a later op checks


def _plan(
    op: type[Op],
    operands: tuple[Any, ...],
    qparams: QParams | None,
    options: tuple[Any, ...],
    out: torch.Tensor | None,
    packed: PackedWeight | None,
    config: Config | None,
    mode: DryRun | str | None,
    slots: list[Any],
) -> Plan:
    everything = _with_weight(operands, packed)
    spec = check(op, everything, qparams, options)
    params = all_qparams(operands, qparams)
    plan = Plan(spec, common_device(everything, params, out), target(spec, out, len(everything)))
    check_values(spec, operands, qparams, packed)
    _check_config(config)
    plan.reads_params = any(q.channels != 1 or not q.is_constant for q in params)
    bias = operands[2:] if packed is not None else ()
    changeable = [*(tensor for q in params for tensor in q.leaves), *bias]
    plan.checks_values = any(tensor is not None and tensor.is_cpu for tensor in changeable)
    if mode == "reference" or (mode is None and plan.device.type == "cpu" and not INTERPRETED):
        return plan

    ready: list[Any] = []

    def runner(launches: list[Launch]) -> Callable[[list[Any]], None]:
        if isinstance(mode, DryRun):
            return lambda slots: None
        if INTERPRETED:
            return interpreter.Runner(launches)
        return cuda.Runner(launches, plan.device.index, gpu.capability, ready)

    def keep(key: Hashable, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        assert packed is not None
        if key not in packed.kept:
            if isinstance(mode, DryRun) or _is_capturing(plan.device):
                plan.reusable = False  # what `make` launches has not run
                return make()
            tensor = make()
            event = torch.cuda.current_stream(plan.device).record_event() if tensor.is_cuda else None
            packed.kept.setdefault(key, (tensor, event))
        tensor, event = packed.kept[key]
        if event is not None:
            ready.append(event)
        return tensor

    def run_now(step: Launch) -> None:
        _add_params(slots, operands, qparams, plan.device)
        runner([step])(slots)

    if isinstance(mode, DryRun):
        gpu = mode.gpu
    else:
        gpu = gpus.present(plan.device.index) if plan.device.type == "cuda" else gpus.INTERPRETER
    builder = Builder(gpu, (len(everything) + 1) * SLOTS, packed, keep, run_now, config)  # type: ignore[arg-type]
    if plan.result.numel:
        PLANNERS[op](spec, plan.result, builder)
        plan.config = builder.config
    plan.launches, plan.scratches, plan.run = builder.launches, builder.scratches, runner(builder.launches)
    plan.scratch_forms = [(scratch.span, scratch.dtype) for scratch in plan.scratches]
    if isinstance(mode, DryRun):
        plan.request = Request(tuple(getattr(value, "qparams", None) for value in operands), qparams, options)
        mode.calls.append((plan, packed))
    return plan


def _check_config(config: Any) -> None:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a gpuq.Config, got {config!r}")


def _with_weight(operands: tuple[Any, ...], packed: PackedWeight | None) -> tuple[Any, ...]:
    return operands if packed is None else (*operands, packed.weight, packed.bias)


def _add_params(
    slots: list[Any], operands: tuple[Any, ...], qparams: QParams | None, device: torch.device
) -> None:
    for index, value in enumerate(operands):
        if type(value) is QTensor:
            slots[index * SLOTS + 1 : (index + 1) * SLOTS] = value.qparams.tensors(device)
    if qparams is not None:
        slots[1 - SLOTS :] = qparams.tensors(device)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _frozen(value: Any) -> Any:
    """Lists and NumPy arrays as tuples, which can be part of a key."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value
