"""Softmax and normalisation: kernels that need a whole row before they can finish any element of it.

Each leaves a tile of accumulators and one value a row. The output stage combines the two.
"""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, I32, Pointer, Value, Var, loop, when
from exact8.numerics import ceil_div, round_up, row_count
from exact8.runtime import SCRATCH_HEADER, Ref, Step, read
from exact8.runtime.scheduler import StepRecord
from exact8.sizes import maximum

from ..base import IsaKernel, scratch_offsets, task_size
from ..formula.elementwise import Evaluator, Tile, evaluate
from ..formula.transcendental import exp_nonpositive
from ..view import View
from .reduction import VIRTUAL_LANES, load_tail

_TILE_ELEMENTS = 3072


class _Arguments(NamedTuple):
    input: Ref
    epsilon: Ref
    rows: int
    columns: int
    pitch: int
    task_rows: int
    tile_rows: int
    row_values_at: int
    output: Evaluator
    has_follower: int
    follower: StepRecord
    """A step with one task for each row, which runs while the row's results are in the first-level cache."""


@dataclass(frozen=True)
class RowKernel(IsaKernel):
    """Takes each pass over all rows of a tile, so that one row's latency hides behind the next row's work."""

    @abstractmethod
    def first_pass(self, source: Pointer, columns: Value, row: Pointer) -> Value:
        """Copy the row to scratch, padded to whole vectors, and return a statistic of it."""

    @abstractmethod
    def second_pass(self, row: Pointer, columns: Value, statistic: Value, epsilon: Value) -> Value:
        """Turn the row into its accumulators, and return its row value."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        tile, row_values = (scratch + SCRATCH_HEADER).view(F32), (scratch + args.row_values_at).view(F32)
        epsilon, end = args.epsilon.view(F32).load(), jit.minimum(args.rows, (task + 1) * args.task_rows)
        for first in loop(task * args.task_rows, end, args.tile_rows):
            rows = jit.minimum(args.tile_rows, end - first)
            source = args.input.view(F32) + first * args.columns
            self.take_passes(source, args.columns, rows, args.columns, tile, args.pitch, row_values, epsilon)
            evaluate(args.output, buffers, Tile(first, rows, 0, args.columns), tile, args.pitch, row_values)
            for row in loop(first, first + rows * args.has_follower):
                args.follower.task.call(args.follower.arguments, buffers, row, scratch)

    def take_passes(
        self, source: Pointer, source_pitch: Value, rows: Value, columns: Value, tile: Pointer, pitch: Value,
        row_values: Pointer, epsilon: Value, meanwhile: Callable[[Value], None] | None = None,
    ) -> None:  # fmt: skip
        """The tile may be the source. `meanwhile` is emitted beside the second pass over each row."""
        for row in loop(0, rows):
            row_values[row] = self.first_pass(source + row * source_pitch, columns, tile + row * pitch)
        for row in loop(0, rows):
            if meanwhile:
                meanwhile(row)
            row_values[row] = self.second_pass(tile + row * pitch, columns, row_values[row], epsilon)


def _copy_and_reduce(
    isa: Isa, source: Pointer, columns: Value, row: Pointer, fill: float, combine: Callable[[Value, Value], Value]
) -> Value:
    total, whole = Var(jit.constant(F32.x(VIRTUAL_LANES), fill)), columns & -VIRTUAL_LANES

    def take(column: Value, values: Value) -> None:
        (row + column).store(values)
        total.set(combine(total, values))

    for column in loop(0, whole, VIRTUAL_LANES):
        take(column, (source + column).load(VIRTUAL_LANES))
    with when(whole < columns):
        take(whole, load_tail(isa, source + whole, columns - whole, fill))
    return jit.fold(total.get(), combine)


@dataclass(frozen=True)
class Softmax(RowKernel):
    """Accumulators `exp(x - max)` and the reciprocal of their sum. Or for `log`: `x - max`, and that sum less 1."""

    log: bool = False

    def first_pass(self, source: Pointer, columns: Value, row: Pointer) -> Value:
        # This maximum may pass over a NaN, which makes the sum NaN all the same.
        return _copy_and_reduce(self.isa, source, columns, row, -math.inf, jit.maximum)

    def second_pass(self, row: Pointer, columns: Value, statistic: Value, epsilon: Value) -> Value:
        total, largest = Var(jit.constant(F32.x(VIRTUAL_LANES), 0)), statistic.splat(VIRTUAL_LANES)
        maxima = Var(total.get())  # Their powers are 1, and would swallow a small rest.
        for column in loop(0, columns, VIRTUAL_LANES):
            shifted = (row + column).load(VIRTUAL_LANES) - largest
            powers = exp_nonpositive(self.isa, shifted)
            (row + column).store(shifted if self.log else powers)
            if self.log:
                maxima += jit.select(shifted == 0, powers, 0)
            total += jit.select(shifted == 0, 0, powers) if self.log else powers
        row_sum = jit.fold(total.get(), operator.add)
        return row_sum + (jit.fold(maxima.get(), operator.add) - 1) if self.log else 1.0 / row_sum


@dataclass(frozen=True)
class Normalize(RowKernel):
    """Accumulators `x - mean` and `1 / sqrt(their mean square + epsilon)`. Without `centre` the mean is 0."""

    centre: bool = True

    def first_pass(self, source: Pointer, columns: Value, row: Pointer) -> Value:
        total = _copy_and_reduce(self.isa, source, columns, row, 0, operator.add)
        return total / columns.to(F32) if self.centre else jit.constant(F32, 0)

    def second_pass(self, row: Pointer, columns: Value, statistic: Value, epsilon: Value) -> Value:
        total, mean = Var(jit.constant(F32.x(VIRTUAL_LANES), 0)), statistic.splat(VIRTUAL_LANES)
        whole = columns & -VIRTUAL_LANES

        def take(column: Value, centred: Value) -> None:
            (row + column).store(centred)
            total.set(total + centred * centred)

        for column in loop(0, whole, VIRTUAL_LANES):
            take(column, (row + column).load(VIRTUAL_LANES) - mean)
        with when(whole < columns):
            is_real = jit.constant(I32.x(VIRTUAL_LANES), range(VIRTUAL_LANES)) < (columns - whole).to(I32)
            take(whole, jit.select(is_real, (row + whole).load(VIRTUAL_LANES) - mean, 0))
        variance = jit.fold(total.get(), operator.add) / columns.to(F32)
        return 1.0 / jit.intrinsic("sqrt.f32", F32, variance + epsilon)


def rows_step(
    kernel: RowKernel, values: View, epsilon: float, output: Evaluator, threads: int, follower: Step | None = None
) -> Step:
    """`values` is dense float32 and not empty. Its rows are along the last axis. A `follower` has no scratch."""
    columns = values.shape[-1]
    rows, pitch = row_count(values.shape), round_up(columns, VIRTUAL_LANES)
    task_rows, tile_rows = task_size(rows, columns + 40, 1, threads), maximum(1, _TILE_ELEMENTS // pitch)
    _, row_values_at, scratch_bytes = scratch_offsets([tile_rows * pitch * F32.size, tile_rows * F32.size])
    arguments = _Arguments(
        values.ref, Ref.to(np.array(epsilon, np.float32)), rows, columns, pitch, task_rows, tile_rows,
        row_values_at, output, follower is not None, follower.record() if follower else StepRecord(Ref(), Ref(), 0),
    )  # fmt: skip
    return Step(kernel, arguments, ceil_div(rows, task_rows), scratch_bytes)
