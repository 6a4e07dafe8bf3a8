"""Copies between two layouts whose innermost axes differ, a square of vectors at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, I32, U8, Pointer, Type, Value, loop, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, Step, read
from exact8.sizes import maximum, minimum, same

from ..base import IsaKernel, task_size
from ..formula.places import with_one_nan
from ..view import View, merge_axes

_ELEMENTS = {"u1": U8, "i1": U8, "b1": U8, "u4": I32, "i4": I32, "f4": F32}


class _Stack(NamedTuple):
    """Matrices along two outer axes, and the bytes between their lines."""

    data: Ref
    outer_stride: int
    inner_stride: int
    pitch: int


class _Arguments(NamedTuple):
    source: _Stack
    out: _Stack
    inner_size: int
    rows: int
    """Of the result, where each is contiguous. In the source, each column is."""
    columns: int
    band_rows: int
    matrix_bands: int
    bands: int
    task_bands: int


@dataclass(frozen=True)
class Transpose(IsaKernel):
    """A task takes some bands of rows. Squares at the edges overlap, and a band too thin for one moves elements."""

    element: Type

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        widest = 16 if self.element == U8 else self.isa.lanes
        for band in loop(task * args.task_bands, jit.minimum((task + 1) * args.task_bands, args.bands)):
            matrix, first = band // args.matrix_bands, band % args.matrix_bands * args.band_rows
            outer, inner = matrix // args.inner_size, matrix % args.inner_size
            source, out = (x.data + (outer * x.outer_stride + inner * x.inner_stride) for x in (args.source, args.out))
            source, out = source + first * self.element.size, out + first * args.out.pitch
            rows = jit.minimum(args.band_rows, args.rows - first)
            fits = jit.minimum(rows, args.columns) >= widest
            for side, applies in ((widest, fits), (1, ~fits)):
                with when(applies):
                    self._move_band(args, source, out, rows, side)

    def _move_band(self, args: Any, source: Pointer, out: Pointer, rows: Value, side: int) -> None:
        size = self.element.size
        for top in loop(0, rows, side):
            for left in loop(0, args.columns, side):
                row, column = jit.minimum(top, rows - side), jit.minimum(left, args.columns - side)
                lines = [source + ((column + line) * args.source.pitch + row * size) for line in range(side)]
                square = [with_one_nan(line.view(self.element).load(side)) for line in lines]
                for line, vector in enumerate(jit.transpose(square) if side > 1 else square):
                    (out + ((row + line) * args.out.pitch + column * size)).view(self.element).store(vector)


def transpose_step(isa: Isa, source: View, out: View, threads: int) -> Step | None:
    """None unless it applies. The views have one shape, with the axes in the order of the result's memory."""
    size, element = out.dtype.itemsize, _ELEMENTS.get(out.dtype.str[1:])
    shape, (reads, writes) = merge_axes(out.shape, [source.strides, out.strides])
    across = next((axis for axis, stride in enumerate(reads) if same(stride, size)), None)
    if not element or len(shape) > 4 or not same(writes[-1], size) or across is None or same(reads[-1], size):
        return None
    others = [(shape[axis], reads[axis], writes[axis]) for axis in range(len(shape) - 1) if axis != across]
    sizes, read_strides, write_strides = zip(*[(1, 0, 0), (1, 0, 0), *others][-2:], strict=True)
    matrices, rows, columns = sizes[0] * sizes[1] * minimum(shape[-1], 1), shape[across], shape[-1]
    task_rows = task_size(matrices * rows, columns * size, 8, threads)
    band_rows = minimum(round_up(task_rows, CACHE_LINE), maximum(rows, 1))
    matrix_bands, task_bands = ceil_div(rows, band_rows), ceil_div(task_rows, band_rows)
    arguments = _Arguments(
        _Stack(source.ref, read_strides[0], read_strides[1], reads[-1]),
        _Stack(out.ref, write_strides[0], write_strides[1], writes[across]),
        sizes[1], rows, columns, band_rows, matrix_bands, matrices * matrix_bands, task_bands,
    )  # fmt: skip
    return Step(Transpose(isa, element), arguments, ceil_div(arguments.bands, task_bands))
