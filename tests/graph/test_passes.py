"""The passes that importers share keep a graph's results, and leave the nodes that they promise."""

import pytest
import torch

import gpuq
from gpuq.graph.evaluate import evaluate
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Ref
from gpuq.graph.model import Model
from gpuq.graph.passes.fuse import fuse_float
from gpuq.graph.passes.qdq import fold_qdq
from gpuq.graph.passes.simplify import simplify
from gpuq.graph.passes.tables import fuse_tables
from tests.support import assert_same, random_q

pytestmark = pytest.mark.usefixtures("reference")

# With powers of two, float arithmetic on small sums is exact, and so equals the integer ops.
A, B, W = gpuq.QParams(2**-4, 3), gpuq.QParams(2**-3, -9), gpuq.QParams(2**-8)


class Builder:
    def __init__(self):
        self.graph, self.generator = Graph(), torch.Generator().manual_seed(0)
        self.add, self.x = self.graph.add, self.graph.input("x", (2, 4, 5, 5))

    def floats(self, *shape):
        return self.graph.constant(torch.randn(shape, generator=self.generator))

    def qdq(self, x, q=A):
        return self.add("dequantize", self.add("quantize", x, qparams=q))

    def quantized(self, shape, q=W):
        return self.add("dequantize", self.graph.constant(random_q(shape, q, device="cpu")))

    def after(self, rewrite, output, exact=True):
        """The nodes that `rewrite` leaves, after checking its results."""
        self.graph.outputs = output
        result, x = rewrite(self.graph), 2 * torch.randn(2, 4, 5, 5, generator=self.generator)
        (assert_same if exact else close)(evaluate(result, x), evaluate(self.graph, x))
        return result.nodes


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def ops(nodes):
    return " ".join(node.op for node in nodes)


@pytest.fixture
def b():
    return Builder()


def test_simplify_folds_constants_permutes_and_padding(b):
    weight = b.add("mul", b.quantized((3, 4, 3, 3)), b.graph.constant(torch.tensor(2.0)))
    b.add("softmax", b.x)
    there = b.add("permute", b.add("identity", b.qdq(b.x)), dims=(0, 2, 3, 1))
    padded = b.add("pad", b.add("permute", there, dims=(0, 3, 1, 2)), pad=(0, 1, 2, 0))
    stride = Ref(b.add("size", weight, dim=0))
    nodes = b.after(simplify, b.add("conv", padded, weight, padding=(0, 1), stride=stride))
    assert ops(nodes) == "quantize dequantize conv"
    assert nodes[-1].options == {"padding": ((2, 0), (1, 2)), "stride": 3}


@pytest.mark.parametrize("options", [{"value": 1.0}, {"mode": "reflect"}, {"pad": (-1, 1)}])
def test_other_padding_stays(b, options):
    padded = b.add("pad", b.x, **{"pad": (1, 1), **options})
    assert ops(b.after(simplify, b.add("conv", padded, b.floats(3, 4, 3, 3)))) == "pad conv"


def test_a_huge_constant_is_refused_before_it_is_made(b):
    b.graph.outputs = b.add("expand", b.floats(1), shape=(2**20, 2**20))
    with pytest.raises(ValueError, match="past the limit"):
        simplify(b.graph)


@pytest.mark.parametrize(("op", "shape"), [("conv", (4, 2, 3, 3)), ("conv_transpose", (4, 2, 3, 3))])
def test_a_residual_block_becomes_one_node(b, op, shape):
    y = b.add(op, b.x, b.floats(*shape), padding=1, groups=2, name="layer")
    y = b.add("affine", y, b.floats(4), b.floats(4), name="norm")
    late = b.add("max_pool", b.x, kernel_size=1)
    y = b.add("add", late, b.add("mul", b.floats(4, 1, 1), y, name="gain"), name="sum")
    gate = b.add("affine", y, activation="sigmoid")
    nodes = b.after(fuse_float, b.add("mul", gate, y, name="swish"), exact=False)
    assert ops(nodes) == f"max_pool {op}"
    assert (nodes[1].name, nodes[1].fused) == ("layer", ("norm", "gain", "sum", "swish"))


def shuffled(graph, x, split, merged):
    swapped = graph.add("permute", graph.add("reshape", x, shape=split), dims=(0, 2, 1, 3))
    return graph.add("reshape", swapped, shape=merged)


@pytest.mark.parametrize("length", [4, 6, 10])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_shuffle_of_a_free_axis_takes_every_length(length, quantized):
    graph = Graph()
    x = graph.input("x", (1, 6, 3), free=(0, 1))
    x = graph.add("quantize", x, qparams=A) if quantized else x
    graph.outputs = shuffled(graph, x, (None, 2, -1, 3), (None, -1, 3))
    x = torch.arange(3.0 * length).view(1, length, 3) / 16
    actual, expected = Model(graph if quantized else fuse_float(graph))(x), evaluate(graph, x)
    assert_same(actual, expected.data)


