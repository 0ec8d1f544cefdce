"""Each operator, loaded from a file made for one sample and run on three, against LiteRT."""

import pytest
import torch

from gpuq import QParams, QTensor
from gpuq.quant import RANGES
from tests.importers.tflite.cases import Draw, conv, every_value, window_options
from tests.oracles import litert

pytestmark = pytest.mark.usefixtures("reference")

SHAPE = (1, 6, 8, 4)
FORMS = [(torch.int8, False), (torch.int8, True), (torch.uint8, True), (torch.float32, True)]
SIDES = [[0, 0], [1, 2], [3, 0], [0, 0]]
POOL = {"filterHeight": 3, "filterWidth": 2}
SLICE = "StridedSlice"
# Name, constant inputs, options table and options, of operators whose result has the input's parameters.
KEEPING = [
    ("RESHAPE", [[1, 48, 4]], None, {}),
    ("RESHAPE", [[1, -1]], None, {}),
    ("RESHAPE", [[12, 16]], None, {}),
    ("RESHAPE", [], "Reshape", {"newShape": [1, 8, 24]}),
    ("EXPAND_DIMS", [-2], None, {}),
    ("EXPAND_DIMS", [0], None, {}),
    ("SQUEEZE", [], "Squeeze", {}),
    ("TRANSPOSE", [[0, 3, 1, 2]], None, {}),
    ("TRANSPOSE", [[0, 2, 1, 3]], None, {}),
    ("SLICE", [[0, 1, 2, 1], [1, 3, -1, 2]], None, {}),
    ("STRIDED_SLICE", [[0, 1, -1, 0], [1, -1, 0, 4], [1, 2, -3, 1]], SLICE, {}),
    ("STRIDED_SLICE", [[0, 0, 2], [0, 0, 0], [1, -1, 1]], SLICE, {"beginMask": 3, "endMask": 7}),
    ("STRIDED_SLICE", [[0, -1], [0, 0], [1, 1]], SLICE, {"ellipsisMask": 1, "shrinkAxisMask": 2}),
    ("STRIDED_SLICE", [[0, 0, 1], [1, 0, 4], [1, 1, 1]], SLICE, {"newAxisMask": 2}),
    ("STRIDED_SLICE", [[0, 1, 2, 0], [1, 2, 3, 4], [1, 1, 1, 1]], SLICE, {"offset": True}),
    ("REVERSE_V2", [[-1]], None, {}),
    ("GATHER", [[2, 0, 3]], "Gather", {"axis": -1}),
    ("GATHER", [2], "Gather", {"axis": 1}),
    ("TILE", [[1, 2, 1, 3]], None, {}),
    ("PAD", [SIDES], None, {}),
    ("PAD", [[[0, 0], [0, 0], [0, 0], [2, 1]]], None, {}),
    ("MIRROR_PAD", [SIDES], "MirrorPad", {"mode": 0}),
    ("MIRROR_PAD", [SIDES], "MirrorPad", {"mode": 1}),
    ("DEPTH_TO_SPACE", [], "DepthToSpace", {"blockSize": 2}),
    ("SPACE_TO_DEPTH", [], "SpaceToDepth", {"blockSize": 2}),
    ("SPACE_TO_BATCH_ND", [[2, 3], [[1, 1], [0, 1]]], None, {}),
    ("REDUCE_MAX", [[1, 2]], "Reducer", {}),
    ("REDUCE_MIN", [[-1]], "Reducer", {"keepDims": True}),
    ("MAX_POOL_2D", [], "Pool2D", POOL | window_options(2, "same", None)),
    ("MAX_POOL_2D", [], "Pool2D", POOL | window_options(1, "valid", "relu_n1_to_1")),
    ("AVERAGE_POOL_2D", [], "Pool2D", POOL | window_options(1, "same", "relu6")),
    *[
        (name, [[11, 5]], table, options)
        for name, table in [
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        ]
        for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ],
]
RESCALING = [
    ("MEAN", [[1, 2]], "Reducer", {}),
    ("MEAN", [[2, 1]], "Reducer", {"keepDims": True}),
    ("MEAN", [[-1]], "Reducer", {"keepDims": True}),
    ("MEAN", [1], "Reducer", {}),
    ("SUM", [[1]], "Reducer", {}),
]
# Name, options table, options, and the result's usual scale.
ACTIVATIONS = [
    *[(name, None, {}, 0.04) for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH")],
    ("LEAKY_RELU", "LeakyRelu", {"alpha": 0.1}, 0.04),
    ("LEAKY_RELU", "LeakyRelu", {"alpha": -1.5}, 0.04),
    ("LOGISTIC", None, {}, None),
    ("TANH", None, {}, 0.008),
    ("GELU", "Gelu", {}, 0.04),
    ("GELU", "Gelu", {"approximate": True}, 0.04),
    ("ELU", None, {}, 0.04),
    ("EXP", None, {}, 0.1),
    ("ABS", None, {}, 0.04),
]


@pytest.fixture(params=[torch.int8, torch.uint8, torch.float32], ids=["int8", "uint8", "float32"])
def dtype(request):
    return request.param


class Case:
    """A file with one input. With `after_pool`, the importer holds `x` as it holds a convolution's result."""

    def __init__(self, dtype, shape=SHAPE, after_pool=False, seed=1):
        self.file, self.dtype = litert.File(), dtype
        self.draw = Draw(seed, torch.int8 if dtype.is_floating_point else dtype)
        self.kind, self.data = self.new_kind(), []
        self.x = self.input(shape, self.kind)
        if after_pool:
            window = dict.fromkeys(("filterHeight", "filterWidth", "strideH", "strideW"), 1)
            self.x = self.file.op("MAX_POOL_2D", [self.x], self.kind, "Pool2D", **window)

    def new_kind(self, scale=0.05):
        return self.dtype if self.dtype.is_floating_point else self.draw.qparams(scale)

    def values(self, shape, kind):
        return (
            self.draw.tensor(shape, kind) if isinstance(kind, QParams) else self.draw.tensor(shape).data / 50
        )

    def input(self, shape, kind):
        values = self.values((3 * shape[0], *shape[1:]), kind)
        self.data.append(values.data)
        return self.file.input(shape, kind)

    def check(self, compare, *outputs, steps=0):
        tolerance = 1e-4 if self.dtype.is_floating_point else steps
        return compare(self.file.finish(*outputs), *self.data, tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "after_pool"), FORMS)
