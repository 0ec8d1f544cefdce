"""From a validated op to its launches: one planner per op, which registers itself on import."""

from gpuq.plans import conv, pointwise, pool

__all__ = ["conv", "pointwise", "pool"]
