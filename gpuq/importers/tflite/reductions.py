"""The operators that work across whole axes."""

from math import isclose

import torch

from gpuq.importers.tflite.builder import Builder, Value
from gpuq.importers.tflite.pointwise import as_result, in_float, real
from gpuq.quant import RANGES, QParams


def _reduced(b: Builder) -> tuple[Value, list[int], bool]:
    """The input in the file's layout, the axes, and whether they stay."""
    x = b.layout(b.input(), nchw=False)
    axes = sorted({b.axis(x, axis) for axis in b.integers(1)})
    if not axes:
        raise ValueError("it has no axis to reduce")
    return x, axes, bool(b.op.option("KeepDims"))


def mean(b: Builder) -> Value:
    x, axes, keep = _reduced(b)
    if x.rank != 4 or axes != [1, 2]:
        return b.add("mean", x, dims=axes, keepdim=keep, **b.rounding(x))
    y = b.add("global_avg_pool", b.layout(b.input(), nchw=True), **b.rounding(x))
    return y if keep else b.reshape(y, [y.shape[0], -1])


def total(b: Builder) -> Value:
    x, axes, keep = _reduced(b)
    if not (rounding := b.rounding(x)):
        return b.stored("sum.dim_IntList", x, args=(axes, keep), dtype=x.meta.dtype)
    centered = b.add("requantize", x, qparams=QParams(x.meta.qparams.scale, 0, torch.int32))
    sums = b.stored("sum.dim_IntList", centered, args=(axes, keep), dtype=torch.int32)
    return b.add("requantize", b.add("wrap", sums, qparams=centered.qparams), **rounding)


def extreme(b: Builder) -> Value:
    x, axes, keep = _reduced(b)
    return b.stored("amax.default" if b.op.kind == "REDUCE_MAX" else "amin.default", x, args=(axes, keep))


def position(b: Builder) -> Value:
    """Of equal values the first wins, in TFLite and in PyTorch."""
    x, axes = b.layout(b.input(), nchw=False), b.integers(1)
    if len(axes) != 1:
        raise ValueError(f"it needs one axis, got {axes}")
    y = b.stored(
        "argmax.default" if b.op.kind == "ARG_MAX" else "argmin.default", x, args=(b.axis(x, axes[0]),)
    )
    return b.stored("_to_copy.default", y, dtype=torch.int32) if b.result.dtype == torch.int32 else y


def softmax(b: Builder) -> Value:
    x = b.input()
    if (rounding := b.rounding(x)) and isclose(rounding["qparams"].scale, 1 / 256, rel_tol=0.01):
        # TFLite's kernel counts in 256ths from the type's lowest value, whatever the file declares.
        rounding["qparams"] = QParams(1 / 256, RANGES[b.result.dtype][0], b.result.dtype)
    return b.add("softmax", x, dim=x.dim(b.axis(x, -1)), beta=b.op.option("Beta"), **rounding)


def log_softmax(b: Builder) -> Value:
    x = b.input()
    return as_result(b, in_float(b, "log_softmax.int", x, args=(x.dim(b.axis(x, -1)),)))


def l2_normalization(b: Builder) -> Value:
    x = real(b, b.input())
    norm = b.stored("linalg_vector_norm.default", x, args=(2, [x.dim(b.axis(x, -1))], True))
    return as_result(b, in_float(b, "div.Tensor", x, b.stored("clamp_min.default", norm, args=(1e-6,))))


TRANSLATORS = {
    "MEAN": mean,
    "SUM": total,
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), extreme),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), position),
    "SOFTMAX": softmax,
    "LOG_SOFTMAX": log_softmax,
    "L2_NORMALIZATION": l2_normalization,
}
