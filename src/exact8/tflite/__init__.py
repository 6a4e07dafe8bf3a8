"""TFLite models, with the arithmetic of the reference kernels."""

from .interpreter import Interpreter

__all__ = ["Interpreter"]
