"""Measures the quantized model against the float one: as a whole, and one source of error at a time."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Any

import torch

from gpuq.graph.evaluate import apply
from gpuq.graph.ir import Node
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.fit import Fit, mean_error
from gpuq.quantizer.sensitivity import backward, spread

Tensor = torch.Tensor


@dataclass
class Blame:
    """The squared error at the outputs from rounding each tensor and each weight, to first order."""

    tensors: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    weights: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def total(self) -> float:
        return sum(self.tensors.values()) + sum(self.weights.values())


def output_error(actual: list[dict[str, Tensor]], expected: list[dict[str, Tensor]]) -> float:
    """The root-mean-square error of the worst output, over that output's standard deviation."""
    errors = [0.0]
    for name in expected[0]:
        got, wanted = (torch.cat([chunk[name].flatten() for chunk in side]) for side in (actual, expected))
        if wanted.is_floating_point():
            difference = (got - wanted).where(wanted.isfinite(), 0).double().nan_to_num(1e30)
            errors.append(sqrt(difference.square().sum() / spread(wanted)))
    return max(errors)


def blame(fit: Fit, chunks: list[Batch]) -> Blame:
    found = Blame()
    for values, gradients in backward(fit.graph, chunks):
        for name in fit.layout.rounded & gradients.keys():
            error = fit.grids[name].rounded(values[name]) - values[name]
            found.tensors[name] += _price(error, gradients[name]) / len(chunks)
        for node in fit.graph.nodes:
            if node.name in fit.weights and node.name in gradients:
                error = _with_rounded_weights(fit, node, values) - values[node.name]
                found.weights[node.name] += _price(error, gradients[node.name]) / len(chunks)
    return found


def _with_rounded_weights(fit: Fit, node: Node, values: dict[str, Any]) -> Tensor:
    """The fitted bias also makes up for the input's rounding, so here it is corrected afresh."""
    weights = fit.weights[node.name]
    weights = replace(weights, bias=weights.bias - mean_error(node, weights, values))
    return apply(*weights.standing_in(node, values))


def _price(error: Tensor, gradient: Tensor) -> float:
    effect = torch.atleast_1d(error * gradient)
    return float(effect.reshape(len(effect), -1).sum(1).square().sum())
