"""The configurations that can run a layer, ranked by an estimate of their time.

The estimate comes from traffic, waves and occupancy. Its constants are published figures of the H100 and
counts of machine instructions. They have not been fitted to timings.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import hypot, prod

from gpuq.core.config import Config
from gpuq.gpus import Gpu
from gpuq.ops.conv.chain import DenseChain, DepthwiseChain
from gpuq.ops.conv.depthwise import Depthwise
from gpuq.ops.conv.float_gemm import FloatGemm
from gpuq.ops.conv.gemm import Gemm, PersistentGemm
from gpuq.ops.conv.halo import HaloChain
from gpuq.ops.conv.hopper import Hopper
from gpuq.ops.conv.hopper_chain import HopperChain
from gpuq.ops.conv.kernel import LOAD_LATENCY_SECONDS, Kernel
from gpuq.ops.conv.layer import Layer
from gpuq.ops.conv.pooled import ConvMaxPool, DepthwiseMean
from gpuq.ops.conv.reuse import ReusingGemm
from gpuq.ops.conv.tma import Tma
from gpuq.runtime.launches import cdiv, power_of_two

KERNELS: dict[str, type[Kernel]] = {
    "gemm": Gemm,
    "gemm persistent": PersistentGemm,
    "gemm reuse": ReusingGemm,
    "float_gemm": FloatGemm,
    "tma": Tma,
    "hopper": Hopper,
    "hopper_chain": HopperChain,
    "depthwise": Depthwise,
    "chain": DenseChain,
    "depthwise_chain": DepthwiseChain,
    "halo_chain": HaloChain,
    "conv_max_pool": ConvMaxPool,
    "depthwise_mean": DepthwiseMean,
}
# In a tuning table: the ops of this fused layer were faster in a launch each.
SEPARATE = Config("separate", 1, 1, 1, 1, 1)

LAUNCH_SECONDS = 2.0e-6
L2_OVER_MEMORY_BANDWIDTH = 8 / 3
# Four warps issue in each clock.
INSTRUCTIONS_PER_SECOND = 4 * 32 * 1.7e9
# A thread has 255, and the estimate needs a margin.
MOST_REGISTERS = 220


def kernel_for(layer: Layer, config: Config, gpu: Gpu) -> Kernel:
    form = config.kernel + (" reuse" if config.reuse else " persistent" * config.persistent)
    return (KERNELS.get(form) or KERNELS[config.kernel])(layer, config, gpu)


@dataclass(frozen=True)
class Choices:
    """A layer as the launcher and the tuner see it."""

    layer: Layer

    @property
    def key(self) -> str:
        return self.layer.key

    def objection(self, config: Config, gpu: Gpu) -> str | None:
        sizes = (config.block_m, config.block_n, config.block_k, config.warps)
        if not all(
            type(n) is int and n >= 1 for n in (*sizes, config.stages, config.split_k, config.columns)
        ):
            return "its sizes must be positive integers"
        if config.kernel not in KERNELS:
            return f"the kernels are {', '.join(name for name in KERNELS if name.isidentifier())}"
        if KERNELS[config.kernel].pool != self.layer.pool:
            return "this kernel and this layer do not end in the same pool"
        kernel = kernel_for(self.layer, config, gpu)
        if config.reuse and not kernel.can_reuse:
            return "this kernel has no form with reuse"
        too_large = max(sizes) > 512 or config.block_n > 256 or config.warps > 16
        if too_large or any(n != power_of_two(n) for n in (kernel.dot_rows, *sizes[1:])):
            return "its tile and warps must be powers of two, up to 512x256x512 and 16"
        broken = next((rule for rule, holds in kernel.rules() if not holds), None)
        if broken is None and (
            kernel.shared_memory > gpu.shared_memory or kernel.outputs_per_thread > kernel.most_outputs
        ):
            return "its tile needs more shared memory or registers than the GPU has"
        return broken

    def candidates(self, gpu: Gpu) -> list[Config]:
        """The legal configurations that are worth ranking."""
        form = (bool(self.layer.links), self.layer.pool)
        kinds = [kind for kind in KERNELS.values() if (kind.runs_chains, kind.pool) == form]
        offered = (config for kind in kinds for config in kind.candidates(self.layer, gpu))
        legal = [kernel_for(self.layer, c, gpu) for c in offered if self.objection(c, gpu) is None]
        fitting = [kernel for kernel in legal if kernel.registers <= MOST_REGISTERS]
        return [kernel.config for kernel in [k for k in fitting if k.is_efficient] or fitting]

    def ranked(self, gpu: Gpu) -> tuple[Config, ...]:
        return ranking(Choices(self.layer.typical()), gpu)

    def idles_the_card(self, gpu: Gpu) -> bool:
        """Whether a fused layer's larger tiles leave idle what the plain layer would fill."""

        def fills(layer: Layer) -> bool:
            return any(kernel_for(layer, c, gpu).fills_the_card for c in Choices(layer).ranked(gpu)[:1])

        layer = self.layer
        plain = replace(layer, links=(), pool=None, windows=None, stored=True)
        return layer != plain and not fills(layer) and fills(plain)

    def seconds(self, config: Config, gpu: Gpu) -> float:
        kernel = kernel_for(self.layer, config, gpu)
        per_processor, cost = kernel.tiles_per_processor, kernel.tile_cost()
        issue = cost.instructions / INSTRUCTIONS_PER_SECOND
        from_l2 = cost.l2_bytes * gpu.processors / (L2_OVER_MEMORY_BANDWIDTH * gpu.bandwidth)
        parts = (cost.tensor_seconds, issue)
        busy = max(parts) + min(parts) * kernel.serial_share
        alone = hypot(busy, cost.waits * LOAD_LATENCY_SECONDS)
        waves = cdiv(per_processor, min(kernel.resident_blocks, per_processor))
        # Float inputs take more bytes, in this kernel or else in a pass that quantizes them.
        floats, inputs = self.layer.float_itemsize, self.layer.inputs
        more_bytes = inputs * (floats - 1) if kernel.reads_floats else 0
        is_staged = floats and not kernel.reads_floats
        staging = LAUNCH_SECONDS + inputs * (floats + 1) / gpu.bandwidth if is_staged else 0
        limits = [(_traffic(self.layer, config) + more_bytes) / gpu.bandwidth, waves * alone]
        limits += [per_processor * part for part in (cost.tensor_seconds, issue, from_l2)]
        # The largest limit rules, but the overlap is never perfect.
        return staging + LAUNCH_SECONDS + kernel.serial_seconds + sum(limit**5 for limit in limits) ** (1 / 5)


