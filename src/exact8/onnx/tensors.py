"""Turns ONNX's tensors into read-only arrays."""

from __future__ import annotations

import math

import numpy as np

from exact8.frontend.source import Source
from exact8.graph.model import ModelError, quoted
from exact8.numerics import HALVES, Array, DType, ceil_div, with_plain_booleans

from .schema import SparseTensorProto, TensorProto, text
from .types import check_shape, element_type

MAX_SPARSE_BYTES = 2**31
"""For all of a model's sparse tensors together, once they are dense."""

FOUR_BIT_TYPES = (TensorProto.UINT4, TensorProto.INT4)

_TYPED_FIELDS = {
    "float32": ("float_data", np.float32),
    "float64": ("double_data", np.float64),
    "int64": ("int64_data", np.int64),
    "uint32": ("uint64_data", np.uint64),
    "uint64": ("uint64_data", np.uint64),
}


def frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array


class TensorReader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._sparse_bytes = 0

    def dense(self, tensor: TensorProto, subject: str, cut: memoryview | None = None) -> Array:
        """A view of `cut` or of an external file starts wherever the file put it, so it may be unaligned."""
        dtype, shape = element_type(tensor.data_type, subject), list(tensor.dims)
        check_shape(shape, subject)
        return self._array(tensor, subject, dtype, shape, cut)

    def _array(
        self, tensor: TensorProto, subject: str, dtype: DType, shape: list[int], cut: memoryview | None
    ) -> Array:
        count = math.prod(shape)
        raw: bytes | memoryview
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external(tensor, subject, count * dtype.itemsize)
        elif cut is not None:
            raw = cut
        elif not (raw := tensor.raw_data):
            return frozen(_typed_values(tensor, subject, dtype, shape))
        if len(raw) != count * dtype.itemsize:
            raise ModelError(
                f"{subject} has {len(raw)} bytes of data, but {dtype} of shape {shape} takes {count * dtype.itemsize}"
            )
        bits = np.frombuffer(raw, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}", copy=False)
        return frozen(with_plain_booleans(bits.view(dtype)).reshape(shape))

    def initializer(self, tensor: TensorProto, subject: str, cut: memoryview | None) -> Array:
        """As `dense`, but 4-bit elements come as flat bytes, two in each."""
        if tensor.data_type not in FOUR_BIT_TYPES:
            return self.dense(tensor, subject, cut)
        check_shape(list(tensor.dims), subject)
        return self._array(tensor, subject, np.dtype(np.uint8), [ceil_div(math.prod(tensor.dims), 2)], cut)

    def sparse(self, tensor: SparseTensorProto, subject: str) -> Array:
        shape = list(tensor.dims)
        check_shape(shape, subject)
        values = self.dense(tensor.values, subject)
        count = math.prod(shape)
        self._sparse_bytes += count * values.itemsize
        if self._sparse_bytes > MAX_SPARSE_BYTES:
            raise ModelError(f"{subject} is too large: sparse tensors may expand to {MAX_SPARSE_BYTES:,} bytes in all")
        result = np.zeros(count, values.dtype)
        if values.size:
            indices = self.dense(tensor.indices, f"the index of {subject}")
            if indices.dtype.kind != "i" or indices.shape not in ((values.size,), (values.size, len(shape))):
                raise ModelError(f"{subject} needs an integer index for each of its {values.size} values")
            sizes = [count] if indices.ndim == 1 else shape
            indices = indices.reshape(values.size, len(sizes)).astype(np.int64)
            if ((indices < 0) | (indices >= sizes)).any():
                raise ModelError(f"{subject} has an index outside its shape {shape}")
            strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)
            result[indices @ strides] = values.ravel()
        return frozen(result.reshape(shape))

    def _external(self, tensor: TensorProto, subject: str, size: int) -> memoryview:
        entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
        if not (location := entries.get("location")):
            raise ModelError(f"{subject} has external data but names no file")
        numbers = entries.get("offset", "0"), entries.get("length", "0")
        if not all(number.isdecimal() and len(number) <= 20 for number in numbers):
            raise ModelError(f"{subject} has an offset or length of external data that is not a whole number")
        offset, length = int(numbers[0]), int(numbers[1]) or size
        try:
            data = self._source.external(location)
        except ModelError as error:
            raise ModelError(f"{subject}: {error}") from None
        if offset + length > len(data):
            raise ModelError(
                f"{subject} ends at byte {offset + length} of {quoted(location)}, which has only {len(data)}:"
                " the file is truncated or belongs to another model"
            )
        return memoryview(data)[offset : offset + length]


def _typed_values(tensor: TensorProto, subject: str, dtype: DType, shape: list[int]) -> Array:
    if dtype in HALVES:
        return _typed_values(tensor, subject, np.dtype(np.uint16), shape).view(dtype)
    field, stored_type = _TYPED_FIELDS.get(dtype.name, ("int32_data", np.int32))
    stored = np.array(getattr(tensor, field), stored_type)
    if stored.size != math.prod(shape):
        raise ModelError(f"{subject} has {stored.size} values, but its shape {shape} takes {math.prod(shape)}")
    values = stored.astype(dtype, copy=False)
    if dtype.kind in "iu" and (values != stored).any():
        raise ModelError(f"{subject} has a value outside the range of {dtype}")
    return values.reshape(shape)
