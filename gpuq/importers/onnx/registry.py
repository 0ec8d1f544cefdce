"""The table of ONNX's operators.

A translation takes the builder, then the op's inputs, then its attributes as keywords. Its signature is
the whole statement of what is supported: an attribute that it does not name is not, nor is a value that
its `Literal` annotation does not list.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

from gpuq.importers.onnx.file import Body, Call
from gpuq.terminal import printable

_LONGEST_NAME = 60

Translation = TypeVar("Translation", bound=Callable[..., Any])
TRANSLATIONS: dict[str, Callable[..., Any]] = {}
_SEVERAL_RESULTS = ("Split", "TopK", "If")


def translates(*ops: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def unsupported(body: Body) -> Iterator[str]:
    """Each use of an operator, attribute or result that has no translation."""
    reads = body.reads
    for call in body.calls:
        if call.op not in TRANSLATIONS:
            yield printable(call.op[:_LONGEST_NAME])
        else:
            yield from _unsupported_attributes(call)
            if call.op not in _SEVERAL_RESULTS and reads.intersection(call.outputs[1:]):
                yield f"{call.op} with more than one result"
        for branch in call.bodies:
            yield from unsupported(branch)


def _unsupported_attributes(call: Call) -> Iterator[str]:
    known = _attributes(call.op)
    for name, value in call.attributes.items():
        if name not in known:
            yield f"{call.op} with attribute {printable(name[:_LONGEST_NAME])}"
        elif get_origin(known[name]) is Literal and not (
            isinstance(value, (int, float, str)) and value in get_args(known[name])
        ):
            yield f"{call.op} with {name}={value!r:.60}"


@cache
def _attributes(op: str) -> dict[str, Any]:
    """Any parameter after the first input, since inputs of later opsets were attributes in earlier ones."""
    parameters = inspect.signature(TRANSLATIONS[op]).parameters.values()
    return {p.name: p.annotation for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
