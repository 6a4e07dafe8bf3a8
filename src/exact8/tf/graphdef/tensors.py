"""TensorFlow's element types and shapes, and its constants as read-only arrays."""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.model import ModelError, quoted
from exact8.numerics import Array, DType, Shape
from exact8.plan.memory import check_size

from .schema import Message, sizes_of, type_name

MAX_REPEATED_BYTES = 2**31
"""For all constants of a graph that are written as a value to repeat."""

_DTYPES: dict[str, DType] = {
    **{name: np.dtype(name) for name in ("float32", "float64", "bool", "int64", "uint32", "uint64")},
    **{q + name: np.dtype(name) for q in ("", "q") for name in ("int8", "uint8", "int16", "uint16", "int32")},
}
_VALUE_FIELDS = {
    "float32": "float_val", "float64": "double_val", "bool": "bool_val", "int64": "int64_val",
    "uint32": "uint32_val", "uint64": "uint64_val",
}  # fmt: skip


def dtype_named(name: object) -> DType:
    """A quantized type is the integer type of its codes."""
    if not isinstance(name, str) or name not in _DTYPES:
        raise ModelError(f"the type {quoted(str(name))} is not supported")
    return _DTYPES[name]


class ConstantReader:
    def __init__(self) -> None:
        self._repeated_bytes = 0

    def read(self, tensor: Message) -> Array:
        dtype, shape = dtype_named(type_name(tensor.dtype)), sizes_of(tensor.tensor_shape)
        if shape is None:
            raise ModelError("its value has no shape")
        check_size(dtype, shape)
        content = tensor.tensor_content
        values = _unpacked(content, dtype, shape) if content else self._listed(tensor, dtype, shape)
        values.flags.writeable = False
        return values.reshape(shape)

    def _listed(self, tensor: Message, dtype: DType, shape: Shape) -> Array:
        """The last value is repeated to fill the shape, and no value at all means zeros."""
        field, count = _VALUE_FIELDS.get(dtype.name, "int_val"), math.prod(shape)
        stored = np.array(getattr(tensor, field), np.int32 if field == "int_val" else dtype)
        if stored.size > count:
            raise ModelError(f"it has {stored.size} values, but its shape {list(shape)} takes {count}")
        if field == "int_val" and (stored.astype(dtype) != stored).any():
            raise ModelError(f"it has a value outside the range of {dtype}")
        self._repeated_bytes += (count - stored.size) * dtype.itemsize
        if self._repeated_bytes > MAX_REPEATED_BYTES:
            raise ModelError(f"it is too large: repeated values may fill {MAX_REPEATED_BYTES:,} bytes in all")
        values = np.full(count, stored[-1] if stored.size else 0, dtype)
        values[: stored.size] = stored
        return values


def _unpacked(content: bytes, dtype: DType, shape: Shape) -> Array:
    if len(content) != (size := math.prod(shape) * dtype.itemsize):
        raise ModelError(f"it has {len(content)} bytes of data, but {dtype} of shape {list(shape)} takes {size}")
    if dtype == np.bool_:
        return np.frombuffer(content, np.uint8).astype(dtype)
    return np.frombuffer(content, dtype.newbyteorder("<")).astype(dtype, copy=False).view(dtype)
