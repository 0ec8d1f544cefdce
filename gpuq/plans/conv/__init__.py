"""Plans for the ops with weights: `layer` restates them, `tiles` and `cost` choose, and `plan` launches."""

from gpuq.plans.conv import plan

__all__ = ["plan"]
