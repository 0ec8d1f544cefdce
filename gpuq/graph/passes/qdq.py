"""Reads each group of dequantize, float op and quantize as its integer op.

Every quantize in the source remains one rounding, so a convolution followed by an add keeps both.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import gpuq
from gpuq.core.checks import BYTES
from gpuq.graph.ir import Graph, Node
from gpuq.graph.passes.constants import Constants, fold_quantized_constants, is_float_cast
from gpuq.graph.passes.fuse import fuse_between_quantizers
from gpuq.graph.passes.norms import as_layer_norm
from gpuq.graph.passes.rewrite import Replacement, Rewriter, rewrite
from gpuq.graph.passes.simplify import simplify
from gpuq.graph.passes.tables import as_lookup
from gpuq.graph.passes.terms import clip_bounds, is_activation
from gpuq.quant import RANGES, QParams, QTensor
from gpuq.ref.conv import FLOAT_BIAS
from gpuq.ref.epilogue import COARSE_IN_FLOAT

_EPILOGUE_OPTIONS = ("activation", "post_affine", "late_residual")


def fold_qdq(graph: Graph, float_biases: bool = False) -> Graph:
    """A float op that has no integer form, or lacks a quantized input, stays as it is.

    With `float_biases`, a bias that is not at its accumulator's scale is added in float, without rounding.
    """
    graph = fold_quantized_constants(graph)
    if any(node.op == "dequantize" for node in graph.nodes):
        graph = fuse_between_quantizers(rewrite(graph, lambda _, node: as_layer_norm(node)))
    folder = _Folder(graph, float_biases)
    result = folder.fold()
    if repeated := folder.computed_twice():
        result = _Folder(graph, float_biases, unrounded=repeated).fold()
    return result


class _Folder(Rewriter):
    """Adds an integer node, its twin, beside each float node that can have one. Unread nodes then drop out.

    The layers in `unrounded` give their accumulators, and whatever quantizes them does so from floats.
    """

    def __init__(self, graph: Graph, float_biases: bool, unrounded: Collection[str] = ()) -> None:
        super().__init__(graph)
        self.unrounded = unrounded
        self.constants, self.float_biases = Constants(graph), float_biases
        self.floats: dict[str, Node] = {}  # the float nodes, as the source has them
        # The float values that are exactly a dequantized value, and that value.
        self.integers: dict[str, str] = {}
        self.dtypes: dict[str, torch.dtype] = {}  # of those float values
        self.qparams = {name: x.qparams for name, x in graph.constants.items() if isinstance(x, QTensor)}
        self.qparams |= {value.name: value.qparams for value in graph.inputs if value.qparams}
        self.twins: dict[str, str] = {}  # each integer node, and the float node that it stands for
        self.accumulators: dict[str, str] = {}  # each layer with weights, and its twin that does not round
        self.live: set[str] = set()
        self.made: dict[tuple[str, QParams], str] = {}

    def fold(self) -> Graph:
        graph = self.run(self._visit)
        # A twin takes its layer's name, once the float node has gone.
        live = self.live = {node.name for node in graph.nodes}
        names = {name: twin for twin, name in self.twins.items() if twin in live and name not in live}
        renames = {twin: name for name, twin in names.items()}
        nodes = [replace(node, name=renames.get(node.name, node.name)) for node in graph.nodes]
        return simplify(graph.with_nodes(nodes, renames))

    def computed_twice(self) -> set[str]:
        """The layers that `fold` left both unrounded, for a float reader, and rounded, for another."""
        counts = Counter(name for twin, name in self.twins.items() if twin in self.live)
        return {name for name, twin in self.accumulators.items() if twin in self.live and counts[name] > 1}

    def _visit(self, node: Node) -> Replacement:
        if node.op == "quantize" and (twin := self._rounded(node.x, node.options["qparams"])):
            return twin
        if node.op == "dequantize":
            self.integers[node.name] = node.x
            self.dtypes[node.name] = node.options.get("dtype", torch.float32)
            return None
        if node.x in self.qparams or node.op in ("quantize", "wrap"):
            return self._emit_integer(node)
        self.floats[node.name] = node
        return self._without_rounding(node)

    def _emit_integer(self, node: Node) -> str:
        q = node.options.get("qparams") or self.qparams.get(node.table or node.x)
        gives_sums = node.traits.weighted and not node.options.get("qparams")
        if q and node.op != "unwrap" and not (node.traits.on_sizes or gives_sums):
            self.qparams[node.name] = q
        return self.emit(node)

    def _twin(self, node: Node, inputs: Any, **options: Any) -> str:
        name = self.graph.fresh(f"{node.name}.int")
        self.twins[name] = node.name
        return self._emit_integer(replace(node, name=name, inputs=tuple(inputs)).with_options(**options))

    def _bytes(self, name: str | None) -> str | None:
        """The 8-bit value behind a float one."""
        integer = self.integers.get(name or "")
        return integer if integer in self.qparams and self.qparams[integer].dtype in BYTES else None

    def _without_rounding(self, node: Node) -> Node | None:
        """The same floats, from an integer op that needs no parameters for its result."""
        first = node.x
        if node.traits.on_sizes and first in self.integers:
            return node.with_inputs(x=self.integers[first])
        if (x := self._bytes(first)) is None:
            return None
        if is_float_cast(node):
            self.integers[node.name], self.dtypes[node.name] = x, node.options["kwargs"]["dtype"]
            return None
        if node.traits.weighted:
            return self._from_accumulators(node)
        if node.traits.selects and self.qparams[x].channels == 1:
            twin = self._twin(node, (x, *node.inputs[1:]))
        elif node.traits.concatenates and (parts := self._alike(node.reads)):
            twin = self._twin(node, parts, qparams=self.qparams[x])
        else:
            return None
        self.integers[node.name], self.dtypes[node.name] = twin, self.dtypes[first]
        return self._dequantize(node.name, twin, self.dtypes[first])

    def _alike(self, names: list[str]) -> list[str] | None:
        """The 8-bit values behind these, if they all have one scale and one zero point."""
        parts = [part for name in names if (part := self._bytes(name))]
        found = {self.qparams[part] for part in parts}
        return parts if len(parts) == len(names) and len(found) == found.pop().channels == 1 else None

    def _dequantize(self, name: str, x: str, dtype: torch.dtype) -> Node:
        return Node("dequantize", name, (x,), {} if dtype == torch.float32 else {"dtype": dtype})

    def _from_accumulators(self, layer: Node) -> Node | None:
        """A layer whose result is not rounded: it writes floats, or else float ops follow its sums."""
        inputs = self._operands(layer.with_inputs(residual=None))
        if inputs is None:
            return None
        x, weight, bias = inputs[:3]
        dtype, options, terms = self.dtypes[layer.x], dict(layer.options), list[str]()
        # ONNX Runtime's MatMul sums exactly, and then adds a float bias in a rounding of its own.
        keeps_bias_apart = layer.op == "linear" and dtype == torch.float32 and self._is_float_bias(bias)
        if not (keeps_bias_apart or dtype == torch.float64 or options.get("activation") in COARSE_IN_FLOAT):
            return self._with_float_result(layer.with_inputs(x=x, weight=weight, bias=bias), dtype)
        epilogue = {key: options.pop(key) for key in _EPILOGUE_OPTIONS if options.get(key)}
        if self._is_float_bias(bias):
            real: Any = self.graph.constants[bias or ""]
            spatial = len(self.graph.constants[weight or ""].shape) - 2
            terms.append(self.graph.constant(real.to(dtype).view(-1, *[1] * spatial), f"{layer.name}.bias"))
            bias = None
        twin = self.accumulators[layer.name] = self._twin(replace(layer, options=options), (x, weight, bias))
        last = self._dequantize(self.graph.fresh(f"{layer.name}.dequantize"), twin, dtype)
        is_late = epilogue.pop("late_residual", False)
        for term in terms + ([layer.residual] if layer.residual and not is_late else []):
            last = Node("add", self.graph.fresh(f"{layer.name}.add"), (self.emit(last), term))
        if epilogue and (last.op != "add" or layer.slope):
            last = Node("affine", self.graph.fresh(f"{layer.name}.affine"), (self.emit(last),))
            last = last.with_inputs(slope=layer.slope)
        last = last.with_options(**epilogue)
        if layer.residual and is_late:
            last = Node("add", self.graph.fresh(f"{layer.name}.add"), (self.emit(last), layer.residual))
        return replace(last, name=layer.name)

    def _with_float_result(self, layer: Node, dtype: torch.dtype) -> Node:
        self.accumulators[layer.name] = self.twins[layer.name] = layer.name
        if (residual := self._bytes(layer.residual)) and self.qparams[residual].channels == 1:
            layer = layer.with_inputs(residual=residual)
        if self._is_float_bias(layer.bias):
            layer = layer.with_options(numerics=FLOAT_BIAS)
        return layer.with_options(dtype=dtype)

    def _quantized(self, name: str, q: QParams) -> str:
        return self._rounded(name, q) or self._converted("quantize", name, name, q)

    def _converted(self, op: str, name: str, x: str, q: QParams) -> str:
        return self._emit_integer(Node(op, self.graph.fresh(f"{name}.{op}"), (x,), {"qparams": q}))

    def _rounded(self, name: str, q: QParams) -> str | None:
        """The float value `name` under `q`, if integer ops can give it."""
        if (name, q) not in self.made and q.dtype in BYTES and (twin := self._round(name, q)):
            self.made[name, q] = twin
        return self.made.get((name, q))

    def _round(self, name: str, q: QParams) -> str | None:
        node, x = self.floats.get(name), self.integers.get(name)
        if x is not None and self.qparams.get(x) == q:
            return x
        if x is not None and not (node and node.traits.concatenates):  # that requantizes as it copies
            return self._converted("requantize", name, x, q)
        if node is None:
            return None
        if is_float_cast(node) and (twin := self._rounded(node.x, q)):
            return twin
        if node.traits.concatenates:
            parts = [
                self._bytes(part) or (q.channels == 1 and self._quantized(part, q)) for part in node.reads
            ]
            return self._twin(node, parts, qparams=q) if all(parts) else None
        if (node.traits.selects or node.traits.moves) and not node.traits.is_free and q.channels == 1:
            # Rounding commutes with these. Pooling never stays in float.
            x = self._rounded(node.x, q) if node.traits.is_view else self._quantized(node.x, q)
            return x and self._twin(node, (x, *node.inputs[1:]))
        layer, options = self._with_epilogue(node, q)
        traits = layer.traits
        per_channel = traits.per_channel_input and traits.per_channel_result and traits.channel_axis == 1
        if q.channels > 1 and not (q.axis == 1 and per_channel):
            return None  # the op may mix the values of that axis
        if traits.rounds and layer.name not in self.unrounded and (inputs := self._operands(layer)):
            if traits.weighted and self._is_float_bias(replace(layer, inputs=tuple(inputs)).bias):
                options["numerics"] = FLOAT_BIAS
            return self._twin(layer, inputs, qparams=q, **options)
        return self._table(node, q)

    def _with_epilogue(self, last: Node, q: QParams) -> tuple[Node, dict[str, Any]]:
        """The layer before `last`, if `last` can be its activation or clamp, and the options for that."""
        layer = self.floats.get(last.reads[0]) if last.reads else None
        if layer is None or not layer.traits.has_epilogue:
            return last, {}
        layer = replace(layer, fused=(*layer.fused, last.name))
        if is_activation(last) and not (last.slope or layer.options.get("activation")):
            return layer, {"activation": last.options["activation"]}
        if (bounds := clip_bounds(last)) is not None and q.channels == 1:
            with gpuq.use_reference():
                low, high = gpuq.quantize(torch.tensor(bounds), q).data.tolist()
            return layer, {} if (low, high) == RANGES[q.dtype] else {"clamp": (min(low, high), high)}
        return last, {}

    def _operands(self, node: Node) -> list[str | None] | None:
        """The inputs of the node's integer form."""
        x = self._bytes(node.x)
        if x is None:
            return None
        traits, q = node.traits, self.qparams[x]
        fits_axis = traits.pointwise or (q.axis == 1 and not traits.weighted)
        if q.channels > 1 and not (traits.per_channel_input and fits_axis):
            return None
        activations = {name: self._bytes(name) for name in node.activations}
        if not all(activations.values()):
            return None
        if not traits.weighted:
            return [activations.get(name or "", name) for name in node.inputs]
        weight: Any = self.graph.constants.get(self._bytes(node.weight) or "")
        if weight is None:
            return None
        output_axis = int(traits.transposed)
        if weight.qparams.channels > 1 and weight.qparams.axis % len(weight.shape) != output_axis:
            return None
        bias = self._bias(node.bias, q, weight.qparams) if node.bias else None
        if node.bias and not bias:
            return None
        return [x, self.integers[node.weight], bias, activations.get(node.residual), *node.inputs[4:]]

    def _bias(self, name: str, x: QParams, weight: QParams) -> str | None:
        """A constant: int32 if the bias is at the accumulator's scale, and otherwise float."""
        bias = self.constants.quantized(name)
        if bias is None:
            return name if name in self.graph.constants else None
        scales = (bias.qparams.scale, np.float32(x.scale) * np.float32(weight.scale))
        own, expected = (np.resize(scale, bias.data.numel()) for scale in scales)
        at_scale = np.isclose(own, expected, rtol=1e-4, atol=0) | (bias.data == 0).numpy()
        if bias.dtype == torch.int32 and at_scale.all() and not np.any(bias.qparams.zero_point):
            return self.graph.constant(bias.data, name)
        with gpuq.use_reference():
            return self.graph.constant(gpuq.dequantize(bias), name)

    def _is_float_bias(self, name: str | None) -> bool:
        return self.float_biases and bool(name) and self.graph.constants[name or ""].dtype.is_floating_point

    def _table(self, last: Node, q: QParams) -> str | None:
        """A lookup for a chain of pointwise ops on one quantized value."""
        if q.axis is not None:
            return None
        quantize = Node("quantize", "", (last.name,), {"qparams": q})
        if (lookup := as_lookup(self, quantize, self.qparams, f"{last.name}.table")) is None:
            return None
        self.qparams[lookup.table] = q
        fused = tuple(name for name in lookup.fused if name in self.floats and name != last.name)
        return self._twin(replace(lookup, name=last.name, fused=fused, notes=last.notes), lookup.inputs)
