"""Multiplies a block of rows by one panel of weights, and may apply the output stage to each tile.

A row need not be contiguous. It is a few *segments* of equal depth, such as the lines of a convolution's window, and a
table lists where each starts. So rows are read from wherever they are.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Dot
from exact8.jit import I32, I64, Pointer, Value, Var, loop, when, while_
from exact8.runtime import Ref, read

from ..base import IsaKernel
from ..formula.in_registers import Finisher, RegisterStage
from .tiles import Fetch, RegisterTile, tile_heights

# With fewer, the hardware's own prefetch does better alone.
_MIN_FETCHING_ROWS = 4


class PanelArguments(NamedTuple):
    depth: int
    segment_depth: int
    slice_depth: int
    """A slice of the panel is read again for every tile of rows, so it must stay in the first-level cache."""
    table_pitch: int
    """The table is [segment][row], with this many addresses for each segment."""
    stage: Ref


class PanelCall(NamedTuple):
    """In a kernel, what one call of a `PanelProduct` works on."""

    table: Pointer
    rows: Value
    panel: Pointer
    ahead: Pointer
    """The weights to prefetch while the first slice is in use."""
    sums: Pointer
    """[rows][width], with room for whole tiles. With a stage, they only pass from slice to slice."""
    row: Value
    """With `column`, where the results go."""
    column: Value
    columns: Value
    row_values: Pointer


@dataclass(frozen=True)
class PanelProduct(IsaKernel):
    dot: Dot
    width: int
    """Of `sums`."""
    adds: bool = False
    """Whether it goes on from the sums that it is given."""
    stage: RegisterStage | None = None
    is_ragged: bool = False
    """Whether the stage's last vector has columns that do not exist."""

    def emit(
        self, arguments: Pointer, buffers: Pointer, table: Pointer, rows: Value, panel: Pointer, ahead: Pointer,
        sums: Pointer, row: Value, column: Value, columns: Value, row_values: Pointer,
    ) -> None:  # fmt: skip
        args, dot = read(PanelArguments, arguments, buffers), self.dot
        finisher = self.stage and Finisher(self.isa, self.stage, args.stage, buffers, row_values + -I32.size * row)
        if finisher:
            finisher.move_to(column, dot.vectors, columns if self.is_ragged else None)
        starts = [finisher.start(vector) if finisher else None for vector in range(dot.vectors)]
        fetch = Fetch.for_dot(dot, ahead, jit.maximum((rows + dot.rows - _MIN_FETCHING_ROWS) // dot.rows, 1))
        for start in loop(0, jit.maximum(args.depth, 1), args.slice_depth):
            end = jit.minimum(start + args.slice_depth, args.depth)
            segments = table.view(I64) + start // args.segment_depth * args.table_pitch
            within = start % args.segment_depth
            first = Var(0)
            for _ in while_(lambda: first < rows):
                tile, partial = RegisterTile(dot, dot.rows, starts), sums.view(dot.sums) + first * self.width
                with when((start > 0) | self.adds):
                    tile.load(partial, self.width)
                left = rows - first
                height = functools.reduce(
                    lambda lower, each: jit.select(left >= each, each, lower), tile_heights(dot.rows)[-2::-1], left
                )
                if finisher and finisher.wide_streams:
                    with when(end == args.depth):
                        for index in loop(0, height):
                            finisher.prefetch_row(row + first + index)
                for each in tile_heights(dot.rows):
                    with when(height == each):
                        fetched = fetch if each >= _MIN_FETCHING_ROWS else None
                        self._multiply(args, tile, each, segments + first, within, panel, (start, end), fetched)
                if finisher:
                    with when(end < args.depth):
                        tile.store(partial, self.width)
                    with when(end == args.depth):
                        self._finish(finisher, tile, row + first, height, 0)
                else:
                    tile.store(partial, self.width)
                first += height

    def _multiply(
        self, args: Any, tile: RegisterTile, height: int, segments: Pointer, within: Value, panel: Pointer,
        span: tuple[Value, Value], fetch: Fetch | None,
    ) -> None:  # fmt: skip
        """Along a span of K, which starts so far within the first of these segments."""
        dot, k, segment, skipped = self.dot, Var(span[0]), Var(0), Var(within)
        for _ in while_(lambda: k < span[1]):
            depth = jit.minimum(args.segment_depth - skipped, span[1] - k)
            rows = [(segments + segment + row).load_pointer(dot.activations) + skipped for row in range(height)]
            tile.multiply_add(rows, panel.view(dot.weights) + k * dot.channels, depth, fetch)
            k += depth
            segment += args.table_pitch
            skipped.set(0)

    def _finish(self, finisher: Finisher, tile: RegisterTile, first: Value, height: Value, row: int) -> None:
        finisher.finish_row(first + row, tile.row(row))
        if row + 1 in tile_heights(self.dot.rows)[1:]:
            with when(height > row + 1):
                self._finish(finisher, tile, first, height, row + 1)
        elif row + 1 < self.dot.rows:
            self._finish(finisher, tile, first, height, row + 1)
