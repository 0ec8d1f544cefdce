"""Runs a model over files: the library behind `gpuq run`, `gpuq quantize` and `gpuq demo`."""
