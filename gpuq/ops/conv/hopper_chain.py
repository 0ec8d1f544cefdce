"""The warp-specialized convolution with the 1x1 layers after it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpuq.core.config import Config
from gpuq.core.operand import VECTOR
from gpuq.kernels.hopper.links import Chain, LinkArgs, LinkMaps
from gpuq.ops.conv.chain import Bottleneck, link_rules
from gpuq.ops.conv.gemm import tensor_seconds
from gpuq.ops.conv.hopper import (
    GROUP_THREADS,
    PART,
    PIXELS,
    Hopper,
    matrix_map,
    ordered_matrix,
    part_registers,
    result_bytes,
)
from gpuq.ops.conv.kernel import Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer
from gpuq.runtime.launches import cdiv, power_of_two
from gpuq.runtime.plan import Builder

# Of the ring for the links' weights. A part is given back only once the next one has begun.
_SLOTS = 3


def _whole(channels: int) -> int:
    return max(power_of_two(channels), PART)


class HopperChain(Bottleneck, Hopper):
    @classmethod
    def _tiles(cls, layer: Layer) -> Iterator[Config]:
        for strips in (1, 2, 4):
            yield Config("hopper_chain", strips * PIXELS, _whole(layer.channels), 0, 8)

    def rules(self) -> Rules:
        yield from link_rules(self.layer)
        yield from self._own_rules()
        yield "this chain's groups take each step together", self.together == 2
        yield "a chain's tile has all the first layer's channels", self.column_tiles == 1
        yield "a chain's third layer has up to 256 channels", self.narrow_columns <= 256
        yield "only a chain's second layer has a shortcut", not (self.narrow and self.narrow.shortcut)
        if shortcut := self.wide.shortcut:
            is_flat = len(shortcut.in_size) != 2 or self.layer.pointwise
            yield (
                "TMA needs a shortcut of int8 rows of 16 bytes, with the first layer's geometry",
                shortcut.alignment == VECTOR
                and not shortcut.unsigned
                and (shortcut.pointwise or not is_flat),
            )

    @property
    def wide_parts(self) -> int:
        return cdiv(self.wide.channels, PART)

    @property
    def narrow_columns(self) -> int:
        return _whole(self.narrow.channels) if self.narrow else 0

    @property
    def shortcut_depth(self) -> int:
        return cdiv(self.wide.shortcut.depth, PART) * PART if self.wide.shortcut else 0

    @property
    def slots(self) -> int:
        return self.wide_parts if self.config.persistent else min(self.wide_parts, _SLOTS)

    @property
    def link_weights(self) -> int:
        """Bytes for each part of the wide layer. They are also its multiplies for each pixel."""
        return PART * (self.config.block_n + self.shortcut_depth + self.narrow_columns)

    @property
    def multiplies(self) -> int:
        return super().multiplies + self.tiles * 2 * self.config.block_m * self.wide_parts * self.link_weights

    @property
    def shared_memory(self) -> int:
        inputs = 2 * self.config.block_m * (self.config.block_n + self.shortcut_depth)
        chunks = 2 * PIXELS * PART * (self.narrow is not None)
        constants = 2 * 4 * PART * power_of_two(self.wide_parts) * (2 if self.wide.shortcut else 1)
        return super().shared_memory + self.slots * self.link_weights + inputs + chunks + constants

    @property
    def registers(self) -> int:
        totals = self.config.block_m * self.narrow_columns // GROUP_THREADS
        layers = filter(None, (self.wide, self.wide.shortcut))
        wide = 34 + 4 * self.strips + max(part_registers(layer, 1) for layer in layers)
        narrow = part_registers(self.narrow, self.strips) if self.narrow else 0
        return max(super().registers, totals + max(wide, narrow))

    @property
    def serial_share(self) -> float:
        """Each group waits for every part's product, and only the other group fills that gap."""
        return 0.5

    def tile_cost(self) -> TileCost:
        m, wide, gpu = 2 * self.config.block_m, self.wide_parts * PART, self.gpu
        tensor = tensor_seconds(m, PART, self.wide_parts * (self.config.block_n + self.shortcut_depth), gpu)
        loads = self.tiles_per_processor if self.slots == self.wide_parts else 1
        moved = self.wide_parts * self.link_weights / loads + m * self.shortcut_depth
        instructions = 0.0
        if self.narrow:
            tensor += tensor_seconds(m, self.narrow_columns, wide, gpu)
        shortcut = self.wide.shortcut and replace(self.wide.shortcut, stored=False)
        for layer, width in ((self.wide, wide), (shortcut, wide), (self.narrow, self.narrow_columns)):
            if layer is not None:
                instructions += m * width * (layer.instructions + 0.5)
                # Each warp loads a part's constants. Two of the wide ones' come from shared memory.
                constants = layer.channel_constants + (1 if layer is self.narrow else -1)
                moved += m * width * (result_bytes(layer) + constants / 2)
        links = TileCost(tensor, instructions, moved, self.wide_parts * self.strips / 2)
        return TileCost(*map(sum, zip(super().tile_cost(), links)))

    def link_arguments(self, tensors: Tensors, builder: Builder) -> dict[str, Any]:
        wide, narrow = (*tensors.links, None)[:2]
        assert wide is not None
        shortcut, other = wide.shortcut, self.wide.shortcut

        def weight_map(link: Tensors | None, layer: Layer | None, rows: int) -> Any:
            return link and layer and matrix_map(ordered_matrix(link, layer, builder), rows, PART)

        maps = LinkMaps(
            weight_map(wide, self.wide, PART),
            weight_map(narrow, self.narrow, self.narrow_columns),
            weight_map(shortcut, other, PART),
            shortcut and other and self.input_maps(shortcut.x, other, PART)[0],
        )
        chain = Chain(
            self.config.block_n // PART,
            self.wide_parts,
            power_of_two(self.wide_parts),
            self.narrow_columns,
            self.shortcut_depth // PART,
            other.slide.stride[0] if other else 1,
            self.slots,
            wide.epilogue,
            narrow.epilogue if narrow else None,
            shortcut.epilogue if shortcut else None,
        )
        args = LinkArgs(wide.args, narrow and narrow.args, shortcut and shortcut.args)
        return {"link_maps": maps, "link_args": args, "C": chain}
