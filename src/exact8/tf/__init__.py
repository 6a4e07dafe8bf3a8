"""TensorFlow's quantized operators on NumPy arrays, under their `tf.raw_ops` names. See docs/tensorflow.md.

Type attributes take a NumPy dtype or TensorFlow's name for it. `name` is accepted and has no effect.
"""

from .arithmetic import QuantizedMul
from .convolution import QuantizedConv2DWithBiasSignedSumAndReluAndRequantize
from .matmul import QuantizedMatMulWithBiasAndDequantize, QuantizedMatMulWithBiasAndRelu

__all__ = [
    "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize",
    "QuantizedMatMulWithBiasAndDequantize",
    "QuantizedMatMulWithBiasAndRelu",
    "QuantizedMul",
]
