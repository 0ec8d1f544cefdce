"""Which sizes depend on the inputs' free axes. They are found by inferring the graph at several shapes."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from gpuq.graph import guards
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Input

Shapes = tuple[tuple[int, ...], ...]
# Multiples keep a size divisible by a model's strides. The steps are for a model that takes only a few sizes.
_CHANGES = (
    lambda n: 3 * n,
    lambda n: 2 * n,
    lambda n: n // 2,
    lambda n: n + 1,
    lambda n: n - 1,
)
_SPATIAL_AXES = {3: ("length",), 4: ("height", "width"), 5: ("depth", "height", "width")}


class Sizes:
    """`values` is `infer`'s result for the example."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.values = graph, infer(graph)

    @cached_property
    def probes(self) -> list[dict[str, Any]]:
        """The values at the example, and at other shapes that the model takes. The last has all changes."""
        found, shapes = [self.values], tuple(x.shape for x in self._graph.inputs)
        for axes in self._groups_of_axes():
            for change in _CHANGES:
                other = tuple(
                    tuple(change(n) if (index, axis) in axes else n for axis, n in enumerate(shape))
                    for index, shape in enumerate(shapes)
                )
                if (values := self._inferred(other)) is not None:
                    found.append(values)
                    shapes = other
                    break
        return found

    def _groups_of_axes(self) -> Iterator[set[tuple[int, int]]]:
        """Inputs may have to agree in an axis, as may an image's sides, so they change together."""
        free = {(index, axis) for index, x in enumerate(self._graph.inputs) for axis in x.free}
        groups = [{pair for pair in free if pair[1] == axis} for axis in sorted({axis for _, axis in free})]
        groups += [{pair for pair in free if pair[1]}, free, *({pair} for pair in sorted(free))]
        return map(set, dict.fromkeys(frozenset(group) for group in groups if group))

    def _inferred(self, shapes: Shapes) -> dict[str, Any] | None:
        if not all(map(all, shapes)) or guards.broken_guard(self._graph, shapes):
            return None
        try:
            return infer(self._graph, shapes)
        except ValueError:
            return None

    def lengths(self, name: str, axis: int) -> tuple[int, ...]:
        return tuple(values[name].shape[axis] for values in self.probes)

    def varies(self, name: str, axis: int) -> bool:
        return len(set(self.lengths(name, axis))) > 1

    def is_fixed_image(self, name: str) -> bool:
        if any(axis for x in self._graph.inputs for axis in x.free):
            return False
        return not any(self.varies(name, axis) for axis in range(2, len(self.values[name].shape)))

    def of_input(self, x: Input) -> list[int | str]:
        """A number for each fixed axis, and a name for each free one."""
        inputs, rank = self._graph.inputs, len(x.shape)
        roles = ("batch", "channels", *_SPATIAL_AXES[rank]) if rank in _SPATIAL_AXES else ("batch",)
        roles += tuple(f"axis_{axis}" for axis in range(len(roles), rank))
        # A runtime takes axes of one name to be equal.
        names = [role if len(inputs) == 1 else f"{x.name}_{role}" for role in roles]
        if guards.takes_any_batch(self._graph):
            names[0] = "batch"
        return [names[axis] if axis in x.free else n for axis, n in enumerate(x.shape)]

    def of_output(self, name: str, label: str) -> list[int | str]:
        """Only the batch is named as the input's axis: other sizes may agree by chance."""
        first = self._graph.inputs[0]
        batch = self.lengths(first.name, 0) if 0 in first.free else None
        shape: list[int | str] = list(getattr(self.values[name], "shape", ()))
        for axis in range(len(shape)):
            if self.varies(name, axis):
                is_batch = self.lengths(name, axis) == batch
                shape[axis] = self.of_input(first)[0] if is_batch else f"{label}_axis_{axis}"
        return shape
