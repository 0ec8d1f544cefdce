"""Padding and cropping."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from gpuq.ref import pad as ref
from gpuq.ref.values import Array
from gpuq.spec import checks
from gpuq.spec.op import Op
from gpuq.spec.operand import Operand, Params


@dataclass(frozen=True)
class Pad(Op):
    """Options: (pad, mode, value). `sides` holds (before, after) for every axis, first to last."""

    x: Operand
    sides: tuple[tuple[int, int], ...]
    mode: str
    value: float

    name = "pad"

    @classmethod
    def check(cls, operands: list[Any], y: Params | None, options: tuple[Any, ...]) -> Self:
        pad, mode, value = options
        x, mode = checks.quantized("x", operands[0]), checks.one_of("mode", mode, ref.MODES)
        if not isinstance(pad, (tuple, list)):
            raise TypeError(f"pad must be a sequence of integers, got {pad!r}")
        if len(pad) % 2 or len(pad) > 2 * len(x.shape):
            raise ValueError(f"pad must hold one pair for each of the last axes of {x.shape}, got {pad}")
        if not isinstance(value, Real) or math.isnan(value):
            raise ValueError(f"value must be a real number, got {value!r}")
        if mode != "constant" and value != 0:
            raise ValueError(f"value is only for mode 'constant', got {value} with mode {mode!r}")
        amounts = [checks.integer("pad", amount, -(2**31)) for amount in pad]
        amounts += [0] * (2 * len(x.shape) - len(pad))
        sides = tuple(zip(amounts[::2], amounts[1::2]))[::-1]
        for axis, ((before, after), n) in enumerate(zip(sides, x.shape)):
            if not (before or after):
                continue
            if n + min(before, 0) + min(after, 0) < 0:
                raise ValueError(f"pad {pad} crops more than axis {axis} of x of shape {x.shape} holds")
            if n == 0 and mode != "constant":
                raise ValueError(f"mode {mode!r} cannot pad the empty axis {axis} of x of shape {x.shape}")
            if x.params.axis == axis:
                raise ValueError(f"pad {pad} changes axis {axis}, along which x has per-channel parameters")
        shape = tuple(before + n + after for (before, after), n in zip(sides, x.shape))
        return cls(shape, x.dtype, None, x, sides, mode, float(value))

    def reference(self, operands: list[Any], y: Any) -> Array:
        return ref.pad(operands[0], self.sides, self.mode, self.value)
