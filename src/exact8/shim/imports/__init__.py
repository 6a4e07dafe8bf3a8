"""Stands in for the `onnxruntime` package."""
