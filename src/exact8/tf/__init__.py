"""TensorFlow's quantized operators on NumPy arrays, under their `tf.raw_ops` names. See docs/tensorflow.md.

Type attributes take a NumPy dtype or TensorFlow's name for it. `name` has an effect only in a `Scope`.
"""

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

__all__ = [
    "Dequantize",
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
    "RequantizationRange",
    "RequantizationRangePerChannel",
    "Requantize",
    "RequantizePerChannel",
]
