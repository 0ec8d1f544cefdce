"""The launches of a layer with weights: staging, folding, and the kernel that its configuration names."""

from typing import Any

import torch

from gpuq.gpus import Gpu
from gpuq.kernels.depthwise import Strips, conv_depthwise
from gpuq.kernels.gemm import Gemm, conv_gemm, conv_gemm_persistent
from gpuq.kernels.sums import reduce_splits
from gpuq.kernels.tma import Boxes, conv_tma
from gpuq.plans import tables
from gpuq.plans.config import Config
from gpuq.plans.conv import cost, tiles, weights
from gpuq.plans.conv.ending import sink_and_ending
from gpuq.plans.conv.layer import Layer, as_image, layers
from gpuq.plans.conv.staging import staged_input
from gpuq.plans.pixels import as_pixel_rows, pixel_rows_output, row_pitch
from gpuq.plans.steps import Builder, Const, Descriptor, cdiv, index_type, launch, planner, varies
from gpuq.spec.conv import Conv, ConvTranspose, Linear, Weighted
from gpuq.spec.operand import Operand


def choose(layer: Layer, gpu: Gpu, explicit: Config | None) -> Config:
    """The first of: the caller's configuration, a legal one from the tuning tables, the cost model's."""
    if explicit is not None:
        if objection := tiles.objection(layer, explicit, gpu):
            raise ValueError(f"config {explicit} cannot run this layer ({layer.key}): {objection}")
        return explicit
    tuned = (
        config for config in tables.lookup(gpu, layer.key) if tiles.objection(layer, config, gpu) is None
    )
    return next(tuned, None) or cost.ranked(layer.typical(), gpu)[0]


@planner(Conv, ConvTranspose, Linear)
def _weighted(spec: Weighted, out: Operand, builder: Builder) -> None:
    parts = layers(spec, builder.packed.centered_fits_int8)
    configs = [choose(layer, builder.gpu, builder.config) for layer in parts]
    builder.config = configs[0]
    x = staged_input(spec, parts[0], builder)
    residual = spec.residual and as_pixel_rows(builder, as_image(spec, spec.residual))
    with pixel_rows_output(builder, as_image(spec, out)) as rows:
        for layer, config in zip(parts, configs):
            sink, ending = sink_and_ending(spec, layer, rows, residual, config.ptx, builder)
            shared = {
                "warps": config.warps,
                "stages": config.stages,
                "sink": sink,
                "in_size": layer.in_size,
                "out_size": layer.out_size,
                "S": layer.slide,
                "E": ending,
            }
            _KERNELS[config.kernel](layer, config, x, shared, builder)


def _matrix(layer: Layer, config: Config, builder: Builder) -> torch.Tensor:
    # Most tiles divide this pitch and so share one copy. The others read further, to zeros of their own.
    pitch = max(cdiv(layer.k, 128) * 128, config.split_k * tiles.steps(layer, config) * config.block_k)
    return builder.keep(
        ("matrix", layer.arrangement, layer.width, pitch),
        lambda: weights.matrix(builder.packed, layer, pitch),
    )


