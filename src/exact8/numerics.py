"""Types, limits, scales and zero points. docs/arithmetic.md derives how they are used."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
"""While a model is planned, its sizes may be open: see `exact8.sizes`."""
Rounding: TypeAlias = Literal["half_even", "half_away"]

INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT32_TINIEST = 2.0**-149
MAX_RANK = 32
MAX_ELEMENTS = 1 << 40


@dataclass(frozen=True, eq=False)
class Quantization:
    """What a tensor's codes stand for: `real = scale * (code - zero_point)`.

    `scale` and `zero_point` are each one number, or a vector with a value for each index along `axis`.
    By default that is the channel axis: the last one, or the weights' output channels.
    The layer that is given a Quantization checks it.
    """

    scale: ArrayLike = 1.0
    zero_point: ArrayLike = 0
    axis: int | None = None


@dataclass(frozen=True, eq=False)
class Codes:
    """A checked quantization: a float64 scale and an int64 zero point that broadcast against the tensor."""

    dtype: DType
    scale: Array
    zero_point: Array

    @property
    def limits(self) -> tuple[int, int]:
        return limits(self.dtype)

    @property
    def reach(self) -> int:
        return reach(self.dtype, self.zero_point)


class Span(NamedTuple):
    """Consecutive rows, pixels or elements. Unlike those of a `range`, its ends may be open sizes."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@functools.cache
def bfloat16() -> DType:
    """Only for a model that has it: ml_dtypes 0.7 takes most of a second to import under NumPy 2.4."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


class _Halves:
    """A test of membership does not make bfloat16."""

    def __contains__(self, dtype: object) -> bool:
        return isinstance(dtype, np.dtype) and (dtype == np.float16 or is_bfloat16(dtype))

    def __iter__(self) -> Iterator[DType]:
        return iter((np.dtype(np.float16), bfloat16()))


HALVES = _Halves()
"""Types for storage only: arithmetic on them is float32."""


def is_float(dtype: DType) -> bool:
    """To NumPy, bfloat16 is of another kind."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def with_plain_booleans(array: Array) -> Array:
    """NumPy takes any byte but 0 for True, and kernels only 1. An array with other bytes is copied."""
    if array.dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        return np.asarray(array.view(np.uint8) != 0)
    return array


@functools.cache
def limits(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def reach(dtype: DType, zero_point: Array) -> int:
    """The largest magnitude of `code - zero_point`."""
    low, high = limits(dtype)
    return max(int(zero_point.max(initial=low)) - low, high - int(zero_point.min(initial=high)))


def sum_bound(names: str, terms: int, a_reach: int, b_reach: int) -> int:
    """The largest magnitude that a sum of this many products can have, if int32 holds it."""
    bound = terms * a_reach * b_reach
    if bound > INT32_MAX:
        most = INT32_MAX // (a_reach * b_reach)
        raise ValueError(f"{names} make sums of {terms} products, and more than {most} could overflow int32")
    return bound


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def row_count(shape: Shape) -> int:
    return math.prod(shape[:-1])
