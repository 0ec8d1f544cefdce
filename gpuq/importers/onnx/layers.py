"""Convolutions, matrix products, pools, normalizations, reductions and resizing."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from gpuq.graph.ir import Ref
from gpuq.importers.onnx.known import Knowing
from gpuq.importers.onnx.pointwise import on_stored, scaled
from gpuq.importers.onnx.registry import TRANSLATIONS, translates
from gpuq.spec import window

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int] | None


def _window(
    b: Knowing, x: str, kernel: Any, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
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


@translates("Conv")
def conv(
    b: Knowing,
    x: str,
    weight: str,
    bias: str | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> str:
    options = _window(b, x, _kernel(b, weight, kernel_shape), strides, dilations, pads, auto_pad)
    return b.add("conv", x, weight, bias, groups=group, **options)


@translates("ConvTranspose")
def conv_transpose(
    b: Knowing,
    x: str,
    weight: str,
    bias: str | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> str:
    kernel, size = _kernel(b, weight, kernel_shape), b.shape(x)[2:]
    options = _window(b, x, kernel, strides, dilations, pads, "NOTSET")
    extra = list(output_padding or [0] * len(size))
    if output_shape or auto_pad.startswith("SAME"):
        if output_shape and b.free_image:
            raise ValueError("output_shape needs a fixed image size")
        wanted = output_shape[-len(size) :] if output_shape else np.multiply(size, options["stride"]).tolist()
        options["padding"] = []
        for axis, (n, k, stride, dilation) in enumerate(
            zip(size, kernel, options["stride"], options["dilation"])
        ):
            crop = (n - 1) * stride + extra[axis] + (k - 1) * dilation + 1 - wanted[axis]
            if output_shape:
                extra[axis] += max(-crop, 0)
            sides = (max(crop, 0) // 2, (max(crop, 0) + 1) // 2)
            options["padding"].append(sides if auto_pad == "SAME_UPPER" else sides[::-1])
    return b.add("conv_transpose", x, weight, bias, groups=group, output_padding=extra, **options)


def _kernel(b: Knowing, weight: str, declared: Ints) -> tuple[int, ...]:
    kernel = b.shape(weight)[2:]
    if declared and tuple(declared) != kernel:
        raise ValueError(f"kernel_shape {declared} does not fit the weight of shape {b.shape(weight)}")
    return kernel


@translates("Gemm")
def gemm(
    b: Knowing,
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
    source = b.nodes.get(x)
    if source and source.op == "dequantize" and 1 != alpha > 0:  # the runtime folds alpha into x's scale
        q = b.examples[source.reads[0]].qparams
        q = replace(q, scale=np.float32(q.scale) * np.float32(alpha))
        x, alpha = (
            b.add("dequantize", b.add("reinterpret", source.reads[0], qparams=q), **source.options),
            1.0,
        )
    x = b.add("permute", x, dims=(1, 0)) if transA else x
    weight = weight if transB else b.add("permute", weight, dims=(1, 0))
    x, bias, outputs = scaled(b, x, alpha), bias and scaled(b, bias, beta), b.shape(weight)[0]
    if bias is None or b.shape(bias) == (outputs,):
        return b.add("linear", x, weight, bias)
    if bias in b.constant_names and b.shape(bias)[:-1] in ((), (1,)):
        return b.add(
            "linear", x, weight, b.add("expand", b.add("reshape", bias, shape=(-1,)), shape=(outputs,))
        )
    return b.add("add", b.add("linear", x, weight), bias)


@translates("MatMul")
def matmul(b: Knowing, x: str, weight: str, /) -> str:
    if weight in b.constant_names and b.rank(weight) == 2:
        return b.add("linear", x, b.add("permute", weight, dims=(1, 0)))
    return b.aten("matmul.default", x, weight)


@translates("MaxPool")
def max_pool(
    b: Knowing,
    x: str,
    /,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> str:
    options = _window(b, x, kernel_shape, strides, dilations, pads, auto_pad)
    return b.add("max_pool", on_stored(b, x), kernel_size=kernel_shape, ceil_mode=bool(ceil_mode), **options)


@translates("AveragePool")
def average_pool(
    b: Knowing,
    x: str,
    /,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> str:
    options = _window(b, x, kernel_shape, strides, dilations, pads, auto_pad)
    if max(options.pop("dilation")) > 1:
        raise ValueError(f"dilations {dilations} are not supported")
    options |= {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return b.add("avg_pool", x, kernel_size=kernel_shape, **options)


@translates("GlobalAveragePool")
def global_average_pool(b: Knowing, x: str, /) -> str:
    b.spatial_axes(x)
    return b.add("global_avg_pool", x)


@translates("GlobalMaxPool")
def global_max_pool(b: Knowing, x: str, /) -> str:
    return b.add("max_pool", x, kernel_size=[b.size(x, axis) for axis in b.spatial_axes(x)])


@translates("BatchNormalization")
def batch_norm(
    b: Knowing,
    x: str,
    /,
    *statistics: str,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> str:
    if [b.shape(name) for name in statistics] != [b.shape(x)[1:2]] * 4:
        raise ValueError(f"it needs four vectors with one value for each channel of shape {b.shape(x)}")
    gamma, beta, mean, variance = (b.tensor(name).float().numpy() for name in statistics)
    with np.errstate(all="ignore"):
        weight = 1 / np.sqrt(variance + np.float32(epsilon)) * gamma
        terms = (weight, beta - mean * weight)
    return b.add("affine", x, *(b.constant(torch.from_numpy(term).to(b.dtype(x))) for term in terms))


@translates("InstanceNormalization")
def instance_norm(b: Knowing, x: str, weight: str, bias: str, /, *, epsilon: float = 1e-5) -> str:
    b.spatial_axes(x)
    return b.aten("group_norm.default", x, args=(b.shape(weight)[0], Ref(weight), Ref(bias), epsilon))


@translates("GroupNormalization")
def group_norm(
    b: Knowing,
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
    return b.aten("group_norm.default", x, args=(num_groups, Ref(weight), Ref(bias), epsilon))


@translates("LayerNormalization")
def layer_norm(
    b: Knowing,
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
    terms = (name and Ref(b.add("expand", name, shape=shape)) for name in (weight, bias))
    return b.aten("layer_norm.default", x, args=(shape, *terms, epsilon))


@translates("Softmax")
def softmax(b: Knowing, x: str, /, *, axis: int | None = None) -> str:
    if b.opset >= 13:
        return b.add("softmax", x, dim=b.axis(x, -1 if axis is None else axis))
    axes = [b.axis(x, dim) for dim in range(b.axis(x, 1 if axis is None else axis), b.rank(x))]
    if len(axes) == 1:
        return b.add("softmax", x, dim=axes[0])
    rows = b.add(
        "softmax", b.add("flatten", x, start=axes[0]), dim=-1
    )  # before opset 13, over all later axes
    return b.add("reshape", rows, shape=[b.size(x, dim) if dim in axes else None for dim in range(b.rank(x))])


@translates("LogSoftmax")
def log_softmax(b: Knowing, x: str, /, *, axis: int | None = None) -> str:
    if b.opset < 13:
        return b.aten("log.default", softmax(b, x, axis=axis))
    return b.aten("log_softmax.int", x, args=(b.axis(x, -1 if axis is None else axis),))


def _reduce(
    op: str, b: Knowing, x: str, /, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> str:
    dims, keep = [b.axis(x, axis) for axis in b.numbers(axes)], bool(keepdims)
    if not dims and noop_with_empty_axes:
        return b.aten("abs.default", x) if op == "ReduceL2" else x
    dims = dims or list(range(b.rank(x)))
    if op == "ReduceMean":
        return b.add("mean", x, dims=dims, keepdim=keep)
    if op == "ReduceL2":
        return b.aten("linalg_vector_norm.default", x, args=(2, dims, keep))
    if op == "ReduceProd":
        for dim in sorted(dims, reverse=True):
            x = b.aten("prod.dim_int", x, args=(dim, keep), dtype=b.dtype(x))
        return x
    if op == "ReduceSum":
        return b.aten("sum.dim_IntList", x, args=(dims, keep), dtype=b.dtype(x))
    return b.aten("amax.default" if op == "ReduceMax" else "amin.default", x, args=(dims, keep))


for _kind in ("Mean", "L2", "Prod", "Sum", "Max", "Min"):
    TRANSLATIONS[f"Reduce{_kind}"] = partial(_reduce, f"Reduce{_kind}")


def _extreme(
    target: str, b: Knowing, x: str, /, *, axis: int = 0, keepdims: int = 1, select_last_index: Literal[0] = 0
) -> str:
    return b.aten(target, x, args=(b.axis(x, axis), bool(keepdims)))


TRANSLATIONS.update(ArgMax=partial(_extreme, "argmax.default"), ArgMin=partial(_extreme, "argmin.default"))


@translates("TopK")
def top_k(b: Knowing, x: str, k: str, /, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[str]:
    """Equal values, which quantized scores often are, go in the order of their indices."""
    dim, (count,) = b.axis(x, axis), b.numbers(k)
    both = b.aten("sort.stable", x, stable=True, dim=dim, descending=bool(largest))
    return [b.add("slice", b.add("item", both, index=index), dim=dim, stop=count) for index in (0, 1)]


# PyTorch's ops for the blends that have no integer kernel, by mode and rank.
_BLENDS = {("linear", 3): "linear1d", ("linear", 5): "trilinear3d", ("cubic", 4): "bicubic2d"}


@translates("Resize")
def resize(
    b: Knowing,
    x: str,
    roi: str | None = None,
    scales: str | None = None,
    sizes: str | None = None,
    /,
    *,
    antialias: Literal[0] = 0,
    axes: Ints = None,
    coordinate_transformation_mode: Literal[
        "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Literal[0] = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> str:
    rank, given, coordinates = b.rank(x), b.numbers(sizes), coordinate_transformation_mode
    wanted = dict(zip([axis % rank for axis in axes or range(rank)], given or b.numbers(scales), strict=True))
    changed = {axis for axis, n in wanted.items() if b.example(n) != (b.shape(x)[axis] if given else 1)}
    channels_last = 1 in changed and rank - 1 not in changed
    order = [0, rank - 1, *range(1, rank - 1)] if channels_last else list(range(rank))
    if changed & set(order[:2]):
        raise ValueError(
            f"it resizes the batch or the channels of shape {b.shape(x)}, which is not supported"
        )
    values = [wanted[axis] if axis in wanted else b.size(x, axis) if given else 1.0 for axis in order[2:]]
    size, factor = (values, None) if given else (None, values)
    y = b.add("permute", x, dims=order) if channels_last else x
    b.spatial_axes(y)
    options: dict[str, Any] = {"size": size, "scale_factor": factor, "coordinates": coordinates}
    if mode == "nearest":
        y = b.add("resize", on_stored(b, y), mode="nearest", nearest_mode=nearest_mode, **options)
    elif (mode, rank) == ("linear", 4):
        y = on_stored(b, y)
        if b.is_quantized(y):
            options["stored"] = "nhwc" if channels_last or x in b.channels_last else "nchw"
        y = b.add("resize", y, mode="bilinear", **options)
    elif (
        (mode, rank) in _BLENDS
        and coordinates != "asymmetric"
        and (mode != "cubic" or cubic_coeff_a == -0.75)
    ):
        y = b.aten(
            f"upsample_{_BLENDS[mode, rank]}.vec", y, args=(size, coordinates == "align_corners", factor)
        )
    else:
        raise ValueError(f"mode {mode!r} is not supported with these options, on shape {b.shape(x)}")
    return b.add("permute", y, dims=np.argsort(order).tolist()) if channels_last else y
