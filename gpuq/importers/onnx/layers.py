"""Convolutions, matrix products, pools and normalizations."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from gpuq.core import window
from gpuq.graph.ir import Ref
from gpuq.importers.onnx.builder import OnnxBuilder
from gpuq.importers.onnx.pointwise import as_qtensor, scaled
from gpuq.importers.onnx.registry import passes_attributes_to, rule

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int] | None


def _window(
    b: OnnxBuilder,
    x: str,
    kernel: Any,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    """The options of a sliding window."""
    axes = b.spatial_axes(x)
    if pads and len(pads) != 2 * len(axes):
        raise ValueError(f"pads must hold {2 * len(axes)} numbers, got {pads}")
    padding: Any = tuple(zip(pads, pads[len(axes) :])) if pads and auto_pad != "VALID" else 0
    same = auto_pad.startswith("SAME")
    _, stride, dilation, padding = window.window(
        b.shape(x)[2:], kernel, strides or 1, dilations or 1, "same" if same else padding
    )
    if same and b.free_image and max(stride) > 1:
        if auto_pad == "SAME_LOWER":
            raise ValueError("auto_pad SAME_LOWER with a stride needs a fixed image size")
        padding = "same"
    elif auto_pad == "SAME_LOWER":
        padding = tuple(sides[::-1] for sides in padding)
    return {"stride": stride, "padding": padding, "dilation": dilation}


@rule("Conv")
@passes_attributes_to(_window)
def conv(
    b: OnnxBuilder,
    x: str,
    weight: str,
    bias: str | None = None,
    /,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **attributes: Any,
) -> str:
    options = _window(b, x, _kernel(b, weight, kernel_shape), **attributes)
    return b.add("conv", x, weight, bias, groups=group, **options)


@rule("ConvTranspose")
@passes_attributes_to(_window)
def conv_transpose(
    b: OnnxBuilder,
    x: str,
    weight: str,
    bias: str | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **attributes: Any,
) -> str:
    kernel, size = _kernel(b, weight, kernel_shape), b.shape(x)[2:]
    options = _window(b, x, kernel, **attributes)
    extra = list(output_padding or [0] * len(size))
    if output_shape or auto_pad.startswith("SAME"):
        if output_shape and b.free_image:
            raise ValueError("output_shape needs a fixed image size")
        wanted = output_shape[-len(size) :] if output_shape else np.multiply(size, options["stride"]).tolist()
        options["padding"] = []
        axes = zip(size, kernel, options["stride"], options["dilation"])
        for axis, (n, k, stride, dilation) in enumerate(axes):
            crop = (n - 1) * stride + extra[axis] + (k - 1) * dilation + 1 - wanted[axis]
            if output_shape:
                extra[axis] += max(-crop, 0)
            sides = (max(crop, 0) // 2, (max(crop, 0) + 1) // 2)
            options["padding"].append(sides if auto_pad == "SAME_UPPER" else sides[::-1])
    return b.add("conv_transpose", x, weight, bias, groups=group, output_padding=extra, **options)


def _kernel(b: OnnxBuilder, weight: str, declared: Ints) -> tuple[int, ...]:
    kernel = b.shape(weight)[2:]
    if declared and tuple(declared) != kernel:
        raise ValueError(f"kernel_shape {declared} does not fit the weight of shape {b.shape(weight)}")
    return kernel


@rule("Gemm")
def gemm(
    b: OnnxBuilder,
    x: str,
    weight: str,
    bias: str | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    if (b.rank(x), b.rank(weight)) != (2, 2):
        raise ValueError(f"it takes two matrices, got shapes {b.shape(x)} and {b.shape(weight)}")
    source, ratio = b.nodes.get(x), beta
    if source and source.op == "dequantize" and alpha not in (0, 1):
        if alpha < 0:  # a scale cannot hold the sign, but the weights can
            negated = gemm(b, x, weight, bias, alpha=-alpha, beta=-beta, transA=transA, transB=transB)
            return scaled(b, negated, -1)
        # The runtime folds alpha into x's scale.
        q = b.qparams(source.reads[0])
        q = replace(q, scale=np.float32(q.scale) * np.float32(alpha))
        x = b.add("dequantize", b.add("reinterpret", source.reads[0], qparams=q), **source.options)
        alpha, ratio = 1.0, beta / alpha
    x = b.add("permute", x, dims=(1, 0)) if transA else x
    weight = weight if transB else b.add("permute", weight, dims=(1, 0))
    outputs = b.shape(weight)[0]
    if bias is not None and (b.shape(bias) != (outputs,) or bias not in b.graph.constants):
        ratio = 0
    x, bias = scaled(b, x, alpha), bias and scaled(b, bias, beta)
    if bias is not None and b.shape(bias) != (outputs,):
        if bias not in b.constant_names or b.shape(bias)[:-1] not in ((), (1,)):
            return b.add("add", b.add("linear", x, weight), bias)
        bias = b.add("expand", b.add("reshape", bias, shape=(-1,)), shape=(outputs,))
    result = b.add("linear", x, weight, bias)
    b.bias_scale_ratios[result] = ratio
    return result


@rule("MatMul")
def matmul(b: OnnxBuilder, x: str, weight: str, /) -> str:
    if weight in b.constant_names and b.rank(weight) == 2:
        return b.add("linear", x, b.add("permute", weight, dims=(1, 0)))
    return b.aten("matmul.default", x, weight)


@rule("MaxPool")
@passes_attributes_to(_window)
def max_pool(
    b: OnnxBuilder,
    x: str,
    /,
    *,
    kernel_shape: Ints,
    ceil_mode: int = 0,
    storage_order: int = 0,
    **attributes: Any,
) -> str:
    options = _window(b, x, kernel_shape, **attributes)
    return b.add("max_pool", as_qtensor(b, x), kernel_size=kernel_shape, ceil_mode=bool(ceil_mode), **options)


@rule("AveragePool")
@passes_attributes_to(_window)
def average_pool(
    b: OnnxBuilder,
    x: str,
    /,
    *,
    kernel_shape: Ints,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **attributes: Any,
) -> str:
    options = _window(b, x, kernel_shape, **attributes)
    if max(options.pop("dilation")) > 1:
        raise ValueError(f"dilations {attributes['dilations']} are not supported")
    options |= {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return b.add("avg_pool", x, kernel_size=kernel_shape, **options)


@rule("GlobalAveragePool")
def global_average_pool(b: OnnxBuilder, x: str, /) -> str:
    b.spatial_axes(x)
    return b.add("global_avg_pool", x)


@rule("GlobalMaxPool")
def global_max_pool(b: OnnxBuilder, x: str, /) -> str:
    return b.add("max_pool", x, kernel_size=[b.size(x, axis) for axis in b.spatial_axes(x)])


@rule("BatchNormalization")
def batch_norm(
    b: OnnxBuilder,
    x: str,
    /,
    *statistics: str,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> str:
    if [b.shape(name) for name in statistics] != [b.shape(x)[1:2]] * 4:
        raise ValueError(f"it needs four vectors with one value for each channel of shape {b.shape(x)}")
    gamma, beta, mean, variance = (b.parameter(name).float().numpy() for name in statistics)
    with np.errstate(all="ignore"):
        weight = 1 / np.sqrt(variance + np.float32(epsilon)) * gamma
        terms = (weight, beta - mean * weight)
    return b.add("affine", x, *(b.constant(torch.from_numpy(term).to(b.dtype(x))) for term in terms))


@rule("InstanceNormalization")
def instance_norm(b: OnnxBuilder, x: str, weight: str, bias: str, /, *, epsilon: float = 1e-5) -> str:
    b.spatial_axes(x)
    return b.add("instance_norm", x, weight, bias, eps=epsilon)


@rule("GroupNormalization")
def group_norm(
    b: OnnxBuilder,
    x: str,
    weight: str,
    bias: str,
    /,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> str:
    b.spatial_axes(x)
    if b.opset < 21 and b.shape(weight) == (num_groups,):  # until then, one value for each group
        repeats = b.shape(x)[1] // num_groups
        weight, bias = (
            b.aten("repeat_interleave.self_int", name, args=(repeats,)) for name in (weight, bias)
        )
    return b.add("group_norm", x, weight, bias, num_groups=num_groups, eps=epsilon)


@rule("LayerNormalization")
def layer_norm(
    b: OnnxBuilder,
    x: str,
    weight: str,
    bias: str | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> str:
    shape = [b.size(x, b.axis(x, dim)) for dim in range(b.axis(x, axis), b.rank(x))]
    if b.shape(weight) == b.shape(x)[b.axis(x, axis) :] and weight in b.fixed_shapes:
        shape = [n if n > 1 else size for n, size in zip(b.shape(weight), shape)]  # no other length fits
    terms = (name and Ref(b.add("expand", name, shape=shape)) for name in (weight, bias))
    return b.aten("layer_norm.default", x, args=(shape, *terms, epsilon))


@rule("Softmax")
def softmax(b: OnnxBuilder, x: str, /, *, axis: int | None = None) -> str:
    if b.opset >= 13:
        return b.add("softmax", x, dim=b.axis(x, -1 if axis is None else axis))
    axes = [b.axis(x, dim) for dim in range(b.axis(x, 1 if axis is None else axis), b.rank(x))]
    if len(axes) == 1:
        return b.add("softmax", x, dim=axes[0])
    # Before opset 13, it works over all the later axes at once.
    rows = b.add("softmax", b.add("flatten", x, start=axes[0]), dim=-1)
    return b.add("reshape", rows, shape=[b.size(x, dim) if dim in axes else None for dim in range(b.rank(x))])


@rule("LogSoftmax")
def log_softmax(b: OnnxBuilder, x: str, /, *, axis: int | None = None) -> str:
    if b.opset < 13:
        return b.aten("log.default", softmax(b, x, axis=axis))
    return b.aten("log_softmax.int", x, args=(b.axis(x, -1 if axis is None else axis),))
