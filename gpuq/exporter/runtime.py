"""How ONNX Runtime treats each layer of an exported file: what it must be kept from, and what it rounds."""

from collections.abc import Mapping
from math import log2
from typing import Any

import torch

from gpuq.core.checks import BYTES
from gpuq.core.torch_internals import pytree
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.layers import list_layers
from gpuq.graph.passes.terms import CLIP_BOUNDS
from gpuq.importers.onnx.runtime import activation_is_redundant
from gpuq.ref.conv import FLOAT_BIAS

Values = Mapping[str, Any]

FLOAT_ROUNDING = "it computes in float, and the last bits of that differ between runtimes"
_PER_CHANNEL = 'the runtime computes scales per channel in float. target="onnxruntime" has none'
_EPILOGUE = 'the runtime computes what is fused here in float. target="onnxruntime" fuses only what it can'
_NO_KERNEL = "the runtime has no integer kernel for it, and computes it in float"
_SUMS = "the runtime computes sums that are not rounded to 8 bits in float"
_FLOAT_BIAS = "its bias is in float, and the runtime rounds that to int32 or computes the layer in float"
_ROUNDING = "it rounds as TFLite does, and the file rounds as ONNX does"
_UNSIGNED = (
    'the file has uint8 for int8, which may round otherwise. target="onnxruntime" rounds as the file does'
)
_SAMPLING = "where a sample lies on the edge between two pixels, the runtime may pick the other one"

# Between quantizers, these ops give gpuq's bits. So do those that only select values.
_EXACT = (
    *("conv", "linear", "add", "mul", "cat", "avg_pool", "global_avg_pool", "softmax", "pad", "resize"),
    *("affine", "lookup", "quantize", "dequantize", "requantize"),
)
# The runtime's float forms of these round as gpuq's lone activation does.
_EXACT_ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "sigmoid", "hardsigmoid", "hardswish", "silu")


def differences(graph: Graph, values: dict[str, Any], for_tensorrt: bool) -> dict[str, str]:
    """The layers whose result in the runtime may not be gpuq's, each with the reason."""
    found = {}
    for node, layer in zip(graph.nodes, list_layers(graph, values)):
        only_copies = node.traits.moves or node.traits.concatenates or node.traits.selects
        if layer.kind == "int8":
            reason = _integer_difference(node, values)
            if for_tensorrt and node.traits.weighted:
                reason = _FLOAT_BIAS
        else:
            reason = FLOAT_ROUNDING if layer.kind == "float" and not only_copies else None
        if node.op == "resize" and not _samples_alike(node.options):
            reason = _SAMPLING
        if reason:
            found[node.name] = reason
    return found


def changed_by_uint8(graph: Graph) -> dict[str, str]:
    """The int8 layers whose formulas hold the stored integers."""
    values = infer(graph)
    return {
        node.name: _UNSIGNED
        for node in graph.nodes
        if node.traits.rounds_as_uint8
        and any((q := _qparams(values, name)) and q.dtype == torch.int8 for name in (node.name, *node.reads))
    }


def needs_fence(node: Node, producers: Mapping[str, Node], values: Values, for_tensorrt: bool) -> bool:
    """Whether the runtime must not join this op with the DequantizeLinear before it.

    It would quantize a float layer's weights, round a softmax's terms, or miscount a pool's window. Given
    scales per channel, it would build a kernel that then refuses them. A file for TensorRT has none.
    """
    if not node.x or node.traits.is_view:
        return False
    if _qparams(values, node.x):
        return (_is_per_channel(node, values) and not for_tensorrt) or counts_overhang(node)
    is_altered = node.traits.weighted or node.traits.gives_distribution or counts_overhang(node)
    return is_altered and follows_dequantize(node.x, producers) is not None


def follows_dequantize(name: str, producers: Mapping[str, Node]) -> Node | None:
    """The dequantize whose values these are. The runtime moves it past ops that only select values."""
    node = producers.get(name)
    while node is not None and node.traits.selects:
        node = producers.get(node.x)
    return node if node is not None and node.op == "dequantize" else None


