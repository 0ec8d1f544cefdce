"""Translations of PyTorch, ONNX and TFLite models into gpuq's graph."""
