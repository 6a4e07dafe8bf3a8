"""Copies weights into the panels that a `Dot` reads: [matrix][panel][K / group][channel][group].

A matrix's last panel may be narrower than the others.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.jit import I8, I16, I32, U8, Pointer, Type, Value, Var, loop, when
from exact8.numerics import ceil_div
from exact8.runtime import CACHE_LINE, Ref, Step, read
from exact8.sizes import maximum

from ..axes import Axes, offsets_at
from ..base import IsaKernel, task_size
from ..view import View

OVERRUN_BYTES = 3 * CACHE_LINE
"""The last turn of a long chain may read this far past a panel, where the codes are zero."""
# Of a matrix that is stored by rows, so many are read side by side.
_ROWS_AT_ONCE = 32


class _PackArguments(NamedTuple):
    weights: Ref
    matrices: int
    depth: int
    columns: int
    stack: Axes
    depth_stride: int
    column_stride: int
    packed: Ref
    sums: Ref
    padded_depth: int
    padded_columns: int
    panel_columns: int
    task_columns: int
    matrix_tasks: int


@dataclass(frozen=True)
class Pack(IsaKernel):
    """A task takes some columns of one matrix, in strips of `channels`."""

    element: Type
    group: int
    channels: int
    from_unsigned: bool = False
    to_unsigned: bool = False
    sums_negatives: bool = False

    def step(
        self, weights: View, padded: tuple[int, int], panel_columns: int, packed: Ref, sums: Ref, threads: int
    ) -> Step:
        """For a stack of K x N matrices with any strides. Past K and N, up to `padded`, the weights are zero."""
        (depth, columns), matrices = weights.shape[-2:], math.prod(weights.shape[:-2])
        panels = ceil_div(padded[1], panel_columns)
        matrix_tasks = ceil_div(panels, task_size(matrices * panels, depth * panel_columns, 8, threads))
        arguments = _PackArguments(
            weights.ref, matrices, depth, columns, Axes.of(weights.shape[:-2], [weights.strides[:-2]]),
            weights.strides[-2], weights.strides[-1], packed, sums, *padded, panel_columns,
            ceil_div(panels, maximum(matrix_tasks, 1)) * panel_columns, matrix_tasks,
        )  # fmt: skip
        return Step(self, arguments, matrices * matrix_tasks)

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_PackArguments, arguments, buffers)
        matrix, first = task // args.matrix_tasks, task % args.matrix_tasks * args.task_columns
        source, in_stack = args.weights + offsets_at(args.stack, matrix, 1)[0], matrix * args.padded_columns
        depth, end = jit.maximum(args.padded_depth, 1), jit.minimum(first + args.task_columns, args.padded_columns)
        rows_at_once = jit.select(args.column_stride == self.element.size, _ROWS_AT_ONCE, depth)
        for top in loop(0, depth, rows_at_once):
            rows = top, jit.minimum(top + rows_at_once, args.padded_depth)
            for left in loop(first, end, args.panel_columns):
                width = jit.minimum(args.panel_columns, end - left)
                panel = args.packed.view(self.element) + (in_stack + left) * args.padded_depth
                for column in loop(left, left + width, self.channels):
                    strip = panel + (column - left) * self.group
                    self._pack_strip(args, source + column * args.column_stride, rows, column, strip, width)
                    if self.element == I8:
                        sums = args.sums.view(I32) + (in_stack + column)
                        self._add_sums(strip, rows, width, sums, sums + args.matrices * args.padded_columns)

    def _pack_strip(
        self, args: Any, source: Pointer, rows: tuple[Value, Value], column: Value, strip: Pointer, width: Value
    ) -> None:
        side, k, left = self.channels, Var(rows[0]), args.columns - column
        if self.group * self.element.size == I32.size and side == self.isa.lanes:
            is_transposed = (args.depth_stride == self.element.size) & (left >= side)
            last = jit.select(is_transposed, jit.minimum(rows[1], args.depth) - side * self.group, -1)
            for _ in jit.while_(lambda: k <= last):
                corner = source + k * self.element.size
                lines = [self._load(corner + line * args.column_stride, side * self.group) for line in range(side)]
                for index, vector in enumerate(jit.transpose([line.view(I32) for line in lines])):
                    (strip + (k + index * self.group) * width).store(vector.view(self.element))
                k += side * self.group
        for row in loop(k.get(), rows[1], self.group):
            strides = args.depth_stride, args.column_stride
            self.pack_group(source + row * args.depth_stride, *strides, args.depth - row, left, strip + row * width)

    def _load(self, source: Pointer, count: int) -> Value:
        weights = source.view(self.element).load(count)
        return weights ^ -128 if self.from_unsigned != self.to_unsigned else weights

    def pack_group(
        self, source: Pointer, depth_stride: Value, column_stride: Value, depth: Value, columns: Value, out: Pointer
    ) -> None:
        """`depth` and `columns` are what remains of the matrix."""
        group, channels = self.group, self.channels
        is_whole = (depth >= group) & (columns >= channels)
        by_rows = is_whole & (column_stride == self.element.size)
        by_columns = is_whole & ((depth_stride == self.element.size) | (group == 1)) & ~by_rows
        with when(by_rows):
            rows = jit.concatenate([self._load(source + depth_stride * k, channels) for k in range(group)])
            order = [k * channels + channel for channel in range(channels) for k in range(group)]
            out.store(jit.shuffle(rows, rows, order))
        with when(by_columns):
            for channel in loop(0, channels):
                (out + channel * group).store(self._load(source + column_stride * channel, group))
        with when(~(by_rows | by_columns)):
            out.store(jit.constant(self.element.x(group * channels), -128 * self.to_unsigned))
            for column in loop(0, jit.minimum(columns, channels)):
                for k in loop(0, jit.minimum(depth, group)):
                    out[column * group + k] = self._load(source + (k * depth_stride + column * column_stride), 1)

    def _add_sums(
        self, strip: Pointer, rows: tuple[Value, Value], width: Value, sums: Pointer, negative_sums: Pointer
    ) -> None:
        outs, zero = [sums, negative_sums][: 1 + self.sums_negatives], jit.constant(I32.x(self.channels), 0)
        totals = [Var(jit.select(rows[0] == 0, zero, out.load(self.channels))) for out in outs]
        for k in loop(*rows, self.group):
            weights = (strip + k * width).load(self.channels * self.group) ^ -128 * self.to_unsigned
            for total, part in zip(totals, (weights, jit.minimum(weights, 0)), strict=False):
                total.set(self._add_groups(total, part))
        for out, total in zip(outs, totals, strict=True):
            out.store(total)

    def _add_groups(self, total: Value, weights: Value) -> Value:
        isa, count = self.isa, weights.type.lanes
        if (self.group, self.channels) == (4, isa.lanes):
            ones = jit.constant(U8.x(count), 1)
            if isa.lane_dot:
                return isa.lane_dot.multiply_add(total, ones.view(I32), weights.view(I32))
            return total + isa.multiply_pairs(
                isa.multiply_byte_pairs(ones, weights), jit.constant(I16.x(count // 2), 1)
            )
        pairs = isa.multiply_pairs(weights.to(I16), jit.constant(I16.x(count), 1))
        return functools.reduce(operator.add, [pairs[at :: self.group // 2] for at in range(self.group // 2)], total)
