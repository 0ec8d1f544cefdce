"""The ops that compute: layers, activations and arithmetic."""

from typing import Any

import torch
from torch import fx

from gpuq.importers.pytorch import internals
from gpuq.importers.pytorch.builder import TorchBuilder, is_float, ranks, rule, shape_of


@rule(*ranks("conv{}d"), *ranks("conv_transpose{}d"), "convolution")
def _conv(b: TorchBuilder, x: Any, weight: Any, bias: Any, *_: Any) -> Any:
    if len(shape_of(x)) != len(shape_of(weight)):
        shape = tuple(map(internals.example, shape_of(x)))
        raise ValueError(
            f"{b.layer} gets shape {shape}, which has no batch axis: calibration must yield batches"
        )
    if "transpose" in b.op or b.arguments.get("transposed"):
        options = b.named("stride", "padding", "output_padding", "groups", "dilation")
        return b.add("conv_transpose", x, weight, bias, **options)
    return b.add("conv", x, weight, bias, **b.named("stride", "padding", "dilation", "groups"))


@rule("linear")
def _linear(b: TorchBuilder, x: Any, weight: Any, bias: Any) -> Any:
    return b.add("linear", x, weight, bias) if len(shape_of(weight)) == 2 else None


@rule("_weight_norm")
def _weight_norm(b: TorchBuilder, direction: Any, length: Any, dim: int) -> Any:
    direction, length = b.weight(direction), b.weight(length)
    if direction is None or length is None:
        return None
    return b.constant(internals.weight_norm(direction, length, dim), b.layer)


@rule("batch_norm", "_native_batch_norm_legit_no_training")
def batch_norm(b: TorchBuilder, x: Any, *arguments: Any) -> Any:
    tensors, epsilon = arguments[:4], b.arguments["eps"]
    gamma, beta, mean, variance = constants = list(map(b.weight, tensors))
    if mean is None or any(node and value is None for node, value in zip(tensors, constants)):
        return None
    factor = (1 if gamma is None else gamma) / (variance.double() + epsilon).sqrt()
    shift = (0 if beta is None else beta) - mean * factor
    names = [b.constant(t.float(), f"{b.layer}.{key}") for key, t in (("factor", factor), ("shift", shift))]
    result = b.add("affine", x, *names)
    return [result] if b.op.startswith("_native") else result


@rule("relu", "relu6", "hardswish", "hardsigmoid", "sigmoid", "silu")
def _activation(b: TorchBuilder, x: Any) -> Any:
    return b.add("affine", x, activation=b.op) if is_float(x) else None


@rule("gelu")
def _gelu(b: TorchBuilder, x: Any, approximate: str = "none") -> Any:
    return b.add("affine", x, activation="gelu") if is_float(x) and approximate == "none" else None


@rule("leaky_relu")
def _leaky_relu(b: TorchBuilder, x: Any, slope: float) -> Any:
    return b.add("affine", x, activation=("leaky_relu", slope))


@rule("prelu")
def _prelu(b: TorchBuilder, x: Any, slope: Any) -> Any:
    return b.prelu(x, b.values[slope]) if is_float(x) and len(shape_of(x)) > 1 else None


@rule("hardtanh", "clamp", "clip", "clamp_min")
def _clamp(b: TorchBuilder, x: Any, low: Any, high: Any = None) -> Any:
    if is_float(x) and low == 0 and high in (None, 6):
        return b.add("affine", x, activation="relu6" if high else "relu")
    return None


@rule("add", "sub", "mul", "div")
def _arithmetic(b: TorchBuilder, x: Any, y: Any, *rest: Any) -> Any:
    if not is_float(x) or any(extra not in (1, None) for extra in rest):
        return None
    if isinstance(y, (int, float)) and y == 1 and b.op in ("mul", "div"):
        return b.values[x]
    if isinstance(y, (int, float)) and y and b.op == "div":
        return b.add("mul", x, b.constant(torch.tensor(1 / y)))
    if isinstance(y, (int, float)) and b.op != "div":
        return b.add(b.op, x, b.constant(torch.tensor(float(y))))
    return b.add(b.op, x, y) if is_float(y) and b.op != "div" else None


def _is_batched_pool(b: TorchBuilder, x: fx.Node) -> bool:
    """The op's name ends in its number of spatial axes, as "max_pool2d" does."""
    return len(shape_of(x)) == int(b.op[-2]) + 2


