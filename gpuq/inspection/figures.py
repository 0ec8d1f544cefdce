"""A model's figures, summed up from its layers' machine code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gpuq.inspection.layers import LayerReport

_WEIGHTED_ON_TENSOR_CORES = ("first", "dense", "grouped")


@dataclass(frozen=True)
class Figure:
    """`value` is None if no layer has the figure. One that `counts_faults` is 0 for every sound model."""

    name: str
    value: float | None
    unit: str = ""
    worst_layer: str | None = None
    counts_faults: bool = False

    @property
    def failed(self) -> bool:
        return self.counts_faults and bool(self.value)


def figures(layers: list[LayerReport], batch: int) -> list[Figure]:
    def worst(name: str, unit: str, of: Callable[[LayerReport], float | None], pick: Any = max) -> Figure:
        values = {layer.name: value for layer in layers if (value := of(layer)) is not None}
        layer = pick(values, key=values.get, default=None)
        return Figure(name, values.get(layer), unit, layer if values.get(layer) else None)

    core = _between_conversions(layers)
    on_tensor_cores = [layer for layer in layers if layer.kind in _WEIGHTED_ON_TENSOR_CORES]
    faults = [
        worst("register spills", "bytes", lambda layer: sum(k.spilled_bytes for k in layer.kernels)),
        worst("approximate divisions", "", lambda layer: sum(k.approximate_divisions for k in layer.kernels)),
        worst("kernels with serialized wgmma", "", lambda layer: sum(k.serialized for k in layer.kernels)),
        Figure(
            "layers off the tensor cores, depthwise aside",
            sum(not any(kernel.tensor_core for kernel in layer.kernels) for layer in on_tensor_cores),
        ),
    ]
    return [
        *(replace(figure, counts_faults=True) for figure in faults),
        worst("narrowest input, weight or residual load", "bytes", _narrowest_load, min),
        worst("main loop's growth with a zero point", "%", _zero_point_growth),
        worst("epilogue per output", "", lambda x: x.epilogue if x.plain_ending else None),
        Figure("useful tensor-core multiplies", _useful_share(on_tensor_cores), "%"),
        Figure("the same, in the first layer", _useful_share(on_tensor_cores[:1]), "%"),
        Figure("launches", sum(len(layer.kernels) for layer in core)),
        Figure("traffic per image", sum(layer.traffic for layer in core) / batch / 1e6, "MB"),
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
