"""The operators, under ONNX's names. Importing this package registers them; `registry` says how to add one."""

from . import control, elementwise, linear, normalization, padding, pooling, quantization, reduction, shape

__all__ = [
    "control",
    "elementwise",
    "linear",
    "normalization",
    "padding",
    "pooling",
    "quantization",
    "reduction",
    "shape",
]