@lru_cache(maxsize=1024)
def ranking(choices: Choices, gpu: Gpu) -> tuple[Config, ...]:
    """Those that leave most of the card idle come last, after those that overlap nothing."""

    def rank(config: Config) -> tuple[bool, bool, float]:
        kernel = kernel_for(choices.layer, config, gpu)
        return not kernel.fills_the_card, not kernel.overlaps_its_tiles, choices.seconds(config, gpu)

    return tuple(sorted(choices.candidates(gpu), key=rank))


def _traffic(layer: Layer, config: Config) -> float:
    """Bytes to and from memory, if L2 serves all reuse."""
    read = min(prod(layer.in_size), prod(layer.out_size) * layer.slide.taps)
    partial_sums = 8 * config.split_k * (config.split_k > 1)
    inputs = layer.batch * read * layer.groups * layer.depth
    return (
        inputs + layer.pixels * layer.channels * partial_sums + sum(map(_own_traffic, (layer, *layer.links)))
    )


def _own_traffic(layer: Layer) -> float:
    """All but that of its input."""
    per_output = layer.bytes_per_output + (layer.pool == "max") / 4
    shortcut = layer.shortcut.k * (layer.pixels + layer.channels) if layer.shortcut else 0
    return layer.channels * (layer.k + layer.pixels * per_output) + shortcut
