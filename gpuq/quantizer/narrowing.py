"""Narrows the ranges of the few channels whose rounding causes much of the error.

An edge detector's values have a long tail, and the model needs the small ones most. It also matters where
the value of a flat region falls between two steps. Minima and maxima show neither, so gradients on the
whole sample price the rounding and the clipping of each candidate.
"""

from dataclasses import replace

import torch

from gpuq.quantizer.backward import Step
from gpuq.quantizer.calibration import Trial
from gpuq.quantizer.ranges import FakeQuant
from gpuq.quantizer.statistics import as_pixels

Tensor = torch.Tensor
# This takes about as long as the first attempt, so smaller errors are left alone.
_WORTH_A_SEARCH = 0.06
# A channel is searched if it is estimated to have this share of the squared error. Together they must have
# the second.
_CULPRIT, _ENOUGH = 0.005, 0.25
# Smaller maps, and pooled values, show too little of their tails.
_FEWEST_PIXELS = 150
# The shares of a range that are tried, down to a quarter.
_SHARES = tuple(2 ** (-n / 12) for n in range(25))
# New inputs clip more than the sample does, so clipping counts this many times. Tuned.
_CAUTION = 3
# The narrower ranges must leave at most this share of the error.
_PROGRESS = 0.95


def narrowed(trial: Trial) -> Trial:
    """A trial with narrower ranges if it is clearly better, and else the same one."""
    searches = _searches(trial) if trial.error > _WORTH_A_SEARCH else {}
    if not searches:
        return trial

    def visit(step: Step) -> None:
        if step.name in searches:
            searches[step.name].add(step)

    trial.calibration.all_probes().run(visit, trial.focus)
    shares = {name: search.best_shares() for name, search in searches.items()}
    better = trial.calibration.attempt(replace(trial.plan, shares=shares))
    return better if better.error <= _PROGRESS * trial.error else trial


def _searches(trial: Trial) -> dict[str, "_Search"]:
    simulation, found, total = trial.simulation, {}, 0.0
    for name, costs in simulation.sensitivity.tensors.items():
        if name not in simulation.placement.rounded or len(simulation.quantizers[name].scale) == 1:
            continue
        quantizer = simulation.quantizers[name]
        shares = costs.sum(0) * quantizer.scale.square() / 12 / trial.error**2
        pixels = as_pixels(simulation.placement.values[name], quantizer.axis).shape[1]
        if pixels >= _FEWEST_PIXELS and (culprits := shares > _CULPRIT).any():
            found[name] = _Search(quantizer, culprits)
            total += float(shares[culprits].sum())
    return found if total >= _ENOUGH else {}


class _Search:
    """The first-order effects on the outputs, for each candidate, input and chosen channel of one tensor."""

    def __init__(self, quantizer: FakeQuant, chosen: Tensor) -> None:
        self._axis, self._chosen = quantizer.axis, chosen
        self._candidates = [
            FakeQuant(q.scale[chosen], q.zero_point.expand_as(q.scale)[chosen])
            for q in map(quantizer.narrowed, _SHARES)
        ]
        self._effects: list[Tensor] = []

    def add(self, step: Step) -> None:
        x, gradient = (
            as_pixels(values, self._axis).mT[:, self._chosen].contiguous()
            for values in (step.value, step.gradient)
        )
        effects = []
        for quantizer in self._candidates:
            within = quantizer.clip(x)
            rounding, clipping = quantizer(within) - within, within - x
            of_errors = (torch.linalg.vecdot(error, gradient) for error in (rounding, clipping))
            effects.append(torch.stack([*of_errors, rounding.mean(2), gradient.sum(2)]))
        self._effects.append(torch.stack(effects, 1))

    def best_shares(self) -> Tensor:
        rounding, clipping, shift, of_shift = torch.cat(self._effects, 2).nan_to_num(0)
        rounding = rounding - shift.mean(1, keepdim=True) * of_shift  # bias correction takes that out
        best = (rounding.square() + _CAUTION * clipping.square()).sum(1).argmin(0)
        return shift.new_ones(len(self._chosen)).masked_scatter(self._chosen, shift.new_tensor(_SHARES)[best])
