"""ONNX's numbers for element types, as tensors and attributes give them."""

from __future__ import annotations

import numpy as np

from exact8.numerics import BFLOAT16, DType

_NAMES: dict[int, str | DType] = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: BFLOAT16,
}  # fmt: skip
DTYPES: dict[int, DType] = {number: np.dtype(name) for number, name in _NAMES.items()}
NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def dtype_of(number: int) -> DType:
    if number not in DTYPES:
        raise TypeError(f"ONNX's element type {number} is not supported")
    return DTYPES[number]
