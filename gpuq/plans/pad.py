"""The plan for padding."""

from gpuq.kernels.pad import pad
from gpuq.plans import tiles
from gpuq.plans.steps import Builder, launch, planner
from gpuq.plans.stream import add_copy
from gpuq.spec.operand import Operand
from gpuq.spec.pad import Pad

_TILE = 4096


@planner(Pad)
def _pad(spec: Pad, out: Operand, builder: Builder) -> None:
    x = spec.x
    if not any(map(any, spec.sides)):
        return add_copy(builder, out, x)
    # The result's memory order, with its densest axis of several values last.
    order = sorted(range(len(out.shape)), key=lambda dim: -out.strides[dim])
    order.append(order.pop(max((i for i, dim in enumerate(order) if out.shape[dim] > 1), default=-1)))
    lead = [0] * (len(order) == 1)
    tile = tiles.tile(out, x, _TILE if lead else tiles.fitting_columns(out.shape[order[-1]]), _TILE)
    step = launch(
        pad,
        [tiles.blocks(out, order, tile)],
        **tiles.layout(out, x, order),
        x_sizes=(*lead, *(x.shape[dim] for dim in order)),
        before=(*lead, *(spec.sides[dim][0] for dim in order)),
        value=spec.value,
        params=tiles.params_argument(x.params),
        PADDED=(*lead, *(any(spec.sides[dim]) for dim in order)),
        MODE=spec.mode,
        CHANNEL_AXIS=order.index(x.params.axis) if x.params.axis in order else 0,
        PER_CHANNEL=tiles.per_channel(x.params),
        T=tile,
    )
    builder.add(step)
