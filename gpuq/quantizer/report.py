"""What the quantizer did to each layer, as a table and as a plot."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich.console import Group
from rich.table import Table
from rich.text import Text

from gpuq.extras import require
from gpuq.graph.layers import Layer
from gpuq.graph.traffic import Traffic
from gpuq.terminal import printable, rendered

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ACCUMULATORS = "float result"
NARROWED = "narrowed range"
PER_CHANNEL_OUTPUT = "per-channel output"
_INT8, _FLOAT = "tab:blue", "tab:orange"


@dataclass(frozen=True)
class Report:
    """Errors are root-mean-square at the model's outputs, as a share of the outputs' standard deviation.

    `error` is the largest of the `part_errors`. `errors` holds what each int8 layer adds, and they add up in
    squares. If the check stepped in, the error was `first_error` before it kept the `fallback_layers` in
    float, and stopped rounding `float_results` more. `traffic` is for the first calibration batch's shape.
    """

    layers: tuple[Layer, ...]
    errors: dict[str, float]
    error: float | None = None
    inputs: int = 0
    outliers: int = 0
    part_errors: dict[str, float] = field(default_factory=dict)
    first_error: float | None = None
    fallback_layers: tuple[str, ...] = ()
    traffic: Traffic | None = None
    other_shapes: tuple[tuple[int, ...], ...] = ()  # one for each other path through the model's code
    float_results: int = 0

    @property
    def int8_share(self) -> float:
        """The share of the multiplies in convolutions, linear layers and attention that are int8."""
        return 1 - self._share(layer for layer in self.layers if layer.kind != "int8")

    def _share(self, layers: Iterable[Layer]) -> float:
        return sum(layer.multiplies for layer in layers) / (
            sum(layer.multiplies for layer in self.layers) or 1
        )

    @property
    def float_layers(self) -> list[str]:
        return [layer.name for layer in self.layers if layer.kind == "float"]

    def summary(self) -> str:
        floats = self.float_layers
        lines = [
            f"{len(self.layers) - len(floats)} of {len(self.layers)} layers "
            f"and {self.int8_share:.1%} of the multiplies are int8."
        ]
        if self.traffic is not None:
            lines.append(str(self.traffic))
        if floats:
            lines.append(
                f"Float layers, whose last bits differ between devices: {printable(', '.join(floats))}."
            )
        if self.error is not None:
            worst = max(self.part_errors, key=self.part_errors.__getitem__, default="")
            where = f", in {printable(worst)}" if len(self.part_errors) > 1 else ""
            lines.append(f"Output error on the calibration data: {self.error:.1%}{where}.")
        if self.first_error is not None:
            kept = [layer for layer in self.layers if layer.name in self.fallback_layers]
            notes = [note for layer in self.layers for note in layer.notes]
            lines.append(
                f"It was {self.first_error:.1%} before the check, which narrowed {notes.count(NARROWED)} "
                f"ranges, kept {len(kept)} layers and {self._share(kept):.1%} of the multiplies in float, "
                f"and left {self.float_results} layers' results in float."
            )
        for shape in self.other_shapes:
            lines.append(f"The shape {shape} takes another path, which has its own copy of the layers.")
        if self.outliers:
            lines.append(f"Calibration inputs left out as outliers: {self.outliers} of {self.inputs}.")
        return "\n".join(lines)

    def table(self) -> Table:
        table = Table(box=None, pad_edge=False)
        for title in ("layer", "op", "type", "adds error", "fused with", "notes"):
            table.add_column(title, justify="right" if title == "adds error" else "left", overflow="fold")
        for layer in self.layers:
            error = f"{self.errors[layer.name]:.2%}" if layer.name in self.errors else ""
            fused = ", ".join(_beside(name, layer.name) for name in layer.fused)
            cells = layer.name, layer.op, layer.kind, error, fused, "; ".join(layer.notes)
            table.add_row(
                *(Text(printable(cell)) for cell in cells), style="yellow" * (layer.kind == "float")
            )
        return table

    def plot(self) -> "Figure":
        """A bar for each layer, in running order. Save it with `savefig`, or show it in a notebook."""
        figures = require("matplotlib.figure", "plot", "The plot")
        figure = figures.Figure(figsize=(8, 1.6 + 0.16 * len(self.layers)), layout="constrained")
        axes, rows = figure.subplots(), range(len(self.layers))
        axes.barh(
            rows, [100 * self.errors.get(layer.name, 0) for layer in self.layers], color=_INT8, label="int8"
        )
        if floats := [row for row, layer in zip(rows, self.layers) if layer.kind == "float"]:
            axes.scatter([0] * len(floats), floats, color=_FLOAT, label="float", clip_on=False, zorder=3)
        axes.set_yticks(rows, [printable(layer.name) for layer in self.layers], fontsize=7, parse_math=False)
        axes.set(xlabel="error added at the outputs (% of their standard deviation)", xlim=(0, None))
        axes.set_ylim(len(self.layers), -1)
        whole = "" if self.error is None else f", output error {self.error:.1%}"
        axes.set_title(f"{self.int8_share:.1%} of the multiplies in int8{whole}")
        axes.grid(axis="x", alpha=0.3)
        axes.legend(loc="best")
        return figure

    def __rich__(self) -> Group:
        return Group(self.table(), Text(), Text(self.summary()))

    def __repr__(self) -> str:
        return rendered(self, width=160)


def _beside(name: str, layer: str) -> str:
    """A name without the parent module that it shares with the layer."""
    return name.removeprefix(layer.rpartition(".")[0] + ".")
