"""Evaluates a formula over a tensor: on its own, or on each tile of sums that another kernel produces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I64, Pointer, Type, Value, Var, repeat, when, while_
from exact8.numerics import Shape, Span, ceil_div, round_up
from exact8.runtime import Ref, Step, read
from exact8.sizes import derived, same

from ..axes import Axes, offsets_at
from ..base import IsaKernel, task_size
from ..view import View, merge_axes
from .bounded import with_bounded_rounding
from .places import Place
from .ranges import Extremes
from .terms import OPERATIONS, Instruction, Term, linearize


class Evaluator(NamedTuple):
    """An `Evaluate` kernel with its arguments. Other kernels' records embed it, and `evaluate` it."""

    code: Ref
    arguments: Ref


class Tile(NamedTuple):
    """A rectangle of the result, seen as a matrix whose columns are the last axis."""

    row: Value
    rows: Value | int
    column: Value | int
    columns: Value


class StageLayout(NamedTuple):
    operands: Ref
    """A `Stream` for each load, then one for the result."""
    inner_rows: int
    """The size of the innermost axis among the rows."""
    outer_axes: Axes
    """The other axes of the rows."""


class Stream(NamedTuple):
    data: Ref
    row_stride: int
    column_stride: int


def evaluate(
    evaluator: Any, buffers: Pointer, tile: Tile, sums: Pointer, pitch: Value | int, row_values: Pointer
) -> None:
    """In a kernel, finish a tile whose accumulators are at `sums`, with rows `pitch` elements apart."""
    evaluator.code.call(evaluator.arguments, buffers, *tile, sums, pitch, row_values)


_Row: TypeAlias = tuple[list[Pointer], dict[int, Any]]
"""Where a row starts in each operand, and the values that are known for all of it."""

# The last 2 to 4 columns are two pairs of lanes, which may overlap.
_PAIRS = 4


class Varies(IntEnum):
    """How often a value changes. It is computed no more often than that."""

    NEVER = 0
    BY_ROW = 1
    BY_COLUMN = 2
    STRIDED = 3
    """By column too, but its elements do not adjoin."""


