"""The plan for the parameters of dynamic quantization."""

import torch

from gpuq.kernels.dynamic import dynamic_params, extremes
from gpuq.overlap import overlaps_itself
from gpuq.plans import tiles
from gpuq.plans.steps import Builder, cdiv, launch, planner
from gpuq.plans.stream import add_copy
from gpuq.spec.dynamic import DynamicParams
from gpuq.spec.operand import Operand

# Enough blocks to fill the largest GPU, and few enough for one more to combine their results.
_TILE, _MOST_BLOCKS = 2048, 1024


@planner(DynamicParams)
def _dynamic_params(spec: DynamicParams, out: Operand, builder: Builder) -> None:
    x = spec.x
    if x.span != x.numel or overlaps_itself(x.shape, x.strides):  # only gaps matter, not the order
        x = builder.scratch(x.shape, x.dtype)
        add_copy(builder, x, spec.x)
    blocks = min(cdiv(x.numel, _TILE), _MOST_BLOCKS)
    found = builder.scratch([2 * _MOST_BLOCKS], torch.float32)
    builder.add(launch(extremes, [blocks], found=found, x=x, count=x.numel, T=tiles.tile(x, x, _TILE, _TILE)))
    builder.add(
        launch(
            dynamic_params,
            [1],
            out=out,
            found=found,
            count=2 * blocks,
            lowest=spec.lowest,
            BLOCK=2 * _MOST_BLOCKS,
        )
    )
