"""TensorFlow's types: its names for them, and the attributes that state them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.layers import checks
from exact8.layers.checks import FLOAT32, FLOAT64, INT8, INT32, MAX_RANK, UINT8
from exact8.numerics import Array, DType

_BY_NAME: dict[str, DType] = {
    "quint8": UINT8,
    "qint8": INT8,
    "quint16": np.dtype(np.uint16),
    "qint16": np.dtype(np.int16),
    "qint32": INT32,
    "float": FLOAT32,
}


def check_type(attribute: str, value: DTypeLike | None, expected: DType) -> None:
    """None stands for an attribute that was not given."""
    if isinstance(value, str) and value in _BY_NAME:
        value = _BY_NAME[value]
    if value is not None:
        checks.as_dtype(attribute, value, [expected])


def tensor(
    name: str, value: ArrayLike, dtypes: Sequence[DType], rank: int | None = None, **attributes: DTypeLike | None
) -> Array:
    """An input, checked against the type attribute that describes it. Python floats become float32."""
    array = checks.as_array(name, value)
    if isinstance(value, list | tuple) and array.dtype == FLOAT64:
        array = to_float32(name, array)
    info = checks.tensor(name, array, dtypes, range(MAX_RANK + 1) if rank is None else range(rank, rank + 1))
    for attribute, stated in attributes.items():
        check_type(f"{attribute}, the type of {name},", stated, info.dtype)
    return array


def to_float32(name: str, value: ArrayLike) -> Array:
    """A copy of finite numbers."""
    numbers = checks.reals(name, value)
    with np.errstate(over="ignore", under="ignore"):
        rounded = numbers.astype(FLOAT32)
    checks.fits_float32(name, rounded)
    return rounded
