"""The steps that a model's call would run. Nothing is compiled, so this also works in the interpreter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gpuq import catalog
from gpuq.core.config import Config
from gpuq.gpus import Gpu
from gpuq.graph.infer import infer
from gpuq.graph.layers import list_layers
from gpuq.graph.model import Model
from gpuq.ops.conv.layer import Layer
from gpuq.ops.shared.declaration import Shape
from gpuq.quant import unchecked
from gpuq.runtime.backend import Backend
from gpuq.runtime.call import Call
from gpuq.runtime.executor import Executor, InTorch
from gpuq.runtime.launches import Launch
from gpuq.runtime.plan import Plan, make_plan
from gpuq.runtime.trace import step_name


@dataclass(frozen=True, eq=False)
class PlannedCall:
    """One step of a model. `operations` leaves out the channels that the model pads itself with.

    A step that PyTorch runs has no `call`, and its plan has no launches and no config.
    """

    name: str
    plan: Plan
    call: Call | None
    operations: int

    @property
    def op(self) -> str:
        spec = self.plan.spec
        return spec.label if isinstance(spec, InTorch) else spec.name

    @property
    def traffic(self) -> int:
        return self.plan.traffic

    @property
    def layers(self) -> list[Layer]:
        """How the kernels see an op with weights: one layer, or a transposed convolution's phases."""
        return getattr(self.plan.spec, "layers", []) if self.plan.launches else []

    def replanned(self, gpu: Gpu, config: Config, zero_point: int | None = None) -> list[Launch]:
        """The launches of this op with weights under `config`, and perhaps another input zero point."""
        assert self.call is not None
        x, *others = self.call.operands
        if zero_point is not None:
            x = unchecked(x.data, replace(x.qparams, zero_point=zero_point))
        call = replace(self.call, operands=(x, *others))
        return make_plan(call, self.plan.device, Backend(gpu), [config] * len(self.layers)).launches


def planned_executor(model: Model, batch: int, gpu: Gpu, sizes: Sequence[Shape] = ()) -> Executor:
    forms = catalog.input_forms(model, batch, sizes)
    return model.executor(
        [torch.empty(shape, dtype=dtype, device=model.device) for shape, dtype in forms], Backend(gpu)
    )


def planned_calls(model: Model, batch: int, gpu: Gpu, sizes: Sequence[Shape] = ()) -> list[PlannedCall]:
    """The executor's own list, in running order. `sizes` are the inputs' shapes without the batch."""
    executor = planned_executor(model, batch, gpu, sizes)
    values = infer(model.graph, [shape for shape, _ in catalog.input_forms(model, batch, sizes)])
    operations = {layer.name: 2 * layer.multiplies for layer in list_layers(model.graph, values)}
    calls = []
    for names, plan, call in executor.entries():
        useful = sum(operations.get(name, 0) for name in names) or plan.spec.operations
        calls.append(
            PlannedCall(step_name(names), plan, call, min(useful, plan.spec.operations) if call else useful)
        )
    return calls
