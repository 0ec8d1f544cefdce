"""From a validated op to its launches: one planner per op, which registers itself on import."""

from gpuq.plans import conv, dynamic, pad, pointwise, pool, ranges, resize, softmax

__all__ = ["conv", "dynamic", "pad", "pointwise", "pool", "ranges", "resize", "softmax"]
