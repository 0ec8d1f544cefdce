"""Chooses the form of a kernel's last rounding."""

import numpy as np

from gpuq.core.operand import Params
from gpuq.gpus import Gpu
from gpuq.kernels import INTERPRETED
from gpuq.kernels.rounding import Rounding
from gpuq.ops.shared.elementwise import limits
from gpuq.quant import RANGES
from gpuq.ref.epilogue import CLIPS, Finish


def packed_rounding(
    y: Params | None, finish: Finish, gpu: Gpu, finite: bool = False, residual_is_positive: bool = False
) -> Rounding | None:
    """None for the portable form: sm80 cannot round and pack at once, and the interpreter runs no PTX.

    With no `y`, the form fits any parameters. `finite` says that no value can be NaN.
    """
    if gpu.capability == 80 or INTERPRETED:
        return None
    if y is None or y.constants is None:
        return Rounding("any", True, True, False)
    (scales, zero_points), (lowest, highest) = y.values(), RANGES[y.dtype]
    zero_point = {(lowest,): "lowest", (lowest + 128,): "middle"}.get(tuple(np.unique(zero_points)), "any")
    low, high, _ = limits(y, finish)
    activation = finish.activation if finish.post_affine is None else None
    six_fits = (
        activation in CLIPS[1:] and (zero_points + 6 / scales.astype(np.float64)).min() < highest - 0.25
    )
    bounded_low = low > lowest or not finite or (activation in CLIPS and zero_point != "lowest")
    return Rounding(zero_point, bounded_low, bool(high < highest or six_fits), residual_is_positive)
