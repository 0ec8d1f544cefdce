"""The work of `gpuq eval` on one batch: accuracy, and the comparison with a float model."""

from dataclasses import dataclass

import numpy as np
import torch

from gpuq.graph.model import Model
from gpuq.inference import predict
from gpuq.inference.accuracy import Accuracy
from gpuq.inference.compare import Comparer, named_tensors
from gpuq.inference.comparison import Comparison
from gpuq.inference.float_models import FloatModel


@dataclass(frozen=True)
class Evaluation:
    """With labels, `accuracies` has the model's, and then the float model's if there is one."""

    inputs: int
    accuracies: tuple[Accuracy, ...]
    comparison: Comparison | None

    def __add__(self, other: "Evaluation") -> "Evaluation":
        accuracies = tuple(a + b for a, b in zip(self.accuracies, other.accuracies))
        comparison = self.comparison and other.comparison and self.comparison + other.comparison
        return Evaluation(self.inputs + other.inputs, accuracies, comparison)


class Evaluator:
    """`labels` gives the class of each subfolder."""

    def __init__(
        self,
        model: Model,
        reference: FloatModel | None,
        labels: dict[str, int] | None,
        batch_size: int,
        layers: bool,
    ) -> None:
        self.model, self.labels, self.comparer = model, labels, None
        declared = [model.inputs[0], *(reference.inputs if reference else ())]
        fixed = next(filter(None, map(predict.fixed_batch_size, declared)), None)
        self.batch_size, self._is_fixed = fixed or batch_size, bool(fixed)
        if reference:
            _check_same_input(model, reference)
            shape = declared[0].shape
            is_channels_last = len(shape) == 4 and shape[1] not in (1, 3)
            self.comparer = Comparer(model, reference.module, -1 if is_channels_last else 1, layers)

    @torch.no_grad()
    def __call__(self, names: list[str], x: torch.Tensor) -> Evaluation:
        x = predict.filled_up(self.model, x, self.batch_size, self._is_fixed)
        try:
            results = self.comparer.results([x]) if self.comparer else [self.model(x)]
        except AssertionError as error:  # as an exported program refuses a size
            raise ValueError(f"the float model does not take shape {tuple(x.shape)}: {error}") from error
        comparison = self.comparer.measure([x], names, *results) if self.comparer else None
        if self.labels is None:
            return Evaluation(len(names), (), comparison)
        labels = np.array([self.labels[name.partition("/")[0]] for name in names])
        scores = (predict.scores(named_tensors(result).values(), len(x))[: len(names)] for result in results)
        accuracies = (Accuracy.of(y.double().numpy(force=True), labels) for y in scores)
        return Evaluation(len(names), tuple(accuracies), comparison)


def _check_same_input(model: Model, reference: FloatModel) -> None:
    if len(reference.inputs) != 1:
        raise ValueError(f"the float model must have one input, and has {len(reference.inputs)}")
    ours, theirs = model.inputs[0], reference.inputs[0]
    fixed = [axis for axis in range(len(ours.shape)) if axis not in (*ours.free, *theirs.free)]
    if len(ours.shape) != len(theirs.shape) or any(ours.shape[axis] != theirs.shape[axis] for axis in fixed):
        raise ValueError(f"the model takes shape {ours.shape}, but the float model takes {theirs.shape}")
    if not (
        ours.dtype == theirs.dtype
        or (ours.dtype.is_floating_point and (theirs.dtype.is_floating_point or theirs.qparams))
    ):
        raise ValueError(f"the model is given {ours.dtype}, but the float model takes {theirs.dtype}")
