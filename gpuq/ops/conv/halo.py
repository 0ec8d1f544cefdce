"""The kernel that runs a whole inverted residual block."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from gpuq.core.config import Config
from gpuq.gpus import Gpu
from gpuq.kernels.halo import Halo, halo_chain
from gpuq.ops.conv.chain import DepthwiseChain, link_of, whole_tile
from gpuq.ops.conv.gemm import tensor_seconds
from gpuq.ops.conv.kernel import Kernel, Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer
from gpuq.runtime.launches import launch
from gpuq.runtime.plan import Builder


class HaloChain(Kernel):
    """A 1x1 layer, and the depthwise chain that reads it. Its sizes are that chain's."""

    runs_chains = True

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for height, width in ((1, 1), (1, 2), (2, 1), (2, 2)):
            yield Config("halo_chain", 64, 32, height, 4, 1, columns=width)

    @cached_property
    def rest(self) -> DepthwiseChain:
        depthwise, *links = self.layer.links
        return DepthwiseChain(replace(depthwise, links=tuple(links)), self.config, self.gpu)

    def rules(self) -> Rules:
        layer = self.layer
        plain = layer.pointwise and layer.groups == 1 and layer.ends_in_bytes and not layer.weight_zero_points
        alone = not (layer.stored or layer.has_residual or layer.shortcut or layer.gated or layer.affine)
        yield "a halo chain starts with a plain 1x1 layer, which it does not store", plain and alone
        yield "a halo chain has a depthwise layer and a 1x1 layer to follow", len(layer.links) > 1
        second = layer.links[0]
        yield (
            "a halo chain's second layer is 3x3 and depthwise, with a stride of 2",
            second.depthwise
            and second.width == 1
            and second.staging == "none"
            and second.window[:3] == ((3, 3), (2, 2), (1, 1))
            and not second.slide.spread,
        )
        yield "a halo chain has up to 64 inputs", layer.depth <= 64
        yield from self.rest.rules()

    @property
    def block_k(self) -> int:
        return whole_tile(self.layer.depth)

    @property
    def places(self) -> int:
        """The inputs under a patch."""
        return len(self.rest.rows.rows) * len(self.rest.columns)

    @property
    def row_tiles(self) -> int:
        return self.rest.row_tiles

    @property
    def column_tiles(self) -> int:
        return 1

    @property
    def shared_memory(self) -> int:
        config, c = self.config, self.rest.chain
        step = (c.block_m + c.whole + self.block_k) * config.block_n
        return max(self.places * config.block_m * self.block_k + step, self.rest.shared_memory)

    @property
    def registers(self) -> int:
        """Fitted to where compiled kernels begin to spill, since ptxas takes more than they need."""
        config, c, layers = self.config, self.rest.chain, (self.layer, self.rest.layer)
        rows, columns = (edges.count(False) for edges in self.edges)
        masks = self.places - rows * columns
        epilogues = sum(
            2 * layer.instructions + 12 * layer.channel_constants + 12 * (layer.epilogue == "costly")
            for layer in layers
        )
        # Only Hopper's instruction reads the inputs from shared memory, and only if they are signed.
        words = self.places * config.block_m * self.block_k / self.threads / 4
        inputs = words / 6 if self.gpu.capability == 90 and not self.layer.unsigned else words + 20
        sums = c.block_m * c.whole / self.threads + 24 * self.rest.layer.weight_zero_points
        return int(70 + masks + epilogues + inputs + sums)

    def tile_cost(self) -> TileCost:
        config, rest = self.config, self.rest
        cost, inputs = rest.tile_cost(), self.places * config.block_m
        products = self.places * rest.depth // config.block_n
        # The chain's own loads and their addresses take about as long as it takes to start the products.
        return TileCost(
            cost.tensor_seconds
            + products * tensor_seconds(config.block_m, config.block_n, self.block_k, self.gpu),
            cost.instructions + inputs * rest.depth * self.layer.instructions_on(self.gpu),
            cost.l2_bytes / 2 + inputs * self.block_k,
            cost.waits,
        )

    @property
    def edges(self) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        """Those of `Halo`."""
        return self._edges(0, self.rest.height), self._edges(1, self.config.columns)

    def _edges(self, axis: int, outputs: int) -> tuple[bool, ...]:
        """With a padding of 1, only the image's first and last windows meet it."""
        layer = self.rest.layer
        before = layer.slide.before[axis]
        past = 2 * layer.out_size[axis] + 1 - before - layer.in_size[axis]
        if before > 1 or past > 1:
            return (True,) * (2 * outputs + 1)
        return (before > 0, *(False, past > 0) * outputs)

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        layer, config, rest = self.layer, self.config, self.rest
        depthwise, *links = tensors.links
        # The chain loads this layer's input, and pads with the zero point of its own.
        x = replace(tensors.x, params=depthwise.x.params)
        arguments = rest.arguments(replace(depthwise, x=x, links=tuple(links)), builder)
        arguments["x"] = tensors.x
        expansion = self.tiles * self.places * config.block_m * rest.depth * self.block_k
        builder.add(
            launch(
                halo_chain,
                [self.tiles],
                multiplies=rest.multiplies + expansion,
                expand=link_of(tensors, layer, rest.depth, self.block_k, builder),
                H=Halo(layer.depth, self.block_k, *self.edges),
                EXPAND=tensors.epilogue,
                **arguments,
            )
        )
