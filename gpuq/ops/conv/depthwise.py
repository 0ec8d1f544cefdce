"""The convolution in which each output channel reads one input channel."""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

from gpuq.core.config import Config
from gpuq.gpus import Gpu
from gpuq.kernels.depthwise import Patch, conv_depthwise
from gpuq.ops.conv import weights
from gpuq.ops.conv.kernel import Kernel, Rules, Tensors, TileCost
from gpuq.ops.conv.layer import Layer
from gpuq.ops.shared.pixels import row_pitch
from gpuq.runtime.launches import cdiv, index_type, launch, power_of_two, varies
from gpuq.runtime.plan import Builder

# Up to this many taps of an axis are unrolled. Outputs share their loads only along such an axis.
_UNROLLED_TAPS = 7
_LONGEST_SIDE = 8
# The channels of one thread, which fill a word.
_CHANNELS = 4
# The time to compile a kernel grows with its unrolled dp4a. This many take about two seconds.
_MOST_TERMS = 160


class Rows(NamedTuple):
    """How a patch's input rows are gathered into words. See `Patch` for the first four."""

    rows: tuple[int, ...]
    words: tuple[int, ...]
    term_inputs: tuple[int, ...]
    term_weights: tuple[int, ...]
    taps: tuple[tuple[int | None, ...], ...]  # for each word of weights, the tap in each of its bytes


@cache
def gather_rows(height: int, taps: int, stride: int, dilation: int) -> Rows:
    """A word starts at an even row, so that two neighbouring outputs share it."""
    rows = sorted({output * stride + tap * dilation for output in range(height) for tap in range(taps)})
    words: dict[tuple[int, ...], int] = {}
    patterns: dict[tuple[int | None, ...], int] = {}
    inputs: list[int] = []
    weight_words: list[int] = []
    for output in range(height):
        places: list[tuple[int, int | None]] = [
            (rows.index(output * stride + tap * dilation), tap) for tap in range(taps)
        ]
        if dilation == 1 and places[0][0] % 2 and taps % 4:
            places.insert(0, (places[0][0] - 1, None))
        while len(places) % 4:  # any row will do under a weight of 0, and the next is shared
            places.append((min(places[-1][0] + (dilation == 1), len(rows) - 1), None))
        groups = [tuple(zip(*places[first : first + 4])) for first in range(0, len(places), 4)]
        inputs += [words.setdefault(word, len(words)) for word, _ in groups]
        weight_words += [patterns.setdefault(used, len(patterns)) for _, used in groups]
    return Rows(tuple(rows), sum(words, ()), tuple(inputs), tuple(weight_words), tuple(patterns))


