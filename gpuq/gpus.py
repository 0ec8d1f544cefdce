"""What the launcher knows of a GPU: the one that is present, or a typical card of an architecture."""

from dataclasses import dataclass, replace
from functools import cache

import torch


@dataclass(frozen=True)
class Gpu:
    """`bandwidth` (bytes/s) and `int8_rate` (operations/s) are what a good kernel sustains, not peaks."""

    name: str
    capability: int
    processors: int
    shared_memory: int  # the most that one block may use
    l2_bytes: int
    bandwidth: float
    int8_rate: float

    @property
    def arch(self) -> str:
        return f"sm{self.capability}"

    @property
    def multiplies_from_shared(self) -> bool:
        """Whether its tensor cores read shared memory. The others take their operands from registers."""
        return 90 <= self.capability < 120

    def floor_seconds(self, operations: int, traffic: int) -> float:
        return max(operations / self.int8_rate, traffic / self.bandwidth)


# The rates are three quarters of the published dense int8 peak and nine tenths of the published bandwidth.
TYPICAL = {
    gpu.arch: gpu
    for gpu in (
        Gpu("A100", 80, 108, 163 * 1024, 40 * 2**20, 1.8e12, 470e12),
        Gpu("A10", 86, 72, 99 * 1024, 6 * 2**20, 0.54e12, 190e12),
        Gpu("Jetson AGX Orin", 87, 16, 163 * 1024, 4 * 2**20, 0.18e12, 64e12),
        Gpu("RTX 4090", 89, 128, 99 * 1024, 72 * 2**20, 0.9e12, 500e12),
        Gpu("H100", 90, 132, 227 * 1024, 50 * 2**20, 3.0e12, 1500e12),
        Gpu("B200", 100, 148, 227 * 1024, 126 * 2**20, 7.0e12, 3400e12),
        Gpu("Jetson AGX Thor", 110, 20, 227 * 1024, 32 * 2**20, 0.25e12, 390e12),
        Gpu("RTX 5090", 120, 170, 99 * 1024, 96 * 2**20, 1.6e12, 630e12),
    )
}

# The interpreter runs one block at a time, so it is planned for as one processor of an H100.
INTERPRETER = replace(
    TYPICAL["sm90"], name="interpreter", processors=1, int8_rate=1500e12 / 132, bandwidth=3e12 / 132
)


def typical(arch: str) -> Gpu:
    if arch not in TYPICAL:
        raise ValueError(f"arch must be one of {', '.join(TYPICAL)}, got {arch!r}")
    return TYPICAL[arch]


@cache
def present(index: int) -> Gpu:
    """The CUDA device `index`. Its rates are scaled from the nearest typical card."""
    card = torch.cuda.get_device_properties(index)
    capability = 10 * card.major + card.minor
    if capability < 80:
        raise RuntimeError(
            f"gpuq needs a GPU of compute capability 8.0 (Ampere) or newer, but cuda:{index}, "
            f"{card.name}, has {card.major}.{card.minor}"
        )
    nearest = [gpu for gpu in TYPICAL.values() if gpu.capability <= capability][-1]
    return replace(
        nearest,
        name=card.name,
        capability=capability,
        processors=card.multi_processor_count,
        shared_memory=card.shared_memory_per_multiprocessor - 1024,  # CUDA keeps a kilobyte of each block's
        l2_bytes=card.L2_cache_size,
        # The clock is in kHz, and memory transfers on both of its edges.
        bandwidth=0.9 * 2e3 * card.memory_clock_rate * card.memory_bus_width / 8 or nearest.bandwidth,
        int8_rate=nearest.int8_rate * card.multi_processor_count / nearest.processors,
    )
