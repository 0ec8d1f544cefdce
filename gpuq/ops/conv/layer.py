"""A convolution, a transposed one or a linear layer, restated as the layers that the kernels run."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import gcd, log, prod
from typing import TYPE_CHECKING, NamedTuple

from gpuq.core.operand import VECTOR, Operand
from gpuq.gpus import Gpu
from gpuq.kernels.window import Slide
from gpuq.ops.shared.pixels import pitch, row_pitch, slide
from gpuq.quant import RANGES
from gpuq.ref.window import Window
from gpuq.runtime.launches import MOST_INT32_INDICES, cdiv, power_of_two, varies

if TYPE_CHECKING:
    from gpuq.ops.conv.spec import Weighted

# Configurations are chosen for the nearest of these batches, so that all batches share a few kernels.
BATCHES = (1, 8, 32, 256, 4096, 65536)
# The narrowest asynchronous copy, in bytes. An input that is less aligned is copied to padded rows first,
# unless each pixel is one load as it is.
_LEAST_ALIGNMENT = 4
# A transposed convolution with more phases than this spreads its input out instead.
_MOST_PHASES = 64
# Thread instructions for each output, as they were counted running on sm90: the whole epilogue of each
# formula, the store included, and what an activation or the portable rounding adds to that.
_FORMULA_INSTRUCTIONS = {"exact": 2.5, "float32": 4.7, "fixed_point": 20, "float64": 30}
_ACTIVATION_INSTRUCTIONS = {
    "relu6": 1,
    "leaky_relu": 2,
    "hardswish": 4,
    "fast_silu": 9,
    "gelu": 9,
    "hardsigmoid": 14,
    "silu": 36,
    "sigmoid": 45,
}
_PORTABLE_ROUNDING = 4
_SCALING_DOWN = 10


class Geometry(NamedTuple):
    batch: int
    in_size: tuple[int, ...]
    out_size: tuple[int, ...]
    window: Window
    input_dilation: tuple[int, ...]


class PoolWindows(NamedTuple):
    """Of a max pool with a stride of 2."""

    overlap: int  # 1 for 3x3, and 0 for 2x2
    before: tuple[int, int]  # padding
    size: tuple[int, ...]  # of the result


@dataclass(frozen=True)
class Arrangement:
    """How a weight is rearranged for a layer."""

    transposed_groups: int = 0  # the groups of a transposed convolution, else 0
    taps: tuple[tuple[int, int], ...] = ()  # a phase's first flipped tap and their step, on each axis
    block: tuple[int, ...] = ()  # the pixels that space-to-depth makes one, in a first layer
    depth: int = 0  # input channels per group, after padding
    merged: int = 1  # groups per block-diagonal tile


@dataclass(frozen=True)
class Layer:
    """`depth` and `width` are a group's input and output channels, after merging and padding.

    staging: how the input is prepared: "none", "rows" (channels-last, padded) or "space_to_depth".
    padding: "none", "zero" if the stored zero point is known to be 0, else "row".
    phase: for one of a transposed convolution, its step and start among the result's pixels.
    """

    batch: int
    in_size: tuple[int, ...]
    out_size: tuple[int, ...]
    window: Window
    input_dilation: tuple[int, ...]
    depth: int
    width: int
    groups: int
    arrangement: Arrangement
    depthwise: bool
    staging: str = "none"
    alignment: int = VECTOR
    huge: bool = False  # the input's pixels cannot be numbered in int32, whatever the typical batch
    sliced: bool = False  # the input's rows have gaps
    padding: str = "none"
    unsigned: bool = False
    weight_zero_points: bool = False
    has_residual: bool = False
    extra_constants: int = 0  # per channel, beside the offset and the multiplier
    epilogue: str = "plain"  # "plain", "costly" (many instructions or registers per output) or "exact"
    phase: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    instructions: float = 0  # of the epilogue, for each output, where the rounding is packed
    channel_constants: int = 1  # the values for each channel that the epilogue holds in registers
    itemsize: int = 1  # of the result
    residual_itemsize: int = 1
    float_itemsize: int = 0  # of a float input that a kernel could quantize as it loads, with no staging
    # What a model has fused with it.
    gated: bool = False  # squeeze-excite's multiply before it
    affine: bool = False  # before it
    shortcut: "Layer | None" = None  # the layer that gives its residual
    follower: str | None = None  # "lookup", or the numerics of an add
    links: tuple["Layer", ...] = ()  # the layers after it: 1x1, but for a halo chain's first
    pool: str | None = None  # the "max" of windows of its result, or the "mean" of each image
    windows: PoolWindows | None = None
    stored: bool = True  # False if only the next link or the pool reads its result

    @cached_property
    def slide(self) -> Slide:
        return slide(self.window, self.in_size, self.out_size, self.input_dilation)

    @property
    def pixels(self) -> int:
        return self.batch * prod(self.out_size)

    @property
    def channels(self) -> int:
        return self.groups * self.width

    @property
    def inputs(self) -> int:
        return self.batch * prod(self.in_size) * self.groups * self.depth

    @property
    def bytes_per_output(self) -> int:
        """That its epilogue reads and writes."""
        return self.itemsize * self.stored + self.residual_itemsize * self.has_residual

    @property
    def ends_in_bytes(self) -> bool:
        """Whether its result, and any residual, have 8 bits."""
        return self.itemsize == self.residual_itemsize == 1

    @property
    def k(self) -> int:
        return self.slide.taps * self.depth

    @property
    def pointwise(self) -> bool:
        s = self.slide
        plain = s.taps == 1 and not s.spread and not any(s.before) and max(s.stride) == 1
        return plain and self.in_size == self.out_size

    def typical(self) -> "Layer":
        """The layer whose configuration this one shares."""
        shortcut, links = (
            self.shortcut and self.shortcut.typical(),
            tuple(link.typical() for link in self.links),
        )
        return replace(self, batch=nearest_batch(self.batch), shortcut=shortcut, links=links)

    def instructions_on(self, gpu: Gpu) -> float:
        """Of the epilogue, for each output. sm80 cannot pack as it rounds."""
        return self.instructions + _PORTABLE_ROUNDING * (gpu.capability == 80)

    @property
    def key(self) -> str:
        """Names the typical layer in tuning tables."""

        def sizes(values: tuple[int, ...]) -> str:
            return "x".join(map(str, values))

        s = self.slide
        flags = {
            f"d{sizes(s.dilation)}": max(s.dilation) > 1,
            f"spread{sizes(s.input_dilation)}": s.spread,
            f"g{self.groups}": self.groups > 1,
            f"align{self.alignment}": self.alignment < VECTOR and not self.depthwise,
            f"pad-{self.padding}": self.padding != "none",
            "u8": self.unsigned,
            "zw": self.weight_zero_points and not self.depthwise,
            "residual": self.has_residual,
            f"constants+{self.extra_constants}": self.extra_constants > 0,
            self.epilogue: self.epilogue != "plain",
            f"in-f{8 * self.float_itemsize}": self.float_itemsize > 0,
            f"residual-f{8 * self.residual_itemsize}": self.residual_itemsize > 1,
            f"out-f{8 * self.itemsize}": self.itemsize > 1 and self.epilogue != "exact",
            "phase": self.phase is not None,
            "gated": self.gated,
            "affine": self.affine,
            f"then-{self.follower}": self.follower is not None,
            f"shortcut({self.shortcut and self.shortcut.key})": self.shortcut is not None,
            f"{self.pool}-pool{self.windows.overlap + 2 if self.windows else ''}": self.pool is not None,
            "kept": not self.stored,
            **{f"link{index}({link.key})": True for index, link in enumerate(self.links)},
        }
        shape = f"n{nearest_batch(self.batch)} {sizes(self.out_size)} c{self.depth}>{self.width}"
        return " ".join([shape, f"k{sizes(s.kernel)} s{sizes(s.stride)}", *filter(flags.get, flags)])


def nearest_batch(batch: int) -> int:
    return min(BATCHES, key=lambda typical: abs(log(typical / batch)))


def layers(spec: "Weighted") -> list[Layer]:
    x, channels = spec.as_image(spec.x), spec.shape[spec.channel_axis]
    depth, width = x.shape[1] // spec.groups, channels // spec.groups
    arrangement = Arrangement(spec.transposed_groups, depth=depth)
    layer = Layer(
        *spec.geometry,
        depth,
        width,
        spec.groups,
        arrangement,
        depthwise=depth == 1 and spec.groups > 1,
        huge=x.numel // max(x.shape[1], 1) >= MOST_INT32_INDICES,
        weight_zero_points=not spec.weight.centered_fits_int8,
        has_residual=spec.residual is not None,
        extra_constants=_extra_constants(spec),
        epilogue=_epilogue(spec),
        instructions=_instructions(spec),
        channel_constants=_channel_constants(spec),
        itemsize=spec.dtype.itemsize,
        residual_itemsize=spec.residual.dtype.itemsize if spec.residual else 1,
    )
    if layer.depthwise:
        in_rows = pitch(x) is not None and not x.dtype.is_floating_point
        alignment = gcd(x.alignment, row_pitch(x), channels) if in_rows else gcd(channels, VECTOR)
        return [replace(layer, staging="none" if in_rows else "rows", alignment=alignment)]

    layer = replace(layer, unsigned=RANGES[x.params.dtype][0] == 0)
    is_image = not spec.transposed and len(layer.in_size) == 2 and x.shape[1] <= 4
    if is_image and spec.groups == 1 and not layer.slide.spread:
        return [_in_blocks(layer)]
    layer = _staged(_merged(layer), x)
    parts = _phases(layer) if spec.transposed else [layer]
    if len(parts) == 1 and _can_quantize_on_load(x, layer):  # phases share one staging pass
        parts = [replace(parts[0], float_itemsize=x.dtype.itemsize)]
    fill = "zero" if x.params.zero_point == 0 else "row"
    return [
        replace(part, padding=fill if any(part.slide.padded) or part.slide.spread else "none")
        for part in parts
    ]


def _can_quantize_on_load(x: Operand, layer: Layer) -> bool:
    """`x` must hold floats that are laid out as the staged integers would be, in whole vectors."""
    if not x.dtype.is_floating_point or x.dtype.itemsize > 4 or (step := pitch(x)) is None:
        return False
    unpadded = layer.groups * layer.depth == x.shape[1]
    known = isinstance(x.params.scale, float) and isinstance(x.params.zero_point, int)
    return known and x.params.is_moderate and unpadded and gcd(x.alignment, step, layer.depth) == VECTOR


def _epilogue(spec: "Weighted") -> str:
    if spec.formula == "exact":
        return "exact"
    # Scales per channel are folded into constants, which cost registers but no instructions.
    zero_points = (spec.result_params.zero_point, spec.residual_params.zero_point)
    if spec.formula != "float32" or spec.finish.curved or any(map(varies, zero_points)):
        return "costly"
    return "plain"


def _instructions(spec: "Weighted") -> float:
    if spec.formula != "float32":
        return _SCALING_DOWN if spec.scales_down else _FORMULA_INSTRUCTIONS[spec.formula]
    zero_point = spec.result_params.zero_point
    has_zero_point = isinstance(zero_point, Operand) or zero_point % 128 != 0
    count = _FORMULA_INSTRUCTIONS["float32"] + _ACTIVATION_INSTRUCTIONS.get(spec.finish.activation or "", 0)
    return (
        count
        + 2 * has_zero_point
        + 4.5 * (spec.residual is not None)
        + 2 * (spec.finish.post_affine is not None)
    )


def _channel_constants(spec: "Weighted") -> int:
    if spec.formula == "exact":
        return 0
    zero_points = varies(spec.result_params.zero_point) + varies(spec.residual_params.zero_point)
    return (1 if spec.formula == "float32" else 3) + _extra_constants(spec) + zero_points


def _extra_constants(spec: "Weighted") -> int:
    scale_varies = varies(spec.result_params.scale)
    ratio = spec.residual is not None and (scale_varies or varies(spec.residual_params.scale))
    unit = scale_varies and spec.finish.activation not in (None, "relu")
    offset = scale_varies and spec.finish.post_affine is not None
    return ratio + unit + offset + spec.float_bias + varies(spec.slope)


def _phases(layer: Layer) -> list[Layer]:
    """Outputs that are a stride apart meet real inputs under the same taps, and skip all the others."""
    steps, window = layer.input_dilation, layer.window
    every_phase_has_taps = all(kernel >= step for kernel, step in zip(window.kernel, steps))
    if not 1 < prod(steps) <= _MOST_PHASES or max(window.dilation) > 1 or not every_phase_has_taps:
        return [layer]
    parts = []
    for starts in product(*(range(min(step, n)) for step, n in zip(steps, layer.out_size))):
        befores = [before - start for (before, _), start in zip(window.padding, starts)]
        first_taps = [before % step for before, step in zip(befores, steps)]
        part = window._replace(
            kernel=tuple(cdiv(k - first, step) for k, first, step in zip(window.kernel, first_taps, steps)),
            padding=tuple((before // step, 0) for before, step in zip(befores, steps)),
        )
        parts.append(
            replace(
                layer,
                out_size=tuple(
                    cdiv(n - start, step) for n, start, step in zip(layer.out_size, starts, steps)
                ),
                window=part,
                input_dilation=(1,) * len(steps),
                arrangement=replace(layer.arrangement, taps=tuple(zip(first_taps, steps))),
                phase=(steps, starts),
            )
        )
    return parts


def _in_blocks(layer: Layer) -> Layer:
    """A first layer: an even stride lets space-to-depth join two pixels, which makes the loads wider."""
    window = layer.window
    block = tuple(2 if stride % 2 == 0 and dilation == 1 else 1 for stride, dilation in zip(*window[1:3]))
    kernel = tuple(map(cdiv, window.kernel, block))
    stride = tuple(step // n for step, n in zip(window.stride, block))
    size = tuple(
        (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(layer.out_size, stride, kernel, window.dilation)
    )
    return replace(
        layer,
        in_size=size,
        window=Window(kernel, stride, window.dilation, ((0, 0), (0, 0))),
        depth=4 * prod(block),
        arrangement=replace(layer.arrangement, block=block, depth=4),
        staging="space_to_depth",
        alignment=4 * prod(block),
        unsigned=False,
    )


def _merged(layer: Layer) -> Layer:
    """Narrow groups share a block-diagonal tile, which gives the tensor cores and the loads their width."""
    if layer.weight_zero_points:  # their term needs the sum of each group's own inputs
        return layer

    def merit(count: int) -> tuple[int, int, int]:
        depth, width = count * layer.depth, count * layer.width
        return gcd(depth, width, VECTOR), min(depth, width, 2 * VECTOR), -count

    counts = [n for n in range(1, max(128 // layer.depth, 1) + 1) if layer.groups % n == 0]
    count = max(counts, key=merit)
    return replace(
        layer,
        depth=count * layer.depth,
        width=count * layer.width,
        groups=layer.groups // count,
        arrangement=replace(layer.arrangement, merged=count),
    )


def _staged(layer: Layer, x: Operand) -> Layer:
    step = None if x.dtype.is_floating_point else pitch(x)
    alignment = 0 if step is None else gcd(x.alignment, step, layer.depth)
    paddable = layer.groups == 1 and layer.arrangement.merged == 1
    best = min(power_of_two(layer.depth), VECTOR) if paddable else gcd(layer.depth, VECTOR)
    if alignment >= min(best, _LEAST_ALIGNMENT):
        return replace(layer, alignment=alignment, sliced=step != x.shape[1])
    if not paddable:
        return replace(layer, staging="rows", alignment=best)
    depth = cdiv(layer.depth, best) * best
    arrangement = replace(layer.arrangement, depth=depth)
    return replace(layer, staging="rows", alignment=best, depth=depth, arrangement=arrangement)
