"""The implicit GEMM, which loads by pointer: one tile to a block, or persistent."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import torch

from gpuq.core.config import Config
from gpuq.core.operand import VECTOR, Operand
from gpuq.gpus import Gpu
from gpuq.kernels import INTERPRETED
from gpuq.kernels import gemm as kernels
from gpuq.ops.conv import weights
from gpuq.ops.conv.kernel import (
    INSTRUCTIONS_PER_BLOCK_THREAD,
    LOAD_LATENCY_SECONDS,
    Kernel,
    Rules,
    Tensors,
    TileCost,
)
from gpuq.ops.conv.layer import Layer
from gpuq.ops.shared.pixels import row_pitch
from gpuq.runtime.launches import Const, Counters, cdiv, index_type, launch, power_of_two
from gpuq.runtime.plan import Builder

# The tensor cores saturate, so no block may add up more int8 products than int32 always holds.
LONGEST_SUM = 2**17 - 1
# A main loop of up to this many steps is unrolled. A persistent block keeps a tile of weights for each.
_UNROLLED_STEPS = 4
# For each input, counted as they run on sm90.
_GATE_INSTRUCTIONS, _AFFINE_INSTRUCTIONS = 12, 10
# Each warp reads a channel's six constants from shared memory, which takes as long as this many instructions.
_AFFINE_CONSTANTS = 100
# A processor takes 64 bytes a clock from L2.
_BYTES_PER_SECOND_OF_A_BLOCK = 64 * 1.7e9


def tile_shapes(layer: Layer) -> Iterator[Config]:
    """The tiles and warps that the tensor-core kernels choose among."""

    def sizes(choices: tuple[int, ...], needed: int) -> list[int]:
        return [n for n in choices if n < 2 * needed] or [choices[0]]

    # 64 rows and four warps are the least that Hopper's own instruction takes.
    tiles = product(sizes((64, 128, 256), layer.pixels), sizes((16, 32, 64, 128, 256), layer.width))
    split = power_of_two(cdiv(layer.k, LONGEST_SUM // 2)) if layer.k > LONGEST_SUM - 256 else 1
    for (block_m, block_n), block_k, warps in product(tiles, sizes((32, 64, 128, 256), layer.k), (4, 8)):
        if (
            block_m < 16 * warps
            or (block_k == 32 and layer.k > 256 and not layer.affine)
            or (block_n == 16 and layer.width > 64)
        ):
            continue
        yield Config("gemm", block_m, block_n, block_k, warps, split_k=split)


def _with_short_tiles(layer: Layer, gpu: Gpu) -> Iterator[Config]:
    """Where 64 rows leave processors idle, fewer may be worth the older instruction."""
    for config in tile_shapes(layer):
        yield config
        if config.block_m == 64 and config.block_n <= 64 and Gemm(layer, config, gpu).tiles < gpu.processors:
            for rows in (16, 32):  # a warp takes 16x16 outputs at least
                yield replace(config, block_m=rows, warps=min(rows * config.block_n // 256, 4))


def tensor_seconds(rows: int, columns: int, depth: int, gpu: Gpu) -> float:
    """Of one processor. A narrow or short tile does not amortize the operands that it reads."""
    operands = max(1, 0.3 + 32 / columns) + (32 / rows if rows < 64 else 0)
    return 2 * rows * columns * depth * gpu.processors / gpu.int8_rate * operands


def weight_zero_points(layer: Layer, tensors: Tensors, builder: Builder) -> torch.Tensor | None:
    if not layer.weight_zero_points:
        return None
    packed, key = builder.packed(tensors.weight), ("zero points", layer.arrangement.transposed_groups)
    return builder.derive(tensors.weight, key, lambda: weights.zero_points(packed, layer))


def shortcut_kernel(layer: Layer, config: Config, gpu: Gpu) -> "Gemm | None":
    """The main loop of a layer's shortcut, for the same tile."""
    if layer.shortcut is None:
        return None
    block_k = min(config.block_k, max(power_of_two(layer.shortcut.k), 32))
    return Gemm(layer.shortcut, replace(config, block_k=block_k), gpu)


