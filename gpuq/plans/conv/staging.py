"""Brings a layer's input into the form that its kernel reads."""

from dataclasses import replace
from math import prod

import torch

from gpuq.kernels import formulas
from gpuq.kernels.cells import Cells, gather_cells
from gpuq.plans.conv.layer import Layer, as_image
from gpuq.plans.steps import Builder, cdiv, index_type, launch
from gpuq.plans.stream import add_copy, add_stream, result
from gpuq.quant import RANGES
from gpuq.spec.conv import Conv, Weighted
from gpuq.spec.operand import Operand

_CELLS_PER_PROGRAM = 256


def staged_input(spec: Weighted, layer: Layer, builder: Builder) -> Operand:
    x = as_image(spec, spec.x)
    if layer.staging == "none":
        return x
    if layer.staging == "cells":
        assert isinstance(spec, Conv)
        return _cells(spec, layer, builder)
    # The channels that pad each row stay uninitialized: their weights are zero.
    shape = (x.shape[0], layer.groups * layer.depth, *x.shape[2:])
    rows = builder.scratch(shape, x.params.dtype, channels_last=True)
    real = rows.narrow(1, 0, x.shape[1])
    if x.dtype.is_floating_point:
        add_stream(builder, formulas.quantize, formulas.Options(), real, [x, *result(x.params, len(shape))])
    else:
        add_copy(builder, real, x)
    return replace(rows, params=x.params)


def _cells(spec: Conv, layer: Layer, builder: Builder) -> Operand:
    x = spec.x
    cells = builder.scratch((layer.batch, layer.depth, *layer.in_size), torch.int8, channels_last=True)
    count = layer.batch * prod(layer.in_size)
    (top, _), (left, _) = spec.window.padding
    form = Cells(
        x.shape[1],
        layer.arrangement.cell,  # type: ignore[arg-type]
        (top, left),
        RANGES[x.params.dtype][0],
        _CELLS_PER_PROGRAM,
        index_type(x, cells),
    )
    builder.add(
        launch(
            gather_cells,
            [cdiv(count, _CELLS_PER_PROGRAM)],
            x=x,
            scale=x.params.scale,
            zero_point=x.params.zero_point,
            out=cells,
            cells=count,
            strides=x.strides,
            in_size=x.shape[2:],
            out_size=layer.in_size,
            C=form,
        )
    )
    return replace(cells, params=x.params)
