"""ONNX Runtime's tensor class, over a NumPy array."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np

from exact8.frontend.feeds import checked_array
from exact8.graph.model import Port
from exact8.graph.operators.dtypes import DTYPES, dtype_of
from exact8.graph.ports import type_name
from exact8.numerics import Array, DType
from exact8.pickling import public


@public
class OrtValue:
    """A tensor in the CPU's memory. It shares that of the array that it is made from, if that is C-contiguous."""

    def __init__(self, array: Array, /) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"an OrtValue is made from a NumPy array, not a {type(array).__name__}")
        self._array = np.asarray(array, element_dtype(array.dtype), order="C")

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        check_device(device_type)
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The same bytes, read as another type of the same size."""
        array, dtype = cls(data).numpy(), element_dtype(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise TypeError(f"an array of {array.dtype} cannot be read as {dtype}, whose elements have another size")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        check_device(device_type)
        return cls(np.zeros(checked_shape(shape), element_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        if not hasattr(data, "__dlpack__"):
            raise TypeError(f"from_dlpack takes the tensor itself, which has __dlpack__, not a {type(data).__name__}")
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        """A view of its memory."""
        return self._array.view()

    def update_inplace(self, data: Array | OrtValue) -> None:
        """From as many elements of the same type, in any shape."""
        source = (data if isinstance(data, OrtValue) else OrtValue(data))._array
        own = self._array
        if source.dtype != own.dtype or source.size != own.size:
            raise ValueError(f"data must have {own.size} elements of {own.dtype}, not {source.size} of {source.dtype}")
        own[...] = source.reshape(own.shape)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return next(number for number, dtype in DTYPES.items() if dtype == self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype) if copy is None else np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an OrtValue cannot be pickled or copied: use its numpy()")


def checked_feed(value: object, port: Port) -> Array:
    """Any run may be fed an `OrtValue` in place of an array."""
    return checked_array(value._array if isinstance(value, OrtValue) else value, port)


def array_of(value: object, subject: str) -> Array:
    if not isinstance(value, OrtValue):
        raise TypeError(f"{subject} must be an OrtValue, not {type(value).__name__}")
    return value.numpy()


def element_dtype(element_type: Any) -> DType:
    """From a NumPy type, or ONNX's number for one."""
    if isinstance(element_type, int):
        return dtype_of(element_type)
    if element_type is None:  # NumPy would take it for float64.
        raise TypeError("element_type must be a NumPy type or ONNX's number for one, not None")
    dtype: DType = np.dtype(element_type)
    dtype = dtype if dtype.isnative else dtype.newbyteorder()
    if dtype not in DTYPES.values():
        raise TypeError(f"the element type {dtype} is not supported")
    return dtype


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a list of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must have no negative size, not be {list(sizes)}")
    return sizes


def check_device(device_type: str) -> None:
    if not isinstance(device_type, str) or device_type.lower() != "cpu":
        raise RuntimeError(f"device_type must be 'cpu', the only device that exact8 has, not {device_type!r}")
