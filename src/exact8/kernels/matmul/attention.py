"""`softmax(queries @ keys) @ values` in float32, a few rows at a time, so that the scores never leave the cache.

Every operation is that of the separate kernels, in the same order, so the bits are theirs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, I64, Pointer, Value, loop, when
from exact8.numerics import Shape, ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, Step, read
from exact8.sizes import maximum, minimum, same

from ..axes import Axes, offsets_at
from ..base import IsaKernel, scratch_offsets, task_size
from ..formula.elementwise import Evaluator, Tile, evaluate
from ..rows.normalization import Softmax
from ..rows.reduction import VIRTUAL_LANES
from ..view import View
from .panels import Pack
from .tiles import multiply_panel

_TILE_SCORES, _MAX_TILE_ROWS = 3072, 48
# Along the sums, a piece that is being packed and one that is only read. Both stay in the first-level cache.
_PACKED_ROWS, _SLICE_ROWS = 64, 256
ONE = Ref.to(np.ones(1, np.float32))


class _Matrix(NamedTuple):
    data: Ref
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    factor: Ref
    """A float32 by which it is multiplied as it is packed."""


class _Panels(NamedTuple):
    """In a kernel, one head's keys or values. They are packed piece by piece, as its first rows come to need them."""

    matrix: Any
    offset: Value
    packed: Pointer
    is_new: Value
    is_reused: Value
    """If no other rows follow, as in a decoder's step, each piece takes the last one's place and stays in cache."""


class _Scratch(NamedTuple):
    keys: int
    values: int
    scores: int
    row_values: int
    sums: int


class Stages(NamedTuple):
    """The formulas on the first product and on the softmax, both in place, and the output stage."""

    scores: Evaluator
    probabilities: Evaluator
    output: Evaluator


class _Arguments(NamedTuple):
    """It opens with the three matrices."""

    queries: _Matrix
    keys: _Matrix
    values: _Matrix
    heads: Axes
    group: int
    """So many heads in a row have the same keys and values."""
    tile_rows: int
    task_rows: int
    head_tasks: int
    scores_pitch: int
    sums_pitch: int
    scratch: _Scratch
    stages: Stages


