"""Checks on what callers pass. Every error is a TypeError or ValueError that names the argument."""

from __future__ import annotations

import copy
import functools
import math
import numbers
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.numerics import (
    FLOAT32_MAX,
    FLOAT32_TINIEST,
    MAX_ELEMENTS,
    MAX_RANK,
    Array,
    Codes,
    DType,
    Quantization,
    Shape,
    limits,
)

UINT8, INT8, INT32 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int32)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
BYTES = (UINT8, INT8)

_Options = TypeVar("_Options")


@dataclass(frozen=True, init=False)
class TensorInfo:
    """The shape and dtype of an array that need not exist."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        sizes = shape.tolist() if isinstance(shape, np.ndarray) else shape
        if not isinstance(sizes, Sequence) or isinstance(sizes, str | bytes) or not all(map(_is_integer, sizes)):
            raise TypeError(f"shape must be a sequence of integers, not {reprlib.repr(shape)}")
        if any(size < 0 for size in shape):
            raise ValueError(f"shape must have no negative size, but is {reprlib.repr(shape)}")
        object.__setattr__(self, "shape", tuple(map(int, shape)))
        object.__setattr__(self, "dtype", as_dtype("dtype", dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


TensorLike: TypeAlias = TensorInfo | ArrayLike


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _one_of(options: Sequence[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def as_dtype(name: str, value: DTypeLike, allowed: Sequence[DType] = ()) -> DType:
    if value is None:  # NumPy would read it as float64.
        raise TypeError(f"{name} is not a dtype: None")
    try:
        dtype = np.dtype(value).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{name} is not a dtype: {reprlib.repr(value)}") from None
    if allowed and dtype not in allowed:
        raise TypeError(f"{name} must be {_one_of(allowed)}, not {dtype}")
    return dtype


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, TensorInfo):
        raise TypeError(f"{name} must be an array, since its values are needed")
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is not an array: {error}") from None


def tensor(name: str, value: TensorLike, dtypes: Sequence[DType], ranks: range = range(MAX_RANK + 1)) -> TensorInfo:
    described = value if isinstance(value, TensorInfo) else as_array(name, value)
    info = _known_info(described.shape, as_dtype(name, described.dtype, dtypes))
    if len(info.shape) not in ranks:
        wanted = _one_of(ranks) if len(ranks) < 3 else f"from {ranks[0]} to {ranks[-1]}"
        raise ValueError(f"{name} must have {wanted} dimensions, but has shape {info.shape}")
    return within_limit(name, info)


@functools.lru_cache(256)
def _known_info(shape: Shape, dtype: DType) -> TensorInfo:
    """A call checks each array several times."""
    return TensorInfo(shape, dtype)


def within_limit(name: str, info: TensorInfo) -> TensorInfo:
    if math.prod(max(size, 1) for size in info.shape) > MAX_ELEMENTS:
        raise ValueError(f"{name} has shape {info.shape}, which is past the limit of 2^40 elements")
    return info


def broadcast(names: str, a: Shape, b: Shape) -> Shape:
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(f"{names} do not broadcast: {a} and {b}")
    return tuple(y if x == 1 else x for x, y in pairs)


def integer(name: str, value: Any, low: int, high: int) -> int:
    if not _is_integer(value):
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def choice(name: str, value: object, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be {_one_of([repr(o) for o in options])}, not {reprlib.repr(value)}")
    return value


def interval(name: str, value: Any) -> tuple[float, float]:
    """A pair of numbers in order. None stands for no bound."""
    if not isinstance(value, tuple | list) or len(value) != 2 or not all(
        end is None or isinstance(end, numbers.Real) for end in value
    ):  # fmt: skip
        raise TypeError(f"{name} must be a pair of numbers (low, high), not {reprlib.repr(value)}")
    try:
        low = -math.inf if value[0] is None else float(value[0])
        high = math.inf if value[1] is None else float(value[1])
    except OverflowError:
        raise ValueError(f"{name} has an end that is too large for a float") from None
    if not low <= high or low == math.inf or high == -math.inf:
        raise ValueError(f"{name} must run from low to high, but is {(low, high)}")
    return low, high


def reals(name: str, value: Any) -> Array:
    """Finite numbers, as float64."""
    array = as_array(name, value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be numbers, not {reprlib.repr(value)}")
    with np.errstate(over="ignore"):  # A long double that overflows is infinite, and so refused.
        array = array.astype(np.float64)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity")
    return array


def scales(name: str, value: Any) -> Array:
    array = reals(name, value)
    if ((array < FLOAT32_TINIEST) | (array > FLOAT32_MAX)).any():
        raise ValueError(f"{name} must be positive and in the range of float32, but is {reprlib.repr(array.tolist())}")
    return array


def quantization(name: str, value: object, info: TensorInfo, axis: int | None, *, any_axis: bool = False) -> Codes:
    """`axis` is where values may vary unless the caller names another, which needs `any_axis`."""
    if not isinstance(value, Quantization):
        raise TypeError(f"{name} must be a Quantization, not {reprlib.repr(value)}")
    scale, zero_point = scales(f"{name}.scale", value.scale), as_array(f"{name}.zero_point", value.zero_point)
    if zero_point.dtype.kind not in "iu" and zero_point.size:
        raise TypeError(f"{name}.zero_point must be integers, not {reprlib.repr(value.zero_point)}")
    low, high = (0, 0) if info.dtype == INT32 else limits(info.dtype)
    if zero_point.size and not low <= int(zero_point.min()) <= int(zero_point.max()) <= high:
        raise ValueError(f"{name}.zero_point must be from {low} to {high} for {info.dtype}")

    rank = len(info.shape)
    axis = axis % rank if axis is not None and rank else None
    if value.axis is not None:
        if not rank:
            raise ValueError(f"{name}.axis must be None for a tensor with no dimensions")
        asked = integer(f"{name}.axis", value.axis, -rank, rank - 1) % rank
        if not any_axis and asked != axis and (scale.size != 1 or zero_point.size != 1):
            allowed = "it can have only one scale and zero point" if axis is None else f"only axis {axis} can vary"
            raise ValueError(f"{name}.axis is {value.axis}, but {allowed}")
        axis = asked

    def shaped(field: str, values: Array) -> Array:
        if values.size == 1:
            return values.reshape(())
        if axis is None or values.shape != (info.shape[axis],):
            wanted = "" if axis is None else f" or {info.shape[axis]}, one for each index of axis {axis}"
            raise ValueError(f"{name}.{field} has shape {values.shape}, but must be one number{wanted}")
        return values.reshape(-1, *(1,) * (rank - 1 - axis))

    return Codes(info.dtype, shaped("scale", scale), shaped("zero_point", zero_point.astype(np.int64)))


def snapshot(options: _Options) -> _Options:
    """A copy of checked options that shares nothing with the caller. Not every array-like can copy itself."""
    copied = object.__new__(type(options))
    for name, value in vars(options).items():
        if isinstance(value, Quantization):
            vars(copied)[name] = snapshot(value)
        else:
            vars(copied)[name] = (
                np.array(np.asarray(value)) if name.endswith(("scale", "zero_point")) else copy.deepcopy(value)
            )
    return copied


def fits_float32(names: str, values: Array) -> None:
    if (np.abs(values) > FLOAT32_MAX).any():
        raise ValueError(f"{names} is too large for float32")
