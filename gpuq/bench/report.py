"""Results as tables, which are Markdown too, and as a plot."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.table import Table

from gpuq.bench.results import Change, Results
from gpuq.core.config import Config
from gpuq.extras import require
from gpuq.files import replacing
from gpuq.inspection.tables import print_table
from gpuq.terminal import printable

_PEER_COLOURS = ("#2a78d6", "#e8833a", "#1baf7a", "#8a63d2", "#c9a400", "#d6558c", "#6b7280", "#0e9aa7")


def heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    warnings = " No GPU ran." * (not results.on_gpu) + " Tiny shapes: the times mean nothing." * results.tiny
    return printable(f"Timed on {results.ran_on} ({versions}).{warnings}")


def show(results: Results, unreached: list[str]) -> None:
    rows = []
    for name, row in results.rows.items():
        ratios = ", ".join(f"{row.speedup(peer):.3g}× {peer}" for peer in row.peers)
        floor = f"{100 * row.floor_seconds / row.seconds:.0f}%" if row.floor_seconds and row.seconds else ""
        done = _duration(row.seconds) if row.seconds else "done" + " in part" * bool(row.skipped)
        rows.append([name, "FAILED" if row.error else done, floor, ratios])
    notes = [f"FAILED {name}: {row.error}" for name, row in results.rows.items() if row.error]
    notes += [f"Advisory {name}: {row.advice}" for name, row in results.rows.items() if row.advice]
    skips = Counter((peer, why) for row in results.rows.values() for peer, why in row.skipped.items())
    notes += [f"Skipped {peer} in {count} of the rows: {why}" for (peer, why), count in skips.items()]
    if unreached:
        groups = Counter(name.partition("/")[0] for name in unreached)
        notes.append("Not reached in time: " + ", ".join(f"{n} of {group}" for group, n in groups.items()))
    print_markdown(heading(results), ["case", "time", "floor / time", "speed beside its peers"], rows, notes)


def show_losses(results: Results, name: str, count: int = 12) -> None:
    """The layers of one model's row that lose the most time against their floors."""
    layers = results.rows[name].values.get("layers", []) if name in results.rows else []
    rows = [
        [layer["name"], layer["config"] or "", _duration(layer["seconds"]), _duration(layer["floor_seconds"])]
        for layer in sorted(layers, key=lambda layer: layer["floor_seconds"] - layer["seconds"])[:count]
    ]
    if rows:
        print_markdown(
            f"Where {name} loses the most.", ["layer", "configuration", "time", "estimated floor"], rows
        )


def show_forms(results: Results) -> None:
    """From the tuner's trials: on how many layers each form of kernel was timed, and won."""
    ratios = defaultdict(list)
    for layer in (layer for row in results.rows.values() for layer in row.values.get("tuning", [])):
        timed = sorted((t["seconds"], t["config"]) for t in layer["trials"] if t["seconds"])
        for form, seconds in {Config.parse(text).form: time for time, text in reversed(timed)}.items():
            ratios[form].append(seconds / timed[0][0])
    rows = [
        [form, str(len(each)), str(each.count(1)), f"{geometric_mean(each):.2f}×"]
        for form, each in sorted(ratios.items())
    ]
    if rows:
        print_markdown(
            "The tuned layers, by kernel.", ["form", "timed", "fastest", "time over the best"], rows
        )


def show_changes(changes: list[Change], tolerance: float) -> None:
    rows = [
        [
            c.row,
            c.peer,
            f"{c.old:.2f}×",
            "FAILED" if c.new is None else f"{c.new:.2f}×",
            "REGRESSED" * c.is_regression(tolerance),
        ]
        for c in changes
    ]
    print_markdown("Speed beside the peer of the same run.", ["case", "peer", "before", "now", ""], rows)


def print_markdown(title: str, headings: list[str], rows: list[list[str]], notes: Iterable[str] = ()) -> None:
    table = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(printable, row))
    print(title)
    print_table(table)
    for note in notes:
        print("-", printable(note))


def _duration(seconds: float) -> str:
    size, unit = (1.0, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{seconds / size:.4g} {unit}"


def plot(results: Results, path: Path) -> None:
    """A bar for each row that has a peer: its speed beside the main one."""
    figures = require("matplotlib.figure", "plot", "The plot")
    rows = [
        (name, row.peers[main] / row.seconds, main)
        for name, row in results.rows.items()
        for main in list(row.peers)[:1]
        if row.seconds
    ]
    rows.sort(key=lambda entry: entry[0].partition("/")[0])
    figure = figures.Figure(figsize=(9, 1.6 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer, colour in zip(dict.fromkeys(peer for *_, peer in rows), cycle(_PEER_COLOURS)):
        ratios = {place: ratio for place, (_, ratio, main) in enumerate(rows) if main == peer}
        # Bars grow from 1, so that on the logarithmic axis twice as fast and twice as slow look alike.
        bars = axes.barh(
            list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colour, label=peer
        )
        axes.bar_label(bars, [f"{ratio:.2g}×" for ratio in ratios.values()], padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [printable(name) for name, *_ in rows], fontsize=8, parse_math=False)
    axes.set(xscale="log", ylim=(len(rows), -1), xlabel="gpuq's speed over its peer's (right of 1 is faster)")
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:g}×")
    figure.suptitle(heading(results), fontsize=9, wrap=True, parse_math=False)
    if rows:
        figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False, title="peer")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130, format=path.suffix[1:] or "png")
