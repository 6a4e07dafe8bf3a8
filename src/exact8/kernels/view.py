"""Where a tensor's elements are."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from exact8.numerics import Array, DType, Shape
from exact8.runtime import Ref


@dataclass(frozen=True)
class View:
    """Like a NumPy array, but of memory that may exist only during a run. Strides are in bytes."""

    ref: Ref
    dtype: DType
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(ref: Ref, dtype: DTypeLike, shape: Shape) -> View:
        size = np.dtype(dtype).itemsize
        strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(ref, np.dtype(dtype), shape, strides)

    @staticmethod
    def of(array: Array) -> View:
        return View(Ref.to(array), array.dtype, array.shape, array.strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def broadcast_to(self, shape: Shape) -> View:
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"cannot broadcast shape {self.shape} to {shape}")
        kept = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(kept)) + kept)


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
