"""Mixed precision: keeps in float the layers whose quantization wrecks a model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gpuq.graph.layers import list_layers
from gpuq.quantizer.attribution import clipping_costs
from gpuq.quantizer.calibration import Trial
from gpuq.quantizer.narrowing import narrowed
from gpuq.quantizer.plan import Plan

# Up to this error the model stays in int8. The docs' CNNs that are within it agree with float on 97% of
# photos or more.
TOLERATED_ERROR = 0.12
# No model is returned above this one. MobileNetV3-small, at 17%, already differs on one photo in 25.
RUINOUS_ERROR = 0.3
# The shares of the multiplies that may be float, for an error above the first and above the second.
_CHEAP, MOST_IN_FLOAT = 0.05, 0.5
# A cheap remedy must remove this share of the squared error. An error that is spread evenly has no cheap
# cure.
_CULPRIT = 0.05
# Up to this error, one that removes the second share will do. Tuned.
_NEAR, _SMALL = 0.15, 0.01
# A squared error below this is not worth any clipping.
_SLIGHT = _CULPRIT * TOLERATED_ERROR**2
# Each round quantizes the model again, so there are few. A round must leave at most this share of the error.
_CHEAP_ROUNDS, _ROUNDS, _PROGRESS = 3, 6, 0.9
# A float layer without multiplies still costs a pass over memory. It is counted as this share of them.
_PASS_COST = 0.002


@dataclass(frozen=True)
class _Remedy:
    """What it takes to remove one source of error, and that source's share of the squared error."""

    share: float
    floats: frozenset[str]
    unrounded: frozenset[str] = frozenset()


