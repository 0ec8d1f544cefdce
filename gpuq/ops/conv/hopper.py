"""The warp-specialized convolution of sm90. Its `tiles` are rounds: what a block's groups do together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product
from math import gcd, prod
from typing import Any

import torch
from torch.nn.functional import pad

from gpuq.core.config import Config
from gpuq.core.operand import VECTOR, Operand
from gpuq.gpus import Gpu
from gpuq.kernels import INTERPRETED
from gpuq.kernels.gemm import ONES_ROWS
from gpuq.kernels.hopper import layouts
from gpuq.kernels.hopper.conv import Head, conv_hopper
from gpuq.kernels.hopper.tiles import Tiles, Work
from gpuq.kernels.window import Slide
from gpuq.ops.conv import weights
from gpuq.ops.conv.borders import border_share, borders, cuts, tma_rules
from gpuq.ops.conv.gemm import LONGEST_SUM, tensor_seconds, weight_zero_points
from gpuq.ops.conv.kernel import LOAD_LATENCY_SECONDS, Kernel, Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer, nearest_batch
from gpuq.ops.shared.pixels import row_pitch
from gpuq.runtime.launches import Descriptor, cdiv, index_type, launch
from gpuq.runtime.plan import Builder

PIXELS, PART = layouts.PIXELS.value, layouts.PART.value
GROUP_THREADS = 128
# For the barriers, and for the arguments that the first warps hand to the others.
_SMALL_BUFFERS = 1536
_MOST_STAGES = 8
_MOST_STRIPS_OF_INPUT = 12  # each is a line of the producer's code
_POINTWISE = Slide((1, 1), (1, 1), (1, 1), (0, 0), (1, 1), (False, False), 1, False)


class Hopper(Kernel):
    can_reuse = True
    most_outputs = 192

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        if gpu.capability != 90 or INTERPRETED:
            return
        steps = [k for k in (32, 64, 128) if k < 2 * max(layer.depth, 32) and (k > 32 or layer.depth % 64)]
        for tile, block_k, resident, reuse in product(cls._tiles(layer), steps, (False, True), (False, True)):
            config = replace(tile, block_k=block_k, persistent=resident, reuse=reuse)
            if all(holds for _, holds in cls(layer, config, gpu).rules()):
                yield from cls._deepest(layer, config, gpu)

    @classmethod
    def _tiles(cls, layer: Layer) -> Iterator[Config]:
        for strips, block_n, warps in product((1, 2, 3, 4), (64, 128, 256), (4, 8)):
            if block_n < 2 * max(layer.width, PART):
                yield Config("hopper", strips * PIXELS, block_n, 0, warps)

    @classmethod
    def _deepest(cls, layer: Layer, config: Config, gpu: Gpu) -> list[Config]:
        """With as many stages as fit, if any do."""
        deeper = (replace(config, stages=stages) for stages in range(_MOST_STAGES, 1, -1))
        fitting = next((c for c in deeper if cls(layer, c, gpu).shared_memory <= gpu.shared_memory), None)
        return [fitting] if fitting else []

    def rules(self) -> Rules:
        yield from self._own_rules()
        yield "this kernel runs no chain", not self.layer.links

    def _own_rules(self) -> Rules:
        layer, config, s = self.layer, self.config, self.slide
        yield (
            "this kernel needs sm90, and cannot be interpreted",
            self.gpu.capability == 90 and not INTERPRETED,
        )
        yield "this layer runs on depthwise", not layer.depthwise
        yield "this kernel runs dense 2-D layers", len(s.kernel) == 2 and layer.groups == 1
        yield "this kernel's stride along a row is 1 or 2", s.stride[1] <= min(self.in_size[2], 2)
        yield from tma_rules(layer)
        yield (
            "weights with a zero point need an input that is not padded with channels",
            not layer.weight_zero_points or layer.staging == "none",
        )
        yield (
            "this kernel's tile is made of 64x64 parts, and its step has 32 to 128 channels",
            config.block_m % PIXELS == 0 and config.block_n % PART == 0 and 32 <= config.block_k <= 128,
        )
        yield (
            "this kernel has 4 or 8 warps, and two stages or more",
            config.warps in (4, 8) and config.stages > 1,
        )
        yield "this kernel has no split and no columns", config.split_k == config.columns == 1
        yield "these rows share no loads", not config.reuse or self.inputs < self.strips * self.taps
        yield "a step loads too many rows", self.inputs <= _MOST_STRIPS_OF_INPUT
        yield "one block's sum could pass int32", layer.k <= LONGEST_SUM

    @property
    def slide(self) -> Slide:
        return _POINTWISE if self.layer.pointwise else self.layer.slide

    @property
    def in_size(self) -> tuple[int, ...]:
        """Images, rows and columns. A pointwise layer of any rank is one long row."""
        return self.out_size if self.layer.pointwise else (self.layer.batch, *self.layer.in_size)

    @property
    def out_size(self) -> tuple[int, ...]:
        layer = self.layer
        return (1, 1, layer.pixels) if layer.pointwise else (layer.batch, *layer.out_size)

    @property
    def strips(self) -> int:
        return self.config.block_m // PIXELS

    @property
    def together(self) -> int:
        return self.config.warps // 4

    @property
    def taps(self) -> int:
        """The rows of taps that share a step's inputs."""
        return self.slide.kernel[0] if self.config.reuse else 1

    @property
    def inputs(self) -> int:
        """The strips that a tile loads for a step."""
        s, strips = self.slide, self.strips
        return (strips - 1) * s.stride[0] + (self.taps - 1) * s.dilation[0] + 1 if self.taps > 1 else strips

    @property
    def steps(self) -> int:
        return self.slide.taps // self.taps * cdiv(self.layer.depth, self.config.block_k)

    @property
    def box(self) -> tuple[int, int]:
        """A strip's images and columns."""
        layer = self.layer
        return (1, PIXELS) if layer.pointwise else _best_box(nearest_batch(layer.batch), layer.out_size[1])

    @cached_property
    def strip_counts(self) -> tuple[int, int, int]:
        """Over the images, down each one and across it."""
        (images, height, width), multiple = self.out_size, self.strips if self.taps > 1 else 1
        return cdiv(images, self.box[0]), cdiv(height, multiple) * multiple, cdiv(width, self.box[1])

    @property
    def row_tiles(self) -> int:
        return cdiv(prod(self.strip_counts), self.strips * self.together)

    @property
    def column_tiles(self) -> int:
        return cdiv(self.layer.width, self.config.block_n)

    @property
    def walkers(self) -> int:
        """The blocks that share a tile of channels."""
        return min(max(self.gpu.processors // self.column_tiles, 1), self.row_tiles)

    @property
    def tiles_per_processor(self) -> int:
        return cdiv(self.row_tiles, self.walkers) * cdiv(self.column_tiles, self.gpu.processors)

    @property
    def dot_rows(self) -> int:
        return PIXELS

    @property
    def resident_blocks(self) -> int:
        return 1

    @property
    def overlaps_its_tiles(self) -> bool:
        """Its block has two groups of `config.warps`."""
        return True

    @property
    def outputs_per_thread(self) -> int:
        return self.config.block_m * self.config.block_n // GROUP_THREADS

    @property
    def block_sum(self) -> int:
        return self.steps * self.taps * self.config.block_k

    @property
    def multiplies(self) -> int:
        return self.tiles * self.together * self.config.block_m * self.config.block_n * self.block_sum

    @property
    def shared_memory(self) -> int:
        config = self.config
        rows = (self.steps if config.persistent else config.stages) * self.taps * self.config.block_n
        rows += config.stages * self.together * self.inputs * PIXELS
        return (rows + ONES_ROWS.value * self.layer.weight_zero_points) * config.block_k + _SMALL_BUFFERS

    @property
    def registers(self) -> int:
        centering = 8 * self.strips + 24 + 16 * self.layer.has_residual
        sums = self.outputs_per_thread + self.layer.weight_zero_points * centering
        # Where a strip has several columns, each of them loads its own correction for the borders.
        corrections = 40 * (self.layer.padding == "row" and self.box[1] > 1)
        return sums + max(part_registers(self.layer, self.strips, self.outputs_per_thread > 128), corrections)

    @property
    def serial_share(self) -> float:
        """Groups that take each step together drift apart only as far as the ring lets them."""
        if self.tiles_per_processor == 1:
            return 1
        return 0.15 if self.together == 1 else max(1 - (self.config.stages - 1) / self.steps, 0.3)

    @property
    def serial_seconds(self) -> float:
        """The tensor maps are fetched, and then the first step."""
        return 2 * LOAD_LATENCY_SECONDS

    def tile_cost(self) -> TileCost:
        layer, config, n, k = self.layer, self.config, self.config.block_n, self.block_sum
        m, corrected = self.together * config.block_m, layer.padding == "row"
        tensor = (
            tensor_seconds(m, n, k, self.gpu) + tensor_seconds(m, 16, k, self.gpu) * layer.weight_zero_points
        )
        # Each `wgmma` takes about eight instructions with its descriptors, and each strip 60.
        instructions = m * n * (layer.instructions + 1.5 * corrected) + 2 * m * (k / 4 + 60)
        inputs = self.together * self.inputs * PIXELS * self.steps * min(config.block_k, layer.depth)
        own_weights = n * k / (self.tiles_per_processor if config.persistent else 1)
        moved = m * n * (result_bytes(layer) + 4 * border_share(layer))
        constants = 32 * n * self.together * (1 + layer.channel_constants)
        waits = self.steps / (config.stages - 1) + layer.has_residual * n / PART * self.together / 2
        return TileCost(tensor, instructions, inputs + own_weights + moved + constants, waits)

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        layer, config, (_, down, across) = self.layer, self.config, self.strip_counts
        matrix = ordered_matrix(tensors, layer, builder)
        tiles = Tiles(
            *self.box,
            self.strips,
            self.config.block_n,
            config.block_k,
            layer.depth,
            self.taps,
            self.inputs,
            self.steps,
            config.stages,
            self.together,
            config.persistent,
            layer.weight_zero_points,
            layer.pointwise,
            cuts(layer),
            index_type(*tensors.pointers),
        )
        builder.add(
            launch(
                conv_hopper,
                [self.column_tiles * self.walkers],
                multiplies=self.multiplies,
                repeats=self.row_tiles * self.together >= 4,  # two tiles for each group
                x=self.input_maps(tensors.x, layer, config.block_k),
                weights=matrix_map(matrix, self.config.block_n, config.block_k),
                matrix=matrix,
                head=Head(
                    tensors.args,
                    borders(layer, tensors, builder),
                    weight_zero_points(layer, tensors, builder),
                ),
                work=Work(self.out_size[0], self.out_size[1:], down, across, self.row_tiles, self.walkers),
                T=tiles,
                S=self.slide,
                E=tensors.epilogue,
                **self.link_arguments(tensors, builder),
            )
        )

    def link_arguments(self, tensors: Tensors, builder: Builder) -> dict[str, Any]:
        return dict.fromkeys(("link_maps", "link_args", "C"))

    def input_maps(self, x: Operand, layer: Layer, block_k: int) -> tuple[Descriptor, ...]:
        """One for each phase of the stride along a row, since Triton's maps take every element."""
        images, height, width = self.in_size if self.layer.pointwise else (layer.batch, *layer.in_size)
        pitch, step = row_pitch(x), layer.slide.stride[-1]
        return tuple(
            _tensor_map(
                replace(x, offset=x.offset + phase * pitch, shape=(x.span - phase * pitch,), strides=(1,)),
                (images, height, cdiv(width - phase, step), layer.depth),
                (height * width * pitch, width * pitch, step * pitch, 1),
                (self.box[0], 1, self.box[1], block_k),
            )
            for phase in range(min(step, width))
        )


def result_bytes(layer: Layer) -> int:
    """For each output. Unless one instruction moves a thread's 16 channels, each uses part of a sector."""
    pieces = VECTOR // gcd(layer.channels * layer.itemsize, VECTOR)
    return layer.bytes_per_output * pieces * (1 if layer.ends_in_bytes else 2)


def part_registers(layer: Layer, strips: int, is_full: bool = False) -> int:
    """What rounding takes beside the sums. A thread has 16 channels of a part, and 8 registers to work in.

    While the sums fill the registers, the residuals load a strip at a time, into those. `ptxas` interleaves
    the strips of a long formula, and the longest ones call a division.
    """
    residual = 8 * layer.has_residual * layer.residual_itemsize
    working = max(residual, 8) if is_full else 8 + strips * residual
    formula = (16 + 20 * (strips - 1)) * (layer.instructions > 12) + 8 * (layer.instructions > 30)
    floats = 8 * (layer.itemsize > 1 and layer.epilogue != "exact")
    return working + strips + 16 * layer.channel_constants + formula + floats


def _tensor_map(base: Any, shape: Sequence[int], strides: Sequence[int], box: tuple[int, ...]) -> Descriptor:
    return Descriptor(base, tuple(shape), tuple(strides), box, repr(layouts.swizzled(box[-1], len(box))))


def matrix_map(matrix: torch.Tensor, rows: int, depth: int) -> Descriptor:
    return _tensor_map(matrix, matrix.shape, matrix.stride(), (rows, depth))


def ordered_matrix(tensors: Tensors, layer: Layer, builder: Builder) -> torch.Tensor:
    """The weights, with the rows of each part in the order that gives a thread 16 neighbouring channels."""

    def make() -> torch.Tensor:
        rows = weights.matrix(builder.packed(tensors.weight), layer, cdiv(layer.k, 32) * 32)[: layer.channels]
        rows = pad(rows, (0, 0, 0, -layer.channels % PART))
        return rows.unflatten(0, (-1, 4, 8, 2)).transpose(1, 2).flatten(0, 3).contiguous()

    return builder.derive(tensors.weight, ("ordered matrix", layer.arrangement), make)


@lru_cache(maxsize=1024)
def _best_box(images: int, width: int) -> tuple[int, int]:
    """The one that wastes least, and then the widest."""
    boxes = [(2**power, PIXELS // 2**power) for power in range(PIXELS.bit_length())]
    return min(boxes, key=lambda box: cdiv(images, box[0]) * cdiv(width, box[1]))
