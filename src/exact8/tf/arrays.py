"""Turns what a caller passes for a tensor into an array that the engine can read."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from exact8.layers import checks
from exact8.layers.checks import FLOAT32, FLOAT64, INT32
from exact8.numerics import Array

from .dtypes import QUANTIZED

BY_VALUE = ("shape", "concat_dim")
"""Inputs that decide the shape of a result."""
TENSOR_TYPES = (*QUANTIZED.values(), FLOAT32, np.dtype(np.int64))


def input_array(name: str, value: Any) -> Array:
    """An operator's input. The end of a range may be any number."""
    array = checks.as_array(name, value)
    if "min" in name or "max" in name:
        if array.dtype.kind not in "fiu":
            raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}")
        return _to_float32(array)
    if name in BY_VALUE and isinstance(value, list | tuple) and not array.size:
        return array.astype(INT32)
    return tensor_array(name, value)


def tensor_array(name: str, value: Any) -> Array:
    """Contiguous and aligned. Python's floats become float32."""
    array = checks.as_array(name, value)
    if array.dtype == FLOAT64 and not isinstance(value, np.ndarray):
        return _to_float32(array)
    if array.dtype in TENSOR_TYPES and array.flags.c_contiguous and array.flags.aligned:
        return array
    return np.array(array, checks.tensor(name, array, TENSOR_TYPES).dtype, order="C")


def _to_float32(array: Array) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        return array.astype(FLOAT32, order="C")