@pytest.mark.parametrize(("name", "constants", "table", "options"), KEEPING + RESCALING)
def test_one_input(compare, dtype, after_pool, name, constants, table, options):
    case = Case(dtype, after_pool=after_pool)
    kind = case.new_kind() if name in ("MEAN", "SUM") else case.kind
    case.check(compare, case.file.op(name, [case.x, *constants], kind, table, **options))


@pytest.mark.parametrize(("name", "table", "options", "scale"), ACTIVATIONS)
def test_activation(compare, dtype, name, table, options, scale):
    if dtype == torch.uint8 and name in ("ELU", "EXP", "ABS"):
        pytest.skip("LiteRT has no uint8 kernel")
    if dtype.is_floating_point:
        case = Case(dtype)
        case.check(compare, case.file.op(name, [case.x], dtype, table, **options))
        return
    file, inputs, outputs = litert.File(), [], []
    for seed in range(24):
        draw = Draw(seed, dtype)
        x = every_value(draw.qparams(draw.choice([0.005, 0.05, 0.3])))
        y = draw.qparams(scale) if scale else QParams(1 / 256, RANGES[dtype][0], dtype)
        inputs.append(x.data[None])
        outputs.append(file.op(name, [file.input((1, 256), x.qparams)], y, table, **options))
    compare(file.finish(*outputs), *inputs)


@pytest.mark.parametrize("scales", [(0.021, 0.08), (0.035, 0.004), (0.006, 0.008), (0.04, 0.08), (0.11, 0.1)])
def test_scales_whose_ratio_is_nearly_a_tie(compare, scales):
    """These tell a float64 ratio from a float32 one, and a product with the inverse from a division."""
    file, x, y = litert.File(), every_value(QParams(scales[0])), QParams(scales[1])
    given = file.input((1, 256), x.qparams)
    outputs = [file.op(name, [given], y) for name in ("RELU", "ABS", "ELU", "QUANTIZE")]
    outputs += [
        file.op("GELU", [given], y, "Gelu"),
        file.op("LEAKY_RELU", [given], y, "LeakyRelu", alpha=1.5),
    ]
    compare(file.finish(*outputs), x.data[None])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_chain_of_pointwise_operators_is_one_lookup(compare, dtype):
    case = Case(dtype)
    op, probability = case.file.op, QParams(1 / 256, RANGES[dtype][0], dtype)
    swish = op("MUL", [case.x, op("LOGISTIC", [case.x], probability)], case.new_kind())
    shifted = op("SUB", [case.values((), case.new_kind(0.005)), swish], case.new_kind())
    real = op("ELU", [op("DEQUANTIZE", [shifted], torch.float32)], torch.float32)
    model = case.check(compare, op("QUANTIZE", [real], case.new_kind()))
    assert [layer.op for layer in model.layers()] == ["lookup"]


@pytest.mark.parametrize("name", ["NEG", "SQUARE"])
def test_functions_that_the_converter_leaves_in_float(compare, name):
    case = Case(torch.float32)
    case.check(compare, case.file.op(name, [case.x], torch.float32))


