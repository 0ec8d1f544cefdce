"""Runs a program on meta tensors, to record the steps that an executor will run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from gpuq import launch
from gpuq.graph.infer import infer_node, on_meta
from gpuq.graph.interface import Interface
from gpuq.graph.ir import Node
from gpuq.graph.program import Function, Program
from gpuq.runtime.trace import Trace, Value


def trace_program(
    program: Program, interface: Interface, inputs: Sequence[torch.Tensor], dtype: torch.dtype | None
) -> Trace:
    """`inputs` and `dtype` are as `interface.enter` gives them."""
    trace, graph = Trace(), interface.graph
    slots = [*map(trace.input, interface.quantized(inputs)), *map(Value, program.constants)]
    for node, layer, step in zip(program.nodes, program.layers, program.steps):
        args = [slots[index] for index in step.reads]
        result = _kernels(trace, node.name, step.function, args) if layer.kind == "int8" else None
        if result is None:
            known = {name: slots[program.slots[name]].example for name in node.reads if name in program.slots}
            values = {name: on_meta(known.get(name, graph.constants.get(name))) for name in node.reads}
            infer = partial(_example, node, values, graph.constants)
            result = trace.add_torch(node.name, layer.op, step.function, args, infer)
        slots[step.writes] = result

    outputs = []
    for index, (slot, last) in enumerate(zip(program.outputs, interface.dequantizers)):
        finish, args = partial(interface.finish, index, dtype), [slots[slot]]
        result = None if last is None else _kernels(trace, last.name, finish, args)
        name = graph.output_names[index]
        outputs.append(
            result or trace.add_torch(name, "copy", finish, args, partial(finish, on_meta(args[0].example)))
        )
    trace.finish(outputs)
    return trace


def _example(node: Node, values: dict[str, Any], constants: dict[str, Any]) -> Any:
    """PyTorch's fused attention stores each token's heads side by side, which its meta form does not show."""
    y = infer_node(node, values, constants)
    if node.function != "scaled_dot_product_attention" or y.dim() != 4:
        return y
    _, heads, tokens, width = y.shape
    return y.as_strided(y.shape, (tokens * heads * width, width, heads * width, 1))


def _kernels(trace: Trace, name: str, function: Function, args: list[Value]) -> Value | None:
    """The result of a function of gpuq's ops, or None if PyTorch does some of its work."""
    examples = [trace.in_buffer(name, arg).example for arg in args]
    with launch.recording() as calls:
        result = function(*examples)
    return Value(result) if trace.add_calls(name, calls, result) else None
