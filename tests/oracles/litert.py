"""Small .tflite files built in memory, and LiteRT to run them.

    file = litert.File()
    x = file.input((1, 8, 8, 3), QParams(0.5, 3))
    y = file.op("RESIZE_BILINEAR", [x, [16, 16]], QParams(0.5, 3), "ResizeBilinear", alignCorners=True)
    (result,) = litert.run(file.finish(y), data)

Importing this module skips the test where LiteRT is missing.
"""

import numpy as np
import pytest
import torch

from gpuq import QParams, QTensor

flatbuffers = pytest.importorskip("flatbuffers")
interpreter = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
ACTIVATIONS = {None: 0, "relu": 1, "relu_n1_to_1": 2, "relu6": 3}
RESOLVERS = {"tflite": interpreter.OpResolverType.BUILTIN_REF, "xnnpack": interpreter.OpResolverType.AUTO}


class Tensor(int):
    """A tensor's index in its file."""


class File:
    """A tensor's `kind` is its QParams, or its dtype if it has none."""

    def __init__(self):
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.model = schema.ModelT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.kinds = []

    def tensor(self, kind, shape=()):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(shape)
        dtype = kind.dtype if isinstance(kind, QParams) else kind
        tensor.type = getattr(schema.TensorType, str(dtype).removeprefix("torch.").upper())
        if isinstance(kind, QParams):
            tensor.quantization = q = schema.QuantizationParametersT()
            q.scale = np.broadcast_to(np.float32(kind.scale), kind.channels).tolist()
            q.zeroPoint = np.broadcast_to(kind.zero_point, kind.channels).tolist()
            q.quantizedDimension = kind.axis or 0
        self.graph.tensors.append(tensor)
        self.kinds.append(kind)
        return Tensor(len(self.graph.tensors) - 1)

    def input(self, shape, kind):
        self.graph.inputs.append(self.tensor(kind, shape))
        return self.graph.inputs[-1]

    def constant(self, value):
        """A QTensor, a tensor, or int32 numbers."""
        if isinstance(value, QTensor):
            data, kind = value.data, value.qparams
        else:
            data = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.int32)
            kind = data.dtype
        index = self.tensor(kind, data.shape)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(data.cpu().numpy().tobytes(), np.uint8)
        return index

    def op(self, name, inputs, kind, table=None, **options):
        """Inputs are Tensors, constants or None. A list of kinds gives a list of results.

        `table` names the schema's options, less "Options". LiteRT works out the results' shapes.
        """
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        op = schema.OperatorT()
        op.opcodeIndex = len(self.model.operatorCodes)
        op.inputs = [-1 if x is None else x if isinstance(x, Tensor) else self.constant(x) for x in inputs]
        op.outputs = [self.tensor(one) for one in (kind if isinstance(kind, list) else [kind])]
        if table:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            op.builtinOptions = getattr(schema, f"{table}OptionsT")()
            for option, value in options.items():
                assert hasattr(op.builtinOptions, option), option
                setattr(op.builtinOptions, option, value)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(op)
        return op.outputs if isinstance(kind, list) else op.outputs[0]

    def finish(self, *outputs):
        """The file's bytes, with every tensor's shape filled in, as the converter writes them."""
        self.graph.outputs = list(outputs)
        runtime = _start(self.serialize(), "tflite", experimental_preserve_all_tensors=True)
        for details in runtime.get_input_details():
            runtime.set_tensor(details["index"], np.zeros(details["shape"], details["dtype"]))
        runtime.invoke()
        for tensor, details in zip(self.graph.tensors, runtime.get_tensor_details()):
            tensor.shape = details["shape"].tolist()
        return self.serialize()

    def serialize(self):
        """The file as it stands, valid or not."""
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def _start(content, numerics, **options):
    runtime = interpreter.Interpreter(
        model_content=content, experimental_op_resolver_type=RESOLVERS[numerics], num_threads=1, **options
    )
    runtime.allocate_tensors()
    return runtime


def run(content, *inputs, numerics="tflite"):
    """A file's outputs, by the reference kernels ("tflite") or the default delegate ("xnnpack")."""
    runtime = _start(content, numerics)
    if numerics == "xnnpack":
        assert any(op["op_name"] == "DELEGATE" for op in runtime._get_ops_details()), "XNNPACK declined"
    for details, x in zip(runtime.get_input_details(), inputs, strict=True):
        runtime.set_tensor(details["index"], (x.data if isinstance(x, QTensor) else x).cpu().numpy())
    runtime.invoke()
    return [
        torch.from_numpy(np.asarray(runtime.get_tensor(d["index"]))) for d in runtime.get_output_details()
    ]


def run_op(name, inputs, constants, kind, table=None, *, numerics="tflite", **options):
    """The result of one op, whose operands are `inputs` (QTensors or tensors) and then `constants`."""
    file = File()
    operands = [file.input(x.shape, x.qparams if isinstance(x, QTensor) else x.dtype) for x in inputs]
    result = file.op(name, [*operands, *constants], kind, table, **options)
    return run(file.finish(result), *inputs, numerics=numerics)[0]
