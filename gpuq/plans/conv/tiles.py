"""The configurations that can run a layer, and what each needs of the GPU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import prod

from gpuq.gpus import Gpu
from gpuq.kernels import INTERPRETED
from gpuq.plans.config import Config
from gpuq.plans.conv.layer import Layer, nearest_batch
from gpuq.plans.steps import cdiv, power_of_two
from gpuq.spec.operand import VECTOR

# The tensor cores saturate, so no block may add up more int8 products than int32 always holds.
_LONGEST_SUM = 2**17 - 1
# A persistent block unrolls its steps, and keeps a tile of weights for each.
_PERSISTENT_STEPS = 4
# A depthwise strip unrolls the kernel's rows up to this many.
UNROLLED_ROWS = 7
_MOST_BORDER_CASES = 256
# A thread has 255, and the estimate needs a margin.
_MOST_REGISTERS = 220


def steps(layer: Layer, config: Config) -> int:
    """The iterations of one block's main loop."""
    if config.kernel == "tma":
        return layer.slide.taps * cdiv(layer.depth, config.block_k)
    return cdiv(layer.k, config.block_k * config.split_k)


def box(layer: Layer, block_m: int) -> tuple[int, int, int]:
    """The (images, rows, columns) of a TMA tile: the box that wastes least, and then the squarest."""
    return _best_box((nearest_batch(layer.batch), *layer.out_size), block_m)


