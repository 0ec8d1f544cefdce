"""Proves that a sample's results have the same bits in any batch, so that a batch may be padded.

Every value must either have the batch as axis 0 and come from an op that is known to compute each sample
alone, or not depend on the batch at all. Shapes at two batch sizes show where the batch is.
"""

from collections.abc import Mapping
from typing import Any

from gpuq.graph.guards import Shapes
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Node
from gpuq.graph.operators import is_integer

_BATCHES = (3, 5)
_DEFAULT_DIMS = {"softmax": -1, "cat": 0}
# These do not round, or else, as softmax on CUDA, they sum in an order that the batch size has no part in.
_EXACT_OPS = ("amax", "amin", "softmax")
_EXACT_ATEN_FUNCTIONS = ("argmax", "argmin", "_to_copy", "to")
# As with weights, their float forms may sum in another order at another batch size.
_EXACT_ON_INTEGERS = ("mean",)


def treats_samples_apart(graph: Graph, shapes: Shapes) -> bool:
    """For inputs of these shapes, whatever their batch size. False if it cannot be shown."""
    if not all(0 in declared.free for declared in graph.inputs):
        return False
    try:
        small, large = (infer(graph, [(n, *shape[1:]) for shape in shapes]) for n in _BATCHES)
    except ValueError:
        return False
    batched, batch_sizes = {declared.name for declared in graph.inputs}, set[str]()
    for node in graph.nodes:
        if node.op == "size":
            if node.x in batched and _names_axis_0(node, small):
                batch_sizes.add(node.name)
        elif batch_sizes.intersection(node.reads) and node.op not in ("reshape", "expand"):
            return False
        elif batched.intersection(node.reads) or batch_sizes.intersection(node.reads):
            first, second = (tuple(getattr(values[node.name], "shape", ())) for values in (small, large))
            has_batch = (*first[:1], *second[:1]) == _BATCHES and first[1:] == second[1:]
            if not (has_batch and _is_per_sample(node, small, batched)):
                return False
            batched.add(node.name)
    return batched.issuperset(graph.output_names)


def _is_per_sample(node: Node, values: Mapping[str, Any], batched: set[str]) -> bool:
    """Given that its result has the batch as axis 0."""
    if batched.intersection((node.weight, node.bias, node.table, node.index)):
        return False
    if node.op != "permute" and _names_axis_0(node, values):
        return False
    traits = node.traits
    if traits.pointwise or traits.moves or traits.selects or traits.concatenates:
        return True
    if node.op in _EXACT_OPS or node.function in _EXACT_ATEN_FUNCTIONS:
        return True
    has_kernel = traits.weighted or traits.resamples or node.op in _EXACT_ON_INTEGERS
    return has_kernel and is_integer([values.get(node.x)], node.options)


def _names_axis_0(node: Node, values: Mapping[str, Any]) -> bool:
    """A flip, a shift or a softmax along the batch keeps the shape."""
    options = node.options
    if not (rank := len(getattr(values.get(node.x), "shape", ()))):
        return False
    if node.op == "pad":
        return any(options["pad"][2 * (rank - 1) :])
    if node.op == "unsqueeze":
        rank += 1
    dims = options.get("dims") or [options.get("dim", _DEFAULT_DIMS.get(node.op))]
    return any(dim is not None and (not isinstance(dim, int) or dim % rank == 0) for dim in dims)
