"""A graph as a torch.nn.Module."""

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch

from gpuq import gpus
from gpuq.dispatch import is_traced
from gpuq.graph import codec, guards
from gpuq.graph.infer import infer
from gpuq.graph.ir import Graph, Input, Node
from gpuq.graph.layers import Layer
from gpuq.graph.runner import ModelRunner
from gpuq.graph.traffic import Traffic, count_traffic
from gpuq.nn.module import Module, Tensors
from gpuq.quant import QParams
from gpuq.runtime.backend import Backend
from gpuq.runtime.executor import Executor
from gpuq.terminal import printable

_LISTED_INPUTS = 32


def listing_inputs(forward: Any) -> Any:
    """torch.export matches `dynamic_shapes` to the signature, where `*inputs` would count as one input."""
    itself, *rest = inspect.signature(forward).parameters.values()
    listed = [itself.replace(name=f"x{index or ''}", default=None) for index in range(_LISTED_INPUTS)]
    forward.__signature__ = inspect.Signature([itself, *listed, *rest])
    return forward


class Model(Module):
    """It takes and returns plain tensors, at any size that its graph allows.

    `graph` is the model as it was imported or quantized, and all of its state. What runs is derived from it.
    With `float_io`, 8-bit inputs and outputs become their real values. `limited` applies a file's limits.
    """

    def __init__(self, graph: Graph, float_io: bool = False, *, limited: bool = False) -> None:
        super().__init__()
        self.graph = graph
        self.metadata: dict[str, Any] = {}  # any JSON, which `gpuq.save` keeps
        self._runner = ModelRunner(graph, float_io, self.device, limited)
        self.eval()

    @property
    def float_io(self) -> bool:
        return self._runner.float_io

    @property
    def inputs(self) -> list[Input]:
        """The name, example shape and dtype of each tensor that a call takes."""
        return self._runner.graph.inputs

    @property
    def input_qparams(self) -> tuple[QParams | None, ...]:
        """For each input, its parameters in the source model, or None if it is not quantized there."""
        return tuple(value.qparams for value in self.graph.inputs)

    @property
    def output_qparams(self) -> tuple[QParams | None, ...]:
        """Likewise for each output, in order."""
        return self._runner.output_qparams

    def layers(self) -> list[Layer]:
        return list(self._runner.layers)

    @listing_inputs
    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Any:
        runner, values, dtype = self._runner.enter(inputs, named)
        if is_traced():
            return runner.interface.leave(runner(values, dtype))
        try:
            return runner.interface.leave(runner(values, dtype))
        except (ArithmeticError, IndexError, RuntimeError, ValueError):
            _check_layers_take(runner.source, [x.shape for x in values])
            raise

    def takes(self, *inputs: torch.Tensor) -> bool:
        """Whether these inputs have types and shapes that the model is right for."""
        return self._runner.takes(inputs)

    def walk(self, *inputs: torch.Tensor) -> Iterator[tuple[Node, Any]]:
        """Run node by node, and after each step yield its node and result, as they are stored."""
        runner, values, dtype = self._runner.enter(inputs, {})
        return runner.walk(values, dtype)

    def executor(self, inputs: Sequence[torch.Tensor], backend: Backend) -> Executor:
        """What a call on inputs of this form would run on `backend`."""
        runner, values, dtype = self._runner.enter(inputs, {})
        return runner.compile(values, dtype, backend)

    def traffic(self, *shapes: Sequence[int], arch: str = "sm90") -> Traffic:
        """The launches and bytes of a call on a typical card of `arch`, against fp16's. It needs no GPU.

        It takes a shape for each input, and by default those of the model's example.
        """
        examples = [value.shape for value in self.inputs]
        return count_traffic(self._runner, shapes or examples, gpus.typical(arch))

    def extra_repr(self) -> str:
        lines = [f"{printable(value.name)}: input {value.dtype} {list(value.shape)}" for value in self.inputs]
        for layer in self.layers():
            if layer.kind != "view":
                fused = "".join(f" + {printable(name)}" for name in layer.fused)
                lines.append(f"{printable(layer.name)}{fused}: {layer.kind} {layer.op} {list(layer.shape)}")
        return "\n".join(lines)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.device != self._runner.device and self.device.type != "meta":
            self._runner = ModelRunner(self.graph, self.float_io, self.device)
        return self

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = torch.frombuffer(bytearray(_json(self.graph)), dtype=torch.uint8)
        destination[prefix + codec.STRUCTURE_KEY] = text.to(self.device)

    def _load_from_state_dict(self, state_dict: Tensors, prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        """Two quantizations of one network may differ in their nodes, so a state may bring its graph."""
        given = {key.removeprefix(prefix): t for key, t in state_dict.items() if key.startswith(prefix)}
        text = given.pop(codec.STRUCTURE_KEY, None)
        graph = None if text is None else self._other_quantization(text, given)
        if graph is None:
            rest = {key: t for key, t in state_dict.items() if key != prefix + codec.STRUCTURE_KEY}
            previous = self._runner
            super()._load_from_state_dict(rest, prefix, *arguments)
            return self._runner.replace(previous)
        try:
            self._runner, self.graph = ModelRunner(graph, self.float_io, self._runner.device), graph
        except (TypeError, ValueError) as error:
            arguments[-1].append(f"{prefix[:-1] or type(self).__name__}: {error}")

    def _other_quantization(self, text: torch.Tensor, given: Tensors) -> Graph | None:
        """The state's graph, if it is whole, and differs from this one but has the same weighted layers."""
        try:
            if (written := text.cpu().numpy().tobytes()) == _json(self.graph):
                return None
            copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in given.items()}
            graph = codec.decode(json.loads(written), copies)
            fits = _weight_shapes(graph) == _weight_shapes(self.graph)
            return graph if fits and codec.encode(graph)[1].keys() == given.keys() else None
        except (AttributeError, KeyError, TypeError, ValueError):
            return None  # loading key by key names the fault

    def _tensors(self) -> dict[str, torch.Tensor]:
        return codec.encode(self.graph)[1]

    def _restored(self, tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, Any]:
        structure, present = codec.encode(self.graph)
        copies = {
            # A float constant keeps its type, as a parameter does. A scale keeps its bits.
            key: tensor.detach().to(
                "cpu", tensor.dtype if key.endswith("scale") else present[key].dtype, copy=True
            )
            for key, tensor in tensors.items()
        }
        graph = codec.decode(structure, copies)
        return {"graph": graph, "_runner": ModelRunner(graph, self.float_io, device)}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "graph": codec.encode(self.graph), "_runner": self.float_io}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        structure, tensors = state["graph"]
        self.graph = codec.decode(structure, {key: tensor.cpu() for key, tensor in tensors.items()})
        self._runner = ModelRunner(self.graph, state["_runner"], self.device)


def _check_layers_take(graph: Graph, shapes: guards.Shapes) -> None:
    """Restate a layer's complaint about its sizes in terms of the model's inputs."""
    try:
        infer(graph, shapes)
    except ValueError as error:
        raise ValueError(f"the model does not take {guards.describe(graph, shapes)}: {error}") from error


def _json(graph: Graph) -> bytes:
    return json.dumps(codec.encode(graph)[0], separators=(",", ":")).encode()


def _weight_shapes(graph: Graph) -> dict[str, Any]:
    weights = {node.name: graph.constants.get(node.weight) for node in graph.nodes if node.traits.weighted}
    return {name: weight.shape for name, weight in weights.items() if weight is not None}
