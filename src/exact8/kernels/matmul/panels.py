"""Copies weights into the panels that a `Dot` reads: [matrix][panel][K / group][channel][group]."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from exact8 import jit
from exact8.jit import I8, I16, I32, Pointer, Type, Value, Var, loop, when
from exact8.numerics import ceil_div
from exact8.runtime import CACHE_LINE, Ref, Step, read

from ..axes import Axes, offsets_at
from ..base import IsaKernel, task_size
from ..view import View

OVERRUN_BYTES = 3 * CACHE_LINE
"""The last turn of a long chain may read this far past a panel, where the codes are zero."""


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
    panels: int
    task_panels: int


@dataclass(frozen=True)
class Pack(IsaKernel):
    element: Type
    group: int
    channels: int
    from_unsigned: bool
    to_unsigned: bool

    def step(self, weights: View, padded_depth: int, packed: Ref, sums: Ref, threads: int) -> Step:
        """For a stack of K x N matrices with any strides. Past K and N, the panels get weights of zero."""
        (depth, columns), (depth_stride, column_stride) = weights.shape[-2:], weights.strides[-2:]
        matrices, panels = math.prod(weights.shape[:-2]), ceil_div(columns, self.channels)
        size = task_size(matrices * panels, depth * self.channels, 8, threads)
        stack = Axes.of(weights.shape[:-2], [weights.strides[:-2]])
        arguments = _PackArguments(
            weights.ref, matrices, depth, columns, stack, depth_stride, column_stride,
            packed, sums, padded_depth, panels, size,
        )  # fmt: skip
        return Step(self, arguments, ceil_div(matrices * panels, size))

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_PackArguments, arguments, buffers)
        all_panels = args.matrices * args.panels
        for index in loop(task * args.task_panels, jit.minimum((task + 1) * args.task_panels, all_panels)):
            matrix, column = index // args.panels, index % args.panels * self.channels
            source = args.weights + (offsets_at(args.stack, matrix, 1)[0] + column * args.column_stride)
            panel = args.packed.view(self.element) + index * self.channels * args.padded_depth
            for k in loop(0, args.padded_depth, self.group):
                self.pack_group(
                    source + k * args.depth_stride, args.depth_stride, args.column_stride,
                    args.depth - k, args.columns - column, panel + k * self.channels,
                )  # fmt: skip
            if self.element == I8:
                sums = args.sums.view(I32) + index * self.channels
                self._sum_columns(panel, args.padded_depth, sums, sums + all_panels * self.channels)

    def pack_group(
        self, source: Pointer, depth_stride: Value, column_stride: Value, depth: Value, columns: Value, out: Pointer
    ) -> None:
        """`depth` and `columns` are what remains of the matrix."""
        group, channels = self.group, self.channels

        def load(offset: Value, count: int) -> Value:
            weights = (source + offset).view(self.element).load(count)
            return weights ^ -128 if self.from_unsigned != self.to_unsigned else weights

        is_whole = (depth >= group) & (columns >= channels)
        by_rows = is_whole & (column_stride == self.element.size)
        by_columns = is_whole & ((depth_stride == self.element.size) | (group == 1)) & ~by_rows
        with when(by_rows):
            rows = jit.concatenate([load(depth_stride * k, channels) for k in range(group)])
            order = [k * channels + channel for channel in range(channels) for k in range(group)]
            out.store(jit.shuffle(rows, rows, order))
        with when(by_columns):
            for channel in range(channels):
                (out + channel * group).store(load(column_stride * channel, group))
        with when(~(by_rows | by_columns)):
            out.store(jit.constant(self.element.x(group * channels), -128 * self.to_unsigned))
            for column in loop(0, jit.minimum(columns, channels)):
                for k in loop(0, jit.minimum(depth, group)):
                    out[column * group + k] = load(k * depth_stride + column * column_stride, 1)

    def _sum_columns(self, panel: Pointer, depth: Value, sums: Pointer, negative_sums: Pointer) -> None:
        lanes, pairs = self.isa.lanes, self.group // 2
        ones = jit.constant(I16.x(2 * lanes), 1)
        for channel in loop(0, self.channels, lanes // pairs):
            total, negative = Var(jit.constant(I32.x(lanes), 0)), Var(jit.constant(I32.x(lanes), 0))
            for k in loop(0, depth, self.group):
                stored = (panel + (k * self.channels + channel * self.group)).load(2 * lanes)
                weights = (stored ^ -128 * self.to_unsigned).to(I16)
                total += self.isa.multiply_pairs(weights, ones)
                negative += self.isa.multiply_pairs(jit.minimum(weights, 0), ones)
            for out, by_pair in ((sums, total.get()), (negative_sums, negative.get())):
                for index, of_channel in enumerate(by_pair.split(pairs)):
                    out[channel + index] = jit.fold(of_channel, operator.add)
