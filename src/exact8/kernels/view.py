"""Where a tensor's elements are."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exact8.numerics import Array, DType, Shape, ceil_div
from exact8.runtime import Ref
from exact8.sizes import quotient, same, same_shape


@dataclass(slots=True, eq=False)
class View:
    """Like a NumPy array, but of memory that may exist only during a run. Strides are in bytes.

    With open sizes, `is_dense` and `reshape` answer for all their values at once.
    """

    ref: Ref
    dtype: DType
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(ref: Ref, dtype: DType, shape: Shape) -> View:
        strides, stride = [], dtype.itemsize
        for size in reversed(shape):
            strides.append(stride)
            stride *= size
        return View(ref, dtype, shape, tuple(reversed(strides)))

    @staticmethod
    def of(array: Array) -> View:
        return View(Ref.to(array), array.dtype, array.shape, array.strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        stride = self.dtype.itemsize
        for size, actual in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if not same(actual, stride) and not same(size, 1):
                return False
            stride *= size
        return True

    def is_same(self, other: View) -> bool:
        """Whether both have the same element at each index."""
        return (
            (self.ref.buffer, self.dtype) == (other.ref.buffer, other.dtype)
            and same(self.ref.offset, other.ref.offset)
            and same_shape(self.shape, other.shape)
            and same_shape(self.strides_in(self.shape), other.strides_in(self.shape))
        )

    def scalar(self) -> Any:
        """The first element of memory that exists now."""
        return np.frombuffer(ctypes.string_at(self.ref.offset, self.dtype.itemsize), self.dtype)[0]

    def strides_in(self, shape: Shape) -> Shape:
        """Its strides when it is broadcast to `shape`."""
        extra = len(shape) - len(self.shape)
        strides = [0] * extra
        for size, stride, wanted in zip(self.shape, self.strides, shape[max(extra, 0) :], strict=True):
            if same(size, 1):
                strides.append(0)
            elif size == wanted:
                strides.append(stride)
            elif size == 1:
                strides.append(0)
            else:
                raise ValueError(f"cannot broadcast shape {self.shape} to {shape}")
        return tuple(strides)

    def broadcast_to(self, shape: Shape) -> View:
        return View(self.ref, self.dtype, shape, self.strides_in(shape))

    def transpose(self, axes: Sequence[int]) -> View:
        """Missing leading axes count as axes of size 1, as in broadcasting."""
        extra = len(axes) - len(self.shape)
        shape, strides = (1,) * extra + self.shape, (0,) * extra + self.strides
        return View(self.ref, self.dtype, tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]))

    def __getitem__(self, index: Sequence[slice]) -> View:
        """One slice for each axis."""
        offset, shape, strides = 0, [], []
        for size, stride, part in zip(self.shape, self.strides, index, strict=True):
            start, count, step = picked(part, size)
            offset += 0 if same(count, 0) else start * stride
            shape.append(count)
            strides.append(stride if same(count, 0) or same(count, 1) else stride * step)
        return View(self.ref + offset, self.dtype, tuple(shape), tuple(strides))

    def as_matrix(self) -> View | None:
        """With all axes but the last as one, if its rows are evenly spaced."""
        return self.reshape((math.prod(self.shape[:-1]), self.shape[-1]))

    def reshape(self, shape: Shape, *, guarded: bool = False) -> View | None:
        """None if the elements might have to move. The new shape has as many.

        If `guarded`, it answers for the sizes at hand instead, and so may leave guards.
        """
        if guarded:
            settle_unit_axes(self.shape)
        if self.is_dense or same(self.size, 0):
            return View.dense(self.ref, self.dtype, shape)
        sizes, (steps,) = merge_axes(self.shape, [self.strides])
        runs, strides, left, stride = list(zip(sizes, steps, strict=True)), [], 1, 0
        for size in reversed(shape):
            if runs and same(left, 1) and not same(size, 1):
                left, stride = runs.pop()
            rest = quotient(left, size)
            if rest is None and guarded and size and not left % size:
                rest = left // size
            if rest is None:
                return None
            strides.append(stride)
            left, stride = rest, stride * size
        return View(self.ref, self.dtype, shape, tuple(reversed(strides)))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def settle_unit_axes(sizes: Sequence[int]) -> None:
    """Guard on which of them are 1, so that `same` knows."""
    for size in sizes:
        bool(size == 1)


def picked(part: slice, size: int) -> tuple[int, int, int]:
    """The first index, the number of them and the step that Python's slice takes from an axis."""
    step = 1 if part.step is None else int(part.step)
    if step == 0:
        raise ValueError("a step is 0")
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def position(given: int | None, default: int) -> int:
        if given is None:
            return default
        if given < 0:
            return given + size if given + size >= lowest else lowest
        return given if given <= highest else highest

    ends = (lowest, highest) if step > 0 else (highest, lowest)
    start, stop = position(part.start, ends[0]), position(part.stop, ends[1])
    distance = stop - start if step > 0 else start - stop
    if distance < 0:
        return start, 0, step
    if abs(step) > 1 and distance <= abs(step):  # The step may be too large to multiply a stride by.
        return start, int(distance > 0), step
    return start, ceil_div(distance, abs(step)), step


def merge_axes(shape: Shape, strides: list[Shape]) -> tuple[Shape, list[Shape]]:
    """The fewest axes that visit the same elements of every tensor in the same order. At least one."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(shape):
        if same(size, 1):
            continue
        along = [tensor[axis] for tensor in strides]
        if sizes and same_shape(steps[-1], [stride * size for stride in along]):
            sizes[-1] *= size
            steps[-1] = along
        else:
            sizes.append(size)
            steps.append(along)
    if not sizes:
        return (1,), [(0,)] * len(strides)
    return tuple(sizes), list(zip(*steps, strict=True))
