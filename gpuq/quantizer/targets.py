"""What each runtime runs in int8. The quantizer asks a `Target`, and knows no runtime by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuq.core.torch_internals import pytree
from gpuq.graph.ir import Node

# `target_graphs` makes an add of hardsigmoid, and a depthwise convolution of a layer that only rescales.
_ONNXRUNTIME_ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "sigmoid", "hardsigmoid")


@dataclass(frozen=True)
class Target:
    """The defaults are what gpuq's own kernels can do."""

    name: str
    # Whether the runtime has an int8 kernel for a layer.
    has_kernel: Callable[[Node], bool] = lambda node: True
    # The activations that its kernels apply before they round, or None for all. The rest are layers apart.
    fused_activations: tuple[str, ...] | None = None
    fuses_residuals: bool = True
    # The ops with weights that can hand on their sums in float, or None for all.
    unrounded_ops: tuple[str, ...] | None = None
    # Whether those do so wherever no int8 layer reads their result.
    rounds_only_inputs: bool = False
    # Without this, channels have scales of their own only where weights can take them over.
    per_channel: bool = True
    symmetric: bool = False
    # Whether it stores activations as uint8, and so rounds its sums and products as that type.
    unsigned: bool = False

    def must_round(self, node: Node) -> bool:
        return node.traits.weighted and self.unrounded_ops is not None and node.op not in self.unrounded_ops


def _onnxruntime_has_kernel(node: Node) -> bool:
    """The groups that its QDQ transformer turns into QLinear ops, and the ops that only copy integers."""
    options = node.options
    if node.op == "affine":
        name = pytree.tree_leaves(options.get("activation"))[0]
        return not (node.weight or node.bias) and name in _ONNXRUNTIME_ACTIVATIONS
    if node.op == "avg_pool":  # with both, its integer pool counts the wrong pixels
        is_padded = any(pytree.tree_leaves(options.get("padding", 0)))
        return not (is_padded and options.get("ceil_mode") and options.get("count_include_pad", True))
    return node.op in ("conv", "linear", "add", "mul", "cat", "global_avg_pool") or node.traits.selects


def _tensorrt_has_kernel(node: Node) -> bool:
    """Layers with weights, the ops that commute with rounding, and the sums, gates and pools between them."""
    if node.traits.weighted:
        return not (node.traits.transposed and node.options.get("groups", 1) > 1)
    return node.op in ("add", "mul", "cat", "avg_pool", "global_avg_pool") or node.traits.selects


GPUQ = Target("gpuq")
_ONNXRUNTIME = Target(
    "onnxruntime",
    _onnxruntime_has_kernel,
    fused_activations=("relu", "relu6"),
    fuses_residuals=False,
    unrounded_ops=("linear",),
    per_channel=False,
    unsigned=True,
)
TARGETS = {
    target.name: target
    for target in (
        GPUQ,
        _ONNXRUNTIME,
        replace(_ONNXRUNTIME, name="onnxruntime:int8", unsigned=False),
        Target("tensorrt", _tensorrt_has_kernel, rounds_only_inputs=True, per_channel=False, symmetric=True),
    )
}
