"""A transposed convolution becomes an ordinary one and a pixel shuffle, with the same sums.

Otherwise each phase of its stride is a launch, which reads the whole input again.
"""

from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import torch

from gpuq.core import checks, window
from gpuq.graph.infer import on_meta
from gpuq.graph.ir import Graph, Node
from gpuq.graph.limits import MAX_CHANNELS
from gpuq.graph.passes.rewrite import Replacement, Rewriter, rewrite
from gpuq.packing import channel_shape
from gpuq.quant import QParams, QTensor, select_channels

# The phases then share one window, whose spare taps multiply zeros. Up to about this many channels in all,
# memory bounds the layer even so.
_MOST_WITH_SPARE_TAPS = 128
_GEOMETRY = ("stride", "padding", "output_padding", "dilation")


def shuffle_transposed_convs(graph: Graph, values: dict[str, Any]) -> Graph:
    """Those that enlarge an 8-bit image by exactly their stride. `values` is kept up to date."""

    def rule(rewriter: Rewriter, node: Node) -> Replacement:
        x, y, options = values[node.x], values[node.name], node.options
        are_bytes = all(isinstance(v, QTensor) and v.dtype in checks.BYTES for v in (x, y))
        is_plain = options.get("groups", 1) == 1 and not (node.residual or node.refs)
        if not (are_bytes and is_plain and all(name in graph.constants for name in node.reads[1:])):
            return None
        weight: Any = graph.constants[node.weight]
        (_, channels, *kernel), rank = weight.shape, len(y.shape) - 2
        stride, padding, extra, dilation = map(options.get, _GEOMETRY, (1, 0, 0, 1))
        sliding = window.window(kernel, kernel, stride, dilation, padding)
        factor, extra = sliding.stride[0], checks.per_axis("output_padding", extra, rank, least=0)
        growths = {k + e - sum(sides) for k, e, sides in zip(kernel, extra, sliding.padding)}
        if factor == 1 or {*sliding.stride, *growths} != {factor} or max(sliding.dilation) > 1:
            return None
        # The inputs before and after its own that a block of outputs reads.
        reach = [
            ((k - 1 - crop) // factor, -(-crop // factor)) for k, (crop, _) in zip(kernel, sliding.padding)
        ]
        width, taps = channels * factor**rank, prod(sum(sides) + 1 for sides in reach)
        widest = MAX_CHANNELS if taps * factor**rank == prod(kernel) else _MOST_WITH_SPARE_TAPS
        if width > widest or min(map(min, reach)) < 0 or x.qparams.channels > 1:
            return None

        def stacked(q: QParams, axis: int) -> QParams:
            return q if q.axis is None else replace(_repeated(q, factor**rank), axis=axis)

        def constant(value: Any, like: str) -> str:
            values[name := rewriter.graph.constant(value, like)] = on_meta(value)
            return name

        def vector(name: str) -> str | None:
            term: Any = graph.constants.get(name)
            is_shared = term is None or term.numel() < channels
            return name or None if is_shared else constant(term.repeat(factor**rank), name)

        filters = _phase_filters(weight, factor, [crop for crop, _ in sliding.padding], reach)
        kept = {key: value for key, value in options.items() if key not in _GEOMETRY}
        conv = replace(
            node, op="conv", options=kept | {"padding": tuple(reach), "qparams": stacked(y.qparams, 1)}
        )
        filters_name = constant(QTensor(filters, stacked(weight.qparams, 0)), node.weight)
        conv = conv.with_inputs(weight=filters_name, bias=vector(node.bias), slope=vector(node.slope))

        small, unit = y.data.new_empty((len(y.data), width, *x.shape[2:])), QParams(1.0, 0, y.dtype)
        values[name := rewriter.emit(conv)] = QTensor(small, conv.options["qparams"])
        shuffle = {"upscale_factor": factor, "mode": "DCR", "spatial_dims": rank}
        for op, keywords, value in (
            ("reinterpret", {"qparams": unit}, QTensor(small, unit)),
            ("pixel_shuffle", shuffle, QTensor(y.data, unit)),
            ("reinterpret", {"qparams": y.qparams}, y),
        ):
            values[name := rewriter.add(op, name, name=f"{node.name}.{op}", **keywords)] = value
        return name

    return rewrite(graph, rule, "conv_transpose")


def _repeated(q: QParams, times: int) -> QParams:
    return q if q.channels == 1 else select_channels(q, [*range(q.channels)] * times)


def _phase_filters(
    weight: QTensor, factor: int, crops: list[int], reach: list[tuple[int, int]]
) -> torch.Tensor:
    """Those of each place in a block of outputs, one after another. A spare tap holds the zero point."""
    zero = torch.tensor(weight.qparams.zero_point, dtype=weight.dtype)
    zero, filters = zero.view(channel_shape(weight.qparams, len(weight.shape))), []
    for place in product(range(factor), repeat=len(crops)):
        data = weight.data
        for axis, (at, crop, (before, after)) in enumerate(zip(place, crops, reach), 2):
            taps = at + crop - factor * torch.arange(-before, after + 1)
            real = taps.clamp(0, weight.shape[axis] - 1)
            exists = (taps == real).view(-1, *[1] * (data.dim() - 1 - axis))
            data = torch.where(exists, data.index_select(axis, real), zero)
        filters.append(data.transpose(0, 1))
    return torch.cat(filters)
