"""The kernels that run a layer and the 1x1 layers after it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from torch.nn.functional import pad

from gpuq.core.config import Config
from gpuq.core.operand import VECTOR
from gpuq.gpus import Gpu
from gpuq.kernels import chain as kernels
from gpuq.ops.conv import weights
from gpuq.ops.conv.depthwise import Depthwise
from gpuq.ops.conv.gemm import Gemm, shortcut_arguments, shortcut_kernel, tensor_seconds
from gpuq.ops.conv.kernel import Kernel, Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer
from gpuq.runtime.launches import cdiv, launch, power_of_two
from gpuq.runtime.plan import Builder

# The least sum that the int8 tensor cores take.
_LEAST_DEPTH = 32
_MOST_WHOLE_CHANNELS = 256


def whole_tile(channels: int) -> int:
    return max(power_of_two(channels), _LEAST_DEPTH)


def link_rules(layer: Layer) -> Rules:
    yield "a chain needs one or two layers to follow", 1 <= len(layer.links) <= 2
    yield (
        "a chain's first layer has no shortcut, and a rounded result",
        layer.shortcut is None and layer.ends_in_bytes,
    )
    for link in layer.links:
        plain = link.pointwise and link.groups == 1 and link.staging == "none" and link.ends_in_bytes
        yield "a chain goes on through dense 1x1 layers", plain
        yield "a chain needs weights without a zero point", not link.weight_zero_points


def link_cost(kernel: Kernel, link: Layer, pixels: int, depth: int, width: int, block_n: int) -> TileCost:
    """For a tile of pixels, with `depth` inputs and `width` outputs, padding included."""
    moved = pixels * link.channels * (link.stored + link.has_residual) * max(32 / block_n, 1)
    # Each thread loads the weights and each channel's constants, and the tile passes through shared memory.
    overhead = depth * width / VECTOR * 4 + pixels * depth / 2 + kernel.threads * 60 * cdiv(width, block_n)
    instructions = pixels * width * (link.instructions_on(kernel.gpu) + 1) + overhead
    return TileCost(
        tensor_seconds(pixels, block_n, depth, kernel.gpu) * width / block_n,
        instructions,
        depth * width + moved,
        0.25 * cdiv(width, block_n),  # the next chunk loads meanwhile
    )


def link_of(
    tensors: Tensors | None, layer: Layer | None, rows: int, depth: int, builder: Builder
) -> kernels.Link | None:
    if tensors is None or layer is None:
        return None

    def padded() -> Any:
        return pad(
            weights.matrix(builder.packed(tensors.weight), layer, depth), (0, 0, 0, rows - layer.channels)
        )

    return kernels.Link(builder.derive(tensors.weight, ("link", rows, depth), padded), tensors.args)


class Bottleneck(Kernel):
    """A chain in which a dense layer is followed by a wide one, and perhaps a narrow one."""

    runs_chains = True

    @property
    def wide(self) -> Layer:
        return self.layer.links[0]

    @property
    def narrow(self) -> Layer | None:
        return (*self.layer.links[1:], None)[0]


class DenseChain(Bottleneck, Gemm):
    """The first layer's tile has all its channels. `config.block_n` is a chunk of the second layer's."""

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for block_m, chunk, block_k, warps in product((64, 128, 256), (32, 64, 128), (32, 64, 128), (4, 8)):
            useful = block_k < max(2 * layer.k, 64) and chunk < max(2 * layer.links[0].channels, 64)
            if useful and block_m >= 16 * warps and (block_k > 32 or layer.k <= 96):
                yield Config("chain", block_m, chunk, block_k, warps, min(cdiv(layer.k, block_k) + 1, 3))

    @property
    def head(self) -> Gemm:
        config = replace(self.config, kernel="gemm", block_n=whole_tile(self.layer.channels))
        return Gemm(replace(self.layer, links=()), config, self.gpu)

    @property
    def chain(self) -> kernels.Chain:
        config, narrow = self.config, whole_tile(self.narrow.channels) if self.narrow else 0
        wide = cdiv(self.wide.channels, config.block_n) * config.block_n
        return kernels.Chain(config.block_m, self.head.config.block_n, config.block_n, wide, narrow, 2)

    def rules(self) -> Rules:
        yield from link_rules(self.layer)
        yield from self.head.rules()
        layer, config = self.layer, self.config
        yield (
            "a chain starts with a whole, dense layer",
            layer.groups == 1 and layer.phase is None and config.split_k == 1,
        )
        yield "a chain needs weights without a zero point", not layer.weight_zero_points
        yield (
            "a chain's first and third layers have up to 256 channels",
            max(self.chain.whole, self.chain.narrow) <= _MOST_WHOLE_CHANNELS,
        )
        yield (
            "only a chain's second layer has a shortcut",
            self.narrow is None or self.narrow.shortcut is None,
        )
        yield "a chain's shortcut has up to 512 inputs", self._shortcut is None or self._shortcut.steps == 1
        yield "a chunk has at least 32 channels", config.block_n >= _LEAST_DEPTH

    @property
    def column_tiles(self) -> int:
        return 1

    @property
    def outputs_per_thread(self) -> int:
        c = self.chain
        return c.block_m * max(c.whole, c.chunk + c.narrow) // self.threads

    @property
    def is_efficient(self) -> bool:
        c = self.chain
        depth = min(c.whole, c.narrow or c.whole)
        return depth == _LEAST_DEPTH or c.chunk * depth >= self.threads * VECTOR

    @property
    def multiplies(self) -> int:
        c, shortcut = self.chain, self._shortcut
        return self.head.multiplies + self.tiles * c.block_m * c.wide * (
            c.whole + c.narrow + (shortcut.block_sum if shortcut else 0)
        )

    @property
    def _shortcut(self) -> Gemm | None:
        return shortcut_kernel(self.wide, replace(self.config, block_k=512, stages=1), self.gpu)

    @property
    def shared_memory(self) -> int:
        c, shortcut = self.chain, self._shortcut
        inputs = c.whole + (shortcut.block_sum if shortcut else 0)
        per_chunk = c.chunk * (inputs + c.narrow + c.block_m * self.wide.has_residual)
        return max(self.head.shared_memory, c.block_m * (inputs + 3 * c.chunk) + c.stages * per_chunk)

    @property
    def registers(self) -> int:
        c, per_thread = self.chain, self.config.block_m / self.threads
        chunk = self.tile_registers(self.wide, c.block_m, c.chunk) + (
            per_thread * c.chunk / 4 if self.wide.shortcut else 0
        )
        last = self.tile_registers(self.narrow, c.block_m, c.narrow) if self.narrow else 0
        head = self.head.registers + 8 * (self.wide.shortcut is not None)
        return int(max(head, chunk + per_thread * (c.narrow + c.whole / 4) + 16, last))

    def tile_cost(self) -> TileCost:
        c, costs = self.chain, [self.head.tile_cost()]
        costs.append(link_cost(self, self.wide, c.block_m, c.whole, c.wide, c.chunk))
        if self.narrow is not None:
            costs.append(link_cost(self, self.narrow, c.block_m, c.wide, c.narrow, c.narrow))
        if (shortcut := self._shortcut) is not None:
            layer, depth = replace(shortcut.layer, stored=False), shortcut.block_sum
            cost = link_cost(self, layer, c.block_m, depth, c.wide, c.chunk)
            costs.append(cost._replace(l2_bytes=cost.l2_bytes + c.block_m * depth, waits=1))
        return TileCost(*map(sum, zip(*costs)))

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        c, (wide, narrow) = self.chain, (*tensors.links, None)[:2]
        assert wide is not None
        arguments = self.head.gemm_arguments(tensors, builder)
        arguments["multiplies"] = self.multiplies
        builder.add(
            launch(
                kernels.conv_chain,
                [self.tiles],
                wide=link_of(wide, self.wide, c.wide, c.whole, builder),
                narrow=link_of(narrow, self.narrow, c.narrow, c.wide, builder),
                C=c,
                WIDE=wide.epilogue,
                NARROW=narrow and narrow.epilogue,
                **shortcut_arguments(self._shortcut, wide.shortcut, builder),
                **arguments,
            )
        )


class DepthwiseChain(Depthwise):
    """Its tile is the depthwise kernel's, which it takes through all the channels in turn."""

    runs_chains = True

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for config in Depthwise.candidates(layer, gpu):
            for warps in (4, 8) * (config.block_n <= 64):  # wider tiles meet bank conflicts in shared memory
                yield replace(
                    config, kernel="depthwise_chain", block_m=config.block_m * warps // 4, warps=warps
                )

    @property
    def narrow(self) -> Layer:
        return self.layer.links[0]

    @property
    def wide(self) -> Layer | None:
        return (*self.layer.links[1:], None)[0]

    @property
    def depth(self) -> int:
        return cdiv(self.layer.channels, self.config.block_n) * self.config.block_n

    @property
    def chain(self) -> kernels.Chain:
        pixels, wide = self.config.block_m * self.outputs, self.wide.channels if self.wide else 0
        whole = (
            whole_tile(self.narrow.channels) if self.wide else max(power_of_two(self.narrow.channels), VECTOR)
        )
        # Up to 64 outputs for each thread, in chunks that waste few channels.
        chunks = [n for n in (128, 64, 32) if n * pixels <= 64 * self.threads and -wide % n <= wide / 8]
        chunk = (*chunks, 32)[0]
        return kernels.Chain(pixels, whole, chunk, cdiv(wide, chunk) * chunk, 0, 2)

    def rules(self) -> Rules:
        yield from link_rules(self.layer)
        yield from Depthwise(replace(self.layer, links=()), self.config, self.gpu).rules()
        layer, c = self.layer, self.chain
        yield "a chain does not store its depthwise layer", not layer.stored and not layer.has_residual
        yield "a depthwise chain has no shortcut", not any(link.shortcut for link in layer.links)
        yield "a chain's patch has a power of two of outputs", self.outputs == power_of_two(self.outputs)
        yield "a chain's step has at least 32 channels", self.config.block_n >= _LEAST_DEPTH
        yield "a chain's tile has 16 pixels for each warp", c.block_m >= 16 * self.config.warps
        yield "a chain's second layer has up to 256 channels", c.whole <= _MOST_WHOLE_CHANNELS

    @property
    def column_tiles(self) -> int:
        return 1

    @property
    def shared_memory(self) -> int:
        c = self.chain
        return c.block_m * (self.config.block_n + 2 * c.whole + 2 * c.chunk) + c.whole * (
            self.config.block_n + c.stages * c.chunk
        )

    @property
    def registers(self) -> int:
        c = self.chain
        links = [self.tile_registers(self.narrow, c.block_m, c.whole)]
        links += (
            [self.tile_registers(self.wide, c.block_m, c.chunk) + c.block_m * c.whole // 4 // self.threads]
            if self.wide
            else []
        )
        loop = super().registers + c.block_m * c.whole // self.threads + 4 * self.weight_words
        # Without Hopper's instruction, each warp of a tile that is wider than tall holds all its inputs.
        loop += 80 * (self.gpu.capability != 90 and c.whole > c.block_m)
        return int(max(loop, *links))

    def tile_cost(self) -> TileCost:
        c = self.chain
        costs = [super().tile_cost()] * (self.depth // self.config.block_n)
        costs.append(link_cost(self, self.narrow, c.block_m, self.depth, c.whole, c.whole))
        if self.wide is not None:
            costs.append(link_cost(self, self.wide, c.block_m, c.whole, c.wide, c.chunk))
        return TileCost(*map(sum, zip(*costs)))

    @property
    def multiplies(self) -> int:
        c = self.chain
        return self.tiles * c.block_m * c.whole * (self.depth + c.wide)

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        arguments = self.arguments(tensors, builder)
        builder.add(launch(kernels.depthwise_chain, [self.tiles], multiplies=self.multiplies, **arguments))

    def arguments(self, tensors: Tensors, builder: Builder) -> dict[str, Any]:
        c, (narrow, wide) = self.chain, (*tensors.links, None)[:2]
        assert narrow is not None
        return {
            "narrow": link_of(narrow, self.narrow, c.whole, self.depth, builder),
            "wide": link_of(wide, self.wide, c.wide, c.whole, builder),
            "C": c,
            "NARROW": narrow.epilogue,
            "WIDE": wide and wide.epilogue,
        } | super().arguments(tensors, builder)
