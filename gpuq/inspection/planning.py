"""The plans that a model's call would launch. Nothing is compiled, so this also works in the interpreter."""

from dataclasses import dataclass, replace

import torch

from gpuq import catalog, launch
from gpuq.gpus import Gpu
from gpuq.graph.model import Model
from gpuq.launch import Plan
from gpuq.packing import PackedWeight
from gpuq.plans.config import Config
from gpuq.plans.conv.layer import Layer, layers
from gpuq.plans.steps import PLANNERS, Builder, Launch
from gpuq.spec.conv import Weighted
from gpuq.spec.operand import SLOTS


@dataclass(frozen=True, eq=False)
class Call:
    """One op of a model. `operations` leaves out the channels that the model pads itself with."""

    name: str
    plan: Plan
    packed: PackedWeight | None
    operations: int

    @property
    def traffic(self) -> int:
        """Bytes moved, if each operand is read once, and each scratch tensor written and read once."""
        return self.plan.spec.bytes + 2 * sum(scratch.nbytes for scratch in self.plan.scratches)

    @property
    def layers(self) -> list[Layer]:
        """How the kernels see an op with weights: one layer, or a transposed convolution's phases."""
        spec = self.plan.spec
        if not isinstance(spec, Weighted) or self.packed is None or not self.plan.launches:
            return []
        return layers(spec, self.packed.centered_fits_int8)

    def replanned(self, gpu: Gpu, config: Config, zero_point: int | None = None) -> list[Launch]:
        """The launches of this op with weights under `config`, and perhaps another input zero point."""
        spec = self.plan.spec
        assert isinstance(spec, Weighted) and self.packed is not None
        if zero_point is not None:
            spec = replace(spec, x=replace(spec.x, params=replace(spec.x.params, zero_point=zero_point)))
        first_scratch = self.plan.result.slot + SLOTS
        builder = Builder(gpu, first_scratch, self.packed, lambda _, make: make(), lambda _: None, config)
        PLANNERS[type(spec)](spec, self.plan.result, builder)
        return builder.launches


def planned_calls(model: Model, batch: int, gpu: Gpu) -> list[Call]:
    """In running order. Layers that stay in float run in PyTorch, and are not among them."""
    forms = catalog.input_forms(model, batch)
    inputs = [torch.zeros(shape, dtype=dtype, device=model.device) for shape, dtype in forms]
    example_batch = (*model.inputs[0].shape, 1)[0]
    operations = {layer.name: 2 * layer.multiplies * batch // example_batch for layer in model.layers()}
    calls: list[Call] = []
    with torch.no_grad(), launch.dry_run(gpu) as run:
        for node, _ in model.walk(*inputs):
            for plan, packed in run.calls[len(calls) :]:
                useful = min(operations.get(node.name) or plan.spec.operations, plan.spec.operations)
                calls.append(Call(node.name, plan, packed, useful))
    return calls
