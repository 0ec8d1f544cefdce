"""Rules for the norms."""

from typing import Any

import numpy as np
import torch

from gpuq.exporter.arithmetic import affine
from gpuq.exporter.writer import Writer, rule
from gpuq.graph.ir import Node


@rule("instance_norm")
def instance_norm(
    w: Writer, node: Node, x: str, weight: str | None = None, bias: str | None = None, *, eps: float = 1e-5
) -> str | None:
    if w.sizes.varies(node.x, 1):
        return None
    ones = w.like(node.x, [1] * w.values[node.x].shape[1])
    return w.add("InstanceNormalization", x, weight or ones, bias or 0 * ones, epsilon=float(eps))


@rule("group_norm")
def group_norm(
    w: Writer,
    node: Node,
    x: str,
    weight: str | None = None,
    bias: str | None = None,
    *,
    num_groups: int,
    eps: float = 1e-5,
) -> str | None:
    """GroupNormalization changed its meaning with opset 21. Runtimes know this spelling of it."""
    groups, ones = w.add("Reshape", x, w.vector([0, num_groups, -1])), w.like(node.x, [1] * num_groups)
    y = w.add("InstanceNormalization", groups, ones, 0 * ones, epsilon=float(eps))
    return affine(w, node, w.add("Reshape", y, w.add("Shape", x)), weight, bias)


@rule("layer_norm")
def layer_norm(
    w: Writer,
    node: Node,
    x: str,
    weight: str | None = None,
    bias: str | None = None,
    *,
    normalized_shape: Any,
    dim: int | None = None,
    eps: float = 1e-5,
) -> str | None:
    if node.refs:
        return None
    rank, count = w.rank(node.x), len(normalized_shape)
    first = rank - count if dim is None else dim % rank
    order = [*range(first), *range(first + count, rank), *range(first, first + count)]
    is_last, scale = first + count == rank, weight or torch.ones(normalized_shape, dtype=w.dtype(node.x))
    x = x if is_last else w.add("Transpose", x, perm=order)
    y = w.add("LayerNormalization", x, scale, bias, axis=-count, epsilon=float(eps))
    return y if is_last else w.add("Transpose", y, perm=np.argsort(order).tolist())
