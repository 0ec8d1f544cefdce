"""Compares a call's compiled kernels with the reference, on made-up data. The tuner does so too.

The reference is slow, so it only ever sees a small call. Where the kernels need a larger one, its inputs
repeat the small ones along each periodic axis, and so does its expected result.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gpuq.core.config import Config
from gpuq.core.operand import SLOTS, VECTOR, Operand, Weight
from gpuq.gpus import Gpu
from gpuq.runtime import reference, samples
from gpuq.runtime.backend import Backend
from gpuq.runtime.call import Call, data_of
from gpuq.runtime.compiler import variant
from gpuq.runtime.launches import cdiv
from gpuq.runtime.plan import Plan, make_plan
from gpuq.runtime.resizing import Lengths, Sizes, is_tangled

_GUARD, _GUARD_BYTES = 0xA5, 1024
# A probe may take this many bytes even if its call takes fewer. Only wide strides make it take more.
_LITTLE_MEMORY = 2**26


class Probe:
    """`call` is like the given one, on tensors of the probe's own, with these `lengths` or else its own."""

    def __init__(self, given: Call, device: torch.device, lengths: Lengths | None = None) -> None:
        self.device, sizes = device, Sizes(given)
        lengths = sizes.own if lengths is None else lengths
        periods = {axis: period for axis, n in lengths.items() if (period := sizes.period(axis, n))}
        short = {axis: n - sizes.surplus(axis, n) if axis in periods else n for axis, n in lengths.items()}
        small, large = sizes.resized(short), sizes.resized(lengths)

        made = samples.Samples(given, device)
        on_cpu: list[Any] = []
        on_device = []
        for index, (form, large_form) in enumerate(zip(small.described, large.described)):
            if type(form) is not Operand:
                pair = made.weights(index) if isinstance(form, Weight) else (None, None)
            else:
                steps = sizes.steps(index, periods)
                pattern = made.values(index, _clipped(form, steps), sizes.moving(index))
                tensor = _filled(large_form, pattern, device)
                tensors = [tensor[tuple(map(slice, form.shape))].cpu(), tensor]
                pair = tuple(made.operand(index, tensor) for tensor in tensors)  # type: ignore[assignment]
            on_cpu.append(pair[0])
            on_device.append(pair[1])
        self.call = replace(large, operands=tuple(on_device), qparams=made.qparams(device))

        expected = torch.empty(small.spec.shape, dtype=small.spec.dtype, device="cpu")
        reference.run(small.spec, tuple(on_cpu), made.qparams(expected.device), expected)

        def repeated(result: torch.Tensor) -> torch.Tensor:
            result = _bits(result.to(device, copy=True))
            for axis, period in periods.items():
                moved, reach = sizes.axes[axis].outputs, sizes.axes[axis].reach
                head, middle, tail = result.tensor_split([reach * moved, (reach + period) * moved], axis)
                middle = _repeated(
                    middle, axis, period * moved + large.spec.shape[axis] - expected.shape[axis]
                )
                result = torch.cat([head, middle, tail], axis)
            return result

        # By the operand that takes each result. The call's own comes after the last operand.
        results = {index: on_cpu[index] for index in small.spec.written()} | {len(on_cpu): expected}
        self.expected = {index: repeated(result) for index, result in results.items()}

    @classmethod
    def of_kernels(cls, given: Call, plan: Plan, backend: Backend) -> "Probe":
        """The smallest probe that launches all the plan's compiled kernels, and repeats the same loops."""
        wanted, sizes = _exercised(plan), Sizes(given)
        most = max(_memory(given), _LITTLE_MEMORY)
        for lengths in sizes.candidates():
            try:
                call = sizes.resized(lengths)
                like = make_plan(call, plan.device, Backend(backend.gpu), plan.configs)
            except ValueError:  # the op does not take these lengths
                continue
            if wanted <= _exercised(like) and _memory(call) <= most:
                return cls(given, plan.device, lengths)
        return cls(given, plan.device)

    def run(self, plan: Plan, backend: Backend, tensors: list[Any]) -> None:
        """On the operands' data, followed by the result's."""
        slots: list[Any] = [None] * (plan.result.slot + SLOTS)
        slots[::SLOTS] = tensors
        for slot, qparams in self.call.params.items():
            slots[slot + 1 : slot + SLOTS] = qparams.leaves_on(self.device)
        slots += [torch.empty(form.span, dtype=form.dtype, device=self.device) for form in plan.scratches]
        plan.runner(backend)(slots)

    def fault(self, backend: Backend, configs: Sequence[Config], gpu: Gpu | None = None) -> str | None:
        """What is wrong with the kernels of `configs`, if anything.

        After some errors CUDA can run nothing more in this process. Those raise, with the kernels' names.
        """
        tensors: list[Any] = [*map(data_of, self.call.operands), None]
        forms, buffers = [*self.call.described, self.call.result], {}
        for index, expected in self.expected.items():
            buffers[index], tensors[index] = _guarded(forms[index], self.device)
            buffers[index].fill_(_GUARD)
            _bits(tensors[index]).copy_(~expected)  # so that a write that is skipped cannot pass
        backend.synchronize()  # earlier work's errors are not these kernels'
        plan = make_plan(self.call, self.device, backend, configs, gpu)
        try:
            self.run(plan, backend, tensors)
            backend.synchronize()
        except Exception as error:  # Triton's compiler, its launcher and CUDA each have their own types
            return failure(error, backend, describe(plan))
        for index, expected in self.expected.items():
            out, buffer = _bits(tensors[index]), buffers[index]
            if not torch.equal(out, expected):
                wrong = torch.count_nonzero(out != expected)
                return f"{wrong} of {out.numel()} outputs differ from the reference"
            out.fill_(int.from_bytes([_GUARD] * out.itemsize, signed=True))
            if (buffer != _GUARD).any():
                return "it wrote outside its output"
        return None