@rule(*ranks("max_pool{}d"), *ranks("avg_pool{}d"))
def _pool(b: TorchBuilder, x: Any, kernel: Any, stride: Any, *_: Any) -> Any:
    if not _is_batched_pool(b, x) or b.arguments.get("divisor_override"):
        return None
    op = b.op[:-2]
    own = ("dilation", "ceil_mode") if op == "max_pool" else ("ceil_mode", "count_include_pad")
    return b.add(op, x, kernel_size=kernel, stride=stride or None, **b.named("padding", *own))


@rule(*ranks("adaptive_avg_pool{}d"))
def _adaptive_avg_pool(b: TorchBuilder, x: Any, size: Any) -> Any:
    if not _is_batched_pool(b, x):
        return None
    if all(n == 1 for n in size):
        return b.add("global_avg_pool", x)
    return b.add("adaptive_avg_pool", x, output_size=size)


@rule(*ranks("adaptive_max_pool{}d"))
def _adaptive_max_pool(b: TorchBuilder, x: Any, size: Any) -> Any:
    reads_indices = any(user.args[1] and user.users for user in b.node.users)
    if not _is_batched_pool(b, x) or reads_indices:
        return None
    return [b.add("adaptive_max_pool", x, output_size=size)]


@rule("amax")
def _amax(b: TorchBuilder, x: Any, dims: Any, keepdim: bool) -> Any:
    rank = len(shape_of(x))
    if not is_float(x) or not 3 <= rank <= 5 or sorted(dim % rank for dim in dims) != list(range(2, rank)):
        return None
    pooled = b.add("adaptive_max_pool", x, output_size=1)
    return pooled if keepdim else b.add("flatten", pooled, start=1, end=-1)


@rule("mean")
def _mean(b: TorchBuilder, x: Any, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not isinstance(dims, (list, tuple)) or not dims or dtype or not is_float(x):
        return None
    rank = len(shape_of(x))
    dims = sorted(dim % rank for dim in dims)
    if dims != list(range(2, rank)) or rank > 5:
        return b.add("mean", x, dims=dims, keepdim=keepdim)
    pooled = b.add("global_avg_pool", x)
    return pooled if keepdim else b.add("flatten", pooled, start=1, end=-1)


@rule("cat", "concat", "concatenate")
def _cat(b: TorchBuilder, tensors: Any, dim: int) -> Any:
    rank = len(shape_of(b.node))
    if not all(is_float(x) and len(shape_of(x)) == rank for x in tensors):
        return None
    return b.values[tensors[0]] if len(tensors) == 1 else b.add("cat", *tensors, dim=dim % rank)


@rule("stack")
def _stack(b: TorchBuilder, tensors: Any, dim: int) -> Any:
    if not all(map(is_float, tensors)):
        return None
    dim %= len(shape_of(b.node))
    return b.add("cat", *[b.add("unsqueeze", x, dim=dim) for x in tensors], dim=dim)


@rule("pad")
def _pad(b: TorchBuilder, x: Any, pad: Any, mode: str, value: Any) -> Any:
    return b.add("pad", x, pad=pad, mode=mode, value=value or 0.0) if is_float(x) else None


@rule("constant_pad_nd")
def _constant_pad(b: TorchBuilder, x: Any, pad: Any, value: Any) -> Any:
    return _pad(b, x, pad, "constant", value)


@rule(*ranks("upsample_nearest{}d"), "upsample_bilinear2d")
def _resize(b: TorchBuilder, x: Any, size: Any, *_: Any) -> Any:
    if not str(b.node.target).endswith(".vec"):
        return None
    options = {"size": size} if size else {"scale_factor": b.arguments["scale_factors"]}
    if "nearest" in b.op:
        return b.add("resize", x, mode="nearest", **options)
    coordinates = "align_corners" if b.arguments["align_corners"] else "half_pixel"
    return b.add("resize", x, mode="bilinear", coordinates=coordinates, **options)


@rule("floor_divide")
def _floor_divide(b: TorchBuilder, x: Any, y: Any) -> Any:
    """Written as `div` with floor rounding, which has the derivative that calibration needs."""
    if not b.node.meta["val"].is_floating_point():
        return None
    if x not in b.values:  # a number
        x = b.aten("scalar_tensor.default", args=[x], dtype=torch.float32)
    return b.aten("div.Tensor_mode", x, args=[y], rounding_mode="floor")
