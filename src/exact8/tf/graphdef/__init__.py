"""Frozen GraphDef files. Importing this package registers the float and shape operators that they use."""

from . import arithmetic, network, shape
from .reader import read_graphdef, typed_outputs

__all__ = ["arithmetic", "network", "read_graphdef", "shape", "typed_outputs"]
