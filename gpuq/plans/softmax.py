"""The plan for softmax."""

from math import prod

import torch

from gpuq.kernels.softmax import softmax, softmax_sums, softmax_table
from gpuq.plans import tiles
from gpuq.plans.steps import Builder, cdiv, launch, planner, power_of_two
from gpuq.plans.stream import Pointer, add_stream, result
from gpuq.ref.softmax import headroom
from gpuq.spec.operand import Operand
from gpuq.spec.softmax import Softmax

# The sums take one warp a block, with at most one row a lane.
_LANES, _TILE, _MOST_COLUMNS = 32, 1024, 256


@planner(Softmax)
def _softmax(spec: Softmax, out: Operand, builder: Builder) -> None:
    x, n = spec.x, spec.shape[spec.dim]
    table = builder.scratch([256], torch.int32 if spec.fixed else torch.float32)
    builder.add(
        launch(softmax_table, [1], table=table, x_scale=x.params.scale, beta=spec.beta, headroom=headroom(n))
    )
    others = sorted(set(range(len(x.shape))) - {spec.dim}, key=lambda dim: -x.strides[dim])
    sizes = [x.shape[dim] for dim in others]
    tops = builder.scratch([prod(sizes)], torch.int32)
    totals = builder.scratch([prod(sizes)], torch.int64 if spec.fixed else torch.float32)
    # Long rows share a warp among few, so that a small batch still spreads over the GPU.
    columns = min(power_of_two(n), _MOST_COLUMNS)
    tile = tiles.tile(out, x, columns, min(_TILE, _LANES * columns))
    arguments = tiles.layout(out, x, [*others, spec.dim])
    grid = [cdiv(prod(sizes), tile.rows)]
    builder.add(
        launch(softmax_sums, grid, warps=1, **arguments, tops=tops, totals=totals, table=table, T=tile)
    )

    shape = [1 if dim == spec.dim else size for dim, size in enumerate(x.shape)]
    strides = [prod(sizes[others.index(dim) + 1 :]) if dim in others else 0 for dim in range(len(shape))]
    per_row = tops.view(shape, strides), totals.view(shape, strides)
    add_stream(builder, softmax, None, out, [x, *per_row, Pointer(table), *result(spec.y, len(shape))])
