"""Brings a layer's input into the form that its kernel reads."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch

from gpuq.core.operand import Operand
from gpuq.kernels import formulas
from gpuq.kernels.prologue import Gate, InputAffine
from gpuq.kernels.space_to_depth import SpaceToDepth, space_to_depth
from gpuq.ops.affine import Affine
from gpuq.ops.binary import Mul
from gpuq.ops.channel_lookup import ChannelLookup
from gpuq.ops.conv.layer import Layer
from gpuq.ops.conv.stage import Stage
from gpuq.ops.conv.weights import channel_pitch
from gpuq.ops.convert import Quantize
from gpuq.ops.shared.elementwise import add_copy, add_elementwise, limits, result
from gpuq.ops.shared.pixels import as_pixel_rows, row_pitch
from gpuq.quant import RANGES
from gpuq.runtime.launches import Const, Multiple, cdiv, index_type, launch, varies
from gpuq.runtime.plan import Builder

_THREADS = 128
# Enough to outweigh the divisions that find a thread's place.
_PIXELS_PER_THREAD = 16


def staged_input(stage: Stage, layer: Layer, builder: Builder) -> Operand:
    spec = stage.conv
    if isinstance(stage.before, Mul):
        return replace(_image_and_factors(stage.before)[0], params=spec.x.params)
    if isinstance(stage.before, Affine):
        return stage.before.x
    x = spec.as_image(spec.x)
    if layer.staging == "none":
        return x
    if layer.staging == "space_to_depth":
        return _in_blocks(stage, layer, builder)
    # The channels that pad each row stay uninitialized: their weights are zero.
    shape = (x.shape[0], layer.groups * layer.depth, *x.shape[2:])
    rows = builder.scratch(shape, x.params.dtype, channels_last=True)
    real = rows.narrow(1, 0, x.shape[1])
    if x.dtype.is_floating_point:
        add_elementwise(
            builder, formulas.quantize, formulas.Options(), real, [x, *result(x.params, len(shape))]
        )
    else:
        add_copy(builder, real, x)
    return replace(rows, params=x.params)


def gate_of(stage: Stage, builder: Builder) -> Gate | None:
    if not isinstance(stage.before, Mul):
        return None
    (x, factors), y = _image_and_factors(stage.before), stage.before.y
    (x_scales, x_zero_points), (scales, zero_points) = x.params.values(), factors.params.values()

    rows = as_pixel_rows(builder, factors)
    return Gate(
        rows,
        Multiple(row_pitch(rows)),
        prod(x.shape[2:]),
        _per_channel(stage, x_zero_points, builder),
        _per_channel(stage, zero_points, builder),
        _per_channel(stage, x_scales * scales / y.values()[0], builder),
        y.zero_point,
    )


def affine_of(stage: Stage, builder: Builder) -> tuple[InputAffine, formulas.Options] | None:
    if not isinstance(affine := stage.before, Affine):
        return None
    y, scales = affine.y, affine.y.values()[0]
    x_scales, x_zero_points, y_scales, reciprocals = (
        _per_channel(stage, values, builder) for values in (*affine.x.params.values(), scales, 1 / scales)
    )
    low, high, _ = limits(y, affine.finish)
    arguments = InputAffine(
        x_scales, x_zero_points, y_scales, reciprocals, affine.weight, affine.bias, y.zero_point, low, high
    )
    return arguments, affine.formula_options(builder.gpu)


def _per_channel(stage: Stage, values: np.ndarray, builder: Builder) -> torch.Tensor:
    """One float32 or int32 for each of the layer's inputs. The last step of the last split ends within it."""
    weight, dtype = stage.conv.weight, torch.float32 if values.dtype.kind == "f" else torch.int32
    padded = np.resize(values, 2 * channel_pitch(stage.conv.x.shape[1]))
    device = builder.packed(weight).device
    return builder.derive(
        weight,
        ("prologue", dtype, values.tobytes()),
        lambda: torch.tensor(padded, dtype=dtype, device=device),
    )


def image_first(terms: Iterable[Any]) -> list[Any]:
    """Squeeze-excite's multiply takes its image and its factors in either order."""
    return sorted(terms, key=lambda term: -prod(term.shape))


def _image_and_factors(product: Any) -> list[Operand]:
    return image_first((product.a, product.b))


def _in_blocks(stage: Stage, layer: Layer, builder: Builder) -> Operand:
    """A quantize before the layer has the same zero point, but may have a scale for each channel."""
    spec, before = stage.conv, stage.before
    x = before.x if isinstance(before, (Quantize, ChannelLookup)) else spec.x
    q, scaled = spec.x.params, before.y if isinstance(before, Quantize) else spec.x.params
    blocks = builder.scratch((layer.batch, layer.depth, *layer.in_size), torch.int8, channels_last=True)
    rows = max(_PIXELS_PER_THREAD // prod(layer.arrangement.block), 1)
    count = layer.batch * cdiv(layer.in_size[0], rows) * layer.in_size[1]
    (top, _), (left, _) = spec.geometry.window.padding
    form = SpaceToDepth(
        before.channels if isinstance(before, ChannelLookup) else tuple(range(x.shape[1])),
        layer.arrangement.depth,
        layer.arrangement.block,  # type: ignore[arg-type]
        layer.depth // 4,
        (top, left),
        varies(scaled.scale),
        scaled.is_moderate,
        RANGES[q.dtype][0],
        rows,
        _THREADS,
        index_type(x, blocks),
    )
    builder.add(
        launch(
            space_to_depth,
            [cdiv(count, _THREADS)],
            x=x,
            table=before.table if isinstance(before, ChannelLookup) else None,
            scale=scaled.scale,
            zero_point=q.zero_point,
            out=blocks,
            count=count,
            # The steps between neighbours are compiled in, where they become offsets of the loads.
            strides=(x.strides[0], *(Const(n) if n <= 4 else n for n in x.strides[1:])),
            in_size=x.shape[2:],
            out_size=layer.in_size,
            C=form,
        )
    )
    return replace(blocks, params=q)
