"""Modules that own packed weights."""

from collections.abc import Callable
from inspect import signature
from typing import Any, ClassVar, Self

import torch

from gpuq.core.config import Config
from gpuq.nn.module import Module, Tensors, describe_arguments
from gpuq.ops.conv import functions as conv
from gpuq.ops.convert import quantize
from gpuq.packing import PackedWeight, pack
from gpuq.quant import QParams, QTensor, as_torch

# A float bias must fit int32 in steps of `x.scale * weight.scale`. Half of that range is left for sums.
_BIAS_STEPS = 2.0**30
_ASSUMED_INPUT_SCALE = 2.0**-10
# The scale of a channel that is all zeros. Its product with any usual scale is still a normal float32.
_LEAST_SCALE = 2.0**-60
_OTHER_ROUNDINGS = ("tflite", "xnnpack")


class Weighted(Module):
    """Packs when it is built, loaded, moved or given a new `weight` or `bias`, and never on a call.

    `input_qparams` quantizes a float input, and narrows the check for sums that can overflow.
    """

    function: ClassVar[Callable[..., Any]]
    twin: ClassVar[type[torch.nn.Module]]
    weight_dims: ClassVar[int]
    geometry: ClassVar[tuple[str, ...]] = ()
    transposed: ClassVar[bool] = False
    groups = 1
    slope: torch.Tensor | None = None
    dtype: torch.dtype | None = None

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, rank: int = 0) -> None:
        super().__init_subclass__()
        if function is not None:
            cls.function, cls.twin, cls.weight_dims = function, getattr(torch.nn, cls.__name__), rank + 2

    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        *,
        qparams: QParams | None = None,
        dtype: torch.dtype | None = None,
        activation: Any = None,
        slope: torch.Tensor | None = None,
        clamp: tuple[int, int] | None = None,
        numerics: str = "onnx",
        input_qparams: QParams | None = None,
        config: Config | None = None,
    ) -> None:
        super().__init__()
        self.qparams, self.dtype, self.input_qparams = qparams, dtype, input_qparams
        self.activation, self.clamp, self.numerics, self.config = activation, clamp, numerics, config
        self.slope = None if slope is None else as_torch(slope).detach().clone()
        self.packed = self._pack(weight, bias, input_qparams)
        self.to(self.packed.device)

    @classmethod
    def from_float(cls, module: torch.nn.Module, qparams: QParams | None = None, **options: Any) -> Self:
        """The int8 twin of a torch.nn layer, with symmetric weights and one scale per output channel."""
        if not isinstance(module, cls.twin):
            raise TypeError(f"module must be a torch.nn.{cls.twin.__name__}, got {type(module).__name__}")
        if getattr(module, "padding_mode", "zeros") != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', got {module.padding_mode!r}: use gpuq.pad")
        layer: Any = module
        bias = None if layer.bias is None else layer.bias.detach().float()
        weight = _symmetric(
            layer.weight.detach().float(), bias, int(cls.transposed), options.get("input_qparams")
        )
        geometry = {name: getattr(module, name) for name in cls.geometry}
        return cls(weight, bias, qparams=qparams, **geometry | options)

    @property
    def weight(self) -> QTensor:
        """A copy. Assign to it to change the module."""
        return QTensor(self.packed.weight.data.clone(), self.packed.weight.qparams)

    @weight.setter
    def weight(self, weight: QTensor) -> None:
        self.packed = self._pack(weight.to(self.packed.device), self.packed.bias, self.input_qparams)

    @property
    def bias(self) -> torch.Tensor | None:
        """A copy. Assign to it to change the module."""
        return None if self.packed.bias is None else self.packed.bias.clone()

    @bias.setter
    def bias(self, bias: torch.Tensor | None) -> None:
        bias = None if bias is None else as_torch(bias).to(self.packed.device)
        self.packed = self._pack(self.packed.weight, bias, self.input_qparams)

    def _pack(self, weight: QTensor, bias: torch.Tensor | None, x: QParams | None) -> PackedWeight:
        if isinstance(weight, QTensor) and len(weight.shape) != self.weight_dims:
            raise ValueError(
                f"weight must have {self.weight_dims} dimensions, got shape {tuple(weight.shape)}"
            )
        groups = self.groups if self.transposed else 1
        return pack(
            weight, bias, input_qparams=x, transposed=self.transposed, groups=groups, numerics=self.numerics
        )

    def _restored(self, tensors: Tensors, device: torch.device) -> dict[str, Any]:
        state = super()._restored(tensors, device)
        packed = state["packed"]
        return state | {"packed": self._pack(packed.weight, packed.bias, state.get("input_qparams"))}

    def forward(self, x: Any, residual: Any = None, *, out: Any = None) -> Any:
        # The functions quantize as "onnx" does.
        if (
            self.input_qparams is not None
            and not isinstance(x, QTensor)
            and self.numerics in _OTHER_ROUNDINGS
        ):
            x = quantize(x, self.input_qparams, numerics=self.numerics)
        return self._run(x, residual=residual, out=out)

    def _run(self, x: Any, **options: Any) -> Any:
        options["input_qparams"] = None if isinstance(x, QTensor) else self.input_qparams
        for name in (
            *self.geometry,
            "qparams",
            "dtype",
            "activation",
            "slope",
            "clamp",
            "numerics",
            "config",
        ):
            options[name] = getattr(self, name)
        return type(self).function(x, self.packed, **options)

    def extra_repr(self) -> str:
        first, second, *kernel = self.packed.shape
        channels = (first, second * self.groups) if self.transposed else (second * self.groups, first)
        parameters = [*signature(type(self)).parameters.values(), *signature(Weighted).parameters.values()]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty and p.name != "bias"}
        arguments: dict[str, Any] = {"kernel_size": tuple(kernel)} if kernel else {}
        arguments |= {name: getattr(self, name) for name in defaults}
        for name, default in defaults.items():
            if arguments[name] == (default,) * len(kernel):
                arguments[name] = default
        arguments["bias"] = self.packed.bias is not None
        return ", ".join([*map(str, channels), *describe_arguments(arguments, defaults | {"bias": True})])


