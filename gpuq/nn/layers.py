"""A module for each op without packed weights."""

from collections.abc import Callable
from inspect import Signature, signature
from types import new_class
from typing import Any, ClassVar, Self

import torch

from gpuq.nn.module import Module, describe_arguments
from gpuq.ops.affine import affine
from gpuq.ops.norm.functions import group_norm, instance_norm, layer_norm
from gpuq.ops.shared.declaration import LAYERS
from gpuq.quant import QParams, QTensor, as_torch


class FunctionModule(Module):
    """Holds a function's arguments as attributes. A call gives the first `inputs` of them, and `out`."""

    function: ClassVar[Callable[..., Any]]
    __signature__: ClassVar[Signature]
    _arguments: dict[str, Any]  # the same attributes, ready to pass

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, inputs: int = 1) -> None:
        super().__init_subclass__()
        if function is not None:
            parameters = [*signature(function).parameters.values()][inputs:]
            held = [p for p in parameters if p.name not in ("out", "residual")]
            # The first may come by position, as in `Add(qparams)`, even where the function wants a keyword.
            held = [p.replace(kind=p.POSITIONAL_OR_KEYWORD) if p is held[0] else p for p in held]
            cls.function, cls.__signature__ = function, Signature(held)
            cls.__doc__ = f"`gpuq.{function.__name__}` as a module.\n\n{function.__doc__}"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {name: _held(value) for name, value in bound.arguments.items()}
        tensors = [value for value in arguments.values() if isinstance(value, (torch.Tensor, QTensor))]
        tensors += [
            leaf for value in arguments.values() if isinstance(value, QParams) for leaf in value.leaves
        ]
        super().__init__(tensors[0].device if tensors else "cpu")
        self._arguments = {}
        self._assign(arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.__signature__.parameters:
            self._arguments = self._arguments | {name: getattr(self, name)}

    def forward(self, *inputs: Any, out: Any = None) -> Any:
        return type(self).function(*inputs, out=out, **self._arguments)

    def extra_repr(self) -> str:
        defaults = {p.name: p.default for p in self.__signature__.parameters.values()}
        return ", ".join(describe_arguments(self._arguments, defaults))


def _held(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, QTensor)) or getattr(value, "ndim", 0) > 0:
        value = as_torch(value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class Affine(FunctionModule, function=affine):
    @classmethod
    def from_float(cls, module: torch.nn.Module, qparams: QParams, **options: Any) -> Self:
        """The twin of a batch norm in eval mode."""
        if getattr(module, "running_var", None) is None:
            raise TypeError(f"module must be a batch norm with running statistics, got {module!r}")
        norm: Any = module
        weight = (norm.running_var.double() + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        bias = (0 if norm.bias is None else norm.bias) - norm.running_mean * weight
        return cls(weight.float(), bias.float(), qparams=qparams, **options)


class _WithResidual(FunctionModule):
    def forward(self, x: Any, residual: Any = None, *, out: Any = None) -> Any:  # type: ignore[override]
        return type(self).function(x, residual=residual, out=out, **self._arguments)


class GroupNorm(_WithResidual, function=group_norm):
    @classmethod
    def from_float(cls, module: torch.nn.GroupNorm, qparams: QParams, **options: Any) -> Self:
        _check_kind(module, torch.nn.GroupNorm)
        return cls(module.num_groups, module.weight, module.bias, module.eps, qparams=qparams, **options)


class InstanceNorm(_WithResidual, function=instance_norm):
    @classmethod
    def from_float(cls, module: Any, qparams: QParams, **options: Any) -> Self:
        _check_kind(module, torch.nn.InstanceNorm1d, torch.nn.InstanceNorm2d, torch.nn.InstanceNorm3d)
        if module.track_running_stats:
            raise ValueError("module normalizes by its running statistics: use gpuq.nn.Affine.from_float")
        return cls(module.weight, module.bias, module.eps, qparams=qparams, **options)


class LayerNorm(FunctionModule, function=layer_norm):
    @classmethod
    def from_float(cls, module: torch.nn.LayerNorm, qparams: QParams, **options: Any) -> Self:
        _check_kind(module, torch.nn.LayerNorm)
        return cls(
            module.normalized_shape, module.weight, module.bias, module.eps, qparams=qparams, **options
        )


def _check_kind(module: Any, *kinds: type) -> None:
    if not isinstance(module, kinds):
        raise TypeError(f"module must be a {' or '.join(kind.__name__ for kind in kinds)}, got {module!r}")


def __getattr__(name: str) -> type[FunctionModule]:
    """The class that an op declares. It is made on first use, so that an op defined later has one too."""
    if name not in LAYERS:
        raise AttributeError(f"module 'gpuq.nn' has no attribute {name!r}")
    made = new_class(
        name, (FunctionModule,), LAYERS[name]._asdict(), lambda body: body.update(__module__=__name__)
    )
    return globals().setdefault(name, made)
