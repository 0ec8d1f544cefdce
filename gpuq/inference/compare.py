"""`gpuq.compare`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from math import inf
from typing import Any

import torch

from gpuq import terminal
from gpuq.core.torch_internals import pytree, uncompiled
from gpuq.graph.capture import Captured
from gpuq.graph.model import Model
from gpuq.graph.parts import has_parts
from gpuq.importers import pytorch
from gpuq.importers.metadata import LAYERS
from gpuq.importers.pytorch.translate import check_exported_for_eval
from gpuq.inference import classes
from gpuq.inference.comparison import MOST_CHANGED, Change, Comparison, worst_first
from gpuq.inference.difference import Difference, as_float, errors_of
from gpuq.inference.layerwise import LayerPairs, graph_of
from gpuq.precision import true_float32
from gpuq.quantizer.arguments import taking
from gpuq.quantizer.batches import Data
from gpuq.quantizer.parts.data import find_reading


def compare(
    model: torch.nn.Module,
    reference: torch.nn.Module,
    data: Any,
    *,
    class_dim: int | None = 1,
    layers: bool = True,
    progress: bool = True,
) -> Comparison:
    """How far a quantized `model` is from the float `reference`, in each output and in each layer.

    `data` is what `quantize_model` takes as calibration, and is read once. A float output agrees where its
    largest value along `class_dim` has the same index. Pass None if that means nothing, as for an image.
    """
    comparer = Comparer(model, reference, class_dim, layers)
    data, total = Data(data, comparer.reference, "data"), Comparison()
    with terminal.progress(progress) as bars:
        in_parts = has_parts(comparer.model)
        batches = _whole_calls(comparer.reference, data) if in_parts else data.batches()
        for batch in bars.track(batches, data.total, description="Comparing"):
            inputs = list(batch.values())
            names = range(total.inputs, total.inputs + _rows(inputs))
            comparer.reference = taking(comparer.reference, list(batch))
            comparer.model = taking(comparer.model, list(batch)) if in_parts else comparer.model
            total += comparer.measure(inputs, names, *comparer.results(inputs))
    if not total.inputs:
        raise ValueError("data holds no inputs")
    return total


def _whole_calls(reference: torch.nn.Module, data: Data) -> Iterator[dict[str, Any]]:
    """A model in parts takes whatever its source does, such as lists of images."""
    if (reading := find_reading(reference, data.signature, data.first)) is None:
        raise ValueError(f"the reference does not run on {data.first.where}")
    for item in data.items():
        args, kwargs = reading(data.signature, item)
        yield dict(zip(data.signature.required, args)) | kwargs


class Comparer:
    """Compares one batch at a time. The batches' comparisons add up."""

    def __init__(self, model: Any, reference: Any, class_dim: int | None, layers: bool) -> None:
        self.model, self.reference = _module("model", model), _module("reference", reference)
        self.class_dim, self._wants_layers = class_dim, layers
        self._pairs: LayerPairs | None = None
        self._notes: tuple[str, ...] = ()

    def results(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        """The model's, and the reference's."""
        return _call(self.model, inputs), _call(self.reference, inputs)

    def measure(
        self, inputs: Sequence[Any], names: Sequence[int | str], actual: Any, expected: Any
    ) -> Comparison:
        """Rows of the batch beyond the `names` are padding."""
        rows = _rows(inputs)
        if isinstance(inputs[0], list) and isinstance(expected, (list, tuple)) and len(expected) == rows:
            # A list of images gives a list of results, as in torchvision's detectors.
            each = (self._outputs([name], 1, a, b, whole=True) for name, a, b in zip(names, actual, expected))
            total = sum(each, Comparison())
        else:
            total = self._outputs(names, rows, actual, expected)
        with torch.no_grad(), true_float32():
            pairs = self._layer_pairs(inputs)
            layers = pairs.differences(inputs, len(names)) if pairs else {}
        return replace(total, layers=layers, notes=self._notes)

    def _outputs(
        self, names: Sequence[int | str], rows: int, actual: Any, expected: Any, whole: bool = False
    ) -> Comparison:
        outputs, worst = {}, {}
        for name, (got, wanted) in _paired(actual, expected).items():
            got = got.to(wanted.device)
            has_rows = not whole and wanted.shape[:1] == got.shape[:1] == (rows,)
            if whole or not has_rows:
                got, wanted = got[None], wanted[None]
            got, wanted = got[: len(names)], wanted[: len(names)]
            if got.shape == wanted.shape:
                outputs[name], changes = _differences(name, got, wanted, self.class_dim if has_rows else None)
            elif has_rows and got.squeeze().shape == wanted.squeeze().shape:
                outputs[name], changes = _differences(name, got.reshape(wanted.shape), wanted, self.class_dim)
            elif has_rows and got.dim() != wanted.dim():
                raise ValueError(
                    f"{name} has shape {tuple(got.shape)}, but the reference's has {tuple(wanted.shape)}"
                )
            else:
                outputs[name], changes = Difference(other_shapes=1), [Change(0, name, inf)]
            if len(changes) == len(names):
                changed = [c._replace(input=input) for c, input in zip(changes, names) if c.error]
                worst[name] = worst_first(changed)[:MOST_CHANGED]
        return Comparison(len(names), outputs, worst=worst)

    def _layer_pairs(self, inputs: Sequence[Any]) -> LayerPairs | None:
        if self._wants_layers:
            self._wants_layers = False
            try:
                self._pairs = _pair_layers(self.model, self.reference, inputs)
            except ValueError as error:
                self._notes = (f"The layers were not compared: {error}.",)
        return self._pairs


def _pair_layers(model: torch.nn.Module, reference: torch.nn.Module, inputs: Sequence[Any]) -> LayerPairs:
    model = model.model if isinstance(model, Captured) else model
    if not isinstance(model, Model):
        raise ValueError("the model is not one graph, as gpuq.load gives")
    source = graph_of(reference) if isinstance(reference, Model) else pytorch.Trace(reference, inputs).graph
    pairs = LayerPairs(
        graph_of(model), source, [model.device, _device(reference)], model.metadata.get(LAYERS)
    )
    if not pairs.sources:
        raise ValueError("the two models do not name them alike")
    return pairs


def _module(name: str, model: Any) -> torch.nn.Module:
    model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(model).__name__}")
    check_exported_for_eval(model)
    return uncompiled(model)


