"""Finds the layer norms that can run on the integers. The importers leave them all to ATen."""

from dataclasses import replace
from typing import Any

from gpuq.graph.ir import Graph, Node, Ref
from gpuq.graph.passes.rewrite import Replacement, Rewriter
from gpuq.graph.passes.simplify import merge_permutes
from gpuq.graph.views import is_length

# The arguments of ATen's layer norm after its input, with their defaults.
_LAYER_NORM = {"normalized_shape": None, "weight": None, "bias": None, "eps": 1e-5}


def as_layer_norm(node: Node) -> Node | None:
    """gpuq's op for ATen's, if the normalized axes have fixed lengths."""
    if node.function != "layer_norm" or not node.x:
        return None
    given: dict[str, Any] = _LAYER_NORM | dict(zip(_LAYER_NORM, node.options.get("args", ())))
    given |= node.options.get("kwargs", {})
    if not all(map(is_length, given["normalized_shape"])) or isinstance(given["eps"], Ref):
        return None
    terms = (given[key] and given[key].name for key in ("weight", "bias"))
    options = {key: given[key] for key in ("normalized_shape", "eps")}
    return replace(node, op="layer_norm", inputs=(node.x, *terms), options=options)


def name_layer_norms(graph: Graph) -> Graph:
    """In a float graph: those that follow a layer with weights, and those over an image's channels.

    ConvNeXt permutes an image for its norm and its linear layers. They become a norm over axis 1 and 1×1
    convolutions, which can have a scale for each channel, add the block's residual and share a launch.
    """
    namer = _Namer(graph)
    return namer.run(namer.visit)


class _Namer(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.ranks: dict[str, int] = {}  # of the permutes that this pass has moved behind a layer

    def visit(self, node: Node) -> Replacement:
        if norm := as_layer_norm(node):
            return self._norm(norm)
        rank = next((self.ranks[name] for name in node.reads if name in self.ranks), None)
        moved = self._on_images(node, rank) if rank else None
        return self._permuted(moved, rank) if rank and moved else merge_permutes(self, node)

    def _norm(self, norm: Node) -> Replacement:
        source = self.nodes.get(norm.x)
        if source is None:
            return None
        rank = len(source.options["dims"]) if source.op == "permute" else 0
        if len(norm.options["normalized_shape"]) == 1 and (image := self._image(norm.x, rank)):
            return self._permuted(norm.with_inputs(x=image).with_options(dim=1), rank)
        return norm if source.traits.weighted else None

    def _image(self, name: str, rank: int) -> str | None:
        """The image of which this value is the view with its channels last. A row of tokens is none."""
        view = self.nodes.get(name)
        if view is None or view.op != "permute" or tuple(view.options["dims"]) != _to_last(rank):
            return None
        source = self.nodes.get(view.x)
        return view.x if 3 <= rank <= 5 and source and not source.traits.is_view else None

    def _on_images(self, node: Node, rank: int) -> Node | None:
        """The same op, with its channels along axis 1."""
        weight: Any = self.graph.constants.get(node.weight)
        if node.op == "linear" and weight is not None and not (node.residual or node.slope):
            filters = self.graph.constant(weight.view(*weight.shape, *[1] * (rank - 2)), node.weight)
            image = self._image(node.x, rank)
            return replace(node, op="conv").with_inputs(x=image, weight=filters) if image else None
        if not node.traits.pointwise or node.traits.is_free or node.reads != node.activations:
            return None
        operands = {name: self._image(name, rank) or self._constant(name, rank) for name in node.reads}
        return node.reading(operands) if all(operands.values()) else None  # type: ignore[arg-type]

    def _constant(self, name: str, rank: int) -> str | None:
        constant: Any = self.graph.constants.get(name)
        if constant is None or constant.dim() > rank:
            return None
        if constant.dim() == 0:
            return name
        return self.graph.constant(constant[(None,) * (rank - constant.dim())].movedim(-1, 1), name)

    def _permuted(self, node: Node, rank: int) -> str:
        view = self.add("permute", self.emit(node), name=f"{node.name}.permute", dims=_to_last(rank))
        self.ranks[view] = rank
        return view


def _to_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1
