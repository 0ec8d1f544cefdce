"""How a quantized model differs from its float source on some data, as figures, tables and a plot."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpuq.extras import require
from gpuq.inference.accuracy import Share
from gpuq.inference.difference import Difference
from gpuq.terminal import printable, rendered

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CHANGED = 10


class Change(NamedTuple):
    """One input's error in one output. The classes are None unless that output is a vector of scores."""

    input: int | str
    output: str
    error: float
    reference_class: int | None = None
    model_class: int | None = None


@dataclass(frozen=True)
class Comparison:
    """An error is a root mean square, as a share of the standard deviation of the reference's values.

    A layer's error is that of its result, so it includes what the layers before it have added.
    """

    inputs: int = 0
    outputs: dict[str, Difference] = field(default_factory=dict)
    layers: dict[str, Difference] = field(default_factory=dict)
    # Each output's largest errors, in its own units: the standard deviation is known only at the end.
    worst: dict[str, list[Change]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        """The largest of the outputs' errors."""
        return max(output.error for output in self.outputs.values())

    @property
    def agreement(self) -> float | None:
        """The lowest of the outputs' agreements, or None if no output holds classes or whole numbers."""
        shares = (output.agreement for output in self.outputs.values())
        return min((share for share in shares if share is not None), default=None)

    @property
    def most_changed(self) -> list[Change]:
        """Up to ten inputs, the worst first, each with the output in which it changed most."""
        changes = [
            change._replace(error=self.outputs[name].relative(change.error))
            for name, changes in self.worst.items()
            for change in changes
        ]
        by_input: dict[int | str, Change] = {}
        for change in worst_first(changes):
            by_input.setdefault(change.input, change)
        return [*by_input.values()][:MOST_CHANGED]

    def __add__(self, other: "Comparison") -> "Comparison":
        return replace(
            self,
            inputs=self.inputs + other.inputs,
            outputs=_joined(self.outputs, other.outputs),
            layers=_joined(self.layers, other.layers),
            worst={k: worst_first(v)[:MOST_CHANGED] for k, v in _joined(self.worst, other.worst).items()},
            notes=tuple(dict.fromkeys((*self.notes, *other.notes))),
        )

    def tables(self, class_name: Callable[[int], str] = str) -> Iterator[RenderableType]:
        """The details come first, so that the summary is on the screen at the end."""
        if self.layers:
            rows = [(name, f"{d.error:.1%}", f"{d.clipped:.2%}") for name, d in self.layers.items()]
            yield _table(("layer", "error", "clipped"), rows)
        if changes := self.most_changed:
            titles = ("changed most", "error", "in" * (len(self.outputs) > 1), "float class", "int8 class")
            cells = [
                (c.input, f"{c.error:.1%}", c.output, *(_named(k, class_name) for k in c[-2:]))
                for c in changes
            ]
            yield _table(titles, cells)
        titles = ("output", "error", "largest difference", "agreement", "of another shape")
        yield _table(titles, [self._output_row(name, output) for name, output in self.outputs.items()])
        meaning = "Errors are root mean squares, as shares of the float values' standard deviation."
        yield Text("\n".join([f"Compared on {self.inputs} inputs. {meaning}", *map(printable, self.notes)]))

    def _output_row(self, name: str, output: Difference) -> tuple[Any, ...]:
        if output.other_shapes and not output.values:
            return name, "unknown", "", "", output.other_shapes
        agreement = ""
        if output.answers:  # the pixels of one image are not independent, so they get no interval
            share = Share(output.agreeing, output.answers)
            agreement = str(share) if output.answers == self.inputs else f"{share.value:.2%}"
        return name, f"{output.error:.1%}", f"{output.largest:.3g}", agreement, output.other_shapes or ""

    def plot(self) -> "Figure":
        """A bar for each layer, in running order, and for each output. Save it with `savefig`."""
        figures = require("matplotlib.figure", "plot", "The plot")
        bars = [*self.layers.items(), *self.outputs.items()]
        figure = figures.Figure(figsize=(8, 1.6 + 0.16 * len(bars)), layout="constrained")
        axes, split = figure.subplots(), len(self.layers)
        errors = [100 * d.error if isfinite(d.error) else 0 for _, d in bars]
        if self.layers:
            axes.barh(range(split), errors[:split], label="error of a layer's result")
            clipped = [100 * layer.clipped for layer in self.layers.values()]
            axes.plot(clipped, range(split), ".", color="tab:red", label="values beyond its range")
        axes.barh(range(split, len(bars)), errors[split:], color="tab:orange", label="error of an output")
        labels = [printable(name) + " (not finite)" * (not isfinite(d.error)) for name, d in bars]
        axes.set_yticks(range(len(bars)), labels, fontsize=7, parse_math=False)
        axes.set(xlabel="% of the float values' standard deviation, or of their number", ylim=(len(bars), -1))
        agreement = "" if self.agreement is None else f", agreement {self.agreement:.1%}"
        axes.set_title(f"On {self.inputs} inputs: output error {self.error:.1%}{agreement}")
        axes.grid(axis="x", alpha=0.3)
        axes.legend(loc="best")
        return figure

    def __rich__(self) -> Group:
        return spaced(self.tables())

    def __repr__(self) -> str:
        return rendered(self)


def spaced(parts: Iterator[RenderableType]) -> Group:
    return Group(*[each for part in parts for each in (Text(), part)][1:])


def worst_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -change.error)


def _joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return first | {key: first[key] + value if key in first else value for key, value in second.items()}


def _named(index: Any, class_name: Callable[[int], str]) -> str:
    return "" if index is None else class_name(index)


def _table(titles: tuple[str, ...], rows: list[tuple[Any, ...]]) -> Table:
    """Without the columns that have no title or no contents."""
    shown = [index for index, title in enumerate(titles) if title and any(row[index] != "" for row in rows)]
    table = Table(box=None, pad_edge=False)
    for index in shown:
        is_number = titles[index] in ("error", "clipped", "largest difference")
        table.add_column(titles[index], justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(row[index])) for index in shown))
    return table