def describe(plan: Plan) -> str:
    names = ", ".join(dict.fromkeys(step.name for step in plan.all_launches))
    return f"{names} (config {plan.config})" if plan.configs else names


def failure(error: Exception, backend: Backend, culprit: str) -> str:
    """The error in a line, unless it has left the device unusable."""
    try:
        backend.synchronize()
    except RuntimeError:
        raise RuntimeError(f"{culprit} caused a fatal CUDA error on {backend.gpu.name}: {error}") from error
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"


def _exercised(plan: Plan) -> set[tuple[Hashable, bool]]:
    return {(variant(step), repeats) for step in plan.all_launches for repeats in (False, step.repeats)}


def _memory(call: Call) -> int:
    return sum(
        form.span * form.dtype.itemsize for form in (*call.described, call.result) if type(form) is Operand
    )


def _clipped(form: Operand, periods: dict[int, int]) -> list[int]:
    """The shape of the values that an operand repeats."""
    return [periods.get(dim, n) if form.strides[dim] else min(n, 1) for dim, n in enumerate(form.shape)]


def _filled(form: Operand, pattern: torch.Tensor, device: torch.device) -> torch.Tensor:
    view = _guarded(form, device)[1]
    distinct = view[tuple(slice(None if step else 1) for step in form.strides)]
    values = pattern.to(device)
    for dim, n in enumerate(distinct.shape):
        values = _repeated(values, dim, n)
    if is_tangled(form):  # a copy would write some places twice, in no fixed order
        view.as_strided([form.span], [1]).copy_(
            values.flatten().repeat(cdiv(form.span, form.numel))[: form.span]
        )
    else:
        distinct.copy_(values)
    return view


def _guarded(form: Operand, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes, and among them a tensor of this form, with room for guard bytes on both sides."""
    size, start = form.dtype.itemsize, _GUARD_BYTES + form.alignment % VECTOR
    buffer = torch.empty(start + form.span * size + _GUARD_BYTES, dtype=torch.uint8, device=device)
    return buffer, buffer.view(form.dtype).as_strided(form.shape, form.strides, start // size)


def _repeated(values: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    if values.shape[dim] >= length:
        return values.narrow(dim, 0, length)
    counts = [cdiv(length, n) if axis == dim else 1 for axis, n in enumerate(values.shape)]
    return values.repeat(counts).narrow(dim, 0, length)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
