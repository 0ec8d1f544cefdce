"""The private names of torch that export needs. They are slow to import, so not in `core.torch_internals`."""

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

weight_norm = torch._weight_norm
# How Python code asks for the value of a symbolic size. C++ code asks the size's node directly.
_CONVERSIONS = ("__bool__", "__int__", "__index__", "__float__")


@dataclass(frozen=True)
class Decision:
    """A condition on sizes that was tested during a trace: within `op`, or in Python code if that is None."""

    condition: Any
    op: str | None
    place: str


@contextmanager
def recorded_decisions() -> Iterator[list[Decision]]:
    """Collects the shape environment's answers while a model is traced.

    Its own list of guards leaves out all that follows from a size being above 1, such as `if batch > 1`,
    or from an earlier guard. So for Python code every answer counts, and for an op each new guard.
    """
    decisions: list[Decision] = []
    evaluate = ShapeEnv.evaluate_sym_node

    def recording(environment: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
        question, known = node.expr, len(environment.guards)
        frames = _frames_in_model(sys._getframe(1)) if question.free_symbols else []
        op = _running_op(frames)
        with environment.suppress_guards() if _is_rounding_of_pool(question, op) else nullcontext():
            answer = evaluate(environment, node, *args, **kwargs)
        if frames and (op is None or len(environment.guards) > known):
            if node.pytype is bool:
                condition = question if answer else sympy.Not(question)
            else:
                condition = sympy.Eq(question, answer)
            places = [place(frame, frame.f_lineno) for frame in frames]
            decisions.append(Decision(condition, op, next(filter(None, places), "")))
        return answer

    with patch.object(ShapeEnv, "evaluate_sym_node", recording):
        yield decisions


def _is_rounding_of_pool(question: Any, op: str | None) -> bool:
    """In torch 2.11 a pool asks whether its stride divides the size, and gets one formula either way."""
    is_test = "pool" in (op or "") and isinstance(question, (sympy.Eq, sympy.Ne)) and question.rhs == 0
    return is_test and type(question.lhs).__name__ in ("Mod", "PythonMod")


def without_printing() -> AbstractContextManager[Any]:
    """Mutes torch.export's own `print`. Redirecting stderr would also freeze the progress bars."""
    return patch("torch.export._trace.print", create=True)


def place(frame: FrameType, line: int) -> str:
    """The file and line, or nothing within PyTorch and this importer."""
    name = frame.f_code.co_filename
    hidden = name.startswith(("<", *(f"{Path(file).parent}/" for file in (torch.__file__, __file__))))
    return "" if hidden else f"{Path(name).name}, line {line}"


def _frames_in_model(frame: FrameType | None) -> list[FrameType]:
    """The calls up to that of the innermost module, or none if no module is running."""
    frames = []
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def _running_op(frames: list[FrameType]) -> str | None:
    """The outermost ATen op among these calls, or else the PyTorch function whose C++ code asks."""
    for frame in reversed(frames):
        op: Any = frame.f_locals.get("func") if frame.f_code.co_name == "__torch_dispatch__" else None
        if is_operator(op):
            return op.overloadpacket.__name__
    if any(frame.f_code.co_name in _CONVERSIONS for frame in frames):
        return None
    functions = [
        frame.f_locals.get("func") for frame in frames if frame.f_code.co_name == "__torch_function__"
    ]
    return getattr(functions[0], "__name__", "") if functions else None


def expression(size: Any) -> Any:
    """A size as SymPy has it, which can be compared without adding a guard."""
    return sympy.sympify(size) if isinstance(size, (int, float)) else size.node.expr


def first_symbols(size: Any) -> set[Any]:
    """The symbols that a size began with, also those that the trace has since found a value for."""
    return set() if isinstance(size, int) else size.node._expr.free_symbols


def example(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.pytype(size.node.hint)


def has_example(size: Any) -> bool:
    """False for a number that is read from a tensor."""
    return size.node.hint is not None


def substituted(condition: Any, size: Any) -> Any:
    """`condition`, without the symbols that the environment of `size` has since found a value for."""
    return size.node.shape_env.replace(condition)


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def has_subgraph(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def mutates(target: Any) -> bool:
    return is_operator(target) and target._schema.is_mutable


def pure_twin(op: Any) -> Any:
    """`relu` for `relu_`, or None."""
    name = op.overloadpacket.__name__
    twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), op._overloadname, None)
    return twin if name.endswith("_") and not name.endswith("__") else None


def arguments(node: Any) -> dict[str, Any]:
    """All the arguments of a node's op by name and in order, with the defaults filled in."""
    return {
        entry.name: node.args[i] if i < len(node.args) else node.kwargs.get(entry.name, entry.default_value)
        for i, entry in enumerate(node.target._schema.arguments)
    }


class ModuleInfo(NamedTuple):
    path: str
    class_name: str


def module_of(node: fx.Node) -> ModuleInfo:
    """The innermost module that a node ran in."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return ModuleInfo(re.sub(r"@\d+$", "", path), kind)