def test_shuffles_of_fixed_channels_become_gathers():
    graph = Graph()
    x = graph.input("x", (1, 6, 3))
    for _ in range(2):
        graph.outputs = x = shuffled(graph, x, (None, 2, -1, 3), (None, -1, 3))
    fused, x = fuse_float(graph), torch.arange(36.0).view(2, 6, 3)
    assert ops(fused.nodes) == "gather gather"
    assert_same(evaluate(fused, x), evaluate(graph, x))


def test_a_table_spans_integer_ops_but_none_with_channels(b):
    x = b.add("quantize", b.x, qparams=A)
    gate = b.add("affine", b.add("requantize", x, qparams=B), activation="sigmoid", qparams=W)
    y = b.add("mul", x, gate, qparams=B)
    y = b.add("requantize", y, qparams=gpuq.QParams([1, 2, 4, 8], axis=1))
    nodes = b.after(lambda graph: fuse_tables(graph, infer(graph)), b.add("requantize", y, qparams=A))
    assert ops(nodes) == "quantize lookup requantize requantize"
    assert nodes[1].fused == ("requantize", "affine")


def test_fusion_stops_at_shared_broadcast_and_activated_values(b):
    shared = b.add("conv", b.x, b.floats(4, 4, 1, 1))
    y = b.add("conv", b.add("affine", shared, activation="relu"), b.floats(4, 4, 1, 1), activation="relu")
    y = b.add("conv", b.add("affine", y, b.floats(4)), b.floats(4, 4, 1, 1))
    nodes = b.after(fuse_float, b.add("add", y, b.add("global_avg_pool", shared)), exact=False)
    assert ops(nodes) == "conv affine conv affine conv global_avg_pool add"


def test_a_constant_after_a_linear_layer_is_its_bias(b):
    y = b.add("add", b.add("linear", b.x, b.floats(3, 5)), b.floats(3))
    assert ops(b.after(fuse_float, y, exact=False)) == "linear"


def test_qdq_keeps_both_roundings_of_conv_then_add(b):
    x = b.qdq(b.x)
    bias = b.graph.constant(gpuq.QTensor(torch.arange(4).int() * 99, gpuq.QParams(2**-12, 0, torch.int32)))
    y = b.add("conv", x, b.quantized((4, 4, 3, 3)), b.add("dequantize", bias), padding=1, name="layer")
    y = b.add("aten", b.add("add", b.qdq(y, B), x), target="clamp.default", args=(-1.0, 2.5))
    nodes = b.after(fold_qdq, b.qdq(y, gpuq.QParams(2**-4)))
    assert ops(nodes) == "quantize conv add dequantize"
    assert nodes[1].name == "layer" and nodes[2].options["clamp"] == (-16, 40)


def test_qdq_passes_through_views_pools_and_concatenation(b):
    x = b.qdq(b.x)
    joined = b.qdq(b.add("cat", x, b.add("softmax", b.add("softmax", b.x)), dim=1), B)
    flat = b.qdq(b.add("flatten", b.add("max_pool", joined, kernel_size=2)), A)
    weight = b.add("permute", b.quantized((32, 3), gpuq.QParams([1, 2, 4], axis=1)), dims=(1, 0))
    nodes = b.after(fold_qdq, b.add("linear", flat, weight, activation="relu"))
    assert ops(nodes).endswith("quantize cat max_pool flatten requantize linear")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_qdq_gives_a_layer_its_float_residual_and_result(b, dtype):
    def real(integers):
        return b.add("dequantize", integers, dtype=dtype)

    x = real(b.add("quantize", b.x, qparams=A))
    weight = real(b.graph.constant(random_q((4, 4, 1, 1), W, device="cpu")))
    b.graph.outputs = b.add("add", b.add("conv", x, weight), b.add("softmax", x), activation="relu")
    folded, data = fold_qdq(b.graph), 2 * torch.randn(2, 4, 5, 5, generator=b.generator)
    assert ops(folded.nodes) == "quantize dequantize softmax conv"
    torch.testing.assert_close(Model(folded)(data), evaluate(b.graph, data), rtol=2e-3, atol=2e-3)


def test_qdq_makes_a_table_of_a_pointwise_chain(b):
    x = b.qdq(b.x)
    y = b.add("mul", x, b.add("aten", b.add("aten", x, target="softplus.default"), target="tanh.default"))
    assert ops(b.after(fold_qdq, b.qdq(y, B))) == "quantize lookup dequantize"


def test_a_table_takes_in_a_constant_that_is_dequantized_long_before(b):
    limit = b.quantized((1,), A)
    y = b.add("aten", b.qdq(b.x), limit, target="maximum.default")
    assert ops(b.after(fold_qdq, b.qdq(y, B))) == "quantize lookup dequantize"


@pytest.mark.parametrize(
    "make",
    [lambda b: b.floats(3, 4, 1, 1), lambda b: b.quantized((3, 4, 1, 1), gpuq.QParams([1, 2, 4, 8], axis=1))],
)
def test_qdq_leaves_in_float_what_has_no_integer_form(b, make):
    nodes = b.after(fold_qdq, b.qdq(b.add("conv", b.qdq(b.x), make(b)), B))
    assert ops(nodes) == "quantize dequantize conv quantize dequantize"
