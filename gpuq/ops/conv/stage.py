"""A layer with weights, and the ops beside it that its kernel takes over in a model."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpuq.core.op import Op
from gpuq.core.operand import Operand
from gpuq.ops.affine import Affine
from gpuq.ops.binary import Add, Mul
from gpuq.ops.conv.layer import Layer, PoolWindows
from gpuq.ops.lookup import Lookup
from gpuq.ops.pool.spec import MaxPool, Pool
from gpuq.ops.shuffle import Shuffle

if TYPE_CHECKING:
    from gpuq.ops.conv.spec import Weighted

# Thread instructions for each output, counted in the machine code for sm90.
_FOLLOWER_INSTRUCTIONS = {"lookup": 5, "onnx": 9, "xnnpack": 10, "tflite": 30}


@dataclass(frozen=True)
class Stage:
    conv: "Weighted"
    out: (
        Operand | None
    )  # None if only the next stage or the pool reads the result, or if it is the call's own
    before: Op | None = None  # an image's quantize or tables, an affine, or squeeze-excite's multiply
    shortcut: "Weighted | None" = None  # the 1x1 layer that gives `residual`
    after: Add | Lookup | None = None
    pool: Pool | None = None  # it gives the call's result
    comes_first: bool = True  # whether the conv's result is the add's `a`
    shuffle: Shuffle | None = None  # of the result

    @property
    def residual(self) -> Operand | None:
        """The conv's own, or the add's other term."""
        if isinstance(self.after, Add):
            return self.after.b if self.comes_first else self.after.a
        return self.conv.residual

    @property
    def follower(self) -> str | None:
        """As the epilogue names it."""
        if isinstance(self.after, Add):
            return "add_as_uint8" if self.after.as_uint8 else "add"
        return None if self.after is None else "lookup"

    def layer(self, stored: bool) -> Layer:
        (layer,) = self.conv.layers
        return replace(
            layer,
            has_residual=self.residual is not None and self.shortcut is None,
            instructions=layer.instructions + follower_instructions(self.after),
            follower=_kind(self.after),
            gated=isinstance(self.before, Mul),
            affine=isinstance(self.before, Affine),
            shortcut=self.shortcut.layers[0] if self.shortcut else None,
            pool="max" if isinstance(self.pool, MaxPool) else "mean" if self.pool else None,
            windows=_windows(self.pool) if isinstance(self.pool, MaxPool) else None,
            stored=stored,
        )


def follower_instructions(op: Op | None) -> int:
    """For each output, in an epilogue or alone. 0 for an op that is no follower."""
    return _FOLLOWER_INSTRUCTIONS.get(_kind(op) or "", 0)


def _kind(op: Op | None) -> str | None:
    return op.numerics if isinstance(op, Add) else "lookup" if isinstance(op, Lookup) else None


def _windows(pool: MaxPool) -> PoolWindows:
    (top, _), (left, _) = pool.window.padding
    return PoolWindows(pool.window.kernel[0] - 2, (top, left), pool.shape[2:])
