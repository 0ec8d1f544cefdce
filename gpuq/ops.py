"""The entry to every op."""

from gpuq.launch import call

__all__ = ["call"]
