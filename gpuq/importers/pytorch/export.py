"""Traces a copy of the user's module, with every size left free that its code allows."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef

# Padding that is computed from the size doubles the formulas in each layer, and tracing then takes minutes.
_LONGEST_FORMULA = 160


def export(model: torch.nn.Module, example: Sequence[torch.Tensor]) -> ExportedProgram:
    model = _private_copy(model)
    for module in model.modules():
        module.register_forward_pre_hook(_refuse_long_formulas)
    with torch.no_grad():
        program = _freest_program(model, tuple(x.to(device_of(model)) for x in example))
    # Removing mutations takes several times as long as the export, and few models need it.
    return program if _is_plain(program.graph) else program.run_decompositions({})


def device_of(model: torch.nn.Module) -> torch.device:
    return next((t.device for t in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def _freest_program(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> ExportedProgram:
    """Try with all axes but the channels free, then with only the batch, and then with none."""
    # Tracing takes a size of 1 for a constant.
    single = all(x.shape[:1] in ((), (1,)) for x in inputs)
    several = tuple(torch.cat([x, x]) if single and x.dim() else x for x in inputs)
    for free_axes in (None, 1):
        free = torch.export.ShapesCollection()
        for x in several:
            free[x] = {axis: Dim.AUTO for axis in range(x.dim())[:free_axes] if axis != 1}
        with suppress(Exception):  # a fault of the model comes up again below
            return torch.export.export(model, several, dynamic_shapes=free, strict=False)
    try:
        return torch.export.export(model, inputs, strict=False)
    except Exception as error:
        shapes, cause = [tuple(x.shape) for x in inputs], str(error).strip().partition("\n")[0]
        raise ValueError(f"torch.export cannot trace model on inputs of shapes {shapes}: {cause}") from error


def _refuse_long_formulas(_: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    sizes = [n for x in inputs if isinstance(x, torch.Tensor) for n in x.shape]
    if any(len(str(n)) > _LONGEST_FORMULA for n in sizes):
        raise ValueError("the formula for a size is too long to trace")


def _private_copy(model: torch.nn.Module) -> torch.nn.Module:
    # Hooks such as weight_norm leave computed tensors on a module, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    model = copy.deepcopy(model, computed).float()
    # An exported module has no modes, and raises when asked to change them.
    return model if isinstance(model, fx.GraphModule) and "eval" in vars(model) else model.eval()


def _is_plain(graph: fx.Graph) -> bool:
    """Whether there are no nested graphs, and each in-place op can be read as its pure twin."""
    place = {node: index for index, node in enumerate(graph.nodes)}
    last_read: dict[StorageWeakRef, int] = defaultdict(int)
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return False
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            continue
        storage = StorageWeakRef(value.untyped_storage())
        op: Any = node.target
        mutates = isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable
        if mutates and (last_read[storage] > place[node] or pure_twin(op) is None):
            return False
        last_read[storage] = max([last_read[storage], *(place[user] for user in node.users)])
    return True


def pure_twin(op: torch._ops.OpOverload) -> torch._ops.OpOverload | None:
    """`relu` for `relu_`."""
    name = op.overloadpacket.__name__
    twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), op._overloadname, None)
    return twin if name.endswith("_") and not name.endswith("__") else None
