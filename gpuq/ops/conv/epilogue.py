"""The arguments of a layer's epilogue, and the folding of its constants."""

from typing import TYPE_CHECKING, Any

import torch

from gpuq.core.operand import Operand, Params
from gpuq.gpus import Gpu
from gpuq.kernels.epilogue import Epilogue, EpilogueArgs, Shuffle
from gpuq.kernels.folding import FOLDED_ROWS, Folding, fold
from gpuq.kernels.rounding import Rounding
from gpuq.ops.binary import Add
from gpuq.ops.conv import weights
from gpuq.ops.conv.layer import Layer
from gpuq.ops.conv.stage import Stage
from gpuq.ops.lookup import Lookup
from gpuq.ops.shared.elementwise import add_copy, limits, parameters, result
from gpuq.ops.shared.pixels import row_pitch
from gpuq.ops.shared.rounding import packed_rounding
from gpuq.quant import RANGES
from gpuq.runtime.launches import TRITON_TYPES, Launch, launch, varies
from gpuq.runtime.plan import Builder

if TYPE_CHECKING:
    from gpuq.ops.conv.spec import Weighted

# A weight keeps the constants of this many parameter sets. Calls with further sets fold each time.
_MOST_KEPT = 64


def epilogue_of(
    stage: Stage, layer: Layer, out: Operand | None, residual: Operand | None, builder: Builder
) -> tuple[EpilogueArgs, Epilogue]:
    spec, after, shuffle = stage.conv, stage.after, stage.shuffle
    y, r = spec.result_params, spec.residual_params
    low, high, slope = limits(y, spec.finish)
    gain, shift = spec.finish.post_affine or (None, None)
    epilogue = Epilogue(
        spec.formula,
        spec.finish.activation,
        TRITON_TYPES[spec.dtype],
        spec.residual is not None,
        layer.channels,
        row_pitch(out) if out else 0,
        row_pitch(residual) if residual else 0,
        weights.channel_pitch(layer.channels),
        varies(y.scale),
        varies(y.zero_point),
        varies(y.scale) or varies(r.scale),
        varies(r.zero_point),
        rounding(spec, builder.gpu),
        spec.float_bias,
        spec.finish.late_residual,
        spec.scales_down,
        stage.follower,
        after.formula_options if isinstance(after, Add) else None,
        stage.comes_first,
        varies(spec.slope),
        spec.dtype.is_floating_point,
        shuffle=Shuffle(shuffle.factor, shuffle.enlarges, shuffle.shape[1]) if shuffle else None,
    )
    folded = _folded(spec, layer, builder)
    args = EpilogueArgs(
        out,
        residual,
        folded,
        y.scale,
        y.zero_point,
        r.zero_point,
        low,
        high,
        slope if spec.slope is None else _dense(spec.slope, builder),
        gain,
        shift,
        _follower_values(after),
        size=spec.shape[2:] if shuffle else None,
    )
    return args, epilogue


def _dense(vector: Operand, builder: Builder) -> Operand:
    if vector.strides in ((), (1,)):
        return vector
    copy = builder.scratch(vector.shape, vector.dtype)
    add_copy(builder, copy, vector)
    return copy


def _follower_values(after: Add | Lookup | None) -> tuple[Any, ...] | None:
    if isinstance(after, Add):
        return (
            *parameters(after.a.params, 0),
            *parameters(after.b.params, 0),
            *result(after.y, 0, after.finish),
        )
    return None if after is None else (after.table, after.table.strides[0])


def rounding(spec: "Weighted", gpu: Gpu) -> Rounding | None:
    if spec.y is None or spec.formula != "float32":
        return None
    finish, r = spec.finish, spec.residual.params if spec.residual else None  # a float residual has none
    params = (spec.x.params, spec.weight.params, spec.y, *([r] if r else []))
    if any(each.constants is None for each in params):
        return packed_rounding(None, finish, gpu)
    # Only an infinite value can become NaN, and a float bias can be as large as it likes.
    tame = all(s.min() > 2.0**-30 and s.max() < 2.0**30 for s, _ in map(Params.values, params))
    any_floats = spec.slope or (spec.residual and not r) or finish.post_affine is not None
    finite = tame and not (spec.float_bias and finish.curved) and not any_floats
    residual_is_positive = tame and r is not None and bool((r.values()[1] == RANGES[r.dtype][0]).all())
    return packed_rounding(spec.y, finish, gpu, finite, residual_is_positive)


def _folded(spec: "Weighted", layer: Layer, builder: Builder) -> Operand | torch.Tensor:
    """Constants are folded once. Parameters that a call can change are folded by a launch of each call."""
    shape = (FOLDED_ROWS, weights.channel_pitch(layer.channels))
    params = (spec.x.params, spec.result_params, spec.residual_params)
    key = ("folded", layer.arrangement, spec.formula, spec.float_bias, *(each.constants for each in params))
    constant = None not in key and spec.bias is spec.weight.bias
    if constant and builder.has_room_for(spec.weight, key, _MOST_KEPT):
        return builder.derive_by_kernel(
            spec.weight, key, shape, lambda t: _fold(spec, layer, t, False, builder)
        )
    folded = builder.scratch(shape, torch.int32)
    builder.add(_fold(spec, layer, folded, not constant, builder))
    return folded


def _fold(
    spec: "Weighted", layer: Layer, folded: Operand | torch.Tensor, checks_bias: bool, builder: Builder
) -> Launch:
    packed, arrangement, x, y = (
        builder.packed(spec.weight),
        layer.arrangement,
        spec.x.params,
        spec.result_params,
    )
    weight_scale: Any = spec.weight.params.scale
    if scale_varies := varies(weight_scale):
        scales: Any = packed.weight.qparams.tensors(packed.device)[0]
        key = ("scales", arrangement.transposed_groups)
        weight_scale = builder.derive(spec.weight, key, lambda: weights.per_output(scales, arrangement))
    # The tensor cores get uint8 less 128.
    shift = 0 if layer.depthwise else RANGES[x.dtype][0] + 128
    checks_bias = checks_bias and spec.bias is not None and not spec.float_bias
    return launch(
        fold,
        [folded.shape[1] // weights.WIDEST_TILE],
        asserts=checks_bias,
        folded=folded,
        weight_sums=builder.derive(
            spec.weight, ("sums", arrangement), lambda: weights.sums(packed, arrangement)
        ),
        bias=packed.bias if spec.bias is spec.weight.bias else spec.bias,
        bias_stride=spec.bias.strides[0] if spec.bias else 0,
        x_scale=x.scale,
        x_zero_point=x.zero_point,
        weight_scale=weight_scale,
        y_scale=y.scale,
        residual_scale=spec.residual_params.scale,
        channels=layer.channels,
        outputs_per_input=layer.width if layer.depthwise else 1,
        pitch=folded.shape[1],
        shift=shift,
        F=Folding(
            spec.formula,
            varies(x.scale),
            varies(x.zero_point),
            scale_varies,
            varies(y.scale),
            varies(spec.residual_params.scale),
            RANGES[x.dtype][0],
            checks_bias,
            spec.float_bias,
        ),
        BLOCK=weights.WIDEST_TILE,
    )