@pytest.mark.parametrize("name", ["LOG", "SQRT", "RSQRT"])
def test_function_of_positive_values(compare, name):
    file, inputs, outputs = litert.File(), [], []
    for seed in range(24):
        draw = Draw(seed, torch.int8)
        x = every_value(QParams(draw.scale(0.03), -128))
        inputs.append(x.data[None])
        outputs.append(file.op(name, [file.input((1, 256), x.qparams)], draw.qparams(0.02)))
    compare(file.finish(*outputs), *inputs)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
@pytest.mark.parametrize("seed", range(3))
def test_squared_difference(compare, dtype, seed):
    case = Case(dtype, shape=(1, 16, 16, 4), after_pool=True, seed=seed)
    operands = [case.x, case.input((1, 16, 1, 4), case.new_kind())]
    case.check(compare, case.file.op("SQUARED_DIFFERENCE", operands, case.new_kind(0.5)))


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("shape", [SHAPE, (1, 1, 1, 4), (1, 4), (1, 6, 8, 1), (1, 8, 1), (1,)])
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "PRELU"])
def test_broadcast_pair(compare, dtype, name, shape, constant):
    case, compares = Case(dtype, after_pool=True), name.endswith("MUM")
    kind, result = (case.kind, case.kind) if compares else (case.new_kind(0.01), case.new_kind())
    other = case.values(shape, kind) if constant else case.input(shape, kind)
    operands = [other, case.x] if name == "SUB" else [case.x, other]
    case.check(compare, case.file.op(name, operands, result))


