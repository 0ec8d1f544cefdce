"""Writes each integer op as DequantizeLinear, its float form, and QuantizeLinear.

A rule writes an op's float form with ONNX's own operators. An op that has none, or whose rule does not take
its options, goes to PyTorch's exporter. So a new op needs no code here.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import torch

from gpuq.core.checks import BYTES
from gpuq.exporter import runtime
from gpuq.exporter.epilogue import without_epilogue, write_epilogue
from gpuq.exporter.protos import Protos
from gpuq.exporter.shapes import Sizes
from gpuq.graph.ir import Graph, Node, Ref
from gpuq.quant import QParams, QTensor

# Takes the writer, the node, its inputs' floats and its options. None leaves the op to PyTorch's exporter.
Rule = Callable[..., str | None]
RULES: dict[str, Rule] = {}
# The ops that work on the integers themselves, or on sizes. They take the writer and the node.
CONVERSIONS: dict[str, Callable[["Writer", Node], Any]] = {}

# These options say how integers round, and mean nothing to a float form.
_INTEGER_OPTIONS = ("qparams", "numerics", "clamp", "channels_last_order", "stored")


def rule(*ops: str, table: dict[str, Any] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


class Writer(Protos):
    """`written` has the ONNX value for each of the graph's. For int32 sums, that holds their real values.

    TensorRT dequantizes no int32, and has one scale for each activation. So `for_tensorrt`, biases are
    floats, and a layer with a scale per channel multiplies each channel before it rounds.
    """

    def __init__(self, graph: Graph, sizes: Sizes, reserved: list[str], for_tensorrt: bool) -> None:
        super().__init__(reserved)
        self.graph, self.sizes, self.values, self.for_tensorrt = graph, sizes, sizes.values, for_tensorrt
        self.producers = graph.producers()
        self.written: dict[str, Any] = {x.name: x.name for x in graph.inputs}
        self._sums: set[str] = set()
        self._dequantized: dict[str, str] = {}
        self._parameters: dict[QParams, tuple[str, str]] = {}

    def write(self, node: Node, exported: Callable[["Writer", Node, list[str | None]], Any]) -> None:
        """`exported` writes a node as PyTorch's exporter does."""
        self.layer = node.name
        if node.op in CONVERSIONS:
            self.written[node.name] = CONVERSIONS[node.op](self, node)
            return
        if node.traits.weighted and (dtype := node.options.get("dtype", torch.float32)) != torch.float32:
            raise ValueError(f"its result must be quantized or float32, got {dtype}")
        bare = without_epilogue(node)
        inputs = self._float_inputs(bare)
        options = {key: value for key, value in bare.options.items() if key not in _INTEGER_OPTIONS}
        y = None
        if node.op in RULES and _takes(RULES[node.op], self, node, *inputs, **options):
            y = RULES[node.op](self, node, *inputs, **options)
        y, q = y or exported(self, bare, inputs), self.qparams(node.name)
        y = y if bare is node else write_epilogue(self, node, y)
        if q is not None and q.dtype in BYTES:
            unchanged = y == inputs[0] and q == self.qparams(node.x) and not node.options.get("clamp")
            y = self.stored(node.x) if unchanged else self._rounded(self._clamped(y, node, q), node, q)
        elif q is not None:
            self._sums.add(node.name)
        self.written[node.name] = y

    def qparams(self, name: str) -> Any:
        """None for a plain tensor."""
        return getattr(self.values[name], "qparams", None)

    def stored(self, name: str) -> Any:
        """The value as gpuq stores it: the integers, if it is quantized."""
        if name in self._sums:
            steps = self.add("Div", self.written[name], self._along_axis(self.qparams(name), name))
            return self.cast(self.add("Round", steps), torch.int32)
        if name not in self.written:
            value = self.graph.constants[name]
            self.written[name] = self.constant(value.data if isinstance(value, QTensor) else value, name)
        return self.written[name]

    def real(self, name: str) -> str:
        if name in self._sums:
            return self.written[name]
        if self.qparams(name) is None:
            return self.stored(name)
        if name not in self._dequantized:
            self._dequantized[name] = self.dequantize(self.stored(name), self.qparams(name))
        return self._dequantized[name]

    def fenced(self, name: str) -> str:
        """The real values, behind a node that does nothing and that ONNX Runtime does not look through."""
        source = self.producers.get(name)
        if source is not None and source.op == "dequantize" and "dtype" not in source.options:
            name = source.x
        is_integer = self.qparams(name) is not None and name not in self._sums
        # gpuq's reader tells the fence by its DequantizeLinear, so no other layer may share that.
        x = self.dequantize(self.stored(name), self.qparams(name)) if is_integer else self.real(name)
        return self.add("Sum", x)

    def quantize(self, x: str, q: QParams) -> str:
        return self._converted("QuantizeLinear", x, q)

    def dequantize(self, x: Any, q: QParams) -> str:
        return self._converted("DequantizeLinear", x, q)

    def rounded_as(self, x: str, name: str) -> str:
        """`x`, rounded as the value `name` is. Within a rule, this keeps an op between quantizers."""
        q = self.qparams(name)
        is_rounded = q is not None and q.dtype in BYTES and q.channels == 1
        return self.dequantize(self.quantize(x, q), q) if is_rounded else x

    def number(self, value: Any, dtype: torch.dtype = torch.int64) -> str:
        """A number or a `Ref` to one, as a tensor of shape (1,)."""
        if not isinstance(value, Ref):
            return self.constant(torch.tensor([value], dtype=dtype))
        is_typed = number_type(self.values[value.name]) == dtype
        return self.written[value.name] if is_typed else self.cast(self.written[value.name], dtype)

    def vector(self, values: Any, dtype: torch.dtype = torch.int64) -> str:
        if any(isinstance(value, Ref) for value in values):
            return self.add("Concat", *[self.number(value, dtype) for value in values], axis=0)
        return self.constant(torch.tensor(list(values), dtype=dtype))

    def like(self, name: str, value: Any) -> torch.Tensor:
        """A constant of the type that this value has in the file."""
        return torch.tensor(value, dtype=self.dtype(name))

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32 if self.qparams(name) else self.values[name].dtype

    def rank(self, name: str) -> int:
        return len(self.values[name].shape)

    def _converted(self, op: str, x: Any, q: QParams) -> str:
        if q not in self._parameters:
            shape = (q.channels,) if q.channels > 1 else ()
            scale = np.resize(np.float32(q.scale), shape)
            zero_point = torch.tensor(np.resize(q.zero_point, shape), dtype=q.dtype)
            self._parameters[q] = (
                self.constant(scale, f"{self.layer}/scale"),
                self.constant(zero_point, f"{self.layer}/zero_point"),
            )
        return self.add(op, x, *self._parameters[q], axis=q.axis if q.channels > 1 else None)

    def _along_axis(self, q: QParams, name: str, steps: Any = 1) -> np.ndarray:
        """This many steps of the scale, in a shape that broadcasts against the value."""
        later = self.rank(name) - 1 - (q.axis or 0) % self.rank(name) if q.channels > 1 else 0
        values = np.asarray(np.float32(steps) * np.float32(q.scale))
        return values.reshape(-1, *[1] * later) if values.size > 1 else values.reshape(())

    def _rounded(self, y: str, node: Node, q: QParams) -> str:
        if self.for_tensorrt and q.channels > 1 and isinstance(q.zero_point, int):
            largest = np.float32(q.scale).max()
            y = self.add("Mul", y, largest / self._along_axis(q, node.name))
            q = QParams(largest, q.zero_point, q.dtype)
        return self.quantize(y, q)

    def _clamped(self, y: str, node: Node, q: QParams) -> str:
        if not (clamp := node.options.get("clamp")):
            return y
        low, high = (self._along_axis(q, node.name, bound - np.array(q.zero_point)) for bound in clamp)
        if q.channels == 1:
            return self.add("Clip", y, low, high)
        return self.add("Min", self.add("Max", y, low), high)

    def _float_inputs(self, node: Node) -> list[str | None]:
        inputs = [name and self.real(name) for name in node.inputs]
        if node.traits.weighted and node.bias and self.qparams(node.x):
            inputs[node.traits.inputs.index("bias")] = self._bias(node)
        if runtime.needs_fence(node, self.producers, self.values, self.for_tensorrt):
            inputs[0] = self.fenced(node.x)
        return inputs

    def _bias(self, node: Node) -> str:
        """The integer layer's bias. Unless it is added in float, it is whole steps of the sums."""
        bias: Any = self.graph.constants[node.bias]
        bias = (bias.data if isinstance(bias, QTensor) else bias).cpu()
        if runtime.adds_float_bias(node, self.values):
            return self.constant(bias.float(), node.bias)
        x, weight = (np.float32(self.qparams(name).scale).reshape(-1) for name in (node.x, node.weight))
        # A depthwise layer's input channel feeds neighbouring outputs, and a transposed one's groups share.
        scale = np.repeat(x, len(bias) // len(x)) * np.resize(weight, len(bias))
        steps = np.rint(bias.float().numpy() / scale) if bias.is_floating_point() else bias.numpy()
        if self.for_tensorrt:
            return self.constant(np.float32(steps) * scale, node.bias)
        q = (
            QParams(scale, 0, torch.int32, 0)
            if len(x) * len(weight) > 1
            else QParams(scale[0], 0, torch.int32)
        )
        return self.dequantize(self.constant(steps.astype(np.int32), node.bias), q)


def number_type(number: Any) -> torch.dtype:
    """The type in which the file computes one of Python's numbers."""
    return {bool: torch.bool, int: torch.int64, float: torch.float64}[type(number)]


def _takes(function: Rule, *inputs: Any, **options: Any) -> bool:
    try:
        signature(function).bind(*inputs, **options)
    except TypeError:
        return False
    return True
