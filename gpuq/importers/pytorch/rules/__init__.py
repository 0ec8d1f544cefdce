"""ATen ops as gpuq's operators. Importing a file registers its rules."""

from gpuq.importers.pytorch.rules import layers, marks, movement, norms  # noqa: F401
