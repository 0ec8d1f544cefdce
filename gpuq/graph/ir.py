"""A model as data: inputs, constants, nodes in running order, and outputs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import torch

from gpuq.core.torch_internals import pytree
from gpuq.graph.operators import OPERATORS
from gpuq.ops.shared.declaration import PARAMETERS, Operator
from gpuq.quant import QParams, QTensor

# Arithmetic on the inputs' sizes, which `guards.py` defines.
Formula = int | float | tuple[Any, ...]


@dataclass(frozen=True)
class Ref:
    """Within a node's options, the run-time value of this name."""

    name: str


@dataclass(frozen=True)
class Input:
    """`shape` is an example, whose `free` axes take any size. With `qparams` the value is a QTensor."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    qparams: QParams | None = None
    free: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Guard:
    """A condition on the inputs' sizes, without which the source model computes something else."""

    holds: Formula
    message: str


def _named_input(role: str) -> Any:
    return property(lambda node: dict(zip(OPERATORS[node.op].inputs, node.inputs)).get(role) or "")


@dataclass(frozen=True, eq=False)
class Node:
    """`name = op(*inputs, **options)`, where an input is the name of a value, or None for an absent one.

    `fused` names the source's layers that went into this one. `notes` are shown to the user. With
    `in_callers_type`, its float32 result is float16 or bfloat16 in a call on inputs of that type.
    """

    op: str
    name: str
    inputs: tuple[str | None, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    fused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    in_callers_type: bool = False

    @property
    def reads(self) -> list[str]:
        """The names of all the values that it needs, those in its options included."""
        return [name for name in self.inputs if name is not None] + self.refs

    @property
    def refs(self) -> list[str]:
        """The names of the run-time values in its options."""
        names: list[str] = []
        map_options(self.options, Ref, lambda ref: names.append(ref.name))
        return names

    @property
    def traits(self) -> Operator:
        """The op's declaration, as it holds under these options."""
        operator = OPERATORS[self.op]
        return replace(operator, **operator.by_options(self.options)) if operator.by_options else operator

    @property
    def target(self) -> str:
        """Such as "div.Tensor" for an ATen op. It is empty for gpuq's own."""
        return self.options["target"].removeprefix("aten.") if self.op == "aten" else ""

    @property
    def function(self) -> str:
        """The same without its overload, such as "div"."""
        return self.target.partition(".")[0]

    @property
    def x(self) -> str:
        """The first input. Like the named ones below, it is empty if the node has none."""
        return (self.inputs[0] or "") if self.inputs else ""

    weight, bias, residual, slope = map(_named_input, ("weight", "bias", "residual", "slope"))
    table, index = map(_named_input, ("table", "index"))

    @property
    def activations(self) -> list[str]:
        """The inputs that are no weight, bias, slope, table or index."""
        roles = zip_longest(self.inputs, OPERATORS[self.op].inputs)
        return [name for name, role in roles if name and role not in PARAMETERS]

    def with_inputs(self, **named: str | None) -> "Node":
        """This node with other inputs, by the names that its op gives them."""
        inputs: list[str | None] = list(self.inputs)
        for role, name in named.items():
            place = OPERATORS[self.op].inputs.index(role)
            if name or place < len(inputs):
                inputs += [None] * (place + 1 - len(inputs))
                inputs[place] = name or None
        return replace(self, inputs=tuple(inputs))

    def with_options(self, **options: Any) -> "Node":
        return replace(self, options={**self.options, **options})

    def reading(self, renames: dict[str, str]) -> "Node":
        """This node, reading `renames[name]` wherever it read `name`."""
        return replace(
            self,
            inputs=tuple(name and renames.get(name, name) for name in self.inputs),
            options=map_options(self.options, Ref, lambda ref: Ref(renames.get(ref.name, ref.name))),
        )


@dataclass(eq=False)
class Graph:
    """`outputs` is a name, or tuples, lists and dicts of names. Passes return new graphs.

    At `verified_shapes` a guard fails, but the graph gave the source model's results all the same.
    Calibration adds to that list, so the graphs that passes make share it.

    `other_paths` are whole graphs for the sizes at which the source's code does something else.
    """

    inputs: list[Input] = field(default_factory=list)
    constants: dict[str, torch.Tensor | QTensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: Any = ()
    guards: tuple[Guard, ...] = ()
    verified_shapes: list[tuple[tuple[int, ...], ...]] = field(default_factory=list)
    other_paths: tuple["Graph", ...] = ()

    def __post_init__(self) -> None:
        self._taken = {*(x.name for x in self.inputs), *self.constants, *self.producers()}
        self._suffixes: dict[str, int] = defaultdict(int)

    def fresh(self, wanted: str) -> str:
        """Reserve a name that no value has: `wanted`, if it is free."""
        name = wanted
        while not name or name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name

    def input(
        self,
        name: str,
        shape: Iterable[int],
        dtype: torch.dtype = torch.float32,
        qparams: QParams | None = None,
        free: Iterable[int] = (0,),
    ) -> str:
        self.inputs.append(Input(self.fresh(name), tuple(shape), dtype, qparams, tuple(free)))
        return self.inputs[-1].name

    def constant(self, value: torch.Tensor | QTensor, name: str = "constant") -> str:
        name = self.fresh(name)
        self.constants[name] = value
        return name

    def add(
        self,
        op: str,
        *inputs: str | None,
        name: str | None = None,
        fused: Iterable[str] = (),
        notes: Iterable[str] = (),
        **options: Any,
    ) -> str:
        """Append a node, and return the name of its result."""
        node = Node(op, self.fresh(name or op), inputs, _frozen(options), tuple(fused), tuple(notes))
        self.nodes.append(node)
        return node.name

    @property
    def output_names(self) -> list[str]:
        """A None among the outputs is returned as it is, and names nothing."""
        return [name for name in pytree.tree_leaves(self.outputs) if name is not None]

    def producers(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def readers(self) -> dict[str, list[Node | None]]:
        """Each read of each value, by a node or, as None, by the user."""
        readers: dict[str, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        for name in self.output_names:
            readers[name].append(None)
        return readers

    def with_nodes(self, nodes: Iterable[Node], renames: dict[str, str] | None = None) -> "Graph":
        """A copy with other nodes, which shares the tensors. Reads of `name` become `renames[name]`."""
        outputs = self.outputs
        if renames:
            nodes = [node.reading(renames) for node in nodes]
            outputs = pytree.tree_map(lambda name: renames.get(name, name), outputs)
        graph = replace(
            self, inputs=list(self.inputs), constants=dict(self.constants), nodes=list(nodes), outputs=outputs
        )
        graph._taken |= self._taken
        return graph

    def __str__(self) -> str:
        lines = [
            f"{value.name} = input({value.shape}, {value.qparams or value.dtype})" for value in self.inputs
        ]
        for node in self.nodes:
            arguments = [*map(str, node.inputs), *(f"{key}={value}" for key, value in node.options.items())]
            lines.append(f"{node.name} = {node.op}({', '.join(arguments)})")
        return "\n".join([*lines, f"return {self.outputs}"])


def map_options(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each `kind` within nested options. Sequences become tuples."""
    if isinstance(value, dict):
        return {key: map_options(item, kind, function) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple([map_options(item, kind, function) for item in value])
    return function(value) if isinstance(value, kind) else value


def _frozen(options: dict[str, Any]) -> dict[str, Any]:
    return map_options(options, QParams, QParams.snapshot)
