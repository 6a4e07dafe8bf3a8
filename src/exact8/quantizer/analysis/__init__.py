"""Measures what quantization did to a model, whichever tool did it."""

from .comparison import compare_models
from .findings import Comparison

__all__ = ["Comparison", "compare_models"]
