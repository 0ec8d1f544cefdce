"""Fusion on float graphs: what follows a layer joins it, so that a quantized model rounds once."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.constants import Constants, rescaled
from gpuq.graph.passes.rewrite import Rewriter, rewrite
from gpuq.graph.passes.simplify import gather_shuffles, simplify
from gpuq.graph.passes.terms import Terms, as_line, constant_terms, is_activation, name_gates
from gpuq.quant import QTensor
from gpuq.ref.epilogue import COARSE_IN_FLOAT


def fuse_float(graph: Graph) -> Graph:
    """Fold batch norms and constants into weights, and give layers their residual and activation.

    A fused node keeps the name of its first layer, and lists the others in `fused`.
    """
    graph = rewrite(name_gates(simplify(graph)), _before_shuffle, "affine")
    values = infer(graph)
    fuser = _Fuser(gather_shuffles(graph, values))
    fuser.values = values
    return fuser.run(fuser.visit)


def fuse_between_quantizers(graph: Graph) -> Graph:
    """The same for a graph with dequantized weights, whose layers also take what follows their activation.

    Pointwise ops on a dequantized value are left as they are, since a table gives their exact result.
    """
    after_layers: set[str] = set()
    for node in graph.nodes:
        if node.traits.weighted or (node.traits.has_epilogue and after_layers.intersection(node.reads)):
            after_layers.add(node.name)
    fuser = _LayerFuser(name_gates(graph, after_layers.__contains__))
    return fuser.run(fuser.visit)


def _before_shuffle(rewriter: Rewriter, node: Node) -> Node | None:
    """An activation or a batch norm goes ahead of a pixel shuffle, where a convolution can take it over."""
    shuffle, constants = rewriter.before(node, "pixel_shuffle"), rewriter.graph.constants
    if not (shuffle and rewriter.is_read_once(shuffle.name) and constants.keys() >= {*node.reads[1:]}):
        return None
    count, is_planar = shuffle.options["upscale_factor"] ** 2, shuffle.options.get("mode") == "DCR"

    def repeated(name: str) -> str:
        term: Any = constants[name]
        if name == node.slope and term.numel() == 1:
            return name
        return rewriter.graph.constant(
            term.repeat(count) if is_planar else term.repeat_interleave(count), name
        )

    moved = replace(node, inputs=(shuffle.x, *(name and repeated(name) for name in node.inputs[1:])))
    return shuffle.with_inputs(x=rewriter.emit(moved))


class _Fuser(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.constants = Constants(self.graph, self.nodes)

    @cached_property
    def values(self) -> dict[str, Any]:
        return infer(self.source)

    def visit(self, node: Node) -> Node | None:
        """The joined node has the first one's name, and so moves to where its residual is ready."""
        for side, name in enumerate(node.inputs[:2]):
            first = self.nodes.get(name or "")
            if first is None or not (self._takes_others(first) and self.is_read_once(first.name)):
                continue
            if self._may_join(first, node) and (joined := self._join(first, node, side)):
                fused = (*first.fused, node.name, *node.fused)
                return replace(joined, fused=fused, notes=first.notes + node.notes)
        return None

    def _takes_others(self, node: Node) -> bool:
        return node.traits.has_epilogue

    def _may_join(self, first: Node, second: Node) -> bool:
        """Both must be float ops, and the second must keep the shape."""
        if not second.traits.pointwise:
            return False
        x, y = self.values[first.name], self.values[second.name]
        are_floats = all(isinstance(value, torch.Tensor) and value.is_floating_point() for value in (x, y))
        return are_floats and (x.shape, x.dtype) == (y.shape, y.dtype)

    def _join(self, first: Node, second: Node, side: int) -> Node | None:
        """One node for both, if there is one. `second` reads `first` as its input number `side`."""
        activation = second.options.get("activation")
        if first.options.get("activation") is not None:
            is_late = activation is None and first.options["activation"] not in COARSE_IN_FLOAT
            late = self._with_residual(first, second, side) if is_late else None
            return late and late.with_options(late_residual=True)
        joined = first if activation is None else first.with_options(activation=activation)
        if second.slope:
            if (slope := self._slopes(first, second)) is None:
                return None
            joined = joined.with_inputs(slope=slope)
        if is_activation(second):
            return joined
        if not (first.traits.weighted or first.traits.normalizes) or first.residual:
            return None
        has_terms = first.traits.weighted or (first.traits.per_channel_result and second.op == "affine")
        if has_terms and (terms := self._channel_terms(first, second)) is not None:
            return self._scaled(joined, terms)
        return self._with_residual(joined, second, side)

    def _slopes(self, first: Node, prelu: Node) -> str | None:
        """A constant with the slopes, if `first` can apply them to its channels."""
        slopes, rank = self.constants.real(prelu.slope), self.values[first.name].dim()
        if slopes is None or "slope" not in first.traits.inputs or first.traits.channel_axis % rank != 1:
            return None
        is_plain = prelu.slope in self.graph.constants
        return prelu.slope if is_plain else self.graph.constant(slopes, f"{first.name}.slope")

    def _with_residual(self, layer: Node, add: Node, side: int) -> Node | None:
        if add.op != "add" or layer.residual or "residual" not in layer.traits.inputs:
            return None
        other = add.reads[1 - side]
        return layer.with_inputs(residual=other) if self._is_residual(other, layer) else None

    def _is_residual(self, name: str, layer: Node) -> bool:
        """A value that is broadcast at one size may not be at another, as a pooled one on a small image."""
        is_constant = self.constants.real(name) is not None
        return not is_constant and self.values[name].shape == self.values[layer.name].shape

    def _channel_terms(self, layer: Node, node: Node) -> Terms | None:
        """The constant factor and offset that `node` applies to each of the layer's channels."""
        shape = self.values[layer.name].shape
        axis = layer.traits.channel_axis % len(shape)
        if node.op == "affine":
            if axis != 1 or not all(name in self.graph.constants for name in node.reads[1:]):
                return None
            return Terms(layer.name, self.constants.real(node.weight), self.constants.real(node.bias))
        if (terms := constant_terms(node, self.constants)) is None:
            return None
        vectors = []
        for term in (terms.factor, terms.offset):
            if term is not None and term.numel() != ((1,) * len(shape) + term.shape)[axis - len(shape)]:
                return None
            vectors.append(None if term is None else term.flatten().expand(shape[axis]))
        return Terms(layer.name, *vectors)

    def _scaled(self, node: Node, terms: Terms) -> Node | None:
        """The layer whose result is `node * factor + offset`."""
        weight_name, bias = node.weight, self.constants.real(node.bias)
        if node.bias and bias is None:
            return None
        if terms.factor is not None:
            if (weight := self._scaled_weight(node, terms.factor)) is None:
                return None
            weight_name = self.graph.constant(weight, f"{node.name}.weight")
            if isinstance(weight, QTensor):
                name = self.graph.fresh(f"{node.name}.weight.real")
                weight_name = self.emit(replace(self.nodes[node.weight], name=name, inputs=(weight_name,)))
            bias = None if bias is None else bias * terms.factor
        if terms.offset is not None:
            bias = terms.offset if bias is None else bias + terms.offset
        dtype = self.values[node.name].dtype
        bias_name = (
            None if bias is None else self.graph.constant(bias.to(dtype).contiguous(), f"{node.name}.bias")
        )
        return replace(node, inputs=(node.x, weight_name or None, bias_name, *node.inputs[3:]))

    def _scaled_weight(self, node: Node, factor: torch.Tensor) -> torch.Tensor | QTensor | None:
        if not node.weight:  # a norm may have none
            return factor.to(self.values[node.name].dtype).contiguous()
        transposed = node.traits.transposed
        by_group = factor.reshape(node.options.get("groups", 1) if transposed else 1, -1)
        if (stored := self.constants.quantized(node.weight)) is not None:
            q = stored.qparams
            on_outputs = q.axis is None or q.channels == 1 or q.axis % len(stored.shape) == transposed
            # The groups of a transposed convolution share their scales.
            if not (on_outputs and (by_group == by_group[0]).all() and factor.isfinite().all()):
                return None
            return rescaled(stored, by_group[0].float().numpy(), int(transposed))
        if (weight := self.constants.real(node.weight)) is None:
            return None
        ones = [1] * (weight.dim() - 2)
        if transposed:
            grouped = weight.unflatten(0, (len(by_group), -1))
            return (grouped * by_group.reshape(len(by_group), 1, -1, *ones)).flatten(0, 1).to(weight.dtype)
        return (weight * factor.reshape(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)


class _LayerFuser(_Fuser):
    def _takes_others(self, node: Node) -> bool:
        return node.traits.weighted

    @cached_property
    def at_another_batch(self) -> dict[str, Any]:
        """The example's batch is often 1, which hides a broadcast along it."""
        inputs = self.source.inputs
        try:
            return infer(
                self.source, [(2 * x.shape[0], *x.shape[1:]) if 0 in x.free else x.shape for x in inputs]
            )
        except ValueError:  # the model takes no other
            return self.values

    def _is_residual(self, name: str, layer: Node) -> bool:
        if not super()._is_residual(name, layer):
            return False
        return self.at_another_batch[name].shape == self.at_another_batch[layer.name].shape

    def _join(self, first: Node, second: Node, side: int) -> Node | None:
        if first.options.get("activation") is None:
            return super()._join(first, second, side)
        if first.options.get("late_residual") or second.options.get("activation"):
            return None
        if (line := as_line(second, self.constants, self.values[first.name].dim())) is None:
            joined = self._with_residual(first, second, side)
            return joined and joined.with_options(late_residual=True)
        options = dict(first.options)
        gain, offset = options.pop("post_affine", (1.0, 0.0))
        gain, offset = gain * line.gain, offset * line.gain + line.offset
        if (np.float32(gain), offset) != (1, 0):
            options["post_affine"] = (gain, offset)
        return replace(first, options=options)
