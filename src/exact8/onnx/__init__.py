"""The ONNX front end: reads a file into a graph."""
