"""What the matmul's loop nest multiplies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from exact8.isa import Dot
from exact8.jit import Type
from exact8.numerics import Array, DType, Shape, ceil_div
from exact8.runtime import Ref

from ..conv.window import Geometry, Window
from ..view import View
from .packing import PackedWeights

_ZERO = Ref.to(np.zeros(1, np.uint8))


@dataclass(frozen=True)
class Activations:
    """The left operand: the patches of images, or the rows of a matrix."""

    data: Ref
    dtype: DType
    geometry: Geometry
    tap_bytes: int
    padding: Ref
    """The byte that stands for zero."""

    @staticmethod
    def matrix(view: View) -> Activations:
        """Rows that are contiguous and evenly spaced, as one line of pixels under a window of one."""
        rows, size = math.prod(view.shape[:-1]), view.shape[-1] * view.dtype.itemsize
        line = View(view.ref, view.dtype, (1, 1, rows, view.shape[-1]), (0, 0, *view.strides[-2:]))
        return Activations(view.ref, view.dtype, Window().over(line), size, _ZERO)

    @property
    def row_bytes(self) -> int | None:
        """The distance between rows, if they can be read in place."""
        image_bytes, y, x = self.geometry
        is_pointwise = all(
            axis.taps == 1 and axis.padding == 0 and axis.out_size == axis.size and (axis.stride == 1 or axis.size == 1)
            for axis in (y, x)
        )
        line_bytes = x.size * x.stride_bytes
        is_even = (y.size == 1 or y.stride_bytes == line_bytes) and image_bytes in (0, y.size * line_bytes)
        return x.stride_bytes if is_pointwise and is_even else None


class Plane(NamedTuple):
    """One product of a batch, or one group of a convolution."""

    input_offset: int
    matrix: int
    first_row: int
    end_row: int
    out_row: int
    """Where row 0 and column 0 of this product are in the result."""
    out_column: int

    @staticmethod
    def table(*fields: ArrayLike) -> Array:
        """An array of planes, from a vector of input offsets and a number or a vector for each other field."""
        table = np.empty((np.size(fields[0]), len(fields)), np.int64)
        for index, values in enumerate(fields):
            table[:, index] = values
        return table


def batch_planes(a: View, b_batch: Shape, rows: range) -> Array:
    """The planes that cover these rows of `a @ b`. Against one matrix, all rows of `a` are evenly spaced."""
    if math.prod(b_batch) == 1:
        return np.array([Plane(0, 0, rows.start, rows.stop, 0, 0)], np.int64)
    offsets, matrices = np.broadcast_arrays(a.matrix_offsets(), np.arange(math.prod(b_batch)).reshape(b_batch))
    height = a.shape[-2]
    planes = np.arange(rows.start // height, ceil_div(rows.stop, height))
    tops = planes * height
    first, end = np.maximum(rows.start - tops, 0), np.minimum(rows.stop - tops, height)
    return Plane.table(offsets.flat[planes], matrices.flat[planes], first, end, tops, 0)


class RightOperand(NamedTuple):
    """The right operand."""

    weights: PackedWeights
    needs_row_sums: bool = False


def activation_shift(dot: Dot, dtype: DType) -> int:
    """What the kernel adds to activation codes before it multiplies them."""
    return 0 if dtype.kind == "f" else dot.activations.limits[0] - Type.of(dtype).limits[0]
