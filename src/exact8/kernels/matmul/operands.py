"""What the matmul's loop nest multiplies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.jit import Value
from exact8.numerics import DType, Shape, Span, ceil_div
from exact8.runtime import Ref
from exact8.sizes import minimum, same

from ..axes import Axes, offsets_at
from ..conv.patches import Patches
from ..conv.window import Geometry, Slide, Window
from ..view import View
from .multipliers import PackedWeights

_ZERO = Ref.to(np.zeros(1, np.uint8))


@dataclass(frozen=True)
class Activations:
    """The left operand: the patches of images, or the rows of a matrix."""

    data: Ref
    dtype: DType
    patches: Patches

    @staticmethod
    def matrix(view: View) -> Activations:
        """Rows that are contiguous and evenly spaced, as one line of pixels under a window of one."""
        rows, size = math.prod(view.shape[:-1]), view.shape[-1] * view.dtype.itemsize
        line = View(view.ref, view.dtype, (1, 1, rows, view.shape[-1]), (0, 0, *view.strides[-2:]))
        return Activations(view.ref, view.dtype, Patches(Window().over(line), size, size, _ZERO))

    @property
    def row_bytes(self) -> int | None:
        """The distance between rows, if they can be read in place."""
        image_bytes, y, x = self.patches.geometry
        is_pointwise = all(
            same(axis.taps, 1) and same(axis.padding, 0) and same(axis.out_size, axis.size)
            and (axis.stride == 1 or same(axis.size, 1))
            for axis in (y, x)
        )  # fmt: skip
        line_bytes = x.size * x.stride_bytes
        has_even_lines = same(y.size, 1) or same(y.stride_bytes, line_bytes)
        is_even = has_even_lines and (same(image_bytes, 0) or same(image_bytes, y.size * line_bytes))
        return x.stride_bytes if is_pointwise and is_even else None

    def patches_of_plane(self, rows: int) -> Patches:
        """Evenly spaced rows count as one line, whose pixels can all be taken at once."""
        if (pitch := self.row_bytes) is None:
            return self.patches
        return self.patches._replace(geometry=Geometry(0, Slide().over(1, 0), Slide().over(rows, pitch)))


class Plane(NamedTuple):
    """In a kernel, one product of a batch, or one group of a convolution."""

    input_offset: Value
    matrix: Value
    first_row: Value
    end_row: Value
    out_row: Value
    """Where row 0 and column 0 of this product are in the result."""
    out_column: Value


class Planes(NamedTuple):
    """The planes of a step. Each field that ends in `_step` is the distance between two planes in the result."""

    rows: Span
    """Those of the result that are wanted."""
    first: int
    number: int
    axes: Axes
    """With strides for the input's bytes and for the matrices."""
    height: int
    row_step: int
    column_step: int

    @staticmethod
    def of_batch(a: View, b_batch: Shape, batch: Shape, rows: Span) -> Planes:
        """For `a @ b`, whose result has this batch. Against one matrix, all rows of `a` are evenly spaced."""
        if same(math.prod(b_batch), 1):
            return Planes.of_groups(1, 0, 0, rows.stop, rows)
        height, axes = a.shape[-2], _batch_axes(a, b_batch, batch)
        first = rows.start // height
        return Planes(rows, first, ceil_div(rows.stop, height) - first, axes, height, height, 0)

    @staticmethod
    def of_round(a: View, b_batch: Shape, batch: Shape) -> Planes:
        """Those at the first position of the batch's first axis. Later tasks go on to the later positions."""
        height, axes = a.shape[-2], _batch_axes(a, b_batch, batch)
        return Planes(Span(0, math.prod(batch) * height), 0, math.prod(batch[1:]), axes, height, height, 0)

    @staticmethod
    def of_groups(groups: int, input_bytes: int, columns: int, height: int, rows: Span) -> Planes:
        """Each takes this many bytes of a pixel, and gives this many columns."""
        return Planes(rows, 0, groups, Axes.merged((groups,), [(input_bytes,), (1,)]), height, 0, columns)

    @property
    def most_rows(self) -> int:
        return minimum(self.height, self.rows.length)


def _batch_axes(a: View, b_batch: Shape, batch: Shape) -> Axes:
    matrices = View.dense(Ref(), np.dtype(np.uint8), b_batch)
    return Axes.of(batch, [a.strides_in((*batch, *a.shape[-2:]))[:-2], matrices.strides_in(batch)])


def plane_at(planes: Any, index: Value) -> Plane:
    position = planes.first + index
    (input_offset, matrix), top = offsets_at(planes.axes, position, 2), position * planes.row_step
    rows = jit.maximum(planes.rows.start - top, 0), jit.minimum(planes.rows.stop - top, planes.height)
    return Plane(input_offset.get(), matrix.get(), *rows, top, position * planes.column_step)


class RightOperand(NamedTuple):
    weights: PackedWeights
    needs_row_sums: bool = False