class Depthwise(Kernel):
    """A thread computes a patch of `config.block_k` rows by `config.columns`. `block_m` counts patches."""

    @classmethod
    def candidates(cls, layer: Layer, gpu: Gpu) -> Iterator[Config]:
        for block_n, height, width in product((16, 32, 64, 128), (1, 2, 4, 8), (1, 2, 4, 7)):
            fits = height < 2 * layer.out_size[0] and width < 2 * layer.out_size[-1]
            if fits and block_n <= max(power_of_two(layer.channels), 16) and height * width <= 16:
                yield Config("depthwise", 128 * _CHANNELS // block_n, block_n, height, 4, 1, columns=width)

    def rules(self) -> Rules:
        config, (row_taps, column_taps), kernel = self.config, self.unrolled, self.layer.window.kernel
        yield "this layer is not depthwise, and runs on gemm", self.layer.depthwise
        yield (
            "this kernel runs no chain and no shortcut",
            not self.layer.links and self.layer.shortcut is None,
        )
        yield "depthwise is neither split nor persistent", config.split_k == 1 and not config.persistent
        tallest = _LONGEST_SIDE if row_taps == kernel[0] else 1
        widest = _LONGEST_SIDE if column_taps == kernel[-1] and len(kernel) > 1 else 1
        yield "a patch has up to 8 rows, or 1 under a tall kernel", self.height <= tallest
        yield "a patch has up to 8 columns, or 1 under a wide or 1-D kernel", config.columns <= widest

    @property
    def height(self) -> int:
        return self.config.block_k

    @property
    def outputs(self) -> int:
        """Of a patch."""
        return self.height * self.config.columns

    @property
    def unrolled(self) -> tuple[int, int]:
        """The taps along the first axis, and along the last."""
        first, *_, last = *self.layer.window.kernel, *[1] * (len(self.layer.window.kernel) == 1)
        return first if first <= _UNROLLED_TAPS else 1, last if last <= _UNROLLED_TAPS else 1

    @cached_property
    def rows(self) -> Rows:
        return gather_rows(
            self.height, self.unrolled[0], self.layer.window.stride[0], self.layer.window.dilation[0]
        )

    @property
    def columns(self) -> tuple[int, ...]:
        window, places = self.layer.window, product(range(self.config.columns), range(self.unrolled[1]))
        return tuple(
            sorted({output * window.stride[-1] + tap * window.dilation[-1] for output, tap in places})
        )

    @property
    def rolled_taps(self) -> int:
        return self.layer.slide.taps // prod(self.unrolled)

    @property
    def terms(self) -> int:
        """The dot products of one channel in one step."""
        per_column = len(self.rows.term_inputs) * (1 + self.layer.weight_zero_points)
        return per_column * self.config.columns * self.unrolled[1]

    @property
    def weight_words(self) -> int:
        return len(self.rows.taps) * self.unrolled[1] * (1 + self.layer.weight_zero_points)

    @property
    def patches(self) -> int:
        first, *middle, last = *self.layer.out_size, *[1] * (len(self.layer.out_size) == 1)
        return self.layer.batch * cdiv(first, self.height) * prod(middle) * cdiv(last, self.config.columns)

    @property
    def row_tiles(self) -> int:
        return cdiv(self.patches, self.config.block_m)

    @property
    def column_tiles(self) -> int:
        return cdiv(self.layer.channels, self.config.block_n)

    @property
    def outputs_per_thread(self) -> int:
        return self.config.block_m * self.config.block_n * self.outputs // self.threads

    @property
    def is_efficient(self) -> bool:
        return self.terms <= _MOST_TERMS

    @property
    def shared_memory(self) -> int:
        return 4 * self.config.block_m * self.config.block_n

    @property
    def registers(self) -> int:
        """Fitted to compiled kernels, in which ptxas starts most loads at once."""
        channels, loads = self.outputs_per_thread / self.outputs, len(self.rows.rows) * len(self.columns)
        unaligned = 3 * loads * (self.layer.alignment < _CHANNELS or self.layer.width > 1)
        return int(
            32
            + self.outputs_per_thread / 2
            + channels * (self.weight_words + loads / 4)
            + unaligned
            + (24 + loads / 3) * (self.layer.epilogue == "costly")
        )

    def tile_cost(self) -> TileCost:
        lanes, loads = self.config.block_m * self.config.block_n, len(self.rows.rows) * len(self.columns)
        # For each channel: half a permute for each value and one for each word, and the dot products.
        per_step = loads / 2 + len(self.rows.words) / 4 * len(self.columns) + self.terms
        per_lane = self.rolled_taps * per_step + self.outputs * (self.layer.instructions_on(self.gpu) - 1.7)
        per_thread = 110 + self.rolled_taps * (3.3 * loads + 2 * self.weight_words) + 4 * self.outputs
        loaded = lanes * (
            len(self.rows.rows) * self.config.columns * self.layer.window.stride[-1] + self.outputs
        )
        return TileCost(
            0.0,
            lanes * per_lane + self.threads * per_thread,
            loaded * max(32 / self.config.block_n, 1),
            1 + self.rolled_taps,
        )

    def launch(self, tensors: Tensors, builder: Builder) -> None:
        builder.add(launch(conv_depthwise, [self.tiles], **self.arguments(tensors, builder)))

    def arguments(self, tensors: Tensors, builder: Builder) -> dict[str, Any]:
        layer, s, x, packed, rows = (
            self.layer,
            self.layer.slide,
            tensors.x,
            builder.packed(tensors.weight),
            self.rows,
        )
        rolled = [*s.kernel]
        rolled[0] //= self.unrolled[0]
        rolled[-1] //= self.unrolled[1]
        patch = Patch(
            self.height,
            self.config.columns,
            self.config.block_m,
            self.config.block_n,
            layer.width,
            row_pitch(x),
            varies(x.params.zero_point),
            rows.rows,
            rows.words,
            rows.term_inputs,
            rows.term_weights,
            len(rows.taps),
            self.columns,
            self.unrolled[1],
            tuple(rolled),
            self.rolled_taps,
            layer.weight_zero_points,
            index_type(*tensors.pointers),
        )
        padded = [*s.padded]  # the last patches reach past the image
        padded[0] = True
        padded[-1] |= self.config.columns > 1
        key = ("words", layer.arrangement, rows.taps, layer.weight_zero_points)
        words = builder.derive(
            tensors.weight, key, lambda: weights.words(packed, layer, self.unrolled, rows.taps)
        )
        own = {
            "x": x,
            "weights": words,
            "x_zero_point": x.params.zero_point,
            "patches": self.patches,
            "D": patch,
        }
        return self.shared_arguments(tensors) | own | {"S": s._replace(padded=tuple(padded))}
