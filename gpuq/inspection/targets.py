"""The figures that predict speed without a GPU, each against its target."""

from collections.abc import Callable
from dataclasses import dataclass

from gpuq.inspection.layers import LayerReport

_WEIGHTED_ON_TENSOR_CORES = ("first", "dense", "grouped")


@dataclass(frozen=True)
class Figure:
    """`value` is None if no layer has the figure, and `target` if none is set for this model and batch."""

    name: str
    value: float | None
    unit: str = ""
    target: float | None = None
    at_most: bool = True
    worst_layer: str | None = None

    @property
    def met(self) -> bool | None:
        if self.value is None or self.target is None:
            return None
        return self.value <= self.target if self.at_most else self.value >= self.target


def figures(layers: list[LayerReport], model: str, batch: int) -> list[Figure]:
    """Some targets are set for ResNet-50 at batch 256 alone."""

    def worst(
        name: str, unit: str, target: float, of: Callable[[LayerReport], float | None], at_most: bool = True
    ) -> Figure:
        found = [(value, layer.name) for layer in layers if (value := of(layer)) is not None]
        value, layer = (max if at_most else min)(found, key=lambda pair: pair[0], default=(None, None))
        return Figure(name, value, unit, target, at_most, layer if value else None)

    def headline(name: str, value: float | None, unit: str, target: float, at_most: bool) -> Figure:
        return Figure(name, value, unit, target if (model, batch) == ("resnet50", 256) else None, at_most)

    core = _between_conversions(layers)
    on_tensor_cores = [layer for layer in layers if layer.kind in _WEIGHTED_ON_TENSOR_CORES]
    return [
        worst("register spills", "bytes", 0, lambda layer: sum(k.spilled_bytes for k in layer.kernels)),
        worst(
            "approximate divisions", "", 0, lambda layer: sum(k.approximate_divisions for k in layer.kernels)
        ),
        Figure(
            "layers off the tensor cores, depthwise aside",
            sum(not any(kernel.tensor_core for kernel in layer.kernels) for layer in on_tensor_cores),
            target=0,
        ),
        worst("narrowest input, weight or residual load", "bytes", 16, _narrowest_load, at_most=False),
        worst("main loop's growth with a zero point", "%", 10, _zero_point_growth),
        worst(
            "epilogue per output, portable", "", 9, lambda x: x.epilogue_portable if x.plain_ending else None
        ),
        worst("epilogue per output, PTX", "", 6, lambda x: x.epilogue_ptx if x.plain_ending else None),
        headline("useful tensor-core multiplies", _useful_share(on_tensor_cores), "%", 85, False),
        headline("the same, in the first layer", _useful_share(on_tensor_cores[:1]), "%", 50, False),
        headline("launches", sum(len(layer.kernels) for layer in core), "", 57, True),
        headline("traffic per image", sum(layer.traffic for layer in core) / batch / 1e6, "MB", 29, True),
    ]


def _between_conversions(layers: list[LayerReport]) -> list[LayerReport]:
    """Without a first quantize and a last dequantize. One that is fused into a layer still counts."""
    start = bool(layers) and layers[0].op == "quantize"
    return layers[start : -1 if layers and layers[-1].op == "dequantize" else None]


def _narrowest_load(layer: LayerReport) -> int | None:
    if layer.kind != "dense":
        return None
    # Staging copies are not the convolution's loads. The second half of a split sum loads its residual.
    kernels = [kernel for kernel in layer.kernels if kernel.tensor_core or kernel.epilogue]
    return min((width for kernel in kernels for width in kernel.tile_loads.values()), default=None)


def _zero_point_growth(layer: LayerReport) -> float | None:
    return None if layer.main_loops is None else 100 * (layer.main_loops[1] / layer.main_loops[0] - 1)


def _useful_share(layers: list[LayerReport]) -> float | None:
    issued = sum(layer.issued_operations for layer in layers)
    return 100 * sum(layer.operations for layer in layers) / issued if issued else None
