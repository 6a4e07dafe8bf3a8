"""Where a tensor's elements are."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exact8.numerics import Array, DType, Shape
from exact8.runtime import Ref


@dataclass(slots=True, eq=False)
class View:
    """Like a NumPy array, but of memory that may exist only during a run. Strides are in bytes."""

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
            if size != 1 and actual != stride:
                return False
            stride *= size
        return True

    def scalar(self) -> Any:
        """The first element of memory that exists now."""
        return np.frombuffer(ctypes.string_at(self.ref.offset, self.dtype.itemsize), self.dtype)[0]

    def strides_in(self, shape: Shape) -> Shape:
        """Its strides when it is broadcast to `shape`."""
        extra = len(shape) - len(self.shape)
        if extra >= 0 and self.shape == shape[extra:] and 1 not in self.shape:
            return (0,) * extra + self.strides
        strides = [0] * extra
        for size, stride, wanted in zip(self.shape, self.strides, shape[max(extra, 0) :], strict=True):
            if size != 1 and size != wanted:
                raise ValueError(f"cannot broadcast shape {self.shape} to {shape}")
            strides.append(0 if size == 1 else stride)
        return tuple(strides)

    def matrix_offsets(self) -> Array:
        """Where each matrix of the last two axes starts, in bytes."""
        offsets = np.zeros((), np.int64)
        for size, stride in zip(self.shape[:-2], self.strides, strict=False):
            offsets = np.add.outer(offsets, np.arange(size) * stride)
        return offsets

    def broadcast_to(self, shape: Shape) -> View:
        return View(self.ref, self.dtype, shape, self.strides_in(shape))

    def transpose(self, axes: Sequence[int]) -> View:
        """Missing leading axes count as axes of size 1, as in broadcasting."""
        extra = len(axes) - len(self.shape)
        shape, strides = (1,) * extra + self.shape, (0,) * extra + self.strides
        return View(self.ref, self.dtype, tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]))

    def __getitem__(self, index: Sequence[slice]) -> View:
        """One slice for each axis."""
        picked = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
        pairs = list(zip(picked, self.strides, strict=True))
        offset = sum(along.start * stride for along, stride in pairs if along)
        strides = tuple(stride * (along.step if len(along) > 1 else 1) for along, stride in pairs)
        return View(self.ref + offset, self.dtype, tuple(map(len, picked)), strides)

    def reshape(self, shape: Shape) -> View | None:
        """None if the elements would have to move. The new shape has as many."""
        if self.is_dense or not self.size:
            return View.dense(self.ref, self.dtype, shape)
        sizes, (steps,) = merge_axes(self.shape, [self.strides])
        runs, strides, left, stride = list(zip(sizes, steps, strict=True)), [], 1, 0
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(self.ref, self.dtype, shape, tuple(reversed(strides)))


def merge_axes(shape: Shape, strides: list[Shape]) -> tuple[Shape, list[Shape]]:
    """The fewest axes that visit the same elements of every tensor in the same order. At least one."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        along = [tensor[axis] for tensor in strides]
        if sizes and steps[-1] == [stride * size for stride in along]:
            sizes[-1] *= size
            steps[-1] = along
        else:
            sizes.append(size)
            steps.append(along)
    if not sizes:
        return (1,), [(0,)] * len(strides)
    return tuple(sizes), list(zip(*steps, strict=True))
