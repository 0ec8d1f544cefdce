"""Rules for arithmetic and reductions."""

from typing import Any

from gpuq.exporter.epilogue import along_channels
from gpuq.exporter.runtime import averages_image
from gpuq.exporter.writer import Writer, rule
from gpuq.graph.ir import Node


@rule("affine")
def affine(w: Writer, node: Node, x: str, weight: str | None = None, bias: str | None = None) -> str:
    x = promoted(w, node, node.x, x)
    for op, name, term in (("Mul", node.weight, weight), ("Add", node.bias, bias)):
        if term:
            x = w.add(op, x, along_channels(w, node, promoted(w, node, name, term)))
    return x


@rule("add", "sub", "mul")
def binary(w: Writer, node: Node, a: str, b: str) -> str:
    return w.add(node.op.title(), *[promoted(w, node, name, x) for name, x in zip(node.reads, (a, b))])


def promoted(w: Writer, node: Node, name: str, x: str) -> str:
    """The input `x`, in the type of the node's result. ONNX has no promotion."""
    return x if w.dtype(name) == w.dtype(node.name) else w.cast(x, w.dtype(node.name))


@rule("softmax")
def softmax(w: Writer, node: Node, x: str, *, dim: int = -1, beta: float = 1.0) -> str:
    return w.add("Softmax", x if beta == 1 else w.add("Mul", x, w.like(node.x, beta)), axis=dim)


@rule("mean")
def mean(w: Writer, node: Node, x: str, *, dims: Any, keepdim: bool = False) -> str:
    if not averages_image(node, w.values):
        return w.add("ReduceMean", x, w.vector(dims), keepdims=int(keepdim))
    y = w.add("GlobalAveragePool", x)
    return y if keepdim else w.add("Flatten", w.rounded_as(y, node.name))


@rule("amax", "amin")
def extreme(w: Writer, node: Node, x: str, *, dims: Any, keepdim: bool) -> str:
    return w.add("ReduceMax" if node.op == "amax" else "ReduceMin", x, w.vector(dims), keepdims=int(keepdim))
