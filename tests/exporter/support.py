"""Exports a model, and runs the file in ONNX Runtime."""

import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

import gpuq
from tests.importers.onnx.runtime import onnx, onnxruntime, session

INT8, UINT8 = onnx.TensorProto.INT8, onnx.TensorProto.UINT8


class Exported:
    """The runtime has its default options, unless the file keeps the model's own types."""

    def __init__(self, model, folder, **options):
        self.model, self.path = model.cpu(), folder / "model.onnx"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.inexact = gpuq.export_onnx(model, self.path, **options)
        self.warnings = [str(warning.message) for warning in caught]
        onnx.checker.check_model(self.path, full_check=True)
        self.proto = onnx.load(self.path)
        self.types = {t.data_type for t in self.proto.graph.initializer} & {INT8, UINT8}
        is_default = options.get("unsigned", True) and model.metadata.get("target") not in (
            "tensorrt",
            "onnxruntime:int8",
        )
        self.session = session(str(self.path), None if is_default else UINT8 in self.types)

    def __call__(self, *inputs):
        feeds = {
            value.name: x.cpu().numpy() for value, x in zip(self.session.get_inputs(), inputs, strict=True)
        }
        return [torch.from_numpy(y) for y in self.session.run(None, feeds)]

    def expected(self, *inputs):
        return [y for y in tree_leaves(self.model(*(x.cpu() for x in inputs))) if y is not None]

    def assert_exact(self, *inputs):
        """In the runtime, and again through gpuq.load."""
        expected = self.expected(*inputs)
        torch.testing.assert_close(self(*inputs), expected, rtol=0, atol=0)
        again = tree_leaves(gpuq.load(self.path)(*(x.cpu() for x in inputs)))
        torch.testing.assert_close(again, expected, rtol=0, atol=0)

    def assert_close(self, *inputs, within=1e-5):
        for actual, expected in zip(self(*inputs), self.expected(*inputs), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert (actual.double() - expected.double()).norm() <= within * expected.double().norm()

    def kernels(self):
        """How often the runtime runs each operator, once it has optimized the file."""
        options, path = onnxruntime.SessionOptions(), self.path.with_name("optimized.onnx")
        options.optimized_model_filepath, options.log_severity_level = str(path), 4
        onnxruntime.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])
        return Counter(node.op_type for node in onnx.load(path).graph.node)