@lru_cache(maxsize=1024)
def _best_box(size: tuple[int, ...], block_m: int) -> tuple[int, int, int]:
    sides = [2**power for power in range(block_m.bit_length())]
    boxes = [
        (block_m // (tall * wide), tall, wide) for tall in sides for wide in sides if tall * wide <= block_m
    ]
    return min(boxes, key=lambda box: (prod(map(cdiv, size, box)), box[0], abs(box[1] - box[2])))


def cuts(layer: Layer) -> tuple[tuple[int, int], ...]:
    """For each axis, how many counts of taps (0 included) can fall before the image, and after it."""
    return tuple(
        (min(cdiv(max(before, 0), dilation), kernel) + 1, min(cdiv(max(after, 0), dilation), kernel) + 1)
        for kernel, _, dilation, (before, after) in zip(*layer.window)
    )


def row_tiles(layer: Layer, config: Config) -> int:
    if config.kernel == "tma":
        return prod(map(cdiv, (layer.batch, *layer.out_size), box(layer, config.block_m)))
    if config.kernel == "depthwise":
        return cdiv(strips(layer, config), config.block_m)
    return cdiv(layer.pixels, config.block_m)


def column_tiles(layer: Layer, config: Config) -> int:
    if config.kernel == "depthwise":
        return cdiv(layer.channels, config.block_n)
    return layer.groups * cdiv(layer.width, config.block_n)


def strips(layer: Layer, config: Config) -> int:
    return layer.batch * cdiv(layer.out_size[0], config.block_k) * prod(layer.out_size[1:])


def outputs_per_thread(config: Config) -> int:
    height = config.block_k if config.kernel == "depthwise" else 1
    return config.block_m * config.block_n * height // (32 * config.warps)


def shared_memory(layer: Layer, config: Config) -> int:
    """An upper bound, in bytes."""
    if config.kernel == "depthwise":
        return 4 * config.block_m * config.block_n
    inputs, outputs = config.block_m * config.block_k, config.block_m * config.block_n
    weights = (config.block_n + 16 * layer.weight_zero_points) * config.block_k
    ending = outputs * (4 if layer.ending == "exact" or config.split_k > 1 else 1)
    if config.persistent:
        in_flight = steps(layer, config) * inputs
        return steps(layer, config) * weights + config.stages * in_flight + ending
    return max(min(config.stages, steps(layer, config) + 1) * (inputs + weights) + inputs, ending)


def registers(layer: Layer, config: Config) -> int:
    """An estimate, per thread."""
    outputs = outputs_per_thread(config)
    if config.kernel == "depthwise":
        per_row = outputs // config.block_k
        return 40 + 3 * outputs // 2 + per_row * min(layer.window.kernel[0], UNROLLED_ROWS)
    # Fitted to compiled kernels. A thread holds constants for a quarter of the tile's channels.
    costly = layer.ending == "costly"
    constants = (
        config.block_n
        // 4
        * (config.persistent + layer.weight_zero_points + layer.extra_constants + 3 * costly)
    )
    per_output = 1.5 + (1.3 if config.persistent else 0.4) * (layer.has_residual + costly)
    loads = (
        config.block_k * (config.block_m / layer.alignment + config.block_n / VECTOR) / (32 * config.warps)
    )
    addresses = max(loads - 12, 0) * (7 if config.stages == 1 else 3)
    return int(24 + constants + addresses + outputs * per_output)


def resident_blocks(layer: Layer, config: Config, gpu: Gpu) -> int:
    by_memory = (gpu.shared_memory + 1024) // (shared_memory(layer, config) + 1024)
    return max(min(by_memory, 2**16 // (32 * config.warps * registers(layer, config)), 48 // config.warps), 1)


def objection(layer: Layer, config: Config, gpu: Gpu) -> str | None:
    """Why `config` cannot run `layer` on `gpu`, or None if it can."""
    sizes = (config.block_m, config.block_n, config.block_k, config.warps)
    if not all(type(n) is int and n >= 1 for n in (*sizes, config.stages, config.split_k)):
        return "its sizes must be positive integers"
    if config.kernel not in (("depthwise",) if layer.depthwise else ("gemm", "tma")):
        return f"this layer runs on {'depthwise' if layer.depthwise else 'gemm or tma'}"
    if (
        any(n != power_of_two(n) for n in sizes)
        or max(sizes) > 512
        or config.block_n > 256
        or config.warps > 16
    ):
        return "its tile and warps must be powers of two, up to 512x256x512 and 16"
    if config.ptx and (INTERPRETED or layer.ending == "exact"):
        return "inline PTX needs a GPU, and a result that is rounded"
    rules = {"gemm": _gemm_rules, "tma": _tma_rules, "depthwise": _depthwise_rules}[config.kernel]
    broken = next((rule for rule, holds in rules(layer, config, gpu) if not holds), None)
    if broken is None and (
        shared_memory(layer, config) > gpu.shared_memory or outputs_per_thread(config) > 128
    ):
        return "its tile needs more shared memory or registers than the GPU has"
    return broken


Rules = Iterator[tuple[str, bool]]


def _dot_rules(layer: Layer, config: Config) -> Rules:
    yield (
        "a tensor-core tile is at least 16x16x32",
        min(config.block_m, config.block_n, config.block_k // 2) >= 16,
    )
    yield "one block's sum could pass int32", steps(layer, config) * config.block_k <= _LONGEST_SUM


def _gemm_rules(layer: Layer, config: Config, gpu: Gpu) -> Rules:
    yield from _dot_rules(layer, config)
    if config.split_k > 1:
        yield "a phase of a transposed convolution is not split", layer.scatter is None
        yield (
            "every split needs a step",
            (config.split_k - 1) * steps(layer, config) * config.block_k < layer.k,
        )
    if config.persistent:
        yield (
            "a persistent block needs a short, whole K",
            steps(layer, config) <= _PERSISTENT_STEPS and config.split_k == 1,
        )
        yield (
            "a persistent block runs plain layers only",
            layer.scatter is None and not layer.weight_zero_points,
        )


def _tma_rules(layer: Layer, config: Config, gpu: Gpu) -> Rules:
    s = layer.slide
    yield "TMA needs sm90 or newer", gpu.capability >= 90
    yield "TMA runs 2-D layers of stride 1 and one group", s.stride == (1, 1) and layer.groups == 1
    yield "TMA runs no transposed layer", not s.spread and not layer.arrangement.transposed_groups
    yield "TMA needs int8 rows of 16 bytes", layer.alignment == VECTOR and not layer.unsigned
    # Triton works around this fault of Blackwell's driver only from 3.8 on.
    yield "TMA misreads small channel slices after sm90", gpu.capability == 90 or not layer.sliced
    yield "TMA needs weights without a zero point", not layer.weight_zero_points
    yield "TMA is neither split nor persistent", config.split_k == 1 and not config.persistent
    yield "a TMA box has sides of up to 256", max(config.block_m, config.block_k) <= 256
    yield "the padding is too wide for TMA", prod(map(prod, cuts(layer))) <= _MOST_BORDER_CASES
    yield from _dot_rules(layer, config)


def _depthwise_rules(layer: Layer, config: Config, gpu: Gpu) -> Rules:
    yield "depthwise is neither split nor persistent", config.split_k == 1 and not config.persistent
    yield "a strip has up to 8 rows, or 1 under a tall kernel", config.block_k <= _tallest_strip(layer)


def _tallest_strip(layer: Layer) -> int:
    return 8 if layer.window.kernel[0] <= UNROLLED_ROWS else 1


def candidates(layer: Layer, gpu: Gpu) -> list[Config]:
    """The legal configurations that are worth ranking. None uses inline PTX."""
    offered = _depthwise_candidates(layer) if layer.depthwise else _dot_candidates(layer, gpu)
    legal = [
        c for c in offered if objection(layer, c, gpu) is None and registers(layer, c) <= _MOST_REGISTERS
    ]
    return [c for c in legal if layer.depthwise or _loads_vectors(layer, c)] or legal


def _loads_vectors(layer: Layer, config: Config) -> bool:
    """A tile with fewer than 16 bytes for each thread is loaded in smaller pieces."""
    return (
        config.block_n * min(config.block_k, config.block_m if layer.has_residual else 256)
        >= 32 * config.warps * VECTOR
    )


def with_ptx(layer: Layer, config: Config, gpu: Gpu) -> list[Config]:
    """The twin of `config` that rounds by inline PTX, if there is one. Only the tuner may pick it."""
    twin = replace(config, ptx=True)
    return [twin] if objection(layer, twin, gpu) is None else []


def _depthwise_candidates(layer: Layer) -> Iterator[Config]:
    for block_n, per_thread, height in product((16, 32, 64, 128), (4, 8, 16), (1, 2, 4, 8)):
        if per_thread * height > (32 if layer.ending == "costly" else 64):
            continue
        if block_n <= max(power_of_two(layer.channels), 16) and height < 2 * layer.out_size[0]:
            yield Config("depthwise", 128 * per_thread // block_n, block_n, height, warps=4, stages=1)


def _dot_candidates(layer: Layer, gpu: Gpu) -> Iterator[Config]:
    def sizes(choices: tuple[int, ...], needed: int) -> list[int]:
        return [n for n in choices if n < 2 * needed] or [choices[0]]

    # 64 rows and four warps are the least that Hopper's own instruction takes.
    tiles = product(sizes((64, 128, 256), layer.pixels), sizes((16, 32, 64, 128, 256), layer.width))
    least_split = power_of_two(cdiv(layer.k, _LONGEST_SUM // 2)) if layer.k > _LONGEST_SUM - 256 else 1
    for (block_m, block_n), block_k, warps in product(tiles, sizes((32, 64, 128, 256), layer.k), (4, 8)):
        config = Config("gemm", block_m, block_n, block_k, warps, split_k=least_split)
        if block_m < 16 * warps or (block_k == 32 and layer.k > 256) or (block_n == 16 and layer.width > 64):
            continue
        count = steps(layer, config)
        for stages in {min(count, stages) for stages in (3, 4)}:
            config = replace(config, stages=stages)
            yield config
            if layer.slide.taps > 1 and block_k <= max(layer.depth, 32):
                yield replace(config, kernel="tma")
            if row_tiles(layer, config) * column_tiles(layer, config) < gpu.processors:
                yield from (
                    replace(config, split_k=least_split * n) for n in (2, 3, 4, 8, 16) if count >= 2 * n
                )
        if (
            layer.slide.taps > 1 and count > 1
        ):  # unpipelined loads go through L1, where the taps share their pixels
            yield replace(config, stages=1)
        yield from (replace(config, persistent=True, stages=stages) for stages in (2, 3))
