"""Runs the source model itself, to find what a trace cannot show."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import fx

from gpuq.core.torch_internals import pytree
from gpuq.importers.pytorch.export import StateError, explain, silence
from gpuq.precision import true_float32

# Far above float32's rounding through a deep network, and far below int8's.
_TOLERANCE = 1e-3
# A call counter is moved on by this, past any warm-up.
_MANY_CALLS = 10**6
_NEW_LOCK = {type(make()): make for make in (threading.Lock, threading.RLock)}


def device_of(model: torch.nn.Module) -> torch.device:
    return next((t.device for t in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def private_copy(model: torch.nn.Module) -> torch.nn.Module:
    """In float32 and eval mode."""
    return eval_copy(model).float()


def eval_copy(model: torch.nn.Module) -> torch.nn.Module:
    stand_ins = dict(_stand_ins(model))
    try:
        model = copy.deepcopy(model, dict(stand_ins))
    except TypeError as error:
        raise TypeError(
            f"model cannot be copied{_uncopyable(model, stand_ins)}: {error}. If an earlier call left that "
            "behind, set it to None, or load the model afresh"
        ) from None
    # An exported module has no modes, and raises when asked to change them.
    return model if isinstance(model, fx.GraphModule) and "eval" in vars(model) else model.eval()


def _stand_ins(model: torch.nn.Module) -> Iterator[tuple[int, Any]]:
    """What a copy gets for the attributes that deepcopy refuses, by their ids."""
    for module in model.modules():
        from_ultralytics = any(kind.__module__ == "ultralytics.engine.model" for kind in type(module).__mro__)
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # from a hook such as weight_norm
                yield id(value), value.detach().clone()
            elif type(value) in _NEW_LOCK:
                yield id(value), _NEW_LOCK[type(value)]()
            elif from_ultralytics and name in ("predictor", "trainer"):  # float copies, which it makes anew
                yield id(value), None


def _uncopyable(model: torch.nn.Module, copies: dict[int, Any]) -> str:
    """Names the attribute that holds a lock, an open file or the like."""
    known = copies | {id(module): module for module in model.modules()}
    for name, value in _attributes(model).items():
        try:
            copy.deepcopy(value, dict(known))
        except TypeError:
            return f", because of its attribute {name!r}"
    return ""


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """A call within draws the same random numbers each time, and logs nothing."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.no_grad(), true_float32(), silence():
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[gpu.index] for gpu in gpus),
        ):
            generator.manual_seed(0)
        yield


def results(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that it returns. The inputs are left alone."""
    with repeatable(inputs[0].device):
        returned = pytree.tree_leaves(function(*[x.clone() for x in inputs]))
    return [y.clone() for y in returned if isinstance(y, torch.Tensor)]


def agree(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    if [(y.shape, y.dtype) for y in first] != [(y.shape, y.dtype) for y in second]:
        return False
    pairs = [
        [y.to(torch.complex64 if y.is_complex() else torch.float32) for y in p] for p in zip(first, second)
    ]
    finite = [[y.nan_to_num(0, 0, 0) for y in pair] for pair in pairs]
    return all((a - b).norm() <= _TOLERANCE * a.norm() for a, b in finite)


def stateless_results(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The model's results. It is refused if a call leaves something behind, which a trace would drop.

    Filling a cache, or masking a weight, does the same in every call, and is fine.
    """
    source, model = model, private_copy(model)
    first = checked_results(model, inputs)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    attributes = _attributes(model)
    others = [x / 2 if x.is_floating_point() else x for x in inputs]
    second = checked_results(model, others)
    changed = [name for name, now in model.named_buffers() if not _same(buffers.get(name), now)]
    later = [second, checked_results(model, others)] if _advance_counters(model, attributes) else [second]
    fresh = results(private_copy(source), others)
    if not changed and all(agree(result, fresh) for result in later):
        return first
    changed = changed or [name for name, now in _attributes(model).items() if attributes.get(name) is not now]
    raise StateError(
        f"model keeps state between calls{f' ({changed[0]!r})' if changed else ''}, even in eval mode, "
        "and a quantized model has none. Take the state as an input and return it, or stop the update"
    )


def _advance_counters(model: torch.nn.Module, before: dict[str, Any]) -> bool:
    """Whether any number differs from `before`. It may only matter after many calls, so it is moved there."""
    found = False
    for name, now in _attributes(model).items():
        old = before.get(name, now)
        if {type(old), type(now)} <= {int, float} and abs(now - old) > 0:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, now + (now - old) * _MANY_CALLS)
            found = True
    return found


def checked_results(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    try:
        return results(model, inputs)
    except Exception as error:
        raise ValueError(explain("cannot run", model, inputs, error)) from error


def _attributes(model: torch.nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
    }


def _same(before: torch.Tensor | None, now: torch.Tensor) -> bool:
    return before is not None and torch.equal(before.nan_to_num(), now.nan_to_num())
