"""The implicit GEMM that reuses its input across taps. A tile has `config.columns` patches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from gpuq.core.config import Config
from gpuq.core.operand import VECTOR
from gpuq.gpus import Gpu
from gpuq.kernels.reuse import conv_gemm_reuse
from gpuq.ops.conv.gemm import LONGEST_SUM, Gemm
from gpuq.ops.conv.kernel import Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer
from gpuq.runtime.launches import cdiv, launch
from gpuq.runtime.plan import Builder

_MOST_ROWS_OF_INPUT = 9  # each is a line of the main loop


class ReusingGemm(Gemm):
    can_reuse = True

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        if gpu.multiplies_from_shared or len(layer.out_size) != 2 or layer.slide.kernel[0] == 1:
            return
        for rows, columns, block_n, block_k in product((2, 4), (32, 64, 128), (32, 64, 128), (32, 64)):
            for warps in (4, 8) * (block_n < 2 * max(layer.width, 32)):
                config = Config("gemm", rows * columns, block_n, block_k, warps, columns=columns, reuse=True)
                yield config
                if not cls(layer, config, gpu).overlaps_its_tiles:  # two stages may leave room for two blocks
                    yield replace(config, stages=2)

    def rules(self) -> Rules:
        layer, config, s = self.layer, self.config, self.layer.slide
        yield "this layer runs on depthwise", not layer.depthwise
        yield "this kernel runs plain 2-D layers", len(s.kernel) == 2 and not s.spread and layer.phase is None
        yield (
            "this kernel runs no chain, gate or shortcut",
            not (layer.links or layer.gated or layer.affine or layer.shortcut),
        )
        yield "this kernel needs weights without a zero point", not layer.weight_zero_points
        yield "this kernel is neither split nor persistent", config.split_k == 1 and not config.persistent
        yield "a tile has whole rows of `columns` pixels", config.block_m % config.columns == 0
        yield (
            "a row's tile is at least 16x16x32",
            min(config.columns, config.block_n, config.block_k // 2) >= 16,
        )
        yield "its steps must divide the channels", layer.depth % config.block_k == 0
        yield "these rows share no loads", self.inputs < self.rows * s.kernel[0]
        yield "a step loads too many rows", self.inputs <= _MOST_ROWS_OF_INPUT
        yield "one block's sum could pass int32", layer.k <= LONGEST_SUM

    @property
    def rows(self) -> int:
        return self.config.block_m // self.config.columns

    @property
    def dot_rows(self) -> int:
        return self.config.columns

    @property
    def inputs(self) -> int:
        """The rows that a step loads."""
        s = self.layer.slide
        return (self.rows - 1) * s.stride[0] + (s.kernel[0] - 1) * s.dilation[0] + 1

    @property
    def patches(self) -> int:
        height, width = self.layer.out_size
        return self.layer.batch * cdiv(height, self.rows) * width

    @property
    def row_tiles(self) -> int:
        return cdiv(self.patches, self.config.columns)

    @property
    def steps(self) -> int:
        return self.block_sum // self.layer.slide.kernel[0] // self.config.block_k

    @property
    def block_sum(self) -> int:
        return self.layer.k

    @property
    def is_efficient(self) -> bool:
        """Each thread has 16 bytes of each load, and each warp 32x32 outputs of each row."""
        c = self.config
        return (
            min(c.columns, c.block_n) * c.block_k >= self.threads * VECTOR
            and c.columns * c.block_n >= 32 * self.threads
        )

    @property
    def _tile_bytes(self) -> tuple[int, int, int]:
        config, outputs = self.config, super()._tile_bytes[2] // self.rows
        weight_tile = self.layer.slide.kernel[0] * config.block_n * config.block_k
        return self.inputs * config.columns * config.block_k, weight_tile, outputs

    @property
    def shared_memory(self) -> int:
        """The older tensor cores hold one stage in registers."""
        inputs, weight_tile, outputs = self._tile_bytes
        stages = self.config.stages - (not self.gpu.multiplies_from_shared)
        return max(max(stages, 1) * (inputs + weight_tile) + inputs * self.layer.unsigned, outputs)

    @property
    def registers(self) -> int:
        """A warp keeps its share of a step's weights through all the rows."""
        layer, config = self.layer, self.config
        weights = layer.slide.kernel[0] * config.block_k // 4
        addresses = 3 * sum(self._tile_bytes[:2]) // layer.alignment // self.threads
        rounding = self.tile_registers(layer, config.columns, config.block_n)
        sums = self.outputs_per_thread
        return int(max(sums + 24 + weights + addresses, sums - sums / self.rows + rounding))

    @property
    def _share(self) -> float:
        """Of the inputs that the plain kernel loads."""
        return self.inputs / (self.rows * self.layer.slide.kernel[0])

    def _load_instructions(self) -> float:
        own = self._weight_instructions()
        return (super()._load_instructions() - own) * self._share + own

    def tile_cost(self) -> TileCost:
        cost, config = super().tile_cost(), self.config
        saved = config.block_m * self.block_sum * (1 - self._share)
        return cost._replace(l2_bytes=cost.l2_bytes - saved)

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        arguments, s = self.gemm_arguments(tensors, builder), self.layer.slide
        # The last patches may reach below the image, even if that has no padding.
        padding = "zero" if self.layer.padding == "none" else self.layer.padding
        arguments["G"] = arguments["G"]._replace(block_m=self.config.columns, padding=padding)
        arguments["S"] = s._replace(kernel=(1, s.kernel[1]), taps=s.kernel[1], padded=(True, s.padded[1]))
        arguments |= {"patches": self.patches, "ROWS": self.rows, "HEIGHT": s.kernel[0]}
        builder.add(launch(conv_gemm_reuse, [self.tiles], **arguments))
