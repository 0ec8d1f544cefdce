"""Rules for the ops with weights or windows."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuq.core import checks, window
from gpuq.exporter.conversions import length
from gpuq.exporter.runtime import adds_float_bias, counts_overhang
from gpuq.exporter.writer import Writer, rule
from gpuq.graph.ir import Node, Ref
from gpuq.quant import QTensor


def _window(w: Writer, node: Node, kernel: Any, stride: Any, dilation: Any, padding: Any) -> Any:
    """The attributes of a sliding window, or None if they depend on the input's size."""
    if node.refs:
        return None
    size = tuple(w.values[node.x].shape[2:])
    geometry = window.window(size, kernel, stride, dilation, padding)
    attributes = {"kernel_shape": geometry.kernel, "strides": geometry.stride, "dilations": geometry.dilation}
    others = ([n + step for n in size] for step in range(1, max(geometry.stride)))
    is_constant = all(window.window(tuple(n), kernel, stride, dilation, padding) == geometry for n in others)
    if is_constant or w.sizes.is_fixed_image(node.x):
        return attributes | {"pads": [sides[end] for end in (0, 1) for sides in geometry.padding]}
    # ONNX Runtime refuses auto_pad with a dilation, and computes negative padding for a long stride.
    is_plain = max(geometry.dilation) == 1 and all(map(int.__ge__, geometry.kernel, geometry.stride))
    return attributes | {"auto_pad": "SAME_UPPER"} if is_plain else None


