"""A graph as JSON and named tensors. Every trained or calibrated number is in the tensors."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from gpuq.graph.ir import Graph, Guard, Input, Node, Ref
from gpuq.graph.outputs import Fields, named_tuple
from gpuq.quant import QParams, QTensor

Tensors = dict[str, torch.Tensor]
STRUCTURE_KEY = "__graph__"  # where a `state_dict` holds the JSON

_TORCH_VALUES = {
    str(value): value
    for value in vars(torch).values()
    if isinstance(value, (torch.dtype, torch.memory_format)) or value is torch.strided
}
_RECORDS: dict[str, type] = {"graph": Graph, "guard": Guard, "input": Input, "node": Node, "ref": Ref}
_TAGS = {record: tag for tag, record in _RECORDS.items()}
# Written only where they hold something, so that a graph without them has one JSON in every version.
_OPTIONAL = ("guards", "verified_shapes", "other_paths", "in_callers_type")


def encode(graph: Graph) -> tuple[Any, Tensors]:
    """A tuple becomes a JSON array. Any other compound becomes an object whose one key names its kind."""
    tensors: Tensors = {}

    def store(key: str, tensor: torch.Tensor) -> str:
        while key in tensors or key in (STRUCTURE_KEY, "__metadata__"):  # the last is safetensors' own
            key = f"_{key}"
        tensors[key] = tensor
        return key

    def encoded(value: Any, stem: str) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case tuple() if names := getattr(value, "_fields", getattr(value, "__match_args__", ())):
                return {"named_tuple": [type(value).__name__, list(names), encoded(tuple(value), stem)]}
            case tuple():
                return [encoded(item, stem) for item in value]
            case list():
                return {"list": encoded(tuple(value), stem)}
            case Fields():
                return {"fields": encoded(tuple(value.to_pairs()), stem)}
            case dict() if not is_dataclass(value):
                pairs = [[key, entry(key, item, stem)] for key, item in value.items()]
                return {"ordered_dict" if isinstance(value, OrderedDict) else "dict": pairs}
            case Graph() | Guard() | Input() | Node() | Ref():
                stem = "" if isinstance(value, (Graph, Guard)) else f"{value.name}."
                parts = {
                    name: encoded(part, stem) for name, part in _pairs(value) if name not in _OPTIONAL or part
                }
                return {_TAGS[type(value)]: parts}
            case torch.Tensor():
                return {"tensor": store(stem, value)}
            case QTensor():
                return {"qtensor": [store(stem, value.data), encoded(value.qparams, f"{stem}_")]}
            case QParams():
                scale = torch.as_tensor(value.scale, dtype=torch.float64)
                scale = scale.float() if torch.equal(scale.float().double(), scale) else scale
                zero_point = torch.as_tensor(value.zero_point, dtype=torch.int32)
                keys = store(f"{stem}scale", scale), store(f"{stem}zero_point", zero_point)
                return {"qparams": [*keys, str(value.dtype), value.axis]}
            case torch.device():
                return {"device": None}
            case torch.dtype() | torch.memory_format() | torch.layout() if str(value) in _TORCH_VALUES:
                return {"torch": str(value)}
            case _ if is_dataclass(value):
                return encoded(Fields.from_pairs(_pairs(value)), stem)
        raise TypeError(f"{stem!r} holds a {type(value).__name__}, which cannot be saved")

    def entry(key: Any, value: Any, stem: str) -> Any:
        if not isinstance(key, (str, int)):
            raise TypeError(f"a key must be a string or an integer to be saved, got {key!r}")
        if key == "clamp" and isinstance(value, tuple) and stem:  # these follow the scales
            return {"integers": store(f"{stem}clamp", torch.tensor(value, dtype=torch.int32))}
        return encoded(value, f"{stem}{key}" if isinstance(value, (torch.Tensor, QTensor)) else stem)

    return encoded(graph, ""), tensors


def _pairs(record: Any) -> list[tuple[str, Any]]:
    return [(part.name, getattr(record, part.name)) for part in fields(record)]


def decode(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """The inverse of `encode`. It builds only the kinds that are named here."""
    if isinstance(value, list):
        return tuple([decode(item, tensors) for item in value])
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("list", list(items))]:
            return list(decode(items, tensors))
        case [("dict" | "ordered_dict" as kind, list(pairs))]:
            return (dict if kind == "dict" else OrderedDict)(decode(pairs, tensors))
        case [("named_tuple", [str(name), list(names), list(items)])]:
            return named_tuple(name, tuple(map(str, names)), decode(items, tensors))
        case [("fields", list(pairs))]:
            return Fields.from_pairs(decode(pairs, tensors))
        case [(str(tag), dict(parts))] if tag in _RECORDS:
            return _RECORDS[tag](**{name: decode(part, tensors) for name, part in parts.items()})
        case [("tensor", str(key))]:
            return tensors[key]
        case [("integers", str(key))]:
            return tuple(tensors[key].tolist())
        case [("qtensor", [str(key), qparams])]:
            return QTensor(tensors[key], decode(qparams, tensors))
        case [("qparams", [str(scale), str(zero_point), str(dtype), axis])]:
            numbers = (tensors[key].flatten().tolist() for key in (scale, zero_point))
            return QParams(next(numbers), next(numbers), _TORCH_VALUES[dtype], axis)  # type: ignore[arg-type]
        case [("device", None)]:
            return torch.device("cpu")
        case [("torch", str(name))]:
            return _TORCH_VALUES[name]
    raise ValueError(f"the graph holds an entry of an unknown form: {str(value)[:80]!r}")
