"""TensorFlow's quantized operators on traced tensors. Importing this package registers each as "tf.<Name>"."""

from . import classic, conversion, fused, movement

__all__ = ["classic", "conversion", "fused", "movement"]