class Conv(Weighted):
    """`options` are the keywords of `Weighted`."""

    geometry = ("stride", "padding", "dilation", "groups")

    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        input_dilation: Any = 1,
        **options: Any,
    ) -> None:
        super().__init__(weight, bias, **options)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.input_dilation = input_dilation

    def forward(self, x: Any, residual: Any = None, *, out: Any = None) -> Any:
        return self._run(x, residual=residual, out=out, input_dilation=self.input_dilation)


class ConvTranspose(Weighted):
    """`options` are the keywords of `Weighted`."""

    geometry = ("stride", "padding", "output_padding", "groups", "dilation")
    transposed = True

    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
        **options: Any,
    ) -> None:
        self.groups = groups  # packing needs it
        super().__init__(weight, bias, **options)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.output_padding = output_padding


# fmt: off
class Linear(Weighted, function=conv.linear, rank=0): ...
class Conv1d(Conv, function=conv.conv1d, rank=1): ...
class Conv2d(Conv, function=conv.conv2d, rank=2): ...
class Conv3d(Conv, function=conv.conv3d, rank=3): ...
class ConvTranspose1d(ConvTranspose, function=conv.conv_transpose1d, rank=1): ...
class ConvTranspose2d(ConvTranspose, function=conv.conv_transpose2d, rank=2): ...
class ConvTranspose3d(ConvTranspose, function=conv.conv_transpose3d, rank=3): ...
# fmt: on


def _symmetric(weight: torch.Tensor, bias: torch.Tensor | None, axis: int, x: QParams | None) -> QTensor:
    if not weight.isfinite().all():
        raise ValueError(f"weight must be finite, got {weight[~weight.isfinite()][0]}")
    scale = weight.abs().movedim(axis, 0).flatten(1).amax(1) / 127
    if bias is not None:
        x_scale = _ASSUMED_INPUT_SCALE if x is None else torch.as_tensor(x.scale).min().item()
        scale = scale.maximum(
            bias.abs().view(-1, len(scale)).amax(0).nan_to_num(0, 0) / (x_scale * _BIAS_STEPS)
        )
    return quantize(weight, QParams(scale.clamp(min=_LEAST_SCALE).tolist(), 0, torch.int8, axis))