@pytest.mark.parametrize("activation", list(litert.ACTIVATIONS))
def test_fused_activation(compare, dtype, activation):
    case, code = Case(dtype), litert.ACTIVATIONS[activation]
    case.check(
        compare, case.file.op("MUL", [case.x] * 2, case.new_kind(), "Mul", fusedActivationFunction=code)
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_operators_that_run_in_float_say_so(compare, dtype):
    case, floating = Case(dtype, after_pool=True), dtype.is_floating_point
    divisor = torch.tensor([1.5]) if floating else QTensor(torch.tensor([30], dtype=dtype), QParams(0.05))
    outputs = [
        case.file.op("L2_NORMALIZATION", [case.x], dtype if floating else QParams(1 / 128), "L2Norm"),
        case.file.op("LOG_SOFTMAX", [case.x], dtype if floating else QParams(1 / 16, 127)),
        case.file.op("DIV", [case.x, divisor], case.new_kind(), "Div"),
    ]
    model = case.check(compare, *outputs, steps=1)
    assert sum("one step" in "".join(layer.notes) for layer in model.layers()) == (0 if floating else 3)


@pytest.mark.parametrize("after_pool", [False, True])
@pytest.mark.parametrize("axis", [1, -1])
def test_several_inputs_and_results(compare, dtype, axis, after_pool):
    case = Case(dtype, after_pool=after_pool)
    op, x, kind, length = case.file.op, case.x, case.kind, SHAPE[axis]
    operands = [
        case.values(SHAPE, kind),
        x,
        case.input(SHAPE, case.new_kind() if dtype == torch.uint8 else kind),
    ]
    outputs = [
        op("CONCATENATION", operands, kind, "Concatenation", axis=axis),
        op("PACK", [x, x], kind, "Pack", valuesCount=2, axis=axis),
        *op("SPLIT", [axis, x], [kind] * 2, "Split", numSplits=2),
        *op("SPLIT_V", [x, [1, -1, 2], axis], [kind] * 3, "SplitV", numSplits=3),
        *op("UNPACK", [x], [kind] * length, "Unpack", num=length, axis=axis),
    ]
    case.check(compare, *outputs)


def test_fill_value_broadcast_and_cast(compare, dtype):
    case = Case(dtype, shape=(1, 1, 5, 2))
    padded = case.file.op("PADV2", [case.x, SIDES, case.values((), case.kind)], case.kind)
    repeated = case.file.op("BROADCAST_TO", [case.x, [1, 3, 5, 2]], case.kind)
    case.file.model.operatorCodes[-1].version = 3
    case.check(compare, padded, repeated, case.file.op("CAST", [case.x], torch.int32))


@pytest.mark.parametrize("name", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize(("result", "code"), [(torch.int32, 2), (torch.int64, 4)])
def test_the_first_of_equal_values_wins(compare, dtype, name, result, code):
    case, table = Case(dtype, after_pool=True), name.title().replace("_", "")
    case.data[0] = (case.data[0] > case.data[0].median()).to(dtype)
    case.check(compare, case.file.op(name, [case.x, -1], result, table, outputType=code))


def test_softmax(compare, dtype):
    case = Case(dtype, after_pool=True)
    kind = dtype if dtype.is_floating_point else QParams(1 / 256, RANGES[dtype][0], dtype)
    case.check(compare, case.file.op("SOFTMAX", [case.x], kind, "Softmax", beta=0.7))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
class TestWeights:
    @pytest.mark.parametrize(
        "options",
        [
            {"channels": (4, 5), "stride": 2, "activation": "relu_n1_to_1"},
            {"channels": (2, 6), "padding": "valid"},
            {"channels": (4, 5), "dilationHFactor": 2, "strideW": 2},
            {"channels": (4, 4), "depthwise": True, "size": 2},
            {"channels": (4, 12), "depthwise": True, "dilationWFactor": 3, "activation": "relu"},
        ],
    )
    def test_conv(self, compare, dtype, options):
        case = Case(dtype)
        case.check(compare, conv(case.file, case.draw, case.x, **options))

    @pytest.mark.parametrize(
        ("size", "stride", "padding", "result"),
        [
            (3, 2, "same", (12, 16)),
            (3, 2, "same", (11, 15)),
            (4, 2, "same", (12, 16)),
            (2, 3, "same", (18, 22)),
            (3, 1, "valid", (8, 10)),
            (3, 2, "valid", (14, 17)),
            (1, 2, "valid", (12, 16)),
        ],
    )
    def test_conv_transpose(self, compare, dtype, size, stride, padding, result):
        case, options = Case(dtype), window_options(stride, padding, "relu")
        w, bias, y = case.draw.layer(case.kind, (3, size, size, 4), 0, size**2)
        operands = [[1, *result, 3], w, case.x, *[bias] * (size == 3)]
        case.check(compare, case.file.op("TRANSPOSE_CONV", operands, y, "TransposeConv", **options))

    @pytest.mark.parametrize(("depth", "keep"), [(192, False), (4, False), (4, True)])
    def test_fully_connected(self, compare, dtype, depth, keep):
        case = Case(dtype, after_pool=True)
        w, bias, y = case.draw.layer(case.kind, (7, depth), 0, depth)
        operands = [case.x, w, None if keep else bias]
        case.check(compare, case.file.op("FULLY_CONNECTED", operands, y, "FullyConnected", keepNumDims=keep))

    @pytest.mark.parametrize("joined", [False, True])
    def test_dilation_spelled_as_three_operators(self, compare, dtype, joined):
        case = Case(dtype)
        spread = case.file.op("SPACE_TO_BATCH_ND", [case.x, [2, 3], [[2, 2], [3, 4]]], case.kind)
        y = conv(case.file, case.draw, spread, (4, 4), padding="valid", depthwise=True)
        y = case.file.op("BATCH_TO_SPACE_ND", [y, [2, 3], [[0, 0], [0, 1]]], case.file.kinds[y])
        model = case.check(compare, y, *[spread] * (not joined))
        assert ({node.op for node in model.graph.nodes} == {"permute", "conv"}) == joined

    @pytest.mark.parametrize(("op", "channels"), [("DepthToSpace", 6), ("SpaceToDepth", 96)])
    def test_a_convolution_writes_a_shuffle_in_place(self, compare, dtype, op, channels):
        case, name = Case(dtype), "DEPTH_TO_SPACE" if channels == 6 else "SPACE_TO_DEPTH"
        y = conv(case.file, case.draw, case.x, (4, 24))
        y = case.file.op(name, [y], case.file.kinds[y], op, blockSize=2)
        model = case.check(compare, conv(case.file, case.draw, y, (channels, 16)))
        (shuffle,) = [node.name for node in model.graph.nodes if "shuffle" in node.op]
        assert [len(step.layers) for step in model.traffic().steps if shuffle in step.layers] == [2]

    def test_a_dead_channel_may_have_a_scale_of_zero(self, compare, dtype):
        case = Case(dtype)
        y = conv(case.file, case.draw, case.x, (4, 3))
        for index in case.file.graph.operators[-1].inputs[1:]:
            case.file.graph.tensors[index].quantization.scale[0] = 0.0
        case.check(compare, y)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.int8])
def test_float_layers(compare, load, stored):
    case = Case(torch.float32)
    w = case.values((5, 3, 3, 4), QParams([0.01] * 5, axis=0) if stored == torch.int8 else stored)
    w.data.clamp_(-127, 127)  # as the converter does: LiteRT's mixed kernel is wrong at -128
    w = case.file.op("DEQUANTIZE", [w.to(stored)], torch.float32) if stored == torch.float16 else w
    y = case.file.op(
        "CONV_2D", [case.x, w, torch.ones(5)], case.kind, "Conv2D", **window_options(2, "same", "relu")
    )
    model = compare(case.file.finish(y), *case.data, tolerance=0.2 if stored == torch.int8 else 1e-4)
    assert any(layer.notes for layer in model.layers()) == (stored == torch.int8)
