"""The buffers of a plan, and the limits on their size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from exact8.numerics import MAX_RANK, Array, DType, Shape
from exact8.runtime import usable_memory

MAX_BYTES = usable_memory() // 2
"""For any one tensor that is stored, and for all that a run keeps at once."""


class SizeTable(NamedTuple):
    """An array that NumPy makes from sizes, once for each new shape."""

    function: Callable[..., Array]
    sizes: Shape


class Buffer(NamedTuple):
    dtype: DType
    shape: Shape
    origin: Any
    """The node to blame if it is too large."""
    source: int | SizeTable | None = None
    """For an argument: the position of an input, a table, or None for an output."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"a tensor would have {len(shape)} dimensions, and the limit is {MAX_RANK}")
    for size in shape:
        if size < 0:
            raise ValueError(f"a tensor would have the shape {shape}")


def check_size(dtype: DType, shape: Shape) -> None:
    """For a tensor that is about to be in memory."""
    check_shape(shape)
    size = math.prod(shape) or math.prod([size for size in shape if size]) >> 24
    if size * dtype.itemsize > MAX_BYTES:
        article = "an" if dtype.kind == "i" else "a"
        raise ValueError(f"{article} {dtype} tensor of shape {shape} is too large for this machine's memory")
