"""A depthwise layer and the mean of each of its images, which squeeze-excite starts with.

A block takes some channels through a whole image, so their sums never leave it.
"""

import triton
import triton.language as tl

from gpuq.kernels.dependent import wait_for_inputs
from gpuq.kernels.depthwise import output_pixel, patch_origin, sum_patch
from gpuq.kernels.epilogue import EpilogueArgs, load_constants, load_residual, store_tile
from gpuq.kernels.pool import Parameters, pool_tile, store_mean
from gpuq.kernels.rounding import add_bytes


@triton.jit
def depthwise_mean(
    x: tl.tensor,
    weights: tl.tensor,
    x_zero_point: tl.tensor,
    epilogue: EpilogueArgs,
    out: tl.tensor,
    params: Parameters,
    patches: tl.tensor,
    pixels: tl.tensor,
    in_size: tl.tuple,
    out_size: tl.tuple,
    D: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """`patches` and `pixels` are those of one image."""
    wait_for_inputs()
    image, channels = pool_tile(P)
    image = image.to(D.index_type)
    channel = channels.broadcast_to(D.block_m, D.block_n)
    constants = load_constants(epilogue, channel, E)
    total = tl.zeros((D.block_m, D.block_n), tl.int32)
    for first in tl.range(0, patches, D.block_m, num_stages=1):
        patch = (first + tl.arange(0, D.block_m))[:, None]
        origin = patch_origin(patch, out_size, D)[1]
        live = (patch < patches) & (channels < E.channels)
        sums = sum_patch(x, weights, x_zero_point, epilogue, image, origin, channel, live, in_size, D, S, E)
        for output in tl.static_range(D.height * D.width):
            pixel, inside = output_pixel(image, origin, output // D.width, output % D.width, out_size)
            residual = load_residual(epilogue, pixel, channel, live & inside, E)
            tile = store_tile(sums[output], residual, constants, epilogue, pixel, channel, live & inside, E)
            total = tl.where(live & inside, add_bytes(tile, total, total), total)
    store_mean(total, pixels, out, params, image, channels, P)
