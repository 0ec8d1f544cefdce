"""Makes symbolic sizes act as plain numbers toward the model's own code.

A branch on a size's value leaves a guard, but one on its type or its text would not, and the trace would
take a path that the model never does. PyTorch's own code knows of symbols, and still sees them.
"""

import ast
import dis
import linecache
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import torch

from gpuq.core.torch_internals import is_fake
from gpuq.importers.pytorch import internals

Namespace = dict[str, Any]

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float}
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_KNOW_SYMBOLS = ("torch", "sympy", "gpuq")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
# Functions whose text only a person reads, as in `torch._assert(h % 16 == 0, f"bad height {h}")`.
_MESSAGES = re.compile(r"_?assert|_check\w*|torch_\w*check|print|warn(ing)?(_once)?|debug|info|error")


@contextmanager
def plain_sizes(namespaces: list[Namespace]) -> Iterator[None]:
    """`namespaces` are from `users_of_builtins`."""
    with ExitStack() as stack:
        for kind in _PLAIN:
            methods: dict[str, Any] = {name: _deciding(getattr(kind, name)) for name in _COMPARISONS}
            methods |= {name: _as_text(getattr(kind, name), name) for name in ("__repr__", "__format__")}
            stack.enter_context(patch.multiple(kind, __getattribute__=_attribute, **methods))
        for namespace in namespaces:
            for name in _BUILTINS.keys() - namespace.keys():
                namespace[name] = _BUILTINS[name]
                stack.callback(namespace.pop, name)
        yield


def users_of_builtins(run: Callable[[], Any]) -> list[Namespace]:
    """The globals of the model's functions that name `type` or `len`, which no method of a size can sway."""
    called: dict[CodeType, Namespace] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and not _is_standard(frame) and not _knows_symbols(frame):
            called[frame.f_code] = frame.f_globals

    # A thread has its own profiler, so the user's is left alone.
    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(note,)) as pool:
        pool.submit(run).result()
    return [
        namespace
        for code, namespace in called.items()
        if any(i.opname == "LOAD_GLOBAL" and i.argval in _BUILTINS for i in dis.get_instructions(code))
    ]


class _Type:
    """Stands in for `type`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kind = type(*args, **kwargs)
        if len(args) == 1 and isinstance(args[0], torch.Tensor) and is_fake(args[0]):
            return torch.nn.Parameter if isinstance(args[0], torch.nn.Parameter) else torch.Tensor
        return _PLAIN.get(kind, kind)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, type)

    def __mro_entries__(self, _: Any) -> tuple[type]:
        return (type,)


def _len(value: Any) -> Any:
    """The built-in must return a number, and so would fix the batch."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


_BUILTINS = {"type": _Type(), "len": _len}


def _attribute(size: Any, name: str) -> Any:
    """`isinstance` and `match` ask for `__class__` when the true type does not fit."""
    if name == "__class__" and _asker(sys._getframe(1)):
        return _PLAIN[type(size)]
    return object.__getattribute__(size, name)


def _deciding(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(size: Any, other: Any) -> Any:
        answer = compare(size, other)
        is_open = type(answer) is torch.SymBool and internals.has_example(answer)
        return bool(answer) if is_open and _asker(sys._getframe(1)) else answer

    return method


def _as_text(symbolic: Callable[..., str], name: str) -> Callable[..., str]:
    """Text fixes the size, unless it is a message."""

    def method(size: Any, *spec: str) -> str:
        if not internals.has_example(size) or (frame := _asker(sys._getframe(1))) is None:
            return symbolic(size, *spec)
        source = "".join(linecache.getlines(frame.f_code.co_filename))
        is_message = frame.f_lineno in _message_lines(source)
        return getattr(_PLAIN[type(size)](internals.example(size) if is_message else size), name)(*spec)

    return method


@lru_cache
def _message_lines(source: str) -> set[int]:
    lines: set[int] = set()
    with suppress(SyntaxError):  # a notebook's cell may hold magics
        for node in ast.walk(ast.parse(source)):
            is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
            if is_call and _MESSAGES.fullmatch(ast.unparse(node.value.func).rpartition(".")[2]):  # type: ignore[attr-defined]
                lines.update(range(node.lineno, node.end_lineno + 1))  # type: ignore[attr-defined]
    return lines


def _asker(frame: FrameType | None) -> FrameType | None:
    """The model's function that asks, itself or through the standard library. None if PyTorch asks."""
    while frame is not None and _is_standard(frame):
        frame = frame.f_back
    return None if frame is None or _knows_symbols(frame) else frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _knows_symbols(frame: FrameType) -> bool:
    return _package(frame) in _KNOW_SYMBOLS


def _is_standard(frame: FrameType) -> bool:
    return _package(frame) in sys.stdlib_module_names and frame.f_code.co_filename.startswith(
        _STANDARD_LIBRARY
    )