@dataclass(frozen=True)
class Evaluate(IsaKernel):
    instructions: tuple[Instruction, ...]
    operands_vary: tuple[Varies, ...]
    """For each load, then for the result."""
    in_place: bool = False
    """Whether the result replaces the accumulators."""

    def emit(
        self, arguments: Pointer, buffers: Pointer, first_row: Value, rows: Value, first_column: Value,
        columns: Value, sums: Pointer, pitch: Value, row_values: Pointer,
    ) -> None:  # fmt: skip
        layout = read(StageLayout, arguments, buffers)
        types = [type for operation, type, _ in self.instructions if operation in ("load", "index", "table")]
        types.append(self.instructions[-1][1])
        operands = [read(Stream, layout.operands, buffers, index) for index in range(len(types))]
        column_steps = [
            (type.size, operand.column_stride if varies == Varies.STRIDED else None)
            for type, operand, varies in zip(types, operands, self.operands_vary, strict=True)
        ]
        sizes = {operation: type.size for operation, type, _ in self.instructions}
        sum_size = types[-1].size if self.in_place else sizes.get("accumulator", 0)
        scalars = self._compute(Varies.NEVER, {}, [Place(operand.data) for operand in operands], Place(sums))

        tracked = self.instructions[-1]
        extremes = Extremes(self.isa.lanes) if tracked[0] == "track_range" else None

        done = Var(0)
        for _ in while_(lambda: done < rows):
            inner = (first_row + done) % layout.inner_rows
            count = jit.minimum(rows - done, layout.inner_rows - inner)
            offsets = offsets_at(layout.outer_axes, (first_row + done) // layout.inner_rows, len(operands))
            covered = Var(0)
            for lanes, in_pairs, is_masked in self._strips():
                rest = (columns - covered) & lanes - 1
                end = columns if is_masked else columns - ((rest == 1).to(I64) if in_pairs else rest)
                with when(covered < end):
                    splats = _splat(scalars, lanes)

                    def start_row(row: Value) -> _Row:
                        starts = [
                            operand.data + (offset + (inner + row - done) * operand.row_stride)
                            for operand, offset in zip(operands, offsets, strict=True)
                        ]
                        row_value = Place(row_values + row * sizes.get("row_value", 0))
                        of_row = self._compute(Varies.BY_ROW, scalars, [*map(Place, starts)], row_value)
                        return starts, _splat(of_row, lanes) | splats

                    for row, (starts, known), column in _cells(
                        (done.get(), done + count), (covered, end, lanes), start_row
                    ):
                        second = jit.minimum(2, end - column - 2) if in_pairs else None
                        mask = jit.first_lanes(jit.minimum(end - column, lanes), lanes) if is_masked else None
                        position, which = first_column + column, (second, mask)
                        at = [
                            Place(start + position * (size if step is None else step), step, *which)
                            for start, (size, step) in zip(starts, column_steps, strict=True)
                        ]
                        produced = Place(sums + (row * pitch + column) * sum_size, None, *which)
                        values = self._compute(Varies.BY_COLUMN, known, at, produced, lanes)
                        result = values[len(self.instructions) - 1]
                        (produced if self.in_place else at[-1]).store(result)
                        if extremes:
                            extremes.include(result if mask is None else jit.select(mask, result, 0))
                covered.set(end)
            done += count
        if extremes:
            extremes.widen(scalars[tracked[2][1]])

    def _strips(self) -> list[tuple[int, bool, bool]]:
        """The lanes of each loop along the columns, and whether they are in pairs, or masked."""
        widest, lanes = self.widths[:2]
        if self.isa.has_masks and Varies.STRIDED not in self.operands_vary:
            return [(widest, False, False), (lanes, False, True)]
        return [(widest, False, False), (lanes, False, False), (_PAIRS, True, False), (1, False, False)]

    def _compute(
        self, level: Varies, known: dict[int, Any], operands: Sequence[Place], produced: Place, lanes: int = 1
    ) -> dict[int, Any]:
        """Add every value that can be had at this level. `produced` holds the row value or the accumulators."""
        values, loads = dict(known), zip(operands, self.operands_vary, strict=True)
        for index, (operation, type, inputs) in enumerate(self.instructions):
            if operation in ("load", "index"):
                address, varies = next(loads)
                if min(varies, Varies.BY_COLUMN) == level:
                    values[index] = address.load(type, lanes) if operation == "load" else address.addresses(lanes)
            elif operation == "table":
                values.setdefault(index, next(loads)[0].address)
            elif not inputs:
                if level == (Varies.BY_ROW if operation == "row_value" else Varies.BY_COLUMN):
                    values[index] = produced.load(type, lanes)
            elif index not in values and all(source in values for source in inputs):
                values[index] = OPERATIONS[operation](self.isa, type, *(values[source] for source in inputs))
        return values


def _cells(
    rows: tuple[Value, Value], columns: tuple[Value, Value, int], start_row: Callable[[Value], _Row]
) -> Iterator[tuple[Value, _Row, Value]]:
    """Loops over rows and steps of columns. The few narrow steps at the end go outside, to start fewer loops."""
    if columns[-1] > _PAIRS:
        for row in repeat(*rows):
            started = start_row(row)
            yield from ((row, started, column) for column in repeat(*columns))
    else:
        for column in repeat(*columns):
            yield from ((row, start_row(row), column) for row in repeat(*rows))


def _splat(values: dict[int, Any], lanes: int) -> dict[int, Any]:
    return {index: value if isinstance(value, Pointer) else value.splat(lanes) for index, value in values.items()}


class OutputStage(NamedTuple):
    """A formula with its operands, before any kernel is compiled for it."""

    kernel: Evaluate
    layout: Ref
    has_rows: tuple[bool, ...] | None
    """If the rows of all operands are evenly spaced: whether each has rows of its own, or one for all."""

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(Ref.code(self.kernel), self.layout)


def output_stage(isa: Isa, formula: Term, out: View, *, in_place: bool = False) -> OutputStage:
    """Evaluates into `out`, whose last axis is the columns."""
    instructions, views = _instructions(isa, formula)
    strides = [view.strides_in(out.shape) for view in (*views, out)]
    return _stage(isa, instructions, [*views, out], out.shape, strides, in_place)


def stage_in_place(isa: Isa, formula: Term, shape: Shape) -> Evaluator:
    """Evaluates into the accumulators, which have the formula's type."""
    return output_stage(isa, formula, View.dense(Ref(), formula.type.dtype, shape), in_place=True).evaluator


def planar_stage(isa: Isa, formula: Term, shape: Shape) -> Evaluator | None:
    """Evaluates into a tile, with the last two axes as its columns. None unless each operand is even along them."""
    instructions, views = _instructions(isa, formula)
    views.append(View.dense(Ref(), formula.type.dtype, shape))
    strides = [view.strides_in(shape) for view in views]
    columns, steps = merge_axes(shape[-2:], [along[-2:] for along in strides])
    if len(columns) > 1:
        return None
    flat = [(*along[:-2], *step) for along, step in zip(strides, steps, strict=True)]
    return _stage(isa, instructions, views, (*shape[:-2], *columns), flat, in_place=True).evaluator


def _instructions(isa: Isa, formula: Term) -> tuple[tuple[Instruction, ...], list[View]]:
    return linearize(with_bounded_rounding(formula) if isa.rounds_to_integers else formula)


def _stage(
    isa: Isa, instructions: tuple[Instruction, ...], views: list[View], shape: Shape, strides: list[Shape],
    in_place: bool = False,
) -> OutputStage:  # fmt: skip
    if instructions[-1][1] != Type.of(views[-1].dtype):
        raise TypeError(f"a formula of {instructions[-1][1]} cannot fill an array of {views[-1].dtype}")
    varies = [_how_it_varies(view, along[-1], shape[-1]) for view, along in zip(views, strides, strict=True)]
    varies[-1] = max(varies[-1], Varies.BY_COLUMN)
    sizes, row_strides = merge_axes(shape[:-1], [along[:-1] for along in strides])
    operands = [Stream(v.ref, rows[-1], full[-1]) for v, rows, full in zip(views, row_strides, strides, strict=True)]
    outer_axes = Axes.merged(sizes[:-1], [along[:-1] for along in row_strides])
    layout = StageLayout(Ref.record(operands), sizes[-1], outer_axes)
    has_rows = _have_rows(views[:-1], operands) if len(sizes) == 1 else None
    return OutputStage(Evaluate(isa, instructions, tuple(varies), in_place), Ref.record(layout), has_rows)


def _have_rows(views: list[View], operands: list[Stream]) -> tuple[bool, ...] | None:
    """The same for one row as for many, so that the kernel is. A constant that varies might be uneven for many."""
    moves = [not same(operand.row_stride, 0) for operand in operands]
    if any(view.ref.buffer == 0 and is_moving for view, is_moving in zip(views, moves, strict=False)):
        return None
    return tuple([view.ref.buffer != 0 and len(view.shape) > 1 for view in views])


def _how_it_varies(view: View, stride: int, columns: int) -> Varies:
    """Where a size of 1 leaves a choice, as for larger sizes, so that the kernel is the same."""
    if not view.shape:
        return Varies.NEVER
    if same(columns, 1) or same(stride, view.dtype.itemsize):
        return Varies.BY_COLUMN
    return Varies.BY_ROW if same(stride, 0) else Varies.STRIDED


class _MapArguments(NamedTuple):
    evaluator: Evaluator
    columns: int
    first: int
    end: int
    task_elements: int


@dataclass(frozen=True)
class Map(IsaKernel):
    """A task is a range of the flattened result: the rest of a row, whole rows, and the start of a row."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_MapArguments, arguments, buffers)
        position = Var(args.first + task * args.task_elements)
        end = jit.minimum(args.end, position + args.task_elements)
        for _ in while_(lambda: position < end):
            column = position % args.columns
            columns = jit.minimum(args.columns - column, end - position)
            rows = jit.select(columns == args.columns, (end - position) // args.columns, 1)
            evaluate(
                args.evaluator, buffers, Tile(position // args.columns, rows, column, columns), scratch, 0, scratch
            )
            position += rows * columns


def elementwise_step(isa: Isa, formula: Term, out: View, threads: int, elements: Span | None = None) -> Step:
    """Fill `out`, or a span of its elements in row-major order. With no elements, it has no tasks."""
    elements = Span(0, out.size) if elements is None else elements
    instructions, evaluator, columns = _flat_evaluator(isa, formula, out)
    size = round_up(task_size(elements.length, instructions, 32, threads), 64)
    arguments = _MapArguments(evaluator, columns, elements.start, elements.stop, size)
    return Step(Map(isa), arguments, ceil_div(elements.length, size))


def elementwise_round(isa: Isa, formula: Term, out: View, threads: int) -> Step:
    """For the first position of the first axis. Later tasks go on to the later positions, so all must be one size."""
    (instructions, evaluator, columns), elements = _flat_evaluator(isa, formula, out), math.prod(out.shape[1:])
    tasks = derived(_equal_parts, elements, task_size(elements, instructions, 32, threads), least=1)
    return Step(Map(isa), _MapArguments(evaluator, columns, 0, out.size, elements // tasks), tasks)


def _equal_parts(elements: int, least: int) -> int:
    """A power of two."""
    return math.gcd(elements, 1 << max(elements // least, 1).bit_length() - 1)


def _flat_evaluator(isa: Isa, formula: Term, out: View) -> tuple[int, Evaluator, int]:
    """The formula's length, an evaluator for rows that are as long as can be, and their length."""
    instructions, views = _instructions(isa, formula)
    views.append(out)
    shape, strides = merge_axes(out.shape, [view.strides_in(out.shape) for view in views])
    return len(instructions), _stage(isa, instructions, views, shape, strides).evaluator, shape[-1]
