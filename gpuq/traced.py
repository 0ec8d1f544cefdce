"""Every op as `torch.ops.gpuq.<name>`, which is what torch.compile, torch.export and other tracers record.

All have one schema. `forms` has an entry for each operand, and last for the result: "" for None, "tensor"
for a plain tensor, or the `text` of its QParams. `tensors` holds each one's data and then its `leaves`.
`settings` is the repr of all other arguments. The overload `into` writes to `out`.
"""

import ast
import pkgutil
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from gpuq import launch, spec, validation
from gpuq.packing import OWNERS, PackedWeight
from gpuq.plans.config import Config
from gpuq.quant import QParams, QTensor, static, unchecked
from gpuq.spec.op import OPS, Op

_ARGUMENTS = "Tensor[] tensors, str[] forms, str settings"
_PLAIN = "tensor"
_CONFIG_FIELDS = tuple(Config.__dataclass_fields__)
_library = torch.library.Library("gpuq", "DEF")
# Snapshots that have outlived their PackedWeight, as in a loaded program, and what was packed from them.
_adopted = WeakTensorKeyDictionary()


class Unpacked(NamedTuple):
    """A plain weight in a traced call, which is packed on every run."""

    weight: QTensor
    bias: torch.Tensor | None
    transposed: bool
    groups: int


def call(
    op: type[Op],
    operands: tuple[Any, ...],
    qparams: QParams | None,
    options: tuple[Any, ...],
    out: torch.Tensor | None,
    packed: PackedWeight | Unpacked | None,
    config: Config | None,
) -> torch.Tensor:
    """`launch.call`, through the registered op. torch.compile reads this function and all that it calls."""
    packing = None
    if packed is not None:
        operands = (*operands, packed.weight, packed.bias)
        packing = (isinstance(packed, PackedWeight), packed.transposed, packed.groups)
    tensors: list[torch.Tensor] = []
    forms = [_flatten(value, tensors) for value in operands]
    if qparams is not None and not isinstance(qparams, QParams):
        raise TypeError(f"qparams must be a QParams, got {qparams!r}")
    forms.append("" if qparams is None else qparams.text)
    tensors += () if qparams is None else qparams.leaves
    tiles = None if config is None else [getattr(config, name) for name in _CONFIG_FIELDS]
    settings = _literal((options, packing, tiles))
    overloads = getattr(torch.ops.gpuq, op.name)
    if out is None:
        return overloads.default(tensors, forms, settings)
    overloads.into(tensors, forms, settings, out)
    return out


def _flatten(value: Any, tensors: list[torch.Tensor]) -> str:
    if isinstance(value, QTensor):
        tensors += (value.data, *value.qparams.leaves)
        return value.qparams.text
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return _PLAIN
    if value is not None:
        raise TypeError(
            f"an operand of a traced op must be a QTensor or a tensor, got {type(value).__name__}"
        )
    return ""


def _literal(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return "(" + ", ".join([_literal(item) for item in value]) + (",)" if len(value) == 1 else ")")
    if value is None or isinstance(value, (str, torch.dtype)):
        return repr(value)
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return str(static(value))
    if isinstance(value, Real):
        return str(int(value) if isinstance(value, Integral) else float(value))
    raise TypeError(f"an option of a traced op must be a number, a name or a sequence of them, got {value!r}")


@cache
def _settings(text: str) -> tuple[Any, ...]:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Tuple(elts=items):
                return tuple(map(value, items))
            case ast.Attribute(attr=name) if isinstance(getattr(torch, name), torch.dtype):
                return getattr(torch, name)
            case ast.Name() | ast.UnaryOp(operand=ast.Name()):  # inf and nan
                return float(ast.unparse(node))
        return ast.literal_eval(node)

    options, packing, tiles = value(ast.parse(text, mode="eval").body)
    return options, packing, tiles and Config(*tiles)


@cache  # unbounded, because a CUDA graph may read the per-channel values that a QParams keeps on the GPU
def _template(text: str) -> QParams:
    return QParams.from_text(text, [None, None])


def _qparams(text: str, tensors: Iterator[torch.Tensor]) -> QParams:
    template = _template(text)
    return template.with_leaves([next(tensors) for _ in template.leaves]) if template.leaves else template


def _unflatten(tensors: list[torch.Tensor], forms: list[str]) -> tuple[tuple[Any, ...], QParams | None]:
    rest = iter(tensors)
    operands = [
        None if not form else next(rest) if form == _PLAIN else unchecked(next(rest), _qparams(form, rest))
        for form in forms[:-1]
    ]
    return tuple(operands), _qparams(forms[-1], rest) if forms[-1] else None


def _packed(weight: QTensor, bias: Any, was_packed: bool, transposed: bool, groups: int) -> PackedWeight:
    if not was_packed:
        return PackedWeight(weight, bias, transposed, groups)
    owner = OWNERS.get(id(weight.data))
    if owner is not None and owner.bias is bias:
        return owner
    stamp = (weight.qparams, transposed, groups, _edition(weight.data), _edition(bias))
    known = _adopted.get(weight.data)
    if known is None or known[0] is not bias or known[1] != stamp:
        known = _adopted[weight.data] = (bias, stamp, PackedWeight(weight, bias, transposed, groups))
    return known[2]


def _edition(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else (tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)


def _run(
    op: type[Op], tensors: list[torch.Tensor], forms: list[str], settings: str, out: Any = None
) -> torch.Tensor | None:
    options, packing, config = _settings(settings)
    (operands, qparams), packed = _unflatten(tensors, forms), None
    if packing is not None:
        operands, packed = operands[:-2], _packed(operands[-2], operands[-1], *packing)
    result = launch.call(op, operands, qparams, options, out, packed, config)
    return result if out is None else None


def _fake(
    op: type[Op], tensors: list[torch.Tensor], forms: list[str], settings: str, out: Any = None
) -> torch.Tensor | None:
    options, packing, _ = _settings(settings)
    operands, qparams = _unflatten(tensors, forms)
    if packing is not None:
        operands = (*operands[:-2], _pinned(operands[-2], 0), operands[-1])
    try:
        checked = validation.check(op, operands, qparams, options)
    except TypeError:
        # Some ops need the image's size as plain numbers. A real fault is raised again.
        checked = validation.check(op, tuple(_pinned(value, 1) for value in operands), qparams, options)
    if out is None:
        return tensors[0].new_empty_strided(checked.shape, checked.strides, dtype=checked.dtype)
    validation.target(checked, out, len(operands))
    return None


def _pinned(value: Any, start: int) -> Any:
    """A stand-in whose sizes, from axis `start` on, are numbers and not symbols."""
    if isinstance(value, QTensor):
        return unchecked(_pinned(value.data, start), value.qparams)
    return None if value is None else value.new_empty((*value.shape[:start], *map(int, value.shape[start:])))


def register(op: type[Op]) -> None:
    # Plans keep tensors from call to call, which inductor's own CUDA graphs do not allow.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
    schemas = {
        op.name: f"({_ARGUMENTS}) -> Tensor",
        f"{op.name}.into": f"({_ARGUMENTS}, Tensor(a!) out) -> ()",
    }
    for name, schema in schemas.items():
        _library.define(name + schema, tags=tags)
        _library.impl(name, partial(_run, op), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # no result has a gradient
        torch.library.register_fake(f"gpuq::{name}", partial(_fake, op), lib=_library)


# All of them now, so that `torch.export.load` finds every op once gpuq is imported.
for _module in pkgutil.iter_modules(spec.__path__):
    import_module(f"{spec.__name__}.{_module.name}")
for _op in OPS.values():
    register(_op)
