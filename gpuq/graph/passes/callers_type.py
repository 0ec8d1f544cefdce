"""Makes the nodes that are marked `in_callers_type` compute in the float type of the model's inputs.

One graph serves every type: a node finds it at run time, and each cast does nothing in float32.
"""

from typing import Any

import torch

from gpuq.graph.ir import Graph, Node, Ref
from gpuq.graph.operators import NARROW_TYPES, is_integer
from gpuq.graph.passes.ends import float_reads
from gpuq.graph.passes.rewrite import Rewriter

# The nodes that this pass adds are no layers of the model.
TYPING_OPS = ("callers_type", "of_type", "cast")


def follow_callers_type(graph: Graph, values: dict[str, Any]) -> Graph:
    if not any(node.in_callers_type for node in graph.nodes):
        return graph
    if not any(x.dtype == torch.float32 for x in graph.inputs):
        return graph
    caster = _Caster(graph, values)
    return caster.run(caster.visit)


class _Caster(Rewriter):
    def __init__(self, graph: Graph, values: dict[str, Any]) -> None:
        super().__init__(graph)
        self.values, self.needs_own_type = values, float_reads(graph)
        self.inputs = [x.name for x in graph.inputs if x.dtype == torch.float32]
        self.dtype = Ref(self.add("callers_type", *self.inputs))
        self.narrow: set[str] = set()
        self.casts: dict[tuple[str, bool], str] = {}

    def visit(self, node: Node) -> Node:
        if node.x in self.narrow if node.op == "item" else node.in_callers_type:
            self.narrow.add(node.name)
        if node.op == "dequantize" or is_integer([self.values.get(node.x)], node.options):
            # The kernels read any float type but float64, which only an input can have.
            node = node.reading(
                {name: self._cast(name, True) for name in self.inputs if name == node.residual}
            )
            return node.with_options(dtype=self.dtype) if node.in_callers_type else node
        if node.op == "quantize" or node.traits.on_sizes:
            return node
        floats = [name for name in node.reads if _is_float32(self.values[name])]
        if node.in_callers_type:
            others = [name for name in floats if name not in self.narrow and not self._is_number(name, node)]
        else:
            inputs = [name for name in floats if name in self.inputs and self.needs_own_type(node, name)]
            others = [name for name in floats if name in self.narrow] + inputs
        return node.reading({name: self._cast(name, node.in_callers_type) for name in others})

    def _is_number(self, name: str, node: Node) -> bool:
        """PyTorch's arithmetic keeps a tensor's type when the other operand has no dimensions."""
        is_arithmetic = node.op in ("add", "sub", "mul") and self.values[node.name].dim() > 0
        return is_arithmetic and self.values[name].dim() == 0

    def _cast(self, name: str, narrow: bool) -> str:
        if (name, narrow) not in self.casts:
            constant: Any = self.graph.constants.get(name)
            if constant is None:
                cast = self.add(
                    "cast", name, name=f"{name}.cast", dtype=self.dtype if narrow else torch.float32
                )
            else:
                copies = [self.graph.constant(constant.to(dtype), name) for dtype in NARROW_TYPES]
                cast = self.add("of_type", name, *copies, name=f"{name}.cast", dtype=self.dtype)
            self.casts[name, narrow] = cast
        return self.casts[name, narrow]


def _is_float32(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype == torch.float32
