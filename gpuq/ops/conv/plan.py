"""The launches of an op with weights: staging, folding, and the kernel that each configuration names."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from gpuq.core.operand import Operand
from gpuq.ops.conv.choices import kernel_for
from gpuq.ops.conv.epilogue import epilogue_of
from gpuq.ops.conv.kernel import Tensors
from gpuq.ops.conv.layer import Layer
from gpuq.ops.conv.stage import Stage
from gpuq.ops.conv.staging import affine_of, gate_of, staged_input
from gpuq.ops.shared.pixels import as_pixel_rows, pixel_rows_output
from gpuq.runtime.plan import Builder


def add_stages(stages: Sequence[Stage], layers: Sequence[Layer], out: Operand, builder: Builder) -> None:
    """One launch for each of `layers`, which are a transposed convolution's phases, or else one."""
    first, reads_floats = stages[0], kernel_for(layers[0], builder.configs[0], builder.gpu).reads_floats
    x = first.conv.as_image(first.conv.x) if reads_floats else staged_input(first, layers[0], builder)
    gate, affine = gate_of(first, builder), affine_of(first, builder)
    residuals = [
        None
        if stage.shortcut
        else stage.residual and as_pixel_rows(builder, stage.conv.as_image(stage.residual))
        for stage in stages
    ]
    pool = stages[-1].pool
    with ExitStack() as copies:
        pooled = copies.enter_context(pixel_rows_output(builder, out)) if pool else None
        outs = [
            result and copies.enter_context(pixel_rows_output(builder, stage.conv.as_image(result)))
            for stage, result in zip(
                stages, [*(stage.out for stage in stages[:-1]), stages[-1].out if pool else out]
            )
        ]
        for layer, config in zip(layers, builder.configs, strict=True):
            head, *links = (
                _tensors(*each, builder) for each in zip(stages, (layer, *layer.links), outs, residuals)
            )
            kernel_for(layer, config, builder.gpu).launch(
                replace(head, x=x, gate=gate, affine=affine, links=tuple(links), pool=pool, pooled=pooled),
                builder,
            )


def _tensors(
    stage: Stage, layer: Layer, out: Operand | None, residual: Operand | None, builder: Builder
) -> Tensors:
    shortcut = None
    if stage.shortcut is not None and layer.shortcut is not None:
        alone = Stage(stage.shortcut, None)
        shortcut = _tensors(alone, layer.shortcut, None, None, builder)
        shortcut = replace(shortcut, x=staged_input(alone, layer.shortcut, builder))
    return Tensors(
        stage.conv.x, stage.conv.weight, *epilogue_of(stage, layer, out, residual, builder), shortcut
    )
