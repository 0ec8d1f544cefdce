"""Group and instance norm. Passes decide which layer norms leave PyTorch."""

from typing import Any

from gpuq.importers.pytorch.builder import TorchBuilder, is_float, rule
from gpuq.importers.pytorch.rules.layers import batch_norm


@rule("group_norm")
def _group_norm(b: TorchBuilder, x: Any, groups: Any, weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    if not is_float(x) or not isinstance(groups, int):
        return None
    return b.add("group_norm", x, weight, bias, num_groups=groups, eps=eps)


@rule("instance_norm")
def _instance_norm(b: TorchBuilder, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *_: Any) -> Any:
    if not b.arguments["use_input_stats"]:
        return batch_norm(b, x, weight, bias, mean, variance)
    return b.add("instance_norm", x, weight, bias, eps=b.arguments["eps"]) if is_float(x) else None
