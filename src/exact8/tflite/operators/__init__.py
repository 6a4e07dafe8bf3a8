"""TFLite's operators. Importing this package registers them."""

from . import activations, arithmetic, convolutions, dense, detection, images, lstm, moves, reductions, softmax  # noqa: F401
from .table import DOMAIN, missing_support

__all__ = ["DOMAIN", "missing_support"]
