"""Exact and fast 8-bit neural-network inference on CPUs.

The names here and in `exact8.tf` are the public interface. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from .frontend.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
    )
    from .graph.model import ModelError
    from .quantizer.quantize import quantize_model
    from .session import InferenceSession

__version__ = "0.1.0"

__all__ = [
    "Add",
    "Conv2D",
    "Dequantize",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "HybridFullyConnected",
    "InferenceSession",
    "Layer",
    "MatMul",
    "ModelError",
    "Multiply",
    "Quantization",
    "Quantize",
    "QuantizeSymmetric",
    "Requantize",
    "RunOptions",
    "SessionOptions",
    "TensorInfo",
    "Verdict",
    "add",
    "available_isas",
    "conv2d",
    "dequantize",
    "get_available_providers",
    "get_device",
    "hybrid_fully_connected",
    "matmul",
    "multiply",
    "quantize",
    "quantize_model",
    "quantize_symmetric",
    "requantize",
    "tf",
]

_IMPORTED_ON_USE = {
    "InferenceSession": ".session",
    "ModelError": ".graph.model",
    "ExecutionMode": ".frontend.options",
    "GraphOptimizationLevel": ".frontend.options",
    "RunOptions": ".frontend.options",
    "SessionOptions": ".frontend.options",
    "get_available_providers": ".frontend.options",
    "get_device": ".frontend.options",
    "quantize_model": ".quantizer.quantize",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name):
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_IMPORTED_ON_USE[name], __name__), name)

    def __dir__():
        return sorted({*globals(), *_IMPORTED_ON_USE})