def shortcut_arguments(kernel: "Gemm | None", tensors: Tensors | None, builder: Builder) -> dict[str, Any]:
    if kernel is None or tensors is None:
        return dict.fromkeys(("shortcut", "SHORTCUT_G", "SHORTCUT_S", "SHORTCUT_E"))
    own = kernel.gemm_arguments(tensors, builder)
    return {"shortcut": kernels.Shortcut(own["operands"], tensors.args)} | {
        f"SHORTCUT_{name}": own[name] for name in "GSE"
    }


class TensorCoreKernel(Kernel):
    @property
    def steps(self) -> int:
        """The iterations of one block's main loop."""
        return cdiv(self.layer.k, self.config.block_k * self.config.split_k)

    @property
    def block_sum(self) -> int:
        """How many products one block adds up for each output, padding included."""
        return self.steps * self.config.block_k

    @property
    def multiplies(self) -> int:
        """What the tensor cores are given, with the lanes that padding wastes."""
        return self.tiles * self.config.block_m * self.config.block_n * self.block_sum

    def rules(self) -> Rules:
        config = self.config
        yield "this layer runs on depthwise", not self.layer.depthwise
        yield (
            "a tensor-core tile is at least 16x16x32",
            min(config.block_m, config.block_n, config.block_k // 2) >= 16,
        )
        yield "this kernel runs no chain", not self.layer.links
        yield "this form has no columns", config.columns == 1
        yield "one block's sum could pass int32", self.block_sum <= LONGEST_SUM

    @property
    def is_efficient(self) -> bool:
        """A tile with fewer than 16 bytes for each thread is loaded in smaller pieces."""
        config = self.config
        rows = min(config.block_k, config.block_m if self.layer.has_residual else 256)
        return config.block_n * rows >= self.threads * VECTOR

    @property
    def shared_memory(self) -> int:
        inputs, weight_tile, outputs = self._tile_bytes
        return max(min(self.config.stages, self.steps + 1) * (inputs + weight_tile) + inputs, outputs)

    @property
    def _tile_bytes(self) -> tuple[int, int, int]:
        """Of one step's inputs with their channels' constants, its weights, and the result."""
        layer, config = self.layer, self.config
        weight_rows = config.block_n + kernels.ONES_ROWS.value * layer.weight_zero_points
        itemsize = 4 if config.split_k > 1 else max(layer.itemsize, layer.residual_itemsize)
        return (
            config.block_k * (config.block_m * (1 + layer.gated) + 12 * layer.gated + 24 * layer.affine),
            weight_rows * config.block_k,
            config.block_m * config.block_n * itemsize,
        )

    @property
    def registers(self) -> int:
        # Fitted to compiled kernels. A thread holds constants for a quarter of the tile's channels.
        layer, config = self.layer, self.config
        costly = layer.epilogue == "costly"
        constants = (
            config.block_n
            // 4
            * (config.persistent + layer.weight_zero_points + layer.extra_constants + 3 * costly)
        )
        per_output = 1.5 + (1.3 if config.persistent else 0.4) * (
            layer.has_residual * layer.residual_itemsize + costly
        )
        loads = config.block_k * (config.block_m / layer.alignment + config.block_n / VECTOR) / self.threads
        unpipelined = config.stages == 1 and self.steps > 1  # its loads pass through registers
        addresses = max(loads - 12, 0) * (10 if unpipelined else 3) + 16 * unpipelined
        gate = 1.25 * config.block_m * config.block_k / self.threads * layer.gated
        if layer.affine:  # its constants need no room of their own beside Hopper's largest tiles
            spare = self.outputs_per_thread * (1 / 2 if self.gpu.capability == 90 else 1 / 4)
            gate = config.block_m * config.block_k / self.threads + 32 - spare
        if layer.shortcut is not None:  # its rounded tile waits through the main loop
            per_output, addresses = per_output + 0.6, addresses + 32
        if config.split_k > 1:  # the last block holds the total and a part
            per_output = max(per_output, 2)
        return int(24 + constants + addresses + gate + self.outputs_per_thread * per_output)

    def tile_cost(self) -> TileCost:
        layer, config, k = self.layer, self.config, self.block_sum
        m, n = config.block_m, config.block_n
        tensor = tensor_seconds(m, n, k, self.gpu)
        instructions = self._load_instructions() + m * n * layer.instructions_on(self.gpu)
        instructions += self.threads * (40 * self.steps + INSTRUCTIONS_PER_BLOCK_THREAD)
        # Memory moves in sectors of 32 bytes.
        loaded = m * k * max(32 / min(config.block_k, layer.depth * layer.window.kernel[-1]), 1) + n * k
        loaded += m * n * layer.bytes_per_output * max(32 / n, 1) + m * k * layer.gated
        waits = 2 + layer.has_residual + (self.steps - 1) / (config.stages - 1 or 0.25) + 0.15 * self.steps
        return TileCost(tensor * (1.1 if layer.unsigned else 1), instructions, loaded, waits)

    def _load_instructions(self) -> float:
        layer, inputs = self.layer, self.config.block_m * self.block_sum
        flips = inputs / 4 if layer.unsigned else 0  # uint8 passes through registers
        per_load = 4 if layer.pointwise else 10 if self.config.block_k < 256 else 18
        return (
            inputs / layer.alignment * per_load
            + self._weight_instructions()
            + flips
            + inputs * _GATE_INSTRUCTIONS * layer.gated
            + (inputs * _AFFINE_INSTRUCTIONS + self.config.warps * self.block_sum * _AFFINE_CONSTANTS)
            * layer.affine
        )

    def _weight_instructions(self) -> float:
        return self.config.block_n * self.block_sum / VECTOR * 4

    def matrix(self, tensors: Tensors, builder: Builder) -> torch.Tensor:
        # Most tiles divide this pitch and so share one copy. The others read further, to zeros of their own.
        layer = self.layer
        pitch = max(cdiv(layer.k, 128) * 128, self.config.split_k * self.block_sum)
        key = ("matrix", layer.arrangement, layer.width, pitch)
        return builder.derive(
            tensors.weight, key, lambda: weights.matrix(builder.packed(tensors.weight), layer, pitch)
        )


class Gemm(TensorCoreKernel):
    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for config in _with_short_tiles(layer, gpu):
            kernel = cls(layer, config, gpu)
            for stages in {min(kernel.steps, stages) for stages in (3, 4)}:
                yield replace(config, stages=stages)
                if kernel.row_tiles * kernel.column_tiles < gpu.processors:
                    splits = [n * config.split_k for n in (2, 3, 4, 8, 16) if kernel.steps >= 2 * n]
                    yield from (replace(config, stages=stages, split_k=split_k) for split_k in splits)
            if layer.slide.taps > 1 and kernel.steps > 1 and config.block_k <= 128:
                yield replace(config, stages=1)  # unpipelined loads go through L1, where taps share pixels

    def rules(self) -> Rules:
        yield from super().rules()
        yield "a layer with a shortcut has one group", self.layer.shortcut is None or self.layer.groups == 1
        if self.config.split_k > 1:
            yield "a phase of a transposed convolution is not split", self.layer.phase is None
            yield "a layer with a shortcut is not split", self.layer.shortcut is None
            yield "every split needs a step", (self.config.split_k - 1) * self.block_sum < self.layer.k

    @cached_property
    def shortcut(self) -> "Gemm | None":
        return shortcut_kernel(self.layer, self.config, self.gpu)

    @property
    def multiplies(self) -> int:
        return super().multiplies + (self.shortcut.multiplies if self.shortcut else 0)

    @property
    def shared_memory(self) -> int:
        return (
            max(super().shared_memory, self.shortcut.shared_memory) + self._tile_bytes[2]
            if self.shortcut
            else super().shared_memory
        )

    @property
    def serial_seconds(self) -> float:
        """A split sum's stores drain, its counter answers, and one block loads all the parts."""
        splits, rows = self.config.split_k, min(self.config.block_m, self.layer.pixels)
        loads = cdiv(splits, kernels.PARTS_AT_ONCE.value)
        parts = 4 * splits * rows * self.config.block_n
        return ((2 + loads) * LOAD_LATENCY_SECONDS + parts / _BYTES_PER_SECOND_OF_A_BLOCK) * (splits > 1)

    def tile_cost(self) -> TileCost:
        if self.shortcut is None:
            return super().tile_cost()
        both = TileCost(*map(sum, zip(super().tile_cost(), self.shortcut.tile_cost())))
        return both._replace(l2_bytes=both.l2_bytes - self._tile_bytes[2], waits=both.waits - 1)

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        layer, splits = self.layer, self.config.split_k
        partial_sums = (
            builder.scratch((layer.pixels, splits, layer.channels), torch.int32) if splits > 1 else None
        )
        arguments = self.gemm_arguments(tensors, builder, partial_sums)
        builder.add(
            launch(
                kernels.conv_gemm,
                [self.column_tiles * self.row_tiles, splits],
                weight_zero_points=weight_zero_points(layer, tensors, builder),
                split=partial_sums and kernels.Split(partial_sums, Counters(self.tiles // splits)),
                scatter=layer.phase and kernels.Scatter(tensors.args.out.shape[2:], *layer.phase),
                **shortcut_arguments(self.shortcut, tensors.shortcut, builder),
                **arguments,
            )
        )

    @property
    def warps_share_rows(self) -> bool:
        """Only `wgmma` gives each warp its own 16 rows of the input."""
        return self.gpu.capability != 90 or self.config.block_m < 16 * max(self.config.warps, 4)

    def gemm_arguments(
        self, tensors: Tensors, builder: Builder, partial_sums: Operand | None = None
    ) -> dict[str, Any]:
        layer, config, matrix = self.layer, self.config, self.matrix(tensors, builder)
        whole_matrix = Operand(0, matrix.shape, matrix.stride(), torch.int8)
        affine, options = tensors.affine or (None, None)
        gemm = kernels.Gemm(
            layer.depth,
            layer.width,
            layer.groups,
            row_pitch(tensors.x),
            layer.alignment,
            matrix.shape[1],
            layer.pointwise,
            layer.padding,
            config.block_m,
            config.block_n,
            config.block_k,
            self.steps,
            config.split_k,
            self.gpu.capability < 90 and not INTERPRETED,
            index_type(partial_sums, whole_matrix, *tensors.pointers),
            options,
            layer.affine and self.warps_share_rows and not INTERPRETED,
        )
        # A long loop stays rolled, with few registers, only if its count is not compiled in.
        steps = Const(self.steps) if self.steps <= _UNROLLED_STEPS else self.steps
        own = {
            "operands": kernels.Operands(tensors.x, matrix, layer.in_size, steps, tensors.gate, affine),
            "pixels": layer.pixels,
            "G": gemm,
            "multiplies": self.multiplies,
        }
        return self.shared_arguments(tensors) | own


class PersistentGemm(Gemm):
    """For a short sum: each block keeps its weights, and walks over many tiles of pixels."""

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for config, stages in product(tile_shapes(layer), (2, 3)):
            yield replace(config, persistent=True, stages=stages)

    def rules(self) -> Rules:
        yield from super().rules()
        layer, is_whole = self.layer, self.config.split_k == 1
        yield "a persistent block needs a short, whole K", self.steps <= _UNROLLED_STEPS and is_whole
        yield (
            "a persistent block runs plain layers only",
            layer.phase is None and not layer.weight_zero_points and layer.shortcut is None,
        )

    @property
    def shared_memory(self) -> int:
        inputs, weight_tile, outputs = self._tile_bytes
        return self.steps * (weight_tile + self.config.stages * inputs) + outputs

    @property
    def is_efficient(self) -> bool:
        """The weights are loaded only once, so their pieces may be small."""
        return self.config.block_m * self.config.block_n >= self.threads * VECTOR

    @property
    def registers(self) -> int:
        """Only Hopper's tensor cores read shared memory. Elsewhere the kept weights move to registers."""
        config = self.config
        warps_across = 2 if config.block_n <= config.block_m else max(config.warps // 2, 1)
        words = self.block_sum * config.block_n // (4 * 32 * warps_across)
        return super().registers + words * (self.gpu.capability != 90)

    @property
    def blocks_per_column(self) -> int:
        """As many as are resident at once."""
        resident = self.gpu.processors * self.resident_blocks
        return min(max(resident // self.column_tiles, 1), self.row_tiles)

    def tile_cost(self) -> TileCost:
        """A block starts, and loads its weights, once for all its tiles."""
        cost, share = super().tile_cost(), 1 / cdiv(self.row_tiles, self.blocks_per_column)
        start = self.threads * INSTRUCTIONS_PER_BLOCK_THREAD
        return cost._replace(
            instructions=cost.instructions - self._weight_instructions() - start * (1 - share),
            l2_bytes=cost.l2_bytes - self.config.block_n * self.block_sum * (1 - share),
            waits=2 * share + 0.5 / (self.config.stages - 1 or 0.5),
        )

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        grid = [self.column_tiles * self.blocks_per_column]
        builder.add(launch(kernels.conv_gemm_persistent, grid, **self.gemm_arguments(tensors, builder)))
