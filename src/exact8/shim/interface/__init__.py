"""ONNX Runtime's other classes and methods, built on a session's `run`."""
