"""The project's goals for speed, and where a run stands against each. Absolute figures are for an H100."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from gpuq.bench import ops, peers, suites
from gpuq.bench.results import Results, Row


@dataclass(frozen=True)
class Goal:
    """`reach` is the least that counts, and `goal` the aim. `complete`: all rows behind it have a value."""

    name: str
    unit: str
    value: float | None
    reach: float | None
    goal: float | None
    at_most: bool
    complete: bool

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        reached = [
            label
            for label, bound in (("goal met", self.goal), ("reach met", self.reach))
            if bound is not None and (self.value <= bound if self.at_most else self.value >= bound)
        ]
        verdict = reached[0] if reached else "MISSED" if self.reach is not None else "below goal"
        return verdict if self.complete else f"{verdict}, on part of the rows"


def goals(results: Results, planned: list[str]) -> list[Goal]:
    """`planned` names all the cases of a whole run."""

    def of(prefixes: str | tuple[str, ...], figure: Callable[[Row], float | None]) -> list[float | None]:
        rows = (results.rows.get(name) for name in planned if (name + "$").startswith(prefixes))
        return [figure(row) if row and not row.error else None for row in rows]

    def goal(
        name: str,
        unit: str,
        values: Iterable[float | None],
        reach: float | None,
        aim: float | None,
        at_most: bool = False,
        combine: Callable[[list[float]], float] | None = None,
    ) -> Goal:
        """The worst of `values`, unless they are combined otherwise."""
        listed = list(values)
        known = [value for value in listed if value is not None]
        value = (combine or (max if at_most else min))(known) if known else None
        return Goal(name, unit, value, reach, aim, at_most, len(known) == len(listed))

    def over(peer: str, unit: float = 1.0) -> Callable[[Row], float | None]:
        return lambda row: _ratio(row.peers.get(peer), row.seconds, unit)

    def took(unit: float) -> Callable[[Row], float | None]:
        return lambda row: _ratio(row.seconds, unit)

    resnet, mobilenet, latency = (f"models/{w}$" for w in (suites.RESNET, suites.MOBILENET, suites.LATENCY))
    fp16, cudnn = over(peers.COMPILED_FP16), of("layers/", over(peers.CUDNN))
    images = of(resnet, lambda row: _ratio(row.values["batch"], row.seconds))
    floors = of("layers/", lambda row: _ratio(row.floor_seconds, row.seconds, 100))
    streams = of(tuple(f"ops/{name} large" for name in ops.STREAMS), over(peers.COPY, 100))
    unsigned = of("variants/uint8", lambda row: _ratio(row.seconds, row.peers.get("symmetric int8"), 100))
    memory = of(resnet, lambda row: _ratio(row.values["peak_bytes"], row.values.get("fp16_peak_bytes"), 100))
    choices = of("tune/", _default_over_best)
    if not all(of("tune/", lambda row: len(_timed_layers(row)) == len(row.values["layers"]))):
        choices.append(None)  # the time for tuning ended before some layers
    return [
        goal("ResNet-50, batch 256, over compiled fp16", "×", of(resnet, fp16), 2, 3),
        goal("ResNet-50, batch 256", "images/s", images, 60_000, 110_000),
        goal("MobileNetV2, batch 256, over compiled fp16", "×", of(mobilenet, fp16), 2.5, 4),
        goal("ResNet-50, batch 1", "ms", of(latency, took(1e-3)), 0.3, 0.2, True),
        goal("other CNNs, untuned, over compiled fp16: the worst", "×", of("untuned/", fp16), 1.5, 2.5),
        goal(
            "ResNet-50's layers over cuDNN int8: geometric mean", "×", cudnn, 1.2, 2, combine=geometric_mean
        ),
        goal("ResNet-50's layers over cuDNN int8: the worst", "×", cudnn, 0.8, None),
        goal(
            "ResNet-50's layers, floor over time: geometric mean",
            "%",
            floors,
            None,
            90,
            combine=geometric_mean,
        ),
        goal("streams of 256 MB, of copy bandwidth: the worst", "%", streams, 85, 95),
        goal("uint8 with zero points, of symmetric int8's time", "%", unsigned, 105, 100, True),
        goal(
            "the cost model's choice, of the tuned best's time: the worst model", "%", choices, 115, 105, True
        ),
        goal("host time of a warm eager conv2d", "µs", of("host/conv2d$", took(1e-6)), 15, 8, True),
        goal(
            "ResNet-50's first result, cold",
            "s",
            of("start/", lambda row: row.values["cold_seconds"]),
            30,
            10,
            True,
        ),
        goal("ResNet-50's first result, warm cache", "s", of("start/", took(1)), 3, 1, True),
        goal("ResNet-50's peak memory at batch 256, of fp16's", "%", memory, 50, 33.3, True),
    ]


def _ratio(a: float | None, b: float | None, unit: float = 1.0) -> float | None:
    return unit * a / b if a and b else None


def _timed_layers(row: Row) -> list[dict[str, Any]]:
    return [layer for layer in row.values["layers"] if layer["default_seconds"] and layer["best_seconds"]]


def _default_over_best(row: Row) -> float | None:
    timed = _timed_layers(row)
    default, best = (
        sum(layer["uses"] * layer[key] for layer in timed) for key in ("default_seconds", "best_seconds")
    )
    return _ratio(default, best, 100)