def _gemm(layer: Layer, config: Config, x: Operand, shared: dict[str, Any], builder: Builder) -> None:
    matrix = _matrix(layer, config, builder)
    partial_sums = None
    if config.split_k > 1:
        partial_sums = builder.scratch((layer.pixels, config.split_k, layer.channels), torch.int32)
    index = index_type(
        x, partial_sums, Operand(0, matrix.shape, matrix.stride(), torch.int8), *shared["sink"][:2]
    )
    gemm = Gemm(
        layer.depth,
        layer.width,
        layer.groups,
        row_pitch(x),
        layer.alignment,
        matrix.shape[1],
        layer.pointwise,
        layer.padding,
        config.block_m,
        config.block_n,
        config.block_k,
        tiles.steps(layer, config),
        config.split_k,
        index,
    )
    shared |= {
        "x": x,
        "weights": matrix,
        "pixels": layer.pixels,
        "G": gemm,
        "multiplies": cost.multiplies(layer, config),
    }
    columns = tiles.column_tiles(layer, config)
    if config.persistent:
        builder.add(
            launch(conv_gemm_persistent, [columns * cost.walkers(layer, config, builder.gpu)], **shared)
        )
        return

    zero_points = None
    if layer.weight_zero_points:
        key = ("zero points", layer.arrangement.transposed_groups)
        zero_points = builder.keep(key, lambda: weights.zero_points(builder.packed, layer))
    scatter = layer.scatter and (shared["sink"][0].shape[2:], *layer.scatter)
    grid = [columns * tiles.row_tiles(layer, config), config.split_k]
    # A long loop stays rolled, and so keeps its registers few, only if its count is not compiled in.
    shared["steps"] = Const(gemm.steps) if gemm.steps <= 4 else gemm.steps
    builder.add(
        launch(
            conv_gemm,
            grid,
            weight_zero_points=zero_points,
            partial_sums=partial_sums,
            scatter=scatter,
            **shared,
        )
    )
    if partial_sums is not None:
        builder.add(
            launch(
                reduce_splits,
                [cdiv(layer.pixels, 8), cdiv(layer.channels, 128)],
                warps=2,
                partial_sums=partial_sums,
                sink=shared["sink"],
                pixels=layer.pixels,
                E=shared["E"],
                SPLITS=config.split_k,
                BLOCK_M=8,
                BLOCK_N=128,
                INDEX=index,
            )
        )


def _tma(layer: Layer, config: Config, x: Operand, shared: dict[str, Any], builder: Builder) -> None:
    matrix, box, cuts = _matrix(layer, config, builder), tiles.box(layer, config.block_m), tiles.cuts(layer)
    (height, width), pitch = layer.in_size, row_pitch(x)
    strides = (height * width * pitch, width * pitch, pitch, 1)
    border_sums = None
    if layer.padding == "row":
        key = ("border sums", layer.arrangement, cuts)
        border_sums = builder.keep(key, lambda: weights.border_sums(builder.packed, layer, cuts))
    index = index_type(*shared["sink"][:2])
    builder.add(
        launch(
            conv_tma,
            [tiles.column_tiles(layer, config) * tiles.row_tiles(layer, config)],
            multiplies=cost.multiplies(layer, config),
            x=Descriptor(x, (layer.batch, height, width, layer.depth), strides, (*box, config.block_k)),
            weights=Descriptor(
                matrix, tuple(matrix.shape), matrix.stride(), (config.block_n, config.block_k)
            ),
            border_sums=border_sums,
            x_zero_point=x.params.zero_point,
            images=layer.batch,
            B=Boxes(layer.depth, box, config.block_m, config.block_n, config.block_k, cuts, index),  # type: ignore[arg-type]
            **shared,
        )
    )


def _depthwise(layer: Layer, config: Config, x: Operand, shared: dict[str, Any], builder: Builder) -> None:
    s, height = layer.slide, config.block_k
    rows_at_once = s.kernel[0] if s.kernel[0] <= tiles.UNROLLED_ROWS else 1
    rows = sorted(
        {row * s.stride[0] + tap * s.dilation[0] for row in range(height) for tap in range(rows_at_once)}
    )
    strips = Strips(
        layer.width,
        row_pitch(x),
        varies(x.params.zero_point),
        config.block_m,
        config.block_n,
        height,
        rows_at_once,
        tuple(rows),
        index_type(x, *shared["sink"][:2]),
    )
    if height > 1:  # the last strip reaches past the image
        shared["S"] = s._replace(padded=(True, *s.padded[1:]))
    builder.add(
        launch(
            conv_depthwise,
            [tiles.column_tiles(layer, config) * tiles.row_tiles(layer, config)],
            x=x,
            weights=builder.keep(
                ("by tap", layer.arrangement), lambda: weights.by_tap(builder.packed, layer)
            ),
            x_zero_point=x.params.zero_point,
            strips=tiles.strips(layer, config),
            D=strips,
            **shared,
        )
    )


_KERNELS = {"gemm": _gemm, "tma": _tma, "depthwise": _depthwise}