class Fallback:
    def __init__(self, first: Trial) -> None:
        self.first, self.calibration = first, first.calibration
        head = self.calibration.head
        layers = list_layers(head.graph, head.values)
        total = sum(layer.multiplies for layer in layers) or 1
        # Attention is in float anyway, and takes nothing from the budgets.
        weighted = {node.name for node in head.graph.nodes if node.traits.weighted}
        self.costs = {layer.name: layer.multiplies / total * (layer.name in weighted) for layer in layers}
        self.reason = f"kept in float: in int8 the output error was {first.error:.0%}"

    def run(self) -> Trial:
        """The trial to return to the user. Raises a ValueError if every one is wrecked."""
        trial = self._cheaply(narrowed(self.first))
        if trial.error > RUINOUS_ERROR:
            clipped = self._clipped(trial)
            trial = self._at_any_cost(trial if clipped is trial else self._cheaply(clipped))
        if trial.error > RUINOUS_ERROR:
            raise ValueError(
                f"model cannot be quantized: the error in {trial.worst_part} is {trial.error:.0%}, and "
                f"up to half of the multiplies in float do not bring it below {RUINOUS_ERROR:.0%}. See that "
                "all the calibration data is prepared as the model expects, and at about one level. For "
                "random weights, or to get the model as it is, pass check=False"
            )
        return trial

    def _cheaply(self, start: Trial) -> Trial:
        """Float layers cost speed, and the same bits on every device. So they must gain much."""
        trial = start
        for _ in range(_CHEAP_ROUNDS):
            if trial.error <= TOLERATED_ERROR:
                break
            chosen = self._affordable(trial, self._culprits(trial, start.error <= _NEAR), _CHEAP)
            if sum(remedy.share for remedy in chosen) < min(0.5, 1 - (TOLERATED_ERROR / trial.error) ** 2):
                break
            better = self._attempt(trial.plan, chosen)
            if better.error > max(_PROGRESS * trial.error, TOLERATED_ERROR):
                break
            trial = better
        return trial if trial.error <= max(TOLERATED_ERROR, start.error / 2) else start

    def _culprits(self, trial: Trial, is_near: bool) -> list[_Remedy]:
        """The largest first. But near the tolerated error, several small ones are better value."""
        if not is_near:
            return sorted((r for r in _remedies(trial) if r.share >= _CULPRIT), key=lambda r: -r.share)
        return sorted(
            (r for r in _remedies(trial) if r.share >= _SMALL), key=lambda r: -r.share / self._price(r)
        )

    def _clipped(self, trial: Trial) -> Trial:
        """A few huge values that the outputs hardly depend on can be clipped, which costs no speed."""
        found = trial.attribution
        culprits = {name for name, cost in found.tensors.items() if cost > _SLIGHT}
        costs = clipping_costs(culprits, self.calibration.statistics, trial.probes, trial.focus)
        best = {
            name: max(limit for limit, cost in by_limit.items() if cost <= min(by_limit.values()) + _SLIGHT)
            for name, by_limit in costs.items()
        }
        limits = {name: limit for name, limit in best.items() if costs[name][limit] < found.tensors[name] / 4}
        if sum(found.tensors[name] - costs[name][limit] for name, limit in limits.items()) <= found.total / 2:
            return trial
        better = self.calibration.attempt(replace(trial.plan, limits={**trial.plan.limits, **limits}))
        return better if better.error <= trial.error / 2 else trial

    def _at_any_cost(self, trial: Trial) -> Trial:
        """Each round aims well below the limit, since first-order estimates are rough at such errors."""
        start = best = trial
        for _ in range(_ROUNDS):
            if trial.error <= RUINOUS_ERROR:
                return trial
            allowed = TOLERATED_ERROR**2 / max(trial.error**2, trial.attribution.total)
            if not (chosen := self._enough(trial, 1 - allowed)):
                break
            trial = self._attempt(trial.plan, chosen)
            best = min(best, trial, key=lambda other: other.error)
        if best.error > RUINOUS_ERROR:
            best = min(best, self._last_resort(start), key=lambda other: other.error)
        return best

    def _enough(self, trial: Trial, share: float) -> list[_Remedy]:
        """Remedies for this share of the squared error: the best value first, but none that is spare."""
        by_value = sorted(_remedies(trial), key=lambda remedy: -remedy.share / self._price(remedy))
        # The many small ones must not use up the multiplies that a large one needs.
        large = sorted((r for r in by_value if r.share > 0.25), key=lambda remedy: -remedy.share)
        chosen = self._affordable(trial, [*large, *(r for r in by_value if r not in large)], MOST_IN_FLOAT)
        possible = sum(remedy.share for remedy in chosen)
        spare = possible - min(share, 0.99 * possible)
        for remedy in reversed(by_value):
            if remedy in chosen and remedy.share <= spare:
                chosen.remove(remedy)
                spare -= remedy.share
        return chosen

    def _last_resort(self, start: Trial) -> Trial:
        """Gradients miss some errors, as at a saturated activation. So round only what is multiplied."""
        graph, integer = self.calibration.graph, start.simulation.placement.integer
        layers = frozenset(node.name for node in graph.nodes if node.traits.weighted)
        others = frozenset(node.name for node in graph.nodes if not node.traits.moves) - layers
        bare = self._attempt(start.plan, [_Remedy(0, others & integer, layers - start.plan.must_round)])
        if bare.error <= RUINOUS_ERROR:
            return bare
        cheapest = [
            _Remedy(0, frozenset([name])) for name in sorted(layers, key=lambda n: (self.costs[n], n))
        ]
        chosen = self._affordable(bare, [*self._enough(bare, 1), *cheapest], MOST_IN_FLOAT)
        return self._attempt(bare.plan, chosen) if chosen else bare

    def _affordable(self, trial: Trial, remedies: Iterable[_Remedy], budget: float) -> list[_Remedy]:
        floats = self.costs.keys() - trial.simulation.placement.integer
        left, chosen = max(budget - self._cost(floats), 0), []
        for remedy in remedies:
            if (cost := self._cost(remedy.floats - floats)) <= left + 1e-9:
                chosen.append(remedy)
                floats |= remedy.floats
                left -= cost
        return chosen

    def _cost(self, layers: Iterable[str]) -> float:
        return sum(self.costs[name] for name in layers)

    def _price(self, remedy: _Remedy) -> float:
        return self._cost(remedy.floats) + _PASS_COST

    def _attempt(self, plan: Plan, remedies: list[_Remedy]) -> Trial:
        for remedy in remedies:
            plan = plan.sparing(remedy.floats, self.reason, remedy.unrounded)
        return self.calibration.attempt(plan)


def _remedies(trial: Trial) -> Iterator[_Remedy]:
    """A layer with weights stays in int8 if only its result or its residual is to blame."""
    found, placement = trial.attribution, trial.simulation.placement
    producers, total = placement.graph.producers(), found.total
    for name, cost in found.weights.items():
        if cost:
            yield _Remedy(cost / total, frozenset([name]))
    for name, cost in found.tensors.items():
        floats, unrounded = set[str](), set[str]()
        for node, read in placement.integer_reads(name):
            (unrounded if node.traits.weighted and read != node.x else floats).add(node.name)
        if placement.is_int8(name):
            (unrounded if producers[name].traits.weighted else floats).add(name)
        floats |= unrounded & trial.plan.must_round
        if cost:
            yield _Remedy(cost / total, frozenset(floats), frozenset(unrounded))
