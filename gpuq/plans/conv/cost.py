"""Ranks configurations by an estimate of their time, from traffic, waves and occupancy.

The constants are published figures of the H100 and counts of machine instructions. They have not been
fitted to measurements.
"""

from functools import lru_cache
from math import prod

from gpuq.gpus import Gpu
from gpuq.plans.config import Config
from gpuq.plans.conv import tiles
from gpuq.plans.conv.layer import Layer
from gpuq.plans.steps import cdiv
from gpuq.spec.operand import VECTOR

LAUNCH_SECONDS = 2.0e-6
LOAD_LATENCY_SECONDS = 0.5e-6
L2_OVER_MEMORY_BANDWIDTH = 1.8
# Four warps issue in each clock.
INSTRUCTIONS_PER_SECOND = 4 * 32 * 1.7e9
INSTRUCTIONS_PER_OUTPUT = {"exact": 4, "plain": 10, "costly": 30}
INSTRUCTIONS_PER_RESIDUAL = 5
INSTRUCTIONS_PER_BLOCK_THREAD = 150


@lru_cache(maxsize=1024)
def ranked(layer: Layer, gpu: Gpu) -> tuple[Config, ...]:
    """The candidates, the most promising first."""
    return tuple(sorted(tiles.candidates(layer, gpu), key=lambda config: seconds(layer, config, gpu)))


def seconds(layer: Layer, config: Config, gpu: Gpu) -> float:
    count = tiles.row_tiles(layer, config) * tiles.column_tiles(layer, config) * config.split_k
    per_processor = cdiv(count, gpu.processors)
    resident = min(tiles.resident_blocks(layer, config, gpu), per_processor)
    tensor, instructions, loaded, waits = (_depthwise_tile if layer.depthwise else _dot_tile)(
        layer, config, gpu
    )
    issue = instructions / INSTRUCTIONS_PER_SECOND
    from_l2 = loaded * gpu.processors / (L2_OVER_MEMORY_BANDWIDTH * gpu.bandwidth)
    # A block does these one after another, so only other resident blocks fill its gaps.
    alone = tensor + issue + waits * LOAD_LATENCY_SECONDS
    waves = cdiv(per_processor, resident)
    limits = [traffic(layer, config) / gpu.bandwidth, waves * alone]
    limits += [per_processor * part for part in (tensor, issue, from_l2)]
    # The largest limit rules, but the overlap is never perfect.
    return LAUNCH_SECONDS * (1 + (config.split_k > 1)) + sum(limit**3 for limit in limits) ** (1 / 3)


def traffic(layer: Layer, config: Config) -> int:
    """Bytes to and from memory, if L2 serves all reuse."""
    inputs = (
        layer.batch
        * min(prod(layer.in_size), prod(layer.out_size) * layer.slide.taps)
        * layer.groups
        * layer.depth
    )
    per_output = (
        (4 if layer.ending == "exact" else 1) + layer.has_residual + 8 * config.split_k * (config.split_k > 1)
    )
    return inputs + layer.channels * layer.k + layer.pixels * layer.channels * per_output


def multiplies(layer: Layer, config: Config) -> int:
    """What the tensor cores are given, with the lanes that padding wastes."""
    count = tiles.row_tiles(layer, config) * tiles.column_tiles(layer, config) * config.split_k
    return count * config.block_m * config.block_n * config.block_k * tiles.steps(layer, config)


def _ending_instructions(layer: Layer) -> int:
    return INSTRUCTIONS_PER_OUTPUT[layer.ending] + INSTRUCTIONS_PER_RESIDUAL * layer.has_residual


def _dot_tile(layer: Layer, config: Config, gpu: Gpu) -> tuple[float, float, float, float]:
    """One tile's tensor-core seconds, thread instructions, bytes from L2, and load latencies waited."""
    m, n, steps, threads = config.block_m, config.block_n, tiles.steps(layer, config), 32 * config.warps
    k = steps * config.block_k
    # Every instruction reads 64 rows of inputs from shared memory, which a narrow tile does not amortize.
    tensor = 2 * m * n * k * gpu.processors / gpu.int8_rate * (1 + 64 / n) / 1.25
    weights = 0 if config.persistent else n * k
    loads = m * k / layer.alignment * (4 if layer.pointwise else 10) + weights / VECTOR * 4
    loaded = m * k * max(32 / min(config.block_k, layer.depth * layer.window.kernel[-1]), 1) + weights
    ending = _ending_instructions(layer)
    if config.kernel == "tma":
        loads = 0
        if layer.padding == "row":
            ending, loaded = ending + 2, loaded + 4 * m * n
    if layer.unsigned or config.kernel == "tma":  # the inputs pass through registers
        loads += m * k / (4 if layer.unsigned else VECTOR)
        tensor *= 1.1
    instructions = loads + m * n * ending + threads * 40 * steps
    loaded += m * n * (1 + layer.has_residual) * max(32 / n, 1)
    if config.persistent:
        per_block = cdiv(tiles.row_tiles(layer, config), walkers(layer, config, gpu))
        start = 1 / per_block
        waits = 2 * start + 0.5 / (config.stages - 1 or 0.5)
        return (
            tensor,
            instructions + threads * INSTRUCTIONS_PER_BLOCK_THREAD * start,
            loaded + n * k * start,
            waits,
        )
    waits = 2 + layer.has_residual + (steps - 1) / (config.stages - 1 or 0.5) + 0.15 * steps
    return tensor, instructions + threads * INSTRUCTIONS_PER_BLOCK_THREAD, loaded, waits


def walkers(layer: Layer, config: Config, gpu: Gpu) -> int:
    """How many persistent blocks share the tiles of one column: as many as are resident at once."""
    resident = gpu.processors * tiles.resident_blocks(layer, config, gpu)
    return min(max(resident // tiles.column_tiles(layer, config), 1), tiles.row_tiles(layer, config))


def _depthwise_tile(layer: Layer, config: Config, gpu: Gpu) -> tuple[float, float, float, float]:
    s, height, threads = layer.slide, config.block_k, 32 * config.warps
    lanes = config.block_m * config.block_n
    columns = s.taps // s.kernel[0]
    rows = len(
        {row * s.stride[0] + tap * s.dilation[0] for row in range(height) for tap in range(s.kernel[0])}
    )
    # Each tap takes a multiply-add, and each loaded value an instruction to unpack.
    per_lane = height * (s.taps + _ending_instructions(layer)) + columns * rows + s.taps
    per_thread = INSTRUCTIONS_PER_BLOCK_THREAD + 12 * (columns * rows + height) + 3 * s.taps
    loaded = lanes * (rows + height) * max(32 / config.block_n, 1)
    return 0.0, lanes * per_lane + threads * per_thread, loaded, 2 + columns / 2
