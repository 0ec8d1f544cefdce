"""The plan for resizing."""

from gpuq.kernels.resize import resize
from gpuq.plans import tiles
from gpuq.plans.pixels import as_pixel_rows
from gpuq.plans.steps import Builder, launch, planner
from gpuq.spec.operand import VECTOR, Operand
from gpuq.spec.resize import Resize


@planner(Resize)
def _resize(spec: Resize, out: Operand, builder: Builder) -> None:
    x, y = spec.x, spec.y or spec.x.params
    if x.strides[1] != 1 and x.shape[1] >= VECTOR:  # one transposing copy spares a gather of single bytes
        x = as_pixel_rows(builder, x)
    order = [0, *range(2, len(out.shape)), 1]
    real = spec.formula == "real" or spec.y is not None
    # A copy takes two vectors a thread. Arithmetic has registers for one.
    elements = 4096 if spec.formula == "nearest" and not real else 2048
    tile = tiles.tile(out, x, tiles.fitting_columns(out.shape[1]), elements)
    step = launch(
        resize,
        [tiles.blocks(out, order, tile)],
        **tiles.layout(out, x, order),
        x_sizes=tuple(x.shape[dim] for dim in order),
        axes=tuple(tuple(axis[1:]) for axis in spec.axes),
        threshold=spec.threshold,
        x_params=tiles.params_argument(x.params),
        y_params=tiles.params_argument(y),
        FORMULA=spec.formula,
        REAL=real,
        X_PER_CHANNEL=tiles.per_channel(x.params),
        Y_PER_CHANNEL=tiles.per_channel(y),
        T=tile,
    )
    builder.add(step)
