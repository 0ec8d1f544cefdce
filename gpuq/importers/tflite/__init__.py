"""TFLite files, translated into the model graph with the arithmetic of LiteRT's reference kernels."""

from gpuq.importers.tflite.translate import read

__all__ = ["read"]
