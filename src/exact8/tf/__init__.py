"""TensorFlow's quantized operators on NumPy arrays, under their `tf.raw_ops` names. See docs/tensorflow.md.

Type attributes take a NumPy dtype or TensorFlow's name for it. `name` has an effect only in a `Scope`.
"""

import importlib
from typing import TYPE_CHECKING

from exact8 import pickling

from .arithmetic import QuantizedAdd, QuantizedBiasAdd, QuantizedMul, QuantizedRelu, QuantizedRelu6, QuantizedReluX
from .conversion import (
    Dequantize,
    QuantizeDownAndShrinkRange,
    QuantizeV2,
    RequantizationRange,
    RequantizationRangePerChannel,
    Requantize,
    RequantizePerChannel,
)
from .convolution import (
    QuantizedConv2D,
    QuantizedConv2DAndRelu,
    QuantizedConv2DAndReluAndRequantize,
    QuantizedConv2DAndRequantize,
    QuantizedConv2DPerChannel,
    QuantizedConv2DWithBias,
    QuantizedConv2DWithBiasAndRelu,
    QuantizedConv2DWithBiasAndReluAndRequantize,
    QuantizedConv2DWithBiasAndRequantize,
    QuantizedConv2DWithBiasSignedSumAndReluAndRequantize,
    QuantizedConv2DWithBiasSumAndRelu,
    QuantizedConv2DWithBiasSumAndReluAndRequantize,
    QuantizedDepthwiseConv2D,
    QuantizedDepthwiseConv2DWithBias,
    QuantizedDepthwiseConv2DWithBiasAndRelu,
    QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize,
)
from .matmul import (
    QuantizedMatMul,
    QuantizedMatMulWithBias,
    QuantizedMatMulWithBiasAndDequantize,
    QuantizedMatMulWithBiasAndRelu,
    QuantizedMatMulWithBiasAndReluAndRequantize,
    QuantizedMatMulWithBiasAndRequantize,
)
from .movement import QuantizedAvgPool, QuantizedConcat, QuantizedMaxPool, QuantizedReshape
from .outputs import (
    ActivationOutputs,
    ArithmeticOutputs,
    BiasAddOutputs,
    CodeOutputs,
    MatMulOutputs,
    RangeOutputs,
    WindowOutputs,
)

if TYPE_CHECKING:
    from .builder import Operation, Output, Scope
    from .compiled import Session

__all__ = [
    "ActivationOutputs",
    "ArithmeticOutputs",
    "BiasAddOutputs",
    "CodeOutputs",
    "Dequantize",
    "MatMulOutputs",
    "Operation",
    "Output",
    "QuantizeDownAndShrinkRange",
    "QuantizeV2",
    "QuantizedAdd",
    "QuantizedAvgPool",
    "QuantizedBiasAdd",
    "QuantizedConcat",
    "QuantizedConv2D",
    "QuantizedConv2DAndRelu",
    "QuantizedConv2DAndReluAndRequantize",
    "QuantizedConv2DAndRequantize",
    "QuantizedConv2DPerChannel",
    "QuantizedConv2DWithBias",
    "QuantizedConv2DWithBiasAndRelu",
    "QuantizedConv2DWithBiasAndReluAndRequantize",
    "QuantizedConv2DWithBiasAndRequantize",
    "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize",
    "QuantizedConv2DWithBiasSumAndRelu",
    "QuantizedConv2DWithBiasSumAndReluAndRequantize",
    "QuantizedDepthwiseConv2D",
    "QuantizedDepthwiseConv2DWithBias",
    "QuantizedDepthwiseConv2DWithBiasAndRelu",
    "QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize",
    "QuantizedMatMul",
    "QuantizedMatMulWithBias",
    "QuantizedMatMulWithBiasAndDequantize",
    "QuantizedMatMulWithBiasAndRelu",
    "QuantizedMatMulWithBiasAndReluAndRequantize",
    "QuantizedMatMulWithBiasAndRequantize",
    "QuantizedMaxPool",
    "QuantizedMul",
    "QuantizedRelu",
    "QuantizedRelu6",
    "QuantizedReluX",
    "QuantizedReshape",
    "RangeOutputs",
    "RequantizationRange",
    "RequantizationRangePerChannel",
    "Requantize",
    "RequantizePerChannel",
    "Scope",
    "Session",
    "WindowOutputs",
]

_IMPORTED_ON_USE = {"Operation": ".builder", "Output": ".builder", "Scope": ".builder", "Session": ".compiled"}

for _name in {*__all__} - {*_IMPORTED_ON_USE}:
    pickling.public(globals()[_name], __name__)

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name):
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_IMPORTED_ON_USE[name], __name__), name)

    def __dir__():
        return sorted({*globals(), *_IMPORTED_ON_USE})
