"""Copies between two layouts whose innermost axes differ, a square of vectors at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I32, U8, Pointer, Type, Value, loop, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, Step, read

from .base import IsaKernel, task_size
from .view import View, merge_axes

_ELEMENTS = {1: U8, 4: I32}


class _Offsets(NamedTuple):
    source: int
    out: int


class _Arguments(NamedTuple):
    source: Ref
    out: Ref
    offsets: Ref
    rows: int
    """Of the result, where each is contiguous. In the source, each column is."""
    columns: int
    source_pitch: int
    out_pitch: int
    task_rows: int
    matrix_tasks: int


@dataclass(frozen=True)
class Transpose(IsaKernel):
    """Squares at the edges overlap their neighbours. A task too thin for one moves single elements."""

    element: Type

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args, size = read(_Arguments, arguments, buffers), self.element.size
        offsets, first = (
            read(_Offsets, args.offsets, buffers, task // args.matrix_tasks),
            task % args.matrix_tasks * args.task_rows,
        )
        source, out = args.source + (offsets.source + first * size), args.out + (offsets.out + first * args.out_pitch)
        rows, widest = jit.minimum(args.task_rows, args.rows - first), 16 if size == 1 else self.isa.lanes
        fits = jit.minimum(rows, args.columns) >= widest
        for side, applies in ((widest, fits), (1, ~fits)):
            with when(applies):
                for top in loop(0, rows, side):
                    for left in loop(0, args.columns, side):
                        row, column = jit.minimum(top, rows - side), jit.minimum(left, args.columns - side)
                        lines = [source + ((column + line) * args.source_pitch + row * size) for line in range(side)]
                        square = [line.view(self.element).load(side) for line in lines]
                        for line, vector in enumerate(jit.transpose(square) if side > 1 else square):
                            (out + ((row + line) * args.out_pitch + column * size)).view(self.element).store(vector)


def transpose_step(isa: Isa, source: View, out: View, threads: int) -> Step | None:
    """None unless it applies. The views have one shape, with the axes in the order of the result's memory."""
    size, (shape, (reads, writes)) = out.dtype.itemsize, merge_axes(out.shape, [source.strides, out.strides])
    if size not in _ELEMENTS or writes[-1] != size or reads[-1] == size or size not in reads:
        return None
    across = reads.index(size)
    order = [*(axis for axis in range(len(shape) - 1) if axis != across), across, len(shape) - 1]
    source, out = (
        View(x.ref, x.dtype, shape, strides).transpose(order) for x, strides in ((source, reads), (out, writes))
    )
    rows, columns = out.shape[-2:]
    if len(shape) > 2 and rows * columns < CACHE_LINE:  # The table of offsets would outweigh the matrices.
        return None
    offsets = np.stack([view.matrix_offsets().ravel() for view in (source, out)], 1)
    task_rows = round_up(task_size(len(offsets) * rows, columns * size / 8, threads), CACHE_LINE)
    tasks = ceil_div(rows, task_rows)
    arguments = _Arguments(
        source.ref, out.ref, Ref.to(offsets), rows, columns, source.strides[-1], out.strides[-2], task_rows, tasks
    )
    return Step(Transpose(isa, _ELEMENTS[size]), arguments, len(offsets) * tasks)
