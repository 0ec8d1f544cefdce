"""Plans for pooling."""

from math import prod
from typing import Any

import triton.language as tl

from gpuq.kernels.pool import Pooling, pool_images, pool_windows
from gpuq.plans.pixels import as_pixel_rows, channel_block, pixel_rows_output, row_pitch, slide
from gpuq.plans.steps import Builder, cdiv, index_type, launch, planner, varies
from gpuq.quant import RANGES
from gpuq.ref.window import Window
from gpuq.spec.operand import VECTOR, Operand
from gpuq.spec.pool import AdaptiveAvgPool, AdaptiveMaxPool, AvgPool, MaxPool, Pool

# One vector of channels for each thread of four warps.
_TILE = 128 * VECTOR
# Windows of up to 3x3 are unrolled, so that all their loads are in flight at once.
_UNROLLED_TAPS = 9


@planner(MaxPool, AvgPool, AdaptiveAvgPool, AdaptiveMaxPool)
def _pool(spec: Pool, out: Operand, builder: Builder) -> None:
    x = as_pixel_rows(builder, spec.x)
    (batch, channels), in_size, out_size = x.shape[:2], x.shape[2:], out.shape[2:]
    window = spec.window if isinstance(spec, (MaxPool, AvgPool)) else _adaptive_window(in_size, out_size)
    taps = prod(window.kernel)
    y = spec.y or x.params
    params = (x.params.scale, x.params.zero_point, y.scale, y.zero_point)
    whole_images = (
        spec.formula not in ("max", "float")
        and prod(out_size) == 1
        and window.kernel == in_size
        and not any(before for before, _ in window.padding)
    )
    # Large images take narrow blocks, which spreads them over more processors.
    block_n = channel_block(channels, VECTOR, 32 if whole_images and taps > 256 else 128)
    block_m = _TILE // block_n
    sum_type = tl.float32 if spec.formula == "float" else tl.int64 if 510 * taps >= 2**31 else tl.int32

    with pixel_rows_output(builder, out) as rows:
        pooling = Pooling(
            spec.formula,
            channels,
            row_pitch(x),
            row_pitch(rows),
            tuple(map(varies, params)),  # type: ignore[arg-type]
            RANGES[out.dtype][0],
            128 * spec.as_uint8,
            block_m,
            block_n,
            index_type(x, rows),
            sum_type,
        )
        shared: dict[str, Any] = {"x": x, "out": rows, "params": params, "P": pooling}
        if whole_images:
            builder.add(launch(pool_images, [batch * cdiv(channels, block_n)], count=taps, **shared))
            return
        pixels = batch * prod(out_size)
        builder.add(
            launch(
                pool_windows,
                [cdiv(pixels, block_m) * cdiv(channels, block_n)],
                pixels=pixels,
                in_size=in_size,
                out_size=out_size,
                counted=_counted(spec, in_size),
                S=slide(window, in_size, out_size),
                UNROLL=taps if taps <= _UNROLLED_TAPS else 1,
                **shared,
            )
        )


def _adaptive_window(in_size: tuple[int, ...], out_size: tuple[int, ...]) -> Window:
    """The largest of the windows. The kernel finds where each one starts and stops."""
    kernel = tuple(
        max(cdiv((i + 1) * m, n) - i * m // n for i in range(n)) for m, n in zip(in_size, out_size)
    )
    ones = (1,) * len(kernel)
    return Window(kernel, ones, ones, ((0, 0),) * len(kernel))


def _counted(spec: Pool, in_size: tuple[int, ...]) -> tuple[tuple[int, int], ...] | None:
    if not isinstance(spec, (MaxPool, AvgPool)):
        return None
    if isinstance(spec, AvgPool) and spec.count_padding:
        return tuple((-before, n + after) for n, (before, after) in zip(in_size, spec.window.padding))
    return tuple((0, n) for n in in_size)