@rule("conv")
def conv(
    w: Writer,
    node: Node,
    x: str,
    weight: str,
    bias: str | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> str | None:
    attributes = _window(w, node, tuple(w.values[node.weight].shape[2:]), stride, dilation, padding)
    return attributes and w.add("Conv", x, weight, bias, group=groups, **attributes)


@rule("conv_transpose")
def conv_transpose(
    w: Writer,
    node: Node,
    x: str,
    weight: str,
    bias: str | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> str | None:
    attributes = _window(w, node, tuple(w.values[node.weight].shape[2:]), stride, dilation, padding)
    if attributes is None or "auto_pad" in attributes:
        return None
    extra = checks.per_axis("output_padding", output_padding, w.rank(node.x) - 2, least=0)
    return w.add("ConvTranspose", x, weight, bias, group=groups, output_padding=extra, **attributes)


@rule("linear")
def linear(w: Writer, node: Node, x: str, weight: str, bias: str | None = None) -> str:
    if w.rank(node.x) == 2:
        return w.add("Gemm", x, weight, bias, transB=1)
    if not w.qparams(node.x) or w.for_tensorrt or (bias and adds_float_bias(node, w.values)):
        y = w.add("MatMul", x, _transposed(w, node.weight, weight))
        return w.add("Add", y, bias) if bias else y
    # Only Gemm adds a bias before it rounds, and it takes matrices.
    outputs, inputs = w.values[node.weight].shape
    rows = w.rounded_as(w.add("Reshape", x, np.array([-1, inputs], np.int64)), node.x)
    y = w.add("Gemm", rows, weight, bias, transB=1)
    if not (node.residual or node.options.get("post_affine")):
        y = w.rounded_as(y, node.name) if node.options.get("activation") in (None, "relu", "relu6") else y
    leading = length(w, w.stored(node.x), *range(w.rank(node.x) - 1))
    return w.add("Reshape", y, w.add("Concat", leading, np.array([outputs], np.int64), axis=0))


def _transposed(w: Writer, name: str, weight: str) -> str:
    stored = w.graph.constants.get(name)
    if isinstance(stored, QTensor):
        q = stored.qparams
        return w.dequantize(w.constant(stored.data.T, name), replace(q, axis=1) if q.channels > 1 else q)
    return w.add("Transpose", weight) if stored is None else w.constant(stored.T, name)


@rule("global_avg_pool")
def global_avg_pool(w: Writer, node: Node, x: str) -> str:
    return w.add("GlobalAveragePool", x)


@rule("max_pool", "avg_pool")
def pool(
    w: Writer,
    node: Node,
    x: str,
    *,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> str | None:
    op = "MaxPool" if node.op == "max_pool" else "AveragePool"
    if node.refs and _covers_image(w, node, kernel_size, padding):
        return w.add(f"Global{op}", x)
    attributes = _window(w, node, kernel_size, stride or kernel_size, dilation, padding)
    if attributes is None or any(map(int.__ge__, attributes.get("pads", ()), 2 * attributes["kernel_shape"])):
        return None  # ONNX Runtime wants less padding than a window
    if op == "AveragePool":
        del attributes["dilations"]
        # Without padding, there is none to count.
        attributes["count_include_pad"] = int(counts_overhang(node) if ceil_mode else count_include_pad)
    return w.add(op, x, ceil_mode=int(ceil_mode), **attributes)


def _covers_image(w: Writer, node: Node, kernel: Any, padding: Any) -> bool:
    """Whether the window's size, which is known at run time, is the image's."""
    for values in w.sizes.probes:
        size = tuple(values[node.x].shape[2:])
        sides = kernel if isinstance(kernel, tuple) else (kernel,) * len(size)
        if tuple(values[n.name] if isinstance(n, Ref) else n for n in sides) != size:
            return False
    return not np.any(padding)


@rule("adaptive_max_pool", "adaptive_avg_pool")
def adaptive_pool(w: Writer, node: Node, x: str, *, output_size: Any) -> str:
    op = "MaxPool" if node.op == "adaptive_max_pool" else "AveragePool"
    old, new = (tuple(w.values[name].shape[2:]) for name in (node.x, node.name))
    if not node.refs and not any(n != 1 for n in np.hstack([output_size])):
        return w.add(f"Global{op}", x)
    if w.sizes.is_fixed_image(node.x) and not any(map(int.__mod__, old, new)):
        kernel = list(map(int.__floordiv__, old, new))
        return w.add(op, x, kernel_shape=kernel, strides=kernel)
    sizes = output_size if isinstance(output_size, tuple) else (output_size,) * len(old)
    for axis, count in enumerate(sizes, 2):
        if count is not None:
            x = _adaptive_axis(w, node, x, axis, w.number(count))
    return x


def _adaptive_axis(w: Writer, node: Node, x: str, axis: int, count: str) -> str:
    """ONNX has no adaptive pool. Output `i` gathers from `i * n / count` to `(i + 1) * n / count`."""
    n, one, first = length(w, x, axis), np.int64(1), np.array([0], np.int64)

    def positions(stop: str) -> str:
        return w.add("Range", np.int64(0), w.add("Squeeze", stop, first), one)

    outputs = w.add("Unsqueeze", positions(count), np.array([1], np.int64))
    starts = w.add("Div", w.add("Mul", outputs, n), count)
    lasts = w.add("Div", w.add("Sub", w.add("Mul", w.add("Add", outputs, one), n), one), count)
    # No window is longer than this. A shorter one repeats its last value, which an average then leaves out.
    index = w.add("Add", starts, positions(w.add("Add", w.add("Div", n, count), np.int64(2))))
    windows, within = w.add("Gather", x, w.add("Min", index, lasts), axis=axis), w.vector([axis + 1])
    if node.op == "adaptive_max_pool":
        return w.add("ReduceMax", windows, within, keepdims=0)
    later = w.vector([0, 0, *[1] * (w.rank(node.x) - 1 - axis)])
    inside = w.add("Reshape", w.cast(w.add("LessOrEqual", index, lasts), w.dtype(node.x)), later)
    total = w.add("ReduceSum", w.add("Mul", windows, inside), within, keepdims=0)
    return w.add("Div", total, w.add("ReduceSum", inside, w.vector([1]), keepdims=0))


@rule("resize")
def resize(
    w: Writer,
    node: Node,
    x: str,
    *,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    coordinates: str | None = None,
    nearest_mode: str | None = None,
) -> str:
    # Where no rule for ties is named, PyTorch and TFLite round them up, and ONNX Runtime down.
    is_onnx = bool(coordinates or align_corners) and node.options.get("numerics", "onnx") == "onnx"
    coordinates = coordinates or (
        "align_corners" if align_corners else "asymmetric" if mode == "nearest" else "half_pixel"
    )
    attributes = {"coordinate_transformation_mode": coordinates, "mode": "linear"}
    if mode != "bilinear":
        tie = "round_prefer_floor" if is_onnx else "round_prefer_ceil"
        attributes["mode"] = "nearest"
        attributes["nearest_mode"] = nearest_mode or ("floor" if coordinates == "asymmetric" else tie)
    given = scale_factor if size is None else size
    given = given if isinstance(given, tuple) else (given,) * (w.rank(node.x) - 2)
    if size is None:
        return w.add("Resize", x, None, w.vector([1, 1, *given], torch.float32), **attributes)
    sizes = w.add("Concat", length(w, w.stored(node.x), 0, 1), w.vector(given), axis=0)
    return w.add("Resize", x, None, None, sizes, **attributes)