@dataclass(frozen=True)
class Attention(IsaKernel):
    """A task takes some rows of one head, which is one matrix of the batch."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args, softmax = read(_Arguments, arguments, buffers), Softmax(self.isa)
        head, start = task // args.head_tasks, task % args.head_tasks * args.task_rows
        queries_at, keys_at, values_at = offsets_at(args.heads, head, 3)
        next_head = offsets_at(args.heads, head + 1, 3)
        length, pitch = args.keys.columns, args.scores_pitch
        keys, values, scores, row_values, sums = ((scratch + at).view(F32) for at in vars(args.scratch).values())
        is_reused = (args.queries.rows > args.tile_rows) | (args.group > 1)
        end = jit.minimum(start + args.task_rows, args.queries.rows)
        for first in loop(start, end, args.tile_rows):
            rows = jit.minimum(args.tile_rows, end - first)
            tile = Tile(head * args.queries.rows + first, rows, 0, length)
            queries = args.queries.data + (queries_at + first * args.queries.row_stride)
            is_new = scratch.view(I64).load() != head // args.group
            scratch.view(I64).store(head // args.group)
            for phase in loop(0, 2):  # The two products share their code, which is most of the kernel's.
                weighs = phase == 1
                right = _Panels(
                    read(_Matrix, arguments, buffers, 1 + phase), jit.select(weighs, values_at, keys_at),
                    keys.unless(weighs, values), is_new, is_reused,
                )  # fmt: skip
                left = queries.unless(weighs, scores), jit.select(weighs, pitch * F32.size, args.queries.row_stride)
                self._multiply(
                    *left, rows, right, scores.unless(weighs, sums), jit.select(weighs, args.sums_pitch, pitch)
                )
                with when(~weighs):
                    evaluate(args.stages.scores, buffers, tile, scores, pitch, row_values)
                    softmax.take_passes(
                        scores, pitch, rows, length, scores, pitch, row_values, jit.constant(F32, 0),
                        lambda row: _prefetch_position(args, next_head, first + row),
                    )  # fmt: skip
                    evaluate(args.stages.probabilities, buffers, tile, scores, pitch, row_values)
            result = tile._replace(columns=args.values.columns)
            evaluate(args.stages.output, buffers, result, sums, args.sums_pitch, row_values)

    def _multiply(
        self, left: Pointer, pitch: Value, rows: Value, right: _Panels, out: Pointer, out_pitch: Value
    ) -> None:
        dot, matrix = self.isa.float_dot, right.matrix
        slice_rows = jit.select(right.is_new, _PACKED_ROWS, _SLICE_ROWS)
        for k in loop(0, matrix.rows, slice_rows):
            depth = jit.minimum(slice_rows, matrix.rows - k)
            for column in loop(0, matrix.columns, dot.channels):
                panel = right.packed + jit.select(right.is_reused, column * matrix.rows + k * dot.channels, 0)
                with when(right.is_new):
                    source = matrix.data + (right.offset + k * matrix.row_stride + column * matrix.column_stride)
                    self._pack(matrix, source, depth, matrix.columns - column, panel)
                multiply_panel(dot, left + k * F32.size, pitch, rows, panel, depth, out + column, out_pitch, k > 0)

    def _pack(self, matrix: Any, source: Pointer, depth: Value, columns: Value, panel: Pointer) -> None:
        dot, side, factor = self.isa.float_dot, self.isa.lanes, matrix.factor.view(F32).load()
        pack = Pack(self.isa, F32, dot.group, dot.channels)
        # Keys are usually stored by position, so that each column is contiguous.
        is_transposed = (matrix.row_stride == F32.size) & (matrix.column_stride != F32.size)
        in_squares = jit.select(is_transposed, depth & -side, 0)
        for first in loop(0, dot.channels, side):  # Columns past the end repeat the last, and are never read.
            lines = [source + jit.minimum(first + line, columns - 1) * matrix.column_stride for line in range(side)]
            for k in loop(0, in_squares, side):
                for row, vector in enumerate(jit.transpose([(at.view(F32) + k).load(side) for at in lines])):
                    (panel + ((k + row) * dot.channels + first)).store(vector * factor)
        for k in loop(in_squares, depth):
            line = panel + k * dot.channels
            pack.pack_group(
                source + k * matrix.row_stride, matrix.row_stride, matrix.column_stride, depth - k, columns, line
            )
            with when(factor != 1):
                line.store(line.load(dot.channels) * factor)


def _prefetch_position(args: Any, offsets: Sequence[Value], position: Value) -> None:
    """A head's positions are short and far apart, so the hardware would not fetch them in time."""
    queries, keys, values = args.queries, args.keys, args.values
    strides = queries.row_stride, keys.column_stride, values.row_stride
    for matrix, offset, stride, count in zip(
        (queries, keys, values), offsets, strides, (queries.columns, keys.rows, values.columns), strict=True
    ):
        for byte in loop(0, count * F32.size, CACHE_LINE):
            (matrix.data + (offset + position * stride + byte)).prefetch()


def attention_step(
    isa: Isa, batch: Shape, operands: tuple[View, View, View], key_factor: Ref | None, stages: Stages, threads: int
) -> Step:
    """The queries, keys and values broadcast to `batch`, and none is empty. The queries' rows are contiguous."""
    (queries, _, values), dot = operands, isa.float_dot
    strides = [view.strides_in((*batch, *view.shape[-2:]))[:-2] for view in operands]
    heads, is_shared = Axes.of(batch, strides), batch and all(same(along[-1], 0) for along in strides[1:])
    (rows, depth), (length, width) = queries.shape[-2:], values.shape[-2:]

    scores_pitch, sums_pitch = round_up(length, max(dot.channels, VIRTUAL_LANES)), round_up(width, dot.channels)
    tile_rows = minimum(maximum(_TILE_SCORES // scores_pitch // dot.rows, 2) * dot.rows, _MAX_TILE_ROWS)
    tiles = ceil_div(rows, tile_rows)
    tile_work = minimum(rows, tile_rows) * length * (depth + width + 32)
    head_tasks = ceil_div(tiles, task_size(math.prod(batch) * tiles, tile_work, 16, threads))
    sizes = _Scratch(
        depth * scores_pitch, length * sums_pitch, tile_rows * scores_pitch, tile_rows, tile_rows * sums_pitch
    )
    *starts, end = scratch_offsets(count * F32.size for count in sizes)
    left, middle, right = (
        _Matrix(view.ref, view.shape[-2], view.shape[-1], view.strides[-2], view.strides[-1], factor)
        for view, factor in zip(operands, (ONE, key_factor or ONE, ONE), strict=True)
    )
    arguments = _Arguments(
        left, middle, right, heads, batch[-1] if is_shared else 1, tile_rows, ceil_div(tiles, head_tasks) * tile_rows,
        head_tasks, scores_pitch, sums_pitch, _Scratch(*starts), stages,
    )  # fmt: skip
    products = math.prod(batch) * rows * length * (depth + width)
    return Step(Attention(isa), arguments, math.prod(batch) * head_tasks, end, products)
