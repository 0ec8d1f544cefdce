"""Int8 parts inside a PyTorch model, whose own code still runs around them.

That code may test a module's class, index it or read its attributes. So a module that holds a part stays
what it is, with its float layers, and only some of its methods are replaced.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuq.core.torch_internals import pytree
from gpuq.graph.model import Model
from gpuq.nn.module import Tensors

# Called with the code that it stands in for, and then with that code's arguments.
Interceptor = Callable[..., Any]
_CONSTANTS = (type(None), int, float, str, Enum, torch.dtype, torch.Size)


class Site(NamedTuple):
    """The module at `path`, or only its children at `span` if it is an `nn.Sequential`."""

    path: str
    span: range | None = None

    def __str__(self) -> str:
        return self.path if self.span is None else f"{self.path}[{self.span.start}:{self.span.stop}]"


@dataclass(frozen=True)
class Form:
    """All of a nest of tuples, lists and dicts but its tensors. A leaf that is no constant gives its type."""

    structure: pytree.TreeSpec
    leaves: tuple[Any, ...]

    @staticmethod
    def split(nest: Any) -> tuple["Form", list[torch.Tensor]]:
        leaves, structure = pytree.tree_flatten(nest)
        kinds = [torch.Tensor if isinstance(leaf, torch.Tensor) else type(leaf) for leaf in leaves]
        kept = [leaf if issubclass(kind, _CONSTANTS) else kind for leaf, kind in zip(leaves, kinds)]
        return Form(structure, tuple(kept)), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    @property
    def objects(self) -> list[str]:
        """The names of the types that `fill` cannot restore."""
        return [leaf.__name__ for leaf in self.leaves if isinstance(leaf, type) and leaf is not torch.Tensor]

    def fill(self, tensors: Iterable[torch.Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)


class Setting(NamedTuple):
    """A plain attribute that a part's code read as it was traced, such as a temperature."""

    module: nn.Module
    name: str
    value: Any

    def holds(self) -> bool:
        now = getattr(self.module, self.name, None)
        return _is_plain(now) and now == self.value


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, (tuple, list)) else isinstance(value, _CONSTANTS)


@dataclass(frozen=True)
class Part:
    """An interceptor. `model` takes the tensors in (args, kwargs), and returns those in the result."""

    site: Site
    model: Model
    arguments: Form
    result: Form
    settings: list[Setting] = field(default_factory=list)

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        form, tensors = Form.split((args, kwargs))
        changed = [setting for setting in self.settings if not setting.holds()]
        if all(x.numel() for x in tensors):  # not when a detector finds no boxes
            if not changed and form == self.arguments and self.model.takes(*tensors):
                return self.result.fill(self.model(*tensors))
            # Sizes and arguments come from the model's own code, so the caller could not avoid an error.
            cause = f"a value of {changed[0].name!r}" if changed else "arguments or sizes"
            message = f"gpuq runs {str(self.site)!r} in float for {cause} that its trace does not cover"
            warnings.warn(message, stacklevel=1)
        result = original(*args, **kwargs)
        # What the float code changes by itself is a cache.
        self.settings[:] = [setting for setting in self.settings if setting in changed or setting.holds()]
        return result


class _Patch:
    """Takes over a module's `forward`, and adds the models of its parts to its state and its moves."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.own_forward = module, vars(module).get("forward")
        self.interceptors: dict[range | None, Interceptor] = {}
        self.install()

    def install(self) -> None:
        """Each time it makes new bound methods, by which `gpuq.capture` sees that a recording is stale."""
        names = ("forward", "extra_repr", "_apply", "_save_to_state_dict", "_load_from_state_dict")
        vars(self.module).update({name: getattr(self, name) for name in names}, _gpuq_patch=self)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module
        if None in self.interceptors:
            original = self.own_forward or partial(type(module).forward, module)
            return self.interceptors[None](original, *args, **kwargs)
        (x,), layers, done = (*args, *kwargs.values()), list(module), 0
        for span in sorted(filter(None, self.interceptors), key=min):
            x = _in_turn(layers[done : span.start], x)
            x = self.interceptors[span](partial(_in_turn, layers[span.start : span.stop]), x)
            done = span.stop
        return _in_turn(layers[done:], x)

    def models(self, prefix: str = "") -> dict[str, Model]:
        """By the prefixes of their keys in a state dict."""
        return {
            f"{prefix}gpuq{f'.{span.start}' if span else ''}.": part.model
            for span, part in self.interceptors.items()
            if isinstance(part, Part)
        }

    def extra_repr(self) -> str:
        marks = [f"int8 by gpuq{Site('', span)}" for span in self.interceptors]
        return ", ".join(filter(None, [type(self.module).extra_repr(self.module), *marks]))

    def _apply(self, *args: Any, **kwargs: Any) -> nn.Module:
        for model in self.models().values():
            model._apply(*args, **kwargs)
        self.install()
        return type(self.module)._apply(self.module, *args, **kwargs)

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        type(self.module)._save_to_state_dict(self.module, destination, prefix, keep_vars)
        for start, model in self.models(prefix).items():
            model._save_to_state_dict(destination, start, keep_vars)

    def _load_from_state_dict(self, state_dict: Tensors, prefix: str, *arguments: Any) -> None:
        for start, model in self.models(prefix).items():
            keys = [key for key in state_dict if key.startswith(start)]
            model._load_from_state_dict({key: state_dict.pop(key) for key in keys}, start, *arguments)
        self.install()
        type(self.module)._load_from_state_dict(self.module, state_dict, prefix, *arguments)


def intercept(model: nn.Module, site: Site, interceptor: Interceptor) -> None:
    module = model.get_submodule(site.path)
    patch = vars(module).get("_gpuq_patch") or _Patch(module)
    patch.interceptors[site.span] = interceptor


def has_parts(model: nn.Module) -> bool:
    return any("_gpuq_patch" in vars(module) for module in model.modules())


def check_whole(model: Any) -> None:
    """For what needs a graph of the entire model."""
    if isinstance(model, nn.Module) and has_parts(model):
        raise TypeError(
            f"only parts of this {type(model).__name__} are quantized. The rest is Python code that could "
            "not be traced, as `model.report` lists, and a file holds no code. Save `model.state_dict()`, or "
            "quantize a submodule that traces whole"
        )
    if not isinstance(model, Model):
        raise TypeError(f"model must come from gpuq.quantize_model or gpuq.load, got {type(model).__name__}")


def _in_turn(layers: Sequence[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
