"""The base of gpuq's modules: what they save, load and move."""

from collections.abc import Callable
from typing import Any, Self

import torch

from gpuq.packing import PackedWeight
from gpuq.quant import QParams, QTensor

Tensors = dict[str, torch.Tensor]


class Module(torch.nn.Module):
    """Every attribute that is a tensor, QParams, QTensor or PackedWeight is state.

    State is in `state_dict` as plain tensors, follows `.to(device)` and keeps its dtype under `.half()`.
    It is no buffer, and `state_dict` holds copies, so no write in place can leave a packed weight stale.
    """

    _place: torch.Tensor

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__()
        # It moves as any buffer does, which tells this module, and code that looks at buffers, the device.
        self.register_buffer("_place", torch.empty(0, dtype=torch.int8, device=device), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._place.device

    def __setattr__(self, name: str, value: Any) -> None:
        # State is no parameter, even in `layer.bias = float_layer.bias`.
        if isinstance(value, torch.nn.Parameter) and name not in self._parameters and hasattr(self, name):
            value = value.detach()
        super().__setattr__(name, value)

    def _state(self) -> dict[str, Any]:
        kinds = (torch.Tensor, QParams, QTensor, PackedWeight)
        return {name: value for name, value in vars(self).items() if isinstance(value, kinds)}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _tensors(self) -> Tensors:
        return {key: t for name, value in self._state().items() for key, t in _unpacked(name, value).items()}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = _home(fn(self._place).device)
        self._assign({name: _moved(value, device) for name, value in self._state().items()})
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in self._tensors().items():
            copy = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
            destination[prefix + key] = copy

    def _load_from_state_dict(
        self,
        state_dict: Tensors,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        present = self._tensors()
        ours = {prefix + key: key for key in present}
        others = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        missing_keys += [key for key in ours if key not in state_dict]
        given = {key: state_dict[full] for full, key in ours.items() if full in state_dict}
        if present and not given:
            return
        try:
            for key, tensor in given.items():
                _check_fit(key, tensor, present[key])
            device = self.device
            if local_metadata.get("assign_to_params_buffers"):
                device = next((tensor.device for tensor in given.values()), _home(device))
            loaded = self._restored(present | given, _home(device))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix[:-1] or type(self).__name__}: {error}")
            return
        self._assign({name: _written(getattr(self, name), value) for name, value in loaded.items()})
        self._place = torch.empty_like(self._place, device=device)

    def _restored(self, tensors: Tensors, device: torch.device) -> dict[str, Any]:
        """The state that `tensors` describe, checked. The module stays as it is."""
        return {name: _rebuilt(name, value, tensors, device) for name, value in self._state().items()}


def describe_arguments(arguments: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """`name=value` for a repr, without the defaults, and with tensors cut down to their form."""
    texts = {name: _brief(value) for name, value in arguments.items()}
    return [f"{n}={text}" for n, text in texts.items() if n not in defaults or text != _brief(defaults[n])]


def _brief(value: Any) -> str:
    return (
        f"<{value.dtype} {list(value.shape)}>" if isinstance(value, (torch.Tensor, QTensor)) else repr(value)
    )


def _home(device: torch.device) -> torch.device:
    """Packing needs values, so the state of a module on the meta device waits on the CPU."""
    return torch.device("cpu") if device.type == "meta" else device


def _moved(value: Any, device: torch.device) -> Any:
    if not isinstance(value, PackedWeight):
        return value.to(device)
    if value.device == device:
        return value
    bias = None if value.bias is None else value.bias.to(device)
    return PackedWeight(value.weight.to(device), bias, value.transposed, value.groups)


def _parameter_keys(name: str) -> tuple[str, str]:
    stem = name.removesuffix("qparams") if name.endswith("qparams") else f"{name}_"
    return f"{stem}scale", f"{stem}zero_point"


def _unpacked(name: str, value: Any) -> Tensors:
    match value:
        case PackedWeight(weight=weight, bias=bias):
            return _unpacked("weight", weight) | ({} if bias is None else {"bias": bias})
        case QTensor(data=data, qparams=qparams):
            return {name: data} | _unpacked(name, qparams)
        case QParams(scale=scale, zero_point=zero_point):
            values = (
                torch.as_tensor(scale, dtype=torch.float32),
                torch.as_tensor(zero_point, dtype=torch.int32),
            )
            return dict(zip(_parameter_keys(name), values))
    return {name: value}


def _check_fit(key: str, given: Any, present: torch.Tensor) -> None:
    if not isinstance(given, torch.Tensor) or given.is_meta:
        raise TypeError(f"{key} must be a tensor that holds values, got {given!r}")
    if given.dtype != present.dtype and not (given.is_floating_point() and present.is_floating_point()):
        raise TypeError(f"{key} must have dtype {present.dtype}, got {given.dtype}")
    # One zero point for all channels and one for each are the same kind of layer.
    if given.shape != present.shape and not key.endswith(("scale", "zero_point")):
        raise ValueError(f"{key} must have shape {tuple(present.shape)}, got {tuple(given.shape)}")


def _rebuilt(name: str, value: Any, tensors: Tensors, device: torch.device) -> Any:
    match value:
        case PackedWeight(weight=weight, bias=bias):
            bias = None if bias is None else tensors["bias"].to(device)
            return PackedWeight(
                _rebuilt("weight", weight, tensors, device), bias, value.transposed, value.groups
            )
        case QTensor(data=data, qparams=qparams):
            return QTensor(_rebuilt(name, data, tensors, device), _rebuilt(name, qparams, tensors, device))
        case QParams(scale=scale, zero_point=zero_point, dtype=dtype, axis=axis):
            given = [tensors[key] for key in _parameter_keys(name)]
            constants = QParams(given[0], given[1], dtype, axis).snapshot()
            if constants.channels != value.channels:
                raise ValueError(
                    f"{name} has parameters for {value.channels} channels, got {constants.channels}"
                )
            scale, zero_point = (
                new.to(device, copy=True) if isinstance(old, torch.Tensor) else constant
                for old, new, constant in zip(
                    (scale, zero_point), given, (constants.scale, constants.zero_point)
                )
            )
            loaded = QParams(scale, zero_point, dtype, axis)
            return value if loaded == value else loaded
    return tensors[name].detach().to(device, copy=True)


def _written(old: Any, new: Any) -> Any:
    """Run-time parameters take their new values in place, where their owner and CUDA graphs see them."""
    if not isinstance(old, QParams) or old.key != new.key:
        return new
    for target, source in zip(old.leaves, new.leaves):
        target.detach().copy_(source.view(target.shape))
    return old
