"""Float ONNX in, int8 ONNX out."""
