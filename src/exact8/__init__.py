"""Exact and fast 8-bit neural-network inference on CPUs.

The names here and in `exact8.tf` are the public interface. Every other module is internal.
"""

from . import tf
from .isa import available_isas
from .layers.arithmetic import Add, Multiply
from .layers.checks import TensorInfo
from .layers.conversion import Dequantize, Quantize, Requantize
from .layers.convolution import Conv2D
from .layers.functions import (
    add,
    conv2d,
    dequantize,
    hybrid_fully_connected,
    matmul,
    multiply,
    quantize,
    quantize_symmetric,
    requantize,
)
from .layers.layer import Layer, Verdict
from .layers.matmul import MatMul
from .layers.symmetric import HybridFullyConnected, QuantizeSymmetric
from .numerics import Quantization

__version__ = "0.1.0"

__all__ = [
    "Add",
    "Conv2D",
    "Dequantize",
    "HybridFullyConnected",
    "Layer",
    "MatMul",
    "Multiply",
    "Quantization",
    "Quantize",
    "QuantizeSymmetric",
    "Requantize",
    "TensorInfo",
    "Verdict",
    "add",
    "available_isas",
    "conv2d",
    "dequantize",
    "hybrid_fully_connected",
    "matmul",
    "multiply",
    "quantize",
    "quantize_symmetric",
    "requantize",
    "tf",
]
