"""What code written for ONNX Runtime expects, beyond loading and running a model."""
