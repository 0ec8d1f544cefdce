"""Each layer's plan, machine code and floor."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain

from gpuq.gpus import Gpu
from gpuq.inspection.machine_code import MachineCode, read_all
from gpuq.inspection.planning import PlannedCall
from gpuq.ops.conv.spec import Weighted
from gpuq.runtime.compiler import variant
from gpuq.runtime.launches import Launch


@dataclass(frozen=True)
class LayerReport:
    """`floor_seconds` is an estimate: the slower of the card's arithmetic and memory rates alone."""

    name: str
    op: str
    shape: tuple[int, ...]
    # "first" (1 to 4 input channels), "dense", "grouped" or "depthwise". None for an op without weights.
    kind: str | None
    config: str | None
    kernels: list[MachineCode]
    operations: int
    issued_operations: int  # to the tensor cores, wasted ones included
    traffic: int
    floor_seconds: float
    plain_ending: bool  # a bias, and a ReLU or no activation
    # Instructions with an input zero point of 0, and with another. Only a padded layer has two forms.
    main_loops: tuple[int, int] | None
    epilogue: float | None  # instructions for each output


def inspect_calls(calls: list[PlannedCall], gpu: Gpu, twins: bool = True) -> list[LayerReport]:
    """With `twins`, each layer is also compiled with the other zero point."""
    forms = [{"planned": call.plan.launches, **(_twins(call, gpu) if twins else {})} for call in calls]
    code = read_all(chain.from_iterable(steps for form in forms for steps in form.values()), gpu.capability)
    return [_report(call, form, code, gpu) for call, form in zip(calls, forms)]


def _twins(call: PlannedCall, gpu: Gpu) -> dict[str, list[Launch]]:
    config, is_padded = call.plan.config, any(layer.padding != "none" for layer in call.layers)
    if config is None or not is_padded:
        return {}
    return {"zero": call.replanned(gpu, config, 0), "nonzero": call.replanned(gpu, config, 1)}


def _has_plain_epilogue(call: PlannedCall) -> bool:
    spec = call.plan.spec
    if not isinstance(spec, Weighted) or spec.formula != "float32" or spec.y is None:
        return False
    return spec.finish.activation in (None, "relu") and spec.residual is None and spec.y.axis is None


def _report(
    call: PlannedCall, forms: dict[str, list[Launch]], code: dict[Hashable, MachineCode], gpu: Gpu
) -> LayerReport:
    plan = call.plan
    kernels = {form: [code[variant(step)] for step in steps] for form, steps in forms.items()}

    def main_loop(form: str) -> int:
        """A kernel whose sum is unrolled counts whole."""
        return max(kernel.main_loop or kernel.instructions for kernel in kernels[form] if kernel.tensor_core)

    return LayerReport(
        name=call.name,
        op=call.op,
        shape=plan.spec.shape,
        kind=_kind(call),
        config=None if plan.config is None else str(plan.config),
        kernels=kernels["planned"],
        operations=call.operations,
        issued_operations=2 * sum(step.multiplies for step in plan.launches),
        traffic=call.traffic,
        floor_seconds=gpu.floor_seconds(call.operations, call.traffic),
        plain_ending=_has_plain_epilogue(call),
        main_loops=(main_loop("zero"), main_loop("nonzero")) if "zero" in kernels else None,
        epilogue=max((kernel.epilogue for kernel in kernels["planned"] if kernel.epilogue), default=None),
    )


def _kind(call: PlannedCall) -> str | None:
    if not call.layers:
        return None
    layer = call.layers[0]
    if layer.depthwise:
        return "depthwise"
    return (
        "first"
        if layer.staging == "space_to_depth"
        else "dense"
        if layer.groups * layer.arrangement.merged == 1
        else "grouped"
    )
