"""The convolution that loads each tap as a shifted box, through the tensor memory accelerator."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod

from gpuq.core.config import Config
from gpuq.core.operand import VECTOR
from gpuq.gpus import Gpu
from gpuq.kernels.tma import Boxes, conv_tma
from gpuq.ops.conv.borders import border_share, borders, cuts, tma_rules
from gpuq.ops.conv.gemm import TensorCoreKernel, tile_shapes
from gpuq.ops.conv.kernel import Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer, nearest_batch
from gpuq.ops.shared.pixels import row_pitch
from gpuq.runtime.launches import Descriptor, cdiv, index_type, launch
from gpuq.runtime.plan import Builder


class Tma(TensorCoreKernel):
    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for config in tile_shapes(layer):
            if layer.slide.taps > 1 and config.block_k <= max(layer.depth, 32):
                steps = cdiv(layer.k, config.block_k)
                yield from (replace(config, kernel="tma", stages=n) for n in {min(steps, n) for n in (3, 4)})

    def rules(self) -> Rules:
        layer, config, s, capability = self.layer, self.config, self.layer.slide, self.gpu.capability
        yield "TMA needs sm90 or newer", capability >= 90
        yield "TMA runs 2-D layers of stride 1 and one group", s.stride == (1, 1) and layer.groups == 1
        yield from tma_rules(layer)
        # Triton works around this fault of Blackwell's driver only from 3.8 on.
        yield "TMA misreads small channel slices after sm90", capability == 90 or not layer.sliced
        yield "TMA needs weights without a zero point", not layer.weight_zero_points
        yield "TMA is neither split nor persistent", config.split_k == 1 and not config.persistent
        yield "a TMA box has sides of up to 256", max(config.block_m, config.block_k) <= 256
        yield from super().rules()

    @property
    def steps(self) -> int:
        return self.layer.slide.taps * cdiv(self.layer.depth, self.config.block_k)

    @property
    def box(self) -> tuple[int, int, int]:
        """A tile's (images, rows, columns)."""
        return _best_box((nearest_batch(self.layer.batch), *self.layer.out_size), self.config.block_m)

    @property
    def row_tiles(self) -> int:
        return prod(map(cdiv, (self.layer.batch, *self.layer.out_size), self.box))

    def _load_instructions(self) -> float:
        return self.config.block_m * self.block_sum / VECTOR  # the inputs pass through registers

    def tile_cost(self) -> TileCost:
        cost = super().tile_cost()
        corrected = self.config.block_m * self.config.block_n * (self.layer.padding == "row")
        return TileCost(
            1.1 * cost.tensor_seconds,
            cost.instructions + 2 * corrected,
            cost.l2_bytes + 4 * corrected * border_share(self.layer),
            cost.waits,
        )

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        layer, config, x = self.layer, self.config, tensors.x
        (height, width), pitch, matrix = layer.in_size, row_pitch(x), self.matrix(tensors, builder)
        strides = (height * width * pitch, width * pitch, pitch, 1)
        index = index_type(tensors.args.out, tensors.args.residual)
        builder.add(
            launch(
                conv_tma,
                [self.tiles],
                multiplies=self.multiplies,
                x=Descriptor(
                    x, (layer.batch, height, width, layer.depth), strides, (*self.box, config.block_k)
                ),
                weights=Descriptor(
                    matrix, tuple(matrix.shape), matrix.stride(), (config.block_n, config.block_k)
                ),
                borders=borders(layer, tensors, builder),
                images=layer.batch,
                B=Boxes(
                    layer.depth, self.box, config.block_m, config.block_n, config.block_k, cuts(layer), index
                ),
                **self.shared_arguments(tensors),
            )
        )


@lru_cache(maxsize=1024)
def _best_box(size: tuple[int, ...], block_m: int) -> tuple[int, int, int]:
    """The one that wastes least, and then the squarest."""
    sides = [2**power for power in range(block_m.bit_length())]
    boxes = [
        (block_m // (tall * wide), tall, wide) for tall in sides for wide in sides if tall * wide <= block_m
    ]
    return min(boxes, key=lambda box: (prod(map(cdiv, size, box)), box[0], abs(box[1] - box[2])))
