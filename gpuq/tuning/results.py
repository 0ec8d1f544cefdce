"""What tuning found, as records, a table and a plot."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table

from gpuq import terminal
from gpuq.core.config import Config
from gpuq.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Trial:
    """`seconds` is measured, and only after the candidate has matched the reference."""

    config: Config
    estimate: float
    seconds: float | None = None
    failure: str | None = None


@dataclass
class LayerResult:
    """The first trial is the cost model's choice. A layer that an earlier run finished has no trials."""

    key: str
    uses: int
    trials: list[Trial] = field(default_factory=list)
    best: Config | None = None
    best_seconds: float | None = None

    @property
    def default_seconds(self) -> float | None:
        return self.trials[0].seconds if self.trials else None


@dataclass
class Tuning:
    """Without `measured`, the trials hold only the cost model's estimates, and no table was saved."""

    gpu: str
    measured: bool
    layers: list[LayerResult]
    path: Path | None = None

    @property
    def heading(self) -> str:
        if self.measured:
            return f"Measured on {self.gpu}"
        return f"Estimates of the cost model for a typical {self.gpu}. No GPU ran, and no table was saved."

    def __str__(self) -> str:
        columns = ["default µs", "best µs", "gain"] if self.measured else ["estimated µs"]
        table = Table("layer", "uses", "candidates", "configuration", *columns, box=None)
        notes = []
        for layer in self.layers:
            default, best = layer.default_seconds, layer.best_seconds
            cells = [_micro(default), _micro(best), f"{default / best:.2f}x" if default and best else ""]
            cells = cells if self.measured else [_micro(layer.trials[0].estimate)]
            table.add_row(
                layer.key, str(layer.uses), str(len(layer.trials)), str(layer.best or "not reached"), *cells
            )
            notes += [f"Skipped {t.config} for {layer.key}: {t.failure}" for t in layer.trials if t.failure]
        notes += [f"Saved in {self.path}"] if self.path else []
        return "\n".join([self.heading, terminal.rendered(table), *map(terminal.printable, notes)])

    __repr__ = __str__

    def plot(self) -> "Figure":
        """Each layer's candidates, by their speed against the cost model's choice."""
        figures = require("matplotlib.figure", "plot", "The plot")
        layers = [layer for layer in self.layers if layer.default_seconds or not self.measured]
        figure = figures.Figure(figsize=(9, 1.8 + 0.28 * len(layers)), layout="constrained")
        axes = figure.subplots()
        points: dict[str, list[tuple[float, int]]] = {}
        for row, layer in enumerate(layers):
            times = {t.config: t.seconds if self.measured else t.estimate for t in layer.trials}
            for config, seconds in times.items():
                if seconds:
                    gain = (layer.default_seconds or layer.trials[0].estimate) / seconds
                    points.setdefault(config.form, []).append((gain, row))
        for kind, values in sorted(points.items()):
            axes.scatter(*zip(*values), s=22, alpha=0.7, label=kind)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set_yticks(range(len(layers)), [layer.key for layer in layers], fontsize=8)
        axes.set_ylim(len(layers) - 0.5, -0.5)
        axes.set_xlabel(
            f"{'measured' if self.measured else 'estimated'} speed over the default configuration"
        )
        figure.suptitle(self.heading, fontsize=10, parse_math=False)
        if points:
            figure.legend(loc="outside lower center", ncols=5, frameon=False)
        return figure


def _micro(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e6 * seconds:.1f}"
