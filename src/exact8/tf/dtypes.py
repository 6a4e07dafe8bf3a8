"""TensorFlow's names for types."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from exact8.layers import checks
from exact8.layers.checks import FLOAT32, INT8, INT32, UINT8
from exact8.numerics import DType

QUANTIZED: dict[str, DType] = {
    "quint8": UINT8,
    "qint8": INT8,
    "quint16": np.dtype(np.uint16),
    "qint16": np.dtype(np.int16),
    "qint32": INT32,
}
_BY_NAME = QUANTIZED | {"float": FLOAT32}
_NAMES = {dtype: name for name, dtype in QUANTIZED.items()}


def as_dtype(name: str, value: DTypeLike) -> DType:
    return _BY_NAME[value] if isinstance(value, str) and value in _BY_NAME else checks.as_dtype(name, value)


def type_name(dtype: DType) -> str:
    return _NAMES.get(dtype) or dtype.name
