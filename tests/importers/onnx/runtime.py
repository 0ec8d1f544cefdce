"""Small ONNX models, and ONNX Runtime under the options that make it exact on every x86 CPU."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

CONTRIB = "com.microsoft"


def real(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def stored(dtype, *shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape).astype(dtype)


def pair(m, x, scale, zero_point, **attributes):
    parameters = np.float32(scale), None if zero_point is None else np.int8(zero_point)
    return m("DequantizeLinear", m("QuantizeLinear", x, *parameters, **attributes), *parameters, **attributes)


class Model:
    """Builds a model call by call. Strings name values, None omits an input, and the rest are constants."""

    def __init__(self, opset=21):
        self.opset, self.feeds, self.inputs, self.nodes, self.constants = opset, {}, [], [], []

    def input(self, value, batch="N"):
        name, value = f"x{len(self.feeds)}", np.array(value, order="C")
        self.feeds[name] = value
        kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        shape = [batch, *value.shape[1:]] if batch and value.ndim else value.shape
        self.inputs.append(onnx.helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __call__(self, op, *inputs, results=1, **attributes):
        name = f"{op}_{len(self.nodes)}"
        outputs = [f"{name}_{i}" for i in range(results)]
        domain = attributes.pop("domain", "" if onnx.defs.has(op) else CONTRIB)
        names = [self.constant(value) for value in inputs]
        self.nodes.append(onnx.helper.make_node(op, names, outputs, name, domain=domain, **attributes))
        return outputs[0] if results == 1 else outputs

    def proto(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = onnx.helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        opsets = [onnx.helper.make_opsetid("", self.opset), onnx.helper.make_opsetid(CONTRIB, 1)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def run(self, *outputs, **options):
        return session(self.proto(*outputs).SerializeToString(), **options).run(None, self.feeds)


def session(model, unsigned=False, optimize=True):
    """`unsigned` is for uint8 activations with int8 weights, whose sums saturate on CPUs without VNNI.

    With None, the runtime keeps its default arithmetic.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if unsigned is not None:
        options.add_session_config_entry(
            f"session.{'x64quantprecision' if unsigned else 'qdqisint8allowed'}", "1"
        )
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