def counts_overhang(node: Node) -> bool:
    """The runtime's integer pool counts what `ceil_mode` adds as padding. Its float pool does not."""
    options = node.options
    is_padded = any(n not in (0, "valid") for n in pytree.tree_leaves(options.get("padding", 0)))
    counts = node.op == "avg_pool" and options.get("count_include_pad", True)
    return bool(counts and options.get("ceil_mode") and is_padded)


def adds_float_bias(node: Node, values: Values) -> bool:
    return node.options.get("numerics") == FLOAT_BIAS and values[node.bias].dtype.is_floating_point


def averages_image(node: Node, values: Values) -> bool:
    """Whether this is a mean over all spatial axes, which is a global pool."""
    rank = len(values[node.x].shape)
    dims = sorted(dim % rank for dim in node.options["dims"]) if node.op == "mean" else None
    return 3 <= rank <= 5 and dims == list(range(2, rank))


def _integer_difference(node: Node, values: Values) -> str | None:
    options, y = node.options, _qparams(values, node.name)
    if (node.traits.selects and y == _qparams(values, node.x)) or node.op == "dequantize":
        return None
    if options.get("numerics", "onnx") not in ("onnx", FLOAT_BIAS) or options.get("rounding"):
        is_copy = node.traits.concatenates and all(_qparams(values, name) == y for name in node.reads)
        return None if is_copy else _ROUNDING
    if node.op == "affine":
        is_exact = pytree.tree_leaves(options.get("activation"))[0] in _EXACT_ACTIVATIONS
        return None if is_exact and not (node.weight or node.bias) else _NO_KERNEL
    if node.op in ("quantize", "requantize", "cat"):
        return None
    if _is_per_channel(node, values):
        return _PER_CHANNEL
    if node.traits.weighted and node.bias and adds_float_bias(node, values):
        return _FLOAT_BIAS
    if node.traits.weighted and not options.get("qparams"):
        is_bare = not (node.residual or options.get("post_affine") or options.get("activation"))
        if node.op != "linear" or not _has_kernel(node, values):
            return _SUMS
        return None if is_bare else FLOAT_ROUNDING
    if node.traits.has_epilogue and _is_fused(node):
        return _EPILOGUE
    return None if _has_kernel(node, values) else _NO_KERNEL


def _is_fused(node: Node) -> bool:
    activation = node.options.get("activation")
    has_terms = any(node.inputs[3:]) or node.options.get("post_affine")
    return has_terms or not (activation in (None, *CLIP_BOUNDS) and activation_is_redundant(node))


def _has_kernel(node: Node, values: Values) -> bool:
    dtypes = {values[name].dtype for name in (node.name, *node.activations)} & set(BYTES)
    if len(dtypes) > 1 and node.op != "lookup":
        return False
    if node.traits.weighted and values[node.x].dtype == torch.int8 != values[node.weight].dtype:
        return False
    is_known = node.op in _EXACT or averages_image(node, values)
    return is_known and not counts_overhang(node) and not node.options.get("stored")


def _samples_alike(options: Mapping[str, Any]) -> bool:
    """PyTorch and TFLite multiply by old / new, and ONNX divides by new / old. At small factors, alike."""
    if options.get("mode", "nearest") == "bilinear":
        return True
    if options.get("coordinates") and options.get("numerics", "onnx") == "onnx":
        return True
    factors = pytree.tree_leaves(options.get("scale_factor"))
    return all(isinstance(f, (int, float)) and (f in range(1, 9) or log2(f).is_integer()) for f in factors)


def _is_per_channel(node: Node, values: Values) -> bool:
    found = (_qparams(values, name) for name in (node.name, *node.activations))
    return any(q is not None and q.channels > 1 and q.dtype != torch.int32 for q in found)


def _qparams(values: Values, name: str) -> Any:
    return getattr(values[name], "qparams", None)
