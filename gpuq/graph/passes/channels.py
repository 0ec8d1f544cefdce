"""Pads channels to multiples of 16, so that convolutions read and write rows of whole 16-byte vectors.

Each stored image has a layout: for each stored channel, the channel of the model that it holds, or HOLE.
Holes hold arbitrary integers. Ops that treat channels alike carry them along, and a dense convolution
gives them zero weights. Slicing or shuffling channels only changes the layout.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gpuq.core.checks import BYTES
from gpuq.core.operand import VECTOR
from gpuq.graph.channels import keeps_channels
from gpuq.graph.ir import Graph, Node
from gpuq.graph.limits import MAX_CHANNELS
from gpuq.graph.passes.groups import Groups
from gpuq.graph.passes.rewrite import Rewriter
from gpuq.packing import channel_shape
from gpuq.quant import QParams, QTensor, select_channels
from gpuq.runtime.launches import power_of_two

Layout = tuple[int, ...]
HOLE = -1
# An image of this many channels or fewer goes to the first-layer kernel as it is.
FIRST_LAYER_CHANNELS = 4
# Up to here a 1×1 convolution reorders channels, in whole vectors. Its work grows as their square.
_WIDEST_COPY = 2048


def pad_channels(graph: Graph, values: dict[str, Any]) -> Graph:
    padder = _Padder(graph, values)
    return padder.run(padder.visit, padder.plain)


class _Padder(Rewriter):
    """Each value keeps its name and gains a layout. Copies in other layouts are made on demand."""

    def __init__(self, graph: Graph, values: dict[str, Any]) -> None:
        super().__init__(graph)
        self.values = values
        self.layouts: dict[str, Layout] = {}
        # After a slice, most of a layout may be holes, which only a dense convolution should read.
        self.sparse: set[str] = set()
        self.copies: dict[tuple[str, Layout], str] = {}
        # Values that are added or multiplied need one layout. `wanted` holds it for each such group.
        self.groups = Groups()
        self.wanted: dict[str, Layout] = {}
        for node in graph.nodes:
            self.groups.join(node.name, *self._same_layout(node))
        for node in graph.nodes:
            if self._kind(node) == "grouped":
                self.wanted.setdefault(self.groups.root(node.x), self._grouped_layouts(node)[0])
            elif self._kind(node) == "shuffle":
                self.wanted.setdefault(self.groups.root(node.x), self._shuffle_layouts(node)[0])

    def visit(self, node: Node) -> Node:
        if self._gives_floats(node):
            return self._dense(node, tuple(range(self._count(node.name))))[0]
        if kind := self._kind(node):
            return self._laid_out(*getattr(self, f"_{kind}")(node))
        if node.op == "size" and node.options["dim"] % len(self.values[node.x].shape) != 1:
            return node
        return node.reading({name: self.plain(name) for name in node.reads})

    def _is_image(self, name: str | None) -> bool:
        x = self.values.get(name or "")
        if not isinstance(x, QTensor) or x.dtype not in BYTES or not 3 <= len(x.shape) <= 5:
            return False
        on_channels = x.qparams.channels == 1 or x.qparams.axis in (1, 1 - len(x.shape))
        return on_channels and 0 < x.shape[1] <= MAX_CHANNELS

    def _kind(self, node: Node) -> str | None:
        """The name of the method that gives the node a layout, or None if it needs the plain one."""
        if not self._is_image(node.name) or (node.residual and not self._is_image(node.residual)):
            return None
        shape, options, traits = self.values[node.name].shape, node.options, node.traits
        if traits.weighted:
            groups = options.get("groups", 1)
            computed_slope = node.slope and node.slope not in self.graph.constants
            if traits.channel_axis != 1 or (traits.transposed and groups > 1) or computed_slope:
                return None
            return "dense" if groups == 1 else "depthwise" if groups == self._count(node.x) else "grouped"
        if _broadcasts(node):
            # With one channel, padding would change which operand ONNX Runtime's add sees as repeated.
            images = [name for name in node.activations if name not in self.graph.constants]
            fit = all(self._is_image(name) and len(self.values[name].shape) == len(shape) for name in images)
            constants = [self.values[name] for name in node.activations if name not in images]
            plain = all(constant.qparams.channels == 1 for constant in constants)
            fits = traits.channelwise and fit and plain and shape[1] > 1
            return "channelwise" if fits and self._full_width(node) else None
        if not self._is_image(node.x):
            return None
        dim = options.get("dim", 0)
        on_channels = isinstance(dim, int) and dim % len(shape) == 1
        if node.op in ("pixel_shuffle", "pixel_unshuffle"):
            return node.op.removeprefix("pixel_")
        if traits.concatenates:
            return "cat" if on_channels and all(map(self._is_image, node.reads)) else None
        if node.op in ("slice", "gather") and on_channels:
            return "selection" if self._selected(node) is not None else None
        alone = traits.channelwise and keeps_channels(node, self.values[node.x], self.values[node.name])
        constant_terms = all(
            name in self.graph.constants for name in node.inputs[1:] if name and name != node.residual
        )
        return "channelwise" if alone and constant_terms else None

    def _gives_floats(self, node: Node) -> bool:
        """Whether it is a dense convolution of an int8 image, with a float result."""
        is_dense = (
            node.traits.weighted and node.traits.channel_axis == 1 and node.options.get("groups", 1) == 1
        )
        return is_dense and "dtype" in node.options and self._is_image(node.x)

    def _count(self, name: str) -> int:
        return self.values[name].shape[1]

    def _full_width(self, node: Node) -> list[str]:
        """The computed operands that have all the result's channels."""
        computed = [name for name in node.activations if name not in self.graph.constants]
        images = computed if _broadcasts(node) else filter(None, (node.x, node.residual))
        return [name for name in images if self._count(name) == self._count(node.name)]

    def _same_layout(self, node: Node) -> list[str]:
        """The inputs that have the same layout as the result."""
        kind = self._kind(node)
        inputs = self._full_width(node) if kind in ("channelwise", "depthwise") else []
        return inputs + ([node.residual] if kind in ("dense", "depthwise") and node.residual else [])

    def _layout(self, name: str) -> Layout:
        return self.layouts.get(name) or tuple(range(self._count(name)))

    def _compact(self, name: str) -> Layout:
        """The layout in which ops other than dense convolutions read a value."""
        return _aligned(range(self._count(name))) if name in self.sparse else self._layout(name)

    def _padded(self, name: str) -> Layout:
        """A few channels of a whole image are padded only to one word, or holes would be most of it."""
        count, is_pooled = self._count(name), set(self.values[name].shape[2:]) == {1}
        if count > FIRST_LAYER_CHANNELS or is_pooled:
            return _aligned(range(count))
        return (*range(count), *[HOLE] * (power_of_two(count) - count))

    def _laid_out(self, node: Node, layout: Layout) -> Node:
        if node.options.get("qparams") and node.op != "reinterpret":
            node = node.with_options(qparams=_spread(node.options["qparams"], layout))
        self.layouts[node.name] = layout
        if len(layout) % VECTOR == 0 and node.name not in self.sparse:
            self.wanted.setdefault(self.groups.root(node.name), layout)
        return node

    def _dense(self, node: Node, writes: Layout = ()) -> tuple[Node, Layout]:
        x = node.x
        reads = self._layout(x)
        if "input_qparams" not in node.options and len(reads) > FIRST_LAYER_CHANNELS:
            reads = _aligned(reads)
        writes = writes or self.wanted.get(self.groups.root(node.name)) or self._padded(node.name)
        inner, outer = (0, 1) if node.traits.transposed else (1, 0)
        weight = _take(_take(self.graph.constants[node.weight], inner, reads), outer, writes)
        if HOLE in reads:
            zero = torch.tensor(weight.qparams.zero_point, dtype=weight.dtype)
            zero = zero.view(channel_shape(weight.qparams, len(weight.shape)))
            holes = (torch.tensor(reads) == HOLE).view(-1, *[1] * (len(weight.shape) - 1 - inner))
            weight = QTensor(torch.where(holes, zero, weight.data), weight.qparams)
        return self._weighted(node, weight, reads, writes), writes

    def _depthwise(self, node: Node) -> tuple[Node, Layout]:
        reads = self._compact(node.x)
        each = self._count(node.name) // self._count(node.x)
        writes = tuple(HOLE if c == HOLE else c * each + i for c in reads for i in range(each))
        weight = _take(self.graph.constants[node.weight], 0, writes)
        return self._weighted(node, weight, reads, writes).with_options(groups=len(reads)), writes

    def _grouped(self, node: Node) -> tuple[Node, Layout]:
        reads, writes = self._grouped_layouts(node)
        weight = _take(self.graph.constants[node.weight], 0, writes)
        node = self._weighted(node, weight, reads, writes)
        return node.with_options(groups=len(reads) // weight.shape[1]), writes

    def _grouped_layouts(self, node: Node) -> tuple[Layout, Layout]:
        """Whole groups of holes, if a few of them align both sides."""
        groups, counts = node.options["groups"], (self._count(node.x), self._count(node.name))
        totals = range(groups, 2 * groups + 1)
        total = next((n for n in totals if all(c // groups * n % VECTOR == 0 for c in counts)), groups)
        reads, writes = ((*range(c), *[HOLE] * (c // groups * total - c)) for c in counts)
        return reads, writes

    def _weighted(self, node: Node, weight: QTensor, reads: Layout, writes: Layout) -> Node:
        return node.with_inputs(
            x=self._stored(node.x, reads),
            weight=self._constant(weight, node.weight),
            bias=node.bias and self._vector(node.bias, writes),
            residual=node.residual and self._stored(node.residual, writes),
            slope=node.slope and self._vector(node.slope, writes),
        )

    def _vector(self, name: str, layout: Layout) -> str:
        """A constant with a value for each channel, or one for all."""
        vector: Any = self.graph.constants[name]
        return (
            name if vector.numel() == 1 < max(layout) + 1 else self._constant(_take(vector, 0, layout), name)
        )

    def _constant(self, value: Any, like: str) -> str:
        return like if value is self.graph.constants[like] else self.graph.constant(value, like)

    def _channelwise(self, node: Node) -> tuple[Node, Layout]:
        wide, rank = self._full_width(node), len(self.values[node.name].shape)
        if node.op == "reinterpret":
            layout = self._layout(wide[0])
            self.sparse |= {node.name} if wide[0] in self.sparse else set()
            return node.with_options(qparams=_spread(node.options["qparams"], layout)), layout
        # The largest operand stays as it is.
        layout = self._compact(max(wide, key=lambda name: self.values[name].data.numel()))

        def operand(name: str) -> str:
            if name in wide:
                return self._stored(name, layout)
            if name not in self.graph.constants:
                return self.plain(name)
            constant = self.graph.constants[name]
            dim = 0 if name in (node.weight, node.bias, node.slope) else len(constant.shape) - rank + 1
            if name == node.table or dim < 0 or constant.shape[dim] != self._count(node.name):
                return name
            return self._constant(_take(constant, dim, layout), name)

        return replace(node, inputs=tuple(name and operand(name) for name in node.inputs)), layout

    def _cat(self, node: Node) -> tuple[Node, Layout]:
        inputs, layout, first = [], list[int](), 0
        for name in node.reads:
            part = self._compact(name)
            inputs.append(self._stored(name, part))
            layout += [HOLE if c == HOLE else first + c for c in part]
            first += self._count(name)
        return replace(node, inputs=tuple(inputs)), tuple(layout)

    def _shuffle_layouts(self, node: Node) -> tuple[Layout, Layout]:
        """Of the input and the result, with which a shuffle moves whole runs of channels."""
        writes, places = self._padded(node.name), self._count(node.x) // self._count(node.name)
        return _stacked(writes, places, node.options.get("mode")), writes

    def _shuffle(self, node: Node) -> tuple[Node, Layout]:
        reads, writes = self._shuffle_layouts(node)
        if self._layout(node.x) == reads:
            return node.with_options(mode="DCR"), writes
        return node.with_inputs(x=self.plain(node.x)), tuple(range(self._count(node.name)))

    def _unshuffle(self, node: Node) -> tuple[Node, Layout]:
        reads = self._compact(node.x)
        writes = _stacked(reads, node.options["downscale_factor"] ** 2, node.options.get("mode"))
        return node.with_inputs(x=self._stored(node.x, reads)).with_options(mode="DCR"), writes

    def _selected(self, node: Node) -> Sequence[int] | None:
        """The channels that a slice or gather takes, if they are known and distinct."""
        if node.index:
            index: Any = self.graph.constants.get(node.index)
            return index.tolist() if index is not None and len(index.unique()) == len(index) else None
        bounds = [node.options.get(key) for key in ("start", "stop", "step")]
        return range(self._count(node.x))[slice(*bounds)] if len(node.reads) == 1 else None

    def _selection(self, node: Node) -> tuple[Node, Layout]:
        places = {channel: place for place, channel in enumerate(self._selected(node) or ())}
        layout = tuple(places.get(channel, HOLE) for channel in self._layout(node.x))
        used = [index for index, channel in enumerate(layout) if channel != HOLE]
        start, stop = used[0], used[-1] + 1
        if len(layout) % VECTOR == 0:
            start, stop = start - start % VECTOR, stop + -stop % VECTOR
        layout = layout[start:stop]
        if len(layout) > len(_aligned(used)):
            self.sparse.add(node.name)
        part = node.x
        if len(layout) < len(self._layout(part)):
            part = self.add("slice", part, name=f"{node.name}.part", dim=1, start=start, stop=stop)
        qparams = _spread(self.values[node.name].qparams, layout)
        return replace(node, op="reinterpret", inputs=(part,), options={"qparams": qparams}), layout

    def plain(self, name: str) -> str:
        return self._stored(name, tuple(range(self._count(name)))) if name in self.layouts else name

    def _stored(self, name: str, layout: Layout) -> str:
        """The value `name` in the given layout."""
        if layout == self._layout(name):
            return name
        if (name, layout) not in self.copies:
            self.copies[name, layout] = self._rearranged(name, layout)
        return self.copies[name, layout]

    def _rearranged(self, name: str, layout: Layout) -> str:
        x, present = self.values[name], self._layout(name)
        if name in self.graph.constants:
            return self.graph.constant(_take(self.graph.constants[name], 1, layout), name)
        places = {channel: place for place, channel in enumerate(present)}
        index = [places[channel] for channel in _filled(layout)]
        label, spatial = f"{name}.channels", len(x.shape) - 2
        # Moving bytes needs no scales, and with these a convolution copies them exactly.
        unit = QParams(1.0, 0, x.dtype)
        stored = self.add("reinterpret", name, name=f"{name}.bytes", qparams=unit)
        if present[index[0] :][: len(layout)] == layout:
            moved = self.add("slice", stored, name=label, dim=1, start=index[0], stop=index[0] + len(layout))
        elif layout[: len(present)] == present:
            amounts = (*[0] * (2 * spatial + 1), len(layout) - len(present))
            moved = self.add("pad", stored, name=label, pad=amounts)
        elif (
            len(present) % VECTOR == len(layout) % VECTOR == 0
            and max(len(present), len(layout)) <= _WIDEST_COPY
        ):
            ones = torch.eye(len(present), dtype=torch.int8)[index].view(len(index), -1, *[1] * spatial)
            weight = self.graph.constant(QTensor(ones, QParams(1.0)), f"{label}.weight")
            moved = self.add("conv", stored, weight, name=label, qparams=unit)
        else:
            positions = self.graph.constant(torch.tensor(index), f"{label}.index")
            moved = self.add("gather", stored, positions, name=label, dim=1)
        return self.add("reinterpret", moved, name=f"{name}.stored", qparams=_spread(x.qparams, layout))


def _broadcasts(node: Node) -> bool:
    return node.traits.pointwise and len(node.activations) > 1


def _aligned(layout: Sequence[int]) -> Layout:
    return (*layout, *[HOLE] * (-len(layout) % VECTOR))


def _stacked(large: Layout, places: int, mode: str | None) -> Layout:
    """A shuffle's small image, if it holds the `large` one's layout for each pixel of a block in turn."""
    channel_step, pixel_step = (1, max(large) + 1) if mode == "DCR" else (places, 1)
    return tuple(
        HOLE if c == HOLE else c * channel_step + p * pixel_step for p in range(places) for c in large
    )


def _filled(layout: Layout) -> list[int]:
    """A hole repeats the channel before it, so that its weights and parameters are valid ones."""
    last = next(channel for channel in layout if channel != HOLE)
    return [last := (last if channel == HOLE else channel) for channel in layout]


def _spread(q: QParams, layout: Layout) -> QParams:
    return q if q.channels == 1 else select_channels(q, _filled(layout))


def _take(constant: Any, dim: int, layout: Layout) -> Any:
    """A constant with its axis `dim` in this layout."""
    if layout == tuple(range(constant.shape[dim])):
        return constant
    index = torch.tensor(_filled(layout))
    if isinstance(constant, torch.Tensor):
        return constant.index_select(dim, index)
    q = constant.qparams
    along = q.axis is not None and q.axis % len(constant.shape) == dim
    return QTensor(constant.data.index_select(dim, index), _spread(q, layout) if along else q)
