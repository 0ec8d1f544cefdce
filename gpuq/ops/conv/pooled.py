"""The kernels that run a layer and the pool after it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod

from gpuq.core.config import Config
from gpuq.gpus import Gpu
from gpuq.kernels.conv_pool import Pooled, conv_max_pool
from gpuq.kernels.depthwise_mean import depthwise_mean
from gpuq.ops.conv.depthwise import Depthwise
from gpuq.ops.conv.gemm import TensorCoreKernel, tensor_seconds
from gpuq.ops.conv.kernel import Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer, PoolWindows
from gpuq.ops.shared.pixels import row_pitch
from gpuq.runtime.launches import cdiv, index_type, launch, power_of_two
from gpuq.runtime.plan import Builder

# Each row of taps is unrolled four times.
_MOST_ROWS = 7


def _row_depth(layer: Layer) -> int:
    return max(power_of_two(layer.window.kernel[-1] * layer.depth), 32)


class ConvMaxPool(TensorCoreKernel):
    """A first layer and its max pool. Its `tiles` are steps: one row of windows each."""

    pool = "max"

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for block_m, block_n, stages in product((32, 64), (32, 64), (2, 3)):
            yield Config("conv_max_pool", block_m, block_n, _row_depth(layer), 4, stages)

    def rules(self) -> Rules:
        yield from super().rules()
        layer, config = self.layer, self.config
        yield "this kernel is neither split nor persistent", config.split_k == 1 and not config.persistent
        yield "this kernel's step is a row of taps", config.block_k == _row_depth(layer)
        yield "this kernel runs no dilated layer", max(layer.window.dilation) == 1
        yield "this kernel's layer has up to 7 rows of taps", self.steps <= _MOST_ROWS
        yield "this kernel needs weights without a zero point", not layer.weight_zero_points

    @property
    def windows(self) -> PoolWindows:
        assert self.layer.windows is not None
        return self.layer.windows

    @property
    def is_ragged(self) -> bool:
        overlap, (before, _), (rows, _) = self.windows
        return before > overlap or 2 * rows + overlap - before > self.layer.out_size[0]

    @property
    def steps(self) -> int:
        """The dot products of one output."""
        return self.layer.window.kernel[0]

    @property
    def row_tiles(self) -> int:
        height, width = (n + self.windows.overlap for n in self.windows.size)
        return cdiv(self.layer.batch * width, self.config.block_m - self.windows.overlap) * height

    @property
    def blocks_per_column(self) -> int:
        """As many as are resident at once."""
        return min(max(self.gpu.processors * self.resident_blocks // self.column_tiles, 1), self.row_tiles)

    @property
    def repeated(self) -> float:
        """How much more work it is that a block starts a step early."""
        return 1 + self.windows.overlap / cdiv(self.row_tiles, self.blocks_per_column)

    @property
    def multiplies(self) -> int:
        return int(4 * super().multiplies * self.repeated)

    @property
    def inputs(self) -> int:
        """The bytes that a step loads."""
        return 2 * (self.layer.window.stride[0] + self.steps) * self.config.block_m * self.config.block_k

    @property
    def shared_memory(self) -> int:
        """The older tensor cores hold one stage in registers, but pass more of their sums between warps."""
        config, older = self.config, not self.gpu.multiplies_from_shared
        results = (4 if older else 2) * config.block_m
        return max(config.stages - older, 1) * self.inputs + config.block_n * (self.block_sum + results)

    @property
    def registers(self) -> int:
        """Fitted to compiled kernels. A step has two or three rows of sums, each of two columns a window."""
        config = self.config
        kept = (
            self.block_sum
            * config.block_n
            // self.threads
            * (self.gpu.capability != 90 or config.block_n < 64)
        )
        return 56 + self.outputs_per_thread * (4 + self.windows.overlap) + kept // 2

    def tile_cost(self) -> TileCost:
        layer, config, overlap = self.layer, self.config, self.windows.overlap
        outputs = config.block_m * config.block_n
        instructions = outputs * (layer.instructions_on(self.gpu) + 12 + 6 * overlap)
        instructions += self.inputs / layer.alignment * 4 + self.threads * 200
        tensor = 2 * tensor_seconds(config.block_n, 2 * config.block_m, self.block_sum, self.gpu)
        cost = (
            tensor * (1.3 if config.block_m < 64 else 1),  # shared memory is then the limit
            instructions,
            self.inputs * 0.75 + outputs,  # neighbouring windows share sectors
            1 / (config.stages - 1 or 0.25),
        )
        return TileCost(*(part * self.repeated for part in cost))

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        layer, config, matrix = self.layer, self.config, self.matrix(tensors, builder)
        assert tensors.pooled is not None
        tile = (config.block_m, config.block_n, config.block_k)
        builder.add(
            launch(
                conv_max_pool,
                [self.column_tiles * self.blocks_per_column],
                multiplies=self.multiplies,
                x=tensors.x,
                weights=matrix,
                out=tensors.pooled,
                images=layer.batch,
                pooled_size=self.windows.size,
                P=Pooled(
                    self.windows.overlap,
                    self.windows.before,
                    self.is_ragged,
                    self.steps,
                    layer.depth,
                    matrix.shape[1],
                    row_pitch(tensors.pooled),
                    *tile,
                    index_type(*tensors.pointers),
                ),
                **self.shared_arguments(tensors),
            )
        )


class DepthwiseMean(Depthwise):
    """A block takes its channels through a whole image, `config.block_m` patches at a step."""

    pool = "mean"

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for config, warps in product(Depthwise.candidates(layer, gpu), (2, 4, 8)):
            yield replace(config, kernel="depthwise_mean", block_m=config.block_m * warps // 4, warps=warps)

    def rules(self) -> Rules:
        yield from super().rules()
        yield "this kernel stores its layer's result", self.layer.stored
        yield "an image's sum could pass int32", 510 * prod(self.layer.out_size) < 2**31

    @property
    def patches_per_image(self) -> int:
        return self.patches // self.layer.batch

    @property
    def row_tiles(self) -> int:
        return self.layer.batch

    @property
    def registers(self) -> int:
        return super().registers + 8

    def tile_cost(self) -> TileCost:
        step, steps = super().tile_cost(), cdiv(self.patches_per_image, self.config.block_m)
        sums = self.config.block_m * self.config.block_n * self.outputs
        instructions = steps * (step.instructions + 1.5 * sums) + self.threads * 100
        return TileCost(0.0, instructions, steps * step.l2_bytes, steps * step.waits + 1)

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        assert tensors.pool and tensors.pooled
        arguments = self.arguments(tensors, builder)
        arguments["patches"] = self.patches_per_image
        arguments |= tensors.pool.arguments(
            tensors.args.out, tensors.pooled, self.config.block_m, self.config.block_n
        )
        builder.add(launch(depthwise_mean, [self.tiles], pixels=prod(self.layer.out_size), **arguments))
