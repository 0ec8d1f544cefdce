"""Finds the ops that a model spells out between two reshapes, each of which would copy the image.

The ops keep every bit, on floats and on integers with one scale.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

from gpuq.graph.channels import FixedChannels
from gpuq.graph.infer import infer, on_meta
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.rewrite import Rewriter
from gpuq.graph.views import is_length
from gpuq.ops.shuffle import MODES, inverse, shuffled_shape, small_order, split_shape
from gpuq.quant import QTensor

# By the permute between the two reshapes: whether it enlarges the image, and the mode.
_SHUFFLES = {inverse(small_order(mode)): (True, mode) for mode in MODES}
_SHUFFLES |= {small_order(mode): (False, mode) for mode in MODES}


def name_reshaped_ops(graph: Graph, values: dict[str, Any]) -> Graph:
    """Pixel shuffles, and group norms as PyTorch exports them to ONNX. `values` is kept up to date."""
    namer = _Namer(graph, values)
    return namer.run(namer.visit)


class _Namer(Rewriter):
    def __init__(self, graph: Graph, values: dict[str, Any]) -> None:
        super().__init__(graph)
        self.values = values

    def visit(self, last: Node) -> Node | None:
        middle = self.nodes.get(last.x) if last.op == "reshape" else None
        if middle is None or (first := self.before(middle, "reshape")) is None:
            return None
        ends = (self.values[first.x], self.values[last.name])
        if any(isinstance(x, QTensor) and x.qparams.axis is not None for x in ends):
            return None
        if middle.op == "instance_norm":
            return self._group_norm(first, middle, last)
        return self._shuffle(first, middle, last) if middle.op == "permute" else None

    @cached_property
    def at_other_sizes(self) -> dict[str, Any] | None:
        """Each free axis grows by another factor, so that no two sizes agree by chance."""
        inputs = self.source.inputs
        shapes = [[n * (axis + 2 if axis in x.free else 1) for axis, n in enumerate(x.shape)] for x in inputs]
        try:
            return infer(self.source, shapes)
        except ValueError:
            return None

    @cached_property
    def fixed_channels(self) -> FixedChannels:
        return FixedChannels(self.source, self.values)

    def _shapes(self, *names: str) -> list[list[tuple[int, ...]]]:
        """Of these values, at two sizes of the inputs. It is empty if the model takes no second size."""
        both = (self.values, self.at_other_sizes) if self.at_other_sizes else ()
        return [[tuple(values[name].shape) for name in names] for values in both]

    def _shuffle(self, first: Node, permute: Node, last: Node) -> Node | None:
        dims = tuple(permute.options["dims"])
        if dims not in _SHUFFLES:
            return None
        enlarges, mode = _SHUFFLES[dims]
        factor, other = (first.options["shape"][dims[axis] if enlarges else axis] for axis in (3, 5))
        if not is_length(factor) or factor != other:
            return None

        def fits(large: tuple[int, ...], split: tuple[int, ...], small: tuple[int, ...]) -> bool:
            is_split = len(large) == 4 and split == split_shape(large, factor)
            return is_split and small == shuffled_shape(large, factor, enlarges=False)

        names = (last.name, permute.name, first.x) if enlarges else (first.x, first.name, last.name)
        if not (found := self._shapes(*names)) or not all(fits(*shapes) for shapes in found):
            return None
        op, key = ("pixel_shuffle", "upscale_factor") if enlarges else ("pixel_unshuffle", "downscale_factor")
        return replace(last, op=op, inputs=(first.x,), options={key: factor, "mode": mode})

    def _group_norm(self, first: Node, norm: Node, last: Node) -> Node | None:
        groups, terms = first.options["shape"][1], norm.reads[1:]
        is_plain = not (norm.residual or norm.slope) and all(name in self.graph.constants for name in terms)
        if not (is_plain and is_length(groups) and self.is_read_once(norm.name)):
            return None
        if first.x not in self.fixed_channels or not (found := self._shapes(first.x, norm.name, last.name)):
            return None
        if not all(x == y and x[0] == grouped[0] and x[1] % groups == 0 for x, grouped, y in found):
            return None

        def repeated(name: str) -> str:
            term: Any = self.graph.constants[name]
            term = term.repeat_interleave(self.values[first.x].shape[1] // groups)
            self.values[name := self.graph.constant(term, name)] = on_meta(term)
            return name

        self.values[norm.name] = self.values[last.name]
        inputs = (first.x, *(name and repeated(name) for name in norm.inputs[1:]))
        return replace(norm, op="group_norm", inputs=inputs).with_options(num_groups=groups)
