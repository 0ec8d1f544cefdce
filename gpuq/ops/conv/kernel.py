"""What each convolution kernel tells the launcher: its rules, candidates, needs, cost and launch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gpuq.core.config import Config
from gpuq.core.operand import Operand, Weight
from gpuq.gpus import Gpu
from gpuq.kernels.epilogue import Epilogue, EpilogueArgs
from gpuq.kernels.formulas import Options
from gpuq.kernels.prologue import Gate, InputAffine
from gpuq.ops.conv.layer import Layer
from gpuq.ops.pool.spec import Pool
from gpuq.runtime.launches import cdiv
from gpuq.runtime.plan import Builder

# Each rule in words, and whether it holds.
Rules = Iterator[tuple[str, bool]]

# Thread instructions, counted in the machine code for sm90.
INSTRUCTIONS_PER_BLOCK_THREAD = 150
LOAD_LATENCY_SECONDS = 0.5e-6


class TileCost(NamedTuple):
    tensor_seconds: float
    instructions: float  # of all its threads
    l2_bytes: float
    waits: float  # in latencies of a load


@dataclass(frozen=True)
class Tensors:
    """What a layer's launch reads and writes."""

    x: Operand
    weight: Weight
    args: EpilogueArgs
    epilogue: Epilogue
    shortcut: "Tensors | None" = None
    gate: Gate | None = None
    affine: tuple[InputAffine, Options] | None = None
    links: tuple["Tensors", ...] = ()
    pool: Pool | None = None
    pooled: Operand | None = None  # its result

    @property
    def pointers(self) -> list[Operand | None]:
        """All that are addressed by pixel."""
        others = [pointer for each in (self.shortcut, *self.links) if each for pointer in each.pointers]
        return [self.x, self.args.out, self.args.residual, self.pooled, *others]


@dataclass(frozen=True)
class Kernel(ABC):
    """One layer in one configuration, on one card."""

    layer: Layer
    config: Config
    gpu: Gpu

    runs_chains: ClassVar[bool] = False
    pool: ClassVar[str | None] = None  # the one that it runs after the layer
    reads_floats: ClassVar[bool] = False  # a float input then needs no staging
    can_reuse: ClassVar[bool] = False
    most_outputs: ClassVar[int] = 128  # for each thread

    @classmethod
    @abstractmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        """Configurations that are worth ranking. They need not be legal."""

    @abstractmethod
    def rules(self) -> Rules: ...

    @property
    @abstractmethod
    def shared_memory(self) -> int:
        """An upper bound, in bytes."""

    @property
    @abstractmethod
    def registers(self) -> int:
        """An estimate for each thread."""

    @abstractmethod
    def tile_cost(self) -> TileCost: ...

    @abstractmethod
    def launch(self, tensors: Tensors, builder: Builder) -> None: ...

    @property
    def is_efficient(self) -> bool:
        """False for a candidate that serves only where there is no other."""
        return True

    @property
    def serial_seconds(self) -> float:
        """Of work at the end, which nothing overlaps."""
        return 0

    @property
    def serial_share(self) -> float:
        """Of a block's multiplies and its other instructions, how much of the shorter is not overlapped.

        A group of four warps does them in turn, with loads in flight. Only other groups fill its gaps.
        """
        return min(4 / self.config.warps, 1)

    @property
    def dot_rows(self) -> int:
        """Of each product that a tile is made of."""
        return self.config.block_m

    @property
    def tiles_per_processor(self) -> int:
        return cdiv(self.tiles, self.gpu.processors)

    @property
    def fills_the_card(self) -> bool:
        return 2 * self.tiles >= self.gpu.processors

    @property
    def overlaps_its_tiles(self) -> bool:
        """False where a lone group of warps takes tile after tile, so that nothing runs while it rounds."""
        return self.tiles_per_processor == 1 or self.resident_blocks > 1 or self.config.warps >= 8

    @property
    def row_tiles(self) -> int:
        return cdiv(self.layer.pixels, self.config.block_m)

    @property
    def column_tiles(self) -> int:
        return self.layer.groups * cdiv(self.layer.width, self.config.block_n)

    @property
    def tiles(self) -> int:
        return self.row_tiles * self.column_tiles * self.config.split_k

    @property
    def threads(self) -> int:
        return 32 * self.config.warps

    @property
    def outputs_per_thread(self) -> int:
        return self.config.block_m * self.config.block_n // self.threads

    @property
    def resident_blocks(self) -> int:
        """On one processor. CUDA keeps a kilobyte of shared memory for each."""
        by_memory = (self.gpu.shared_memory + 1024) // (self.shared_memory + 1024)
        return max(min(by_memory, 2**16 // (self.threads * self.registers), 48 // self.config.warps), 1)

    def tile_registers(self, layer: Layer, rows: int, columns: int) -> float:
        """Of a tensor-core tile while it is rounded. A thread has constants for a quarter of its channels."""
        outputs = rows * columns / self.threads
        return (
            24
            + outputs * (1.3 + 0.3 * layer.has_residual + 0.3 * (layer.instructions > 12))
            + columns / 4 * layer.channel_constants
        )

    def shared_arguments(self, tensors: Tensors) -> dict[str, Any]:
        """For `launch`: those that every kernel takes."""
        layer, config = self.layer, self.config
        geometry = {"in_size": layer.in_size, "out_size": layer.out_size, "S": layer.slide}
        return geometry | {
            "warps": config.warps,
            "stages": config.stages,
            "epilogue": tensors.args,
            "E": tensors.epilogue,
        }
