"""Activations, and the last step of every op that fuses one."""

from typing import Any, NamedTuple

import numpy as np

from gpuq.ref.arithmetic import fma, round_half_away, saturate
from gpuq.ref.values import Array, Params

# XNNPACK's ReLU6 adds the zero point to its bound before rounding it.
CLIPS = ("relu", "relu6", "xnnpack_relu6")
CURVES = ("leaky_relu", "hardswish", "hardsigmoid", "sigmoid", "silu", "fast_silu", "gelu")
# Its error of 2e-7 would lose the smallest scores of a float result, so models leave it to PyTorch there.
COARSE_IN_FLOAT = ("sigmoid",)

# Eigen's rational sigmoid, highest power first.
_NUMERATOR = (
    4.37031012579801e-11,
    1.15627324459942e-07,
    6.08574864600143e-05,
    8.51377133304701e-03,
    2.48287947061529e-01,
)
_DENOMINATOR = (
    6.10247389755681e-13,
    5.76102136993427e-09,
    6.29106785017040e-06,
    1.70198817374094e-03,
    1.16817656904453e-01,
    9.93151921023180e-01,
)

# For `relu_less_tail`, highest power first: minimax fits to SiLU (within 1.7e-3) and GELU (within 5e-4).
SILU_REACH, SILU_TAIL = 10, (-2.134488, 4.911464, -3.076243, 1.145725)
GELU_REACH, GELU_TAIL = 6, (-2.043157, 3.441285, -0.653813, 0.09469819)


class Finish(NamedTuple):
    """What follows an op's own arithmetic."""

    activation: str | None = None
    slope: Any = 0.0  # a float32 number, or an array from `with_slopes`
    clamp: tuple[int, int] | None = None
    post_affine: tuple[float, float] | None = None  # a gain and an offset, after the activation
    late_residual: bool = False  # the residual is added after `post_affine`, which is then never None

    @property
    def curved(self) -> bool:
        """Whether it does more than limit the range."""
        return self.activation in CURVES or self.post_affine is not None

    def with_slopes(self, slopes: Array | None, trailing: int) -> "Finish":
        """With PReLU's slopes, if any, for the channels. `trailing` axes come after the channels."""
        if slopes is None:
            return self
        return self._replace(slope=slopes.astype(np.float32).reshape(-1, *[1] * trailing))


def _polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    value = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = fma(value, x, np.float32(coefficient))
    return value


def _clip(x: Array, low: Any, high: Any) -> Array:
    """NaN gives `low`."""
    return np.fmin(np.fmax(x, low), high)


def sigmoid(x: Array) -> Array:
    x = _clip(x, -18, 18)
    square = x * x
    return np.clip(_polynomial(square, _NUMERATOR) * x / _polynomial(square, _DENOMINATOR) + 0.5, 0, 1)


def hardsigmoid(x: Array) -> Array:
    return _clip(x * np.float32(1 / 6) + 0.5, 0, 1)


def relu_less_tail(steps: Array, unit: Array, reach: int, tail: tuple[float, ...]) -> Array:
    """`relu(x) - |x| * p**4`, where the polynomial `p` falls to 0 at `|x| = reach`. It needs no division."""
    size = np.abs(steps)
    near = _clip(fma(size, unit * np.float32(-1 / reach), np.float32(1)), 0, 1)
    root = _polynomial(near, tail) * near
    square = root * root
    return fma(-size, square * square, np.fmax(steps, 0))


def curve(steps: Array, unit: Array, finish: Finish) -> Array:
    """The curved activation, if any, of the real values `steps * unit`, again in steps of `unit`."""
    match finish.activation:
        case "leaky_relu":
            return np.where(steps < 0, steps * finish.slope, steps)
        case "hardswish":
            return steps * hardsigmoid(steps * unit)
        case "silu":
            return steps * sigmoid(steps * unit)
        case "fast_silu":
            return relu_less_tail(steps, unit, SILU_REACH, SILU_TAIL)
        case "gelu":
            return relu_less_tail(steps, unit, GELU_REACH, GELU_TAIL)
        case "hardsigmoid":
            return hardsigmoid(steps * unit) / unit
        case "sigmoid":
            return sigmoid(steps * unit) / unit
    return steps


def limit(whole: Array, y: Params, finish: Finish, numerics: str = "onnx") -> Array:
    """Store whole steps from the zero point, within the bounds of ReLU, ReLU6 and the clamp."""
    if finish.activation in CLIPS:
        whole = np.fmax(whole, 0)
    if finish.activation == "relu6":
        whole = np.fmin(whole, (round_half_away if numerics == "tflite" else np.rint)(6 / y.scale))
    if finish.activation == "xnnpack_relu6":
        whole = np.fmin(whole, np.rint(6 / y.scale + y.zero_point.astype(np.float32)) - y.zero_point)
    stored = saturate(whole, y.zero_point, y.dtype)
    return np.clip(stored, *finish.clamp) if finish.clamp else stored


def unrounded(steps: Array, unit: Array, finish: Finish, residual: Array | None) -> Array:
    """The residual, the activation and the gain, on float32 values in steps of `unit`."""
    if residual is not None and not finish.late_residual:
        steps, residual = steps + residual, None
    steps = curve(steps, unit, finish)
    if finish.activation in CLIPS:
        steps = _clip(steps, 0, np.inf if finish.activation == "relu" else 6 / unit)
    if finish.post_affine is not None:
        gain, offset = np.array(finish.post_affine, np.float32)
        steps = fma(steps, gain, offset / unit)
    return steps if residual is None else steps + residual


def round_and_limit(steps: Array, y: Params, finish: Finish, residual: Array | None = None) -> Array:
    """The activation, then the one rounding, of float32 values in steps of the output's scale."""
    if finish.post_affine is not None:
        return limit(np.rint(unrounded(steps, y.scale, finish, residual)), y, Finish(clamp=finish.clamp))
    return limit(np.rint(curve(steps if residual is None else steps + residual, y.scale, finish)), y, finish)
