"""Walks an exported program. Ops that gpuq has go through `rules`, and the rest stay ATen calls."""

import operator
import re
from collections import Counter
from typing import Any, cast

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from gpuq.core.torch_internals import pytree
from gpuq.graph import aten
from gpuq.graph.ir import Graph
from gpuq.importers.pytorch import internals, rules  # noqa: F401
from gpuq.importers.pytorch.builder import RULES, TorchBuilder
from gpuq.importers.pytorch.export import Export, StateError
from gpuq.importers.pytorch.guards import list_guards
from gpuq.importers.pytorch.symbols import Symbols, free_axes


def translate(export: Export) -> Graph:
    if call := _training_call(export.written):
        raise StateError(f"{call} as in training, even in eval mode. Make that call follow `self.training`")
    return _Translator(export).run()


def check_exported_for_eval(model: torch.nn.Module) -> None:
    """An exported program keeps the mode that it was exported in."""
    if isinstance(model, torch.fx.GraphModule) and (call := _training_call(model.graph)):
        raise ValueError(f"the program's {call} as in training: export it again, after `model.eval()`")


def _training_call(graph: torch.fx.Graph) -> str | None:
    """Describes the first dropout or update of statistics."""
    for node in filter(lambda node: internals.is_operator(node.target), graph.nodes):
        given = internals.arguments(node)
        trains = given.get("train") or given.get("training") or given.get("dropout_p")
        is_idle = 0 in (given.get("p"), given.get("dropout")) or given.get("running_mean", True) is None
        if trains and not is_idle:
            path = internals.module_of(node).path
            return f"{f'module {path!r}' if path else 'model'} calls {node.target.overloadpacket.__name__}"
    return None


class _Translator:
    def __init__(self, export: Export) -> None:
        self.export, self.program, self.builder = export, export.program, TorchBuilder()
        self.graph, self.values = self.builder.graph, self.builder.values
        self.labels: Counter[str] = Counter()
        self.unsupported: set[str] = set()

    def run(self) -> Graph:
        nodes = list(self.program.graph.nodes)
        inputs = self._placeholders([node for node in nodes if node.op == "placeholder"])
        self.builder.symbols = Symbols(self.graph, [node.meta["val"] for node in inputs])
        self.graph.guards = list_guards(self.export, self.builder.symbols)
        specs = self.program.graph_signature.output_specs
        returned = [
            node for node, spec in zip(nodes[-1].args[0], specs) if spec.kind == OutputKind.USER_OUTPUT
        ]
        results = [node for node in returned if node is not None]
        if not results or not all(isinstance(node, fx.Node) and _is_tensors(node) for node in results):
            raise TypeError(f"model must return tensors, or tuples, lists and dicts of them, got {results}")
        for node in _needed(nodes, results):
            if _is_item(node):
                self._item(node)
            elif node.op == "call_function" and _is_tensors(node):
                self.values[node] = self._call(node)
        if self.unsupported:
            raise ValueError(f"model uses ops that gpuq cannot run: {', '.join(sorted(self.unsupported))}")
        names = [node and self.values[node] for node in returned]
        self.graph.outputs = pytree.tree_unflatten(names, self.program.call_spec.out_spec)
        return self.graph

    def _placeholders(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """Declare the constants and the inputs, and return the inputs."""
        tensors, inputs = {**self.program.state_dict, **self.program.constants}, []
        for node, spec in zip(nodes, self.program.graph_signature.input_specs):
            if spec.kind == InputKind.USER_INPUT:
                value = node.meta["val"]
                shape = list(map(internals.example, value.shape))
                self.values[node] = self.builder.add_input(node.name, shape, value.dtype, free_axes(value))
                inputs.append(node)
            elif node.users:
                self.values[node] = self.builder.constant(tensors[spec.target].detach().cpu(), spec.target)
        return inputs

    def _call(self, node: fx.Node) -> Any:
        b = self.builder
        op: Any = node.target
        if op is operator.getitem:
            source, index = cast(tuple[fx.Node, int], node.args)
            results, b.layer = self.values[source], "item"
            return results[index] if isinstance(results, list) else b.add("item", results, index=index)
        if not internals.is_operator(op):
            return self._refuse(op)
        op = internals.pure_twin(op) or op
        name = op.overloadpacket.__name__
        b.node, b.op, b.layer, b.arguments = node, name, self._label(node, name), internals.arguments(node)
        if name in RULES and (result := RULES[name](b, *b.arguments.values())) is not None:
            return result
        if not aten.is_allowed(str(op)):
            return self._refuse(op)
        first = node.args[0] if node.args else None
        inputs = [first] if isinstance(first, fx.Node) and _is_tensors(first) else []
        target = str(op).removeprefix("aten.")
        return b.add("aten", *inputs, target=target, args=node.args[len(inputs) :], kwargs=dict(node.kwargs))

    def _item(self, node: fx.Node) -> None:
        """A constant's value is a plain number. Any other stays a tensor, where its readers take one."""
        source = self.values[node.all_input_nodes[0]]
        constant = self.builder.contents(source)
        if isinstance(constant, torch.Tensor):
            self.builder.symbols.numbers[internals.expression(node.meta["val"])] = constant.item()
        elif all(re.fullmatch(_TAKE_TENSORS, str(user.target)) for user in node.users):
            self.builder.layer = "reshape"
            self.values[node] = self.builder.add("reshape", source, shape=())

    def _refuse(self, op: Any) -> str:
        self.unsupported.add(str(op))
        return "unsupported"

    def _label(self, node: fx.Node, op: str) -> str:
        """A layer's path among the modules, so that users know it. A second call of it ends in "#2"."""
        path, kind = internals.module_of(node)
        is_layer = kind.startswith("torch.nn.") or (
            re.search(r"Conv|Norm|Linear", kind) and re.search(_OWN, op)
        )
        label = path if path and is_layer else f"{path}.{op}".lstrip(".")
        self.labels[label] += 1
        return label if self.labels[label] == 1 else f"{label}#{self.labels[label]}"


# The ops that a subclass of a PyTorch layer is named for.
_OWN = r"conv|norm|linear"
# The ops that take a tensor of one value in place of a number.
_TAKE_TENSORS = r"aten\.((add|sub|mul|div)_?\.Tensor|(full|full_like|new_full)\.default)"


def _is_tensors(node: Any) -> bool:
    """False for arithmetic on sizes, which is rebuilt from its formula where it is used."""
    value = node.meta.get("val")
    return not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool, int, float))


def _is_item(node: fx.Node) -> bool:
    return str(node.target) in ("aten.item.default", "aten._local_scalar_dense.default")


def _needed(nodes: list[fx.Node], results: list[fx.Node]) -> list[fx.Node]:
    """Reading a tensor's size does not need the tensor."""
    needed = set(results)
    for node in reversed(nodes):
        if node in needed:
            reads_values = _is_tensors(node) or _is_item(node)
            needed.update(read for read in node.all_input_nodes if reads_values or not _is_tensors(read))
    return [node for node in nodes if node in needed]
