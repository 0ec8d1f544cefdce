"""One report for all the parts of a model, and for what was left between them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gpuq.graph.layers import Layer
from gpuq.graph.parts import Part
from gpuq.quantizer.parts.search import Search
from gpuq.quantizer.report import Report
from gpuq.terminal import printable


@dataclass(frozen=True, repr=False)
class PartsReport(Report):
    """`parts` has each part's own report. `left` says why each module runs in PyTorch: "" is the model.

    The layers' multiplies are those of all the calibration data.
    """

    parts: dict[str, Report] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def summary(self) -> str:
        lines = ["Quantized parts:"]
        for name, report in self.parts.items():
            lines += [f"  {printable(name)}: {line}" for line in str(report.traffic).splitlines()]
        lines.append("Left in PyTorch, but for the parts within them:")
        lines += [f"  {printable(path or 'the model')}: {printable(why)}." for path, why in self.left.items()]
        return "\n".join([super().summary(), *lines])


def combined(search: Search, chain_errors: dict[str, float]) -> PartsReport:
    survey, layers, errors = search.survey, list[Layer](), dict[str, float]()
    part_errors, fallback_layers = dict(chain_errors), list[str]()
    reports: dict[str, Any] = {str(part.site): part.model.report for part in search.parts}
    for part, report in zip(search.parts, reports.values()):
        # A part may run many times in a call, at several sizes.
        factor = survey.cost(part.site) / (sum(layer.multiplies for layer in report.layers) or 1)
        layers += [
            replace(layer, name=_full_name(part, layer.name), multiplies=round(layer.multiplies * factor))
            for layer in report.layers
        ]
        errors |= {_full_name(part, name): error for name, error in report.errors.items()}
        part_errors |= {f"{name} ({part.site})": error for name, error in report.part_errors.items()}
        fallback_layers += [_full_name(part, name) for name in report.fallback_layers]

    left = search.left | {str(site): reason for site, reason in search.wrecked.items()}
    within = set().union(*(survey.stacks(part.site) for part in search.parts))
    multiplies = Counter[str]()
    for stack in survey.multiplies.keys() - within:
        multiplies[stack[-1]] += survey.multiplies[stack]
    for path, module in search.model.named_modules():
        if multiplies[path] or path in left:
            name, notes = path or "(the model)", ("left in PyTorch",)
            layers.append(Layer(name, type(module).__name__, "float", (), multiplies[path], (), notes))
    left |= dict.fromkeys(_never_called(search, ""), "calibration never called it")
    return PartsReport(
        tuple(layers),
        errors,
        error=max(part_errors.values()),
        inputs=reports[str(search.parts[0].site)].inputs,
        part_errors=part_errors,
        fallback_layers=tuple(fallback_layers),
        parts=reports,
        left=left,
    )


def _never_called(search: Search, path: str) -> Iterator[str]:
    """The largest modules with parameters that lie on a branch which the data did not take."""
    ran = {f"{stack[-1]}." for stack in search.survey.multiplies}
    for name, module in search.model.get_submodule(path).named_children():
        child = f"{path}.{name}".lstrip(".")
        if not any(inner.startswith(f"{child}.") for inner in ran):
            yield from [child] if any(True for _ in module.parameters()) else []
        elif child in search.left or f"{child}." not in ran:
            yield from _never_called(search, child)


def _full_name(part: Part, layer: str) -> str:
    """Every part has an input of the same name."""
    return f"{part.site}.{layer}" if layer.startswith("input_") else layer