def _device(model: torch.nn.Module) -> torch.device:
    owned = (module.device for module in model.modules() if isinstance(module, Model))
    return next(owned, None) or pytorch.device_of(model)


def _rows(inputs: Sequence[Any]) -> int:
    first = inputs[0] if isinstance(inputs[0], list) else pytree.tree_leaves(inputs)[0]
    return len(first) if isinstance(first, list) or getattr(first, "shape", None) else 1


def _call(model: torch.nn.Module, inputs: Sequence[Any]) -> Any:
    """On copies of the inputs, which it may write to, of its own float type and on its own device."""
    device = _device(model)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)

    def moved(x: torch.Tensor) -> torch.Tensor:
        return x.to(device, dtype if x.is_floating_point() else None, copy=True)

    with torch.no_grad(), true_float32(), _in_eval_mode(model):
        return model(*pytree.tree_map_only(torch.Tensor, moved, list(inputs)))


@contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """By the flags themselves, since an exported module refuses `eval()`."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def named_tensors(result: Any, name: str = "") -> dict[str, torch.Tensor]:
    """A result's tensors by their paths, such as "logits" or "output[0]"."""
    if isinstance(result, torch.Tensor):
        return {name or "output": result}
    if is_dataclass(result) and not isinstance(result, Mapping):
        result = {field.name: getattr(result, field.name) for field in fields(result)}
    result = result._asdict() if hasattr(result, "_asdict") else result
    if isinstance(result, Mapping):
        items = [(f"{name}.{key}" if name else str(key), value) for key, value in result.items()]
    elif isinstance(result, (list, tuple)):
        items = [(f"{name or 'output'}[{index}]", value) for index, value in enumerate(result)]
    else:
        return {}
    return {path: y for key, value in items for path, y in named_tensors(value, key).items()}


def _paired(actual: Any, expected: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """By name, or by position if one of the two has no names."""
    got, wanted = named_tensors(actual), named_tensors(expected)
    if not wanted:
        raise ValueError(f"the reference returns no tensors, but {type(expected).__name__}")
    if got.keys() == wanted.keys():
        return {name: (got[name], y) for name, y in wanted.items()}
    is_unnamed = any(type(result) in (list, tuple) for result in (actual, expected))
    if len(got) != len(wanted) or not (is_unnamed or len(got) == 1):
        raise ValueError(f"the model returns {list(got)}, but the reference returns {list(wanted)}")
    return dict(zip(wanted, zip(got.values(), wanted.values())))


def _differences(
    name: str, actual: torch.Tensor, expected: torch.Tensor, class_dim: int | None
) -> tuple[Difference, list[Change]]:
    """The whole difference, and each row's."""
    real = as_float(expected)
    errors = errors_of(as_float(actual), real)
    by_row = errors.reshape(len(errors), -1).square().mean(1).sqrt().nan_to_num(0, inf)
    changes = [Change(row, name, error) for row, error in enumerate(by_row.tolist())]
    if not (expected.is_floating_point() or expected.is_complex()):
        same = actual == expected
    elif class_dim is None or expected.is_complex():
        return Difference.of(errors, real), changes
    elif (classes.count(expected.shape[1:]) or 0) > 1:
        best = [y.flatten(1).argmax(1) for y in (expected, actual)]
        changes = [
            c._replace(reference_class=a, model_class=b)
            for c, a, b in zip(changes, *map(torch.Tensor.tolist, best))
        ]
        same = (best[0] == best[1]) & ~actual.flatten(1).isnan().any(1)
    elif 1 < expected.dim() > abs(class_dim) and expected.shape[class_dim] > 1:
        same = (actual.argmax(class_dim) == expected.argmax(class_dim)) & ~actual.isnan().any(class_dim)
    else:
        return Difference.of(errors, real), changes
    return replace(Difference.of(errors, real), agreeing=int(same.sum()), answers=same.numel()), changes
