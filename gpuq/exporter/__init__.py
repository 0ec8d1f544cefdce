"""Writes a model as an ONNX file in the QDQ form."""
