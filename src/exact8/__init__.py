"""Exact and fast 8-bit neural-network inference on CPUs.

The names here and in `exact8.tf` are the public interface. Every other module is internal.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from . import moved, pickling, tf
from .graph.model import ModelError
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
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
    )
    from .frontend.parsed import ModelMetadata
    from .generation.context import Context
    from .generation.model import LanguageModel
    from .generation.streams import Generation
    from .graph.ports import NodeArg
    from .graph.running.explain import StepReport
    from .graph.seeds import set_seed
    from .quantizer.quantize import quantize_model
    from .quantizer.result import LayerResult, QuantizationResult
    from .session import InferenceSession
    from .shim.imports.patch import patch_onnxruntime
    from .shim.interface.binding import IOBinding
    from .shim.interface.settings import set_default_logger_severity
    from .shim.interface.values import OrtValue

__version__ = "0.1.0"

__all__ = [
    "Add",
    "Context",
    "Conv2D",
    "Dequantize",
    "ExecutionMode",
    "ExecutionOrder",
    "Generation",
    "GraphOptimizationLevel",
    "HybridFullyConnected",
    "IOBinding",
    "InferenceSession",
    "LanguageModel",
    "Layer",
    "LayerResult",
    "MatMul",
    "ModelError",
    "ModelMetadata",
    "Multiply",
    "NodeArg",
    "OrtValue",
    "Quantization",
    "QuantizationResult",
    "Quantize",
    "QuantizeSymmetric",
    "Requantize",
    "RunOptions",
    "SessionOptions",
    "StepReport",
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
    "patch_onnxruntime",
    "quantize",
    "quantize_model",
    "quantize_symmetric",
    "requantize",
    "set_default_logger_severity",
    "set_seed",
    "tf",
]

_IMPORTED_ON_USE = {
    "InferenceSession": ".session",
    "LanguageModel": ".generation.model",
    "Context": ".generation.context",
    "Generation": ".generation.streams",
    "NodeArg": ".graph.ports",
    "StepReport": ".graph.running.explain",
    "ModelMetadata": ".frontend.parsed",
    "ExecutionMode": ".frontend.options",
    "ExecutionOrder": ".frontend.options",
    "GraphOptimizationLevel": ".frontend.options",
    "RunOptions": ".frontend.options",
    "SessionOptions": ".frontend.options",
    "get_available_providers": ".frontend.options",
    "get_device": ".frontend.options",
    "IOBinding": ".shim.interface.binding",
    "set_seed": ".graph.seeds",
    "OrtValue": ".shim.interface.values",
    "set_default_logger_severity": ".shim.interface.settings",
    "patch_onnxruntime": ".shim.imports.patch",
    "quantize_model": ".quantizer.quantize",
    "LayerResult": ".quantizer.result",
    "QuantizationResult": ".quantizer.result",
}
"""Each is marked `public` by its module, as an instance can be pickled without its name ever being looked up here."""

for _name in {*__all__} - {*_IMPORTED_ON_USE, "tf"}:
    pickling.public(globals()[_name])
sys.meta_path.append(moved.Redirect())

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name):
        if name == "tflite":
            return importlib.import_module(".tflite", __name__)
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_IMPORTED_ON_USE[name], __name__), name)

    def __dir__():
        return sorted({*globals(), *_IMPORTED_ON_USE})
