"""The ONNX front end: reads a file into a graph, and keeps ONNX Runtime's conventions for options and feeds."""
