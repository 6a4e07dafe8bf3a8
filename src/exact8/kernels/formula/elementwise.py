"""Evaluates a formula over a tensor: on its own, or on each tile of sums that another kernel produces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F16, I64, U16, Pointer, Type, Value, Var, repeat, when, while_
from exact8.numerics import Shape, Span, ceil_div, round_up
from exact8.runtime import Ref, Step, read
from exact8.sizes import derived, same

from ..axes import Axes, offsets_at
from ..base import IsaKernel, task_size
from ..view import View, merge_axes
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


class _Layout(NamedTuple):
    operands: Ref
    """An `_Stream` for each load, then one for the result."""
    inner_rows: int
    """The size of the innermost axis among the rows."""
    outer_axes: Axes
    """The other axes of the rows."""


class _Stream(NamedTuple):
    data: Ref
    row_stride: int
    column_stride: int


def evaluate(
    evaluator: Any, buffers: Pointer, tile: Tile, sums: Pointer, pitch: Value | int, row_values: Pointer
) -> None:
    """In a kernel, finish a tile whose accumulators are at `sums`, with rows `pitch` elements apart."""
    evaluator.code.call(evaluator.arguments, buffers, *tile, sums, pitch, row_values)


class _Place(NamedTuple):
    address: Pointer
    step: Value | None = None
    """The bytes between lanes, if they do not adjoin."""
    second_pair: Value | None = None
    """For `_PAIRS`: the lane at which the second pair starts."""

    def pieces(self, type: Type, lanes: int) -> list[tuple[Pointer, int]]:
        """The address and the number of each run of adjoining lanes."""
        step, second = type.size if self.step is None else self.step, self.second_pair
        runs: list[tuple[Value | int, int]] = [(0, lanes)] if second is None else [(0, 2), (second, 2)]
        if self.step is not None:
            runs = [(first + lane, 1) for first, count in runs for lane in range(count)]
        return [((self.address + first * step).view(type), count) for first, count in runs]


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
        layout = read(_Layout, arguments, buffers)
        types = [type for operation, type, _ in self.instructions if operation in ("load", "index", "table")]
        types.append(self.instructions[-1][1])
        operands = [read(_Stream, layout.operands, buffers, index) for index in range(len(types))]
        column_steps = [
            (type.size, operand.column_stride if varies == Varies.STRIDED else None)
            for type, operand, varies in zip(types, operands, self.operands_vary, strict=True)
        ]
        sizes = {operation: type.size for operation, type, _ in self.instructions}
        scalars = self._compute(Varies.NEVER, {}, [_Place(operand.data) for operand in operands], _Place(sums))

        done = Var(0)
        for _ in while_(lambda: done < rows):
            inner = (first_row + done) % layout.inner_rows
            count = jit.minimum(rows - done, layout.inner_rows - inner)
            offsets = offsets_at(layout.outer_axes, (first_row + done) // layout.inner_rows, len(operands))
            covered = Var(0)
            for lanes, in_pairs in zip((*self.widths[:2], _PAIRS, 1), (False, False, True, False), strict=True):
                rest = (columns - covered) & lanes - 1
                end = columns - ((rest == 1).to(I64) if in_pairs else rest)
                with when(covered < end):
                    splats = _splat(scalars, lanes)

                    def start_row(row: Value) -> _Row:
                        starts = [
                            operand.data + (offset + (inner + row - done) * operand.row_stride)
                            for operand, offset in zip(operands, offsets, strict=True)
                        ]
                        row_value = _Place(row_values + row * sizes.get("row_value", 0))
                        of_row = self._compute(Varies.BY_ROW, scalars, [*map(_Place, starts)], row_value)
                        return starts, _splat(of_row, lanes) | splats

                    for row, (starts, known), column in _cells(
                        (done.get(), done + count), (covered, end, lanes), start_row
                    ):
                        second = jit.minimum(2, end - column - 2) if in_pairs else None
                        at = [
                            _Place(start + (first_column + column) * (size if step is None else step), step, second)
                            for start, (size, step) in zip(starts, column_steps, strict=True)
                        ]
                        produced = _Place(sums + (row * pitch + column) * sizes.get("accumulator", 0), None, second)
                        values = self._compute(Varies.BY_COLUMN, known, at, produced, lanes)
                        _store(produced if self.in_place else at[-1], values[len(self.instructions) - 1])
                covered.set(end)
            done += count

    def _compute(
        self, level: Varies, known: dict[int, Any], operands: Sequence[_Place], produced: _Place, lanes: int = 1
    ) -> dict[int, Any]:
        """Add every value that can be had at this level. `produced` holds the row value or the accumulators."""
        values, loads = dict(known), zip(operands, self.operands_vary, strict=True)
        for index, (operation, type, inputs) in enumerate(self.instructions):
            if operation in ("load", "index"):
                address, varies = next(loads)
                if min(varies, Varies.BY_COLUMN) == level:
                    values[index] = _load(address, type, lanes) if operation == "load" else _addresses(address, lanes)
            elif operation == "table":
                values.setdefault(index, next(loads)[0].address)
            elif not inputs:
                if level == (Varies.BY_ROW if operation == "row_value" else Varies.BY_COLUMN):
                    values[index] = _load(produced, type, lanes)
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


def _addresses(place: _Place, lanes: int) -> Value:
    positions = jit.constant(I64.x(lanes), range(lanes) if lanes > 1 else 0)
    if place.second_pair is not None:
        positions = jit.select(positions < 2, positions, positions + (place.second_pair - 2).splat(lanes))
    return place.address.as_integer().splat(lanes) + positions * (I64.size if place.step is None else place.step)


def _load(place: _Place, type: Type, lanes: int) -> Value:
    # float16 moves as integers: LLVM calls a library for floats that the CPU lacks.
    pieces = place.pieces(U16 if type == F16 else type, lanes)
    return jit.concatenate([address.load(count) for address, count in pieces]).view(type)


def with_one_nan(value: Value) -> Value:
    """CPUs differ in the NaN that an operation produces. float16 comes back as its bits."""
    if value.type.element == F16:
        bits = value.view(U16)
        return jit.select((bits & 0x7FFF) > 0x7C00, 0x7E00, bits)
    return jit.select(value != value, math.nan, value) if value.type.is_float else value


def _store(place: _Place, value: Value) -> None:
    value = with_one_nan(value)
    pieces = place.pieces(value.type.element, value.type.lanes)
    for (address, _), part in zip(pieces, value.split(value.type.lanes // len(pieces)), strict=True):
        address.store(part)


def output_stage(isa: Isa, formula: Term, out: View, *, in_place: bool = False) -> Evaluator:
    """Evaluates into `out`, whose last axis is the columns."""
    instructions, views = linearize(formula)
    strides = [view.strides_in(out.shape) for view in (*views, out)]
    return _evaluator(isa, instructions, [*views, out], out.shape, strides, in_place)


def stage_in_place(isa: Isa, formula: Term, shape: Shape) -> Evaluator:
    """Evaluates into the accumulators, which have the formula's type."""
    return output_stage(isa, formula, View.dense(Ref(), formula.type.dtype, shape), in_place=True)


def _evaluator(
    isa: Isa, instructions: tuple[Instruction, ...], views: list[View], shape: Shape, strides: list[Shape],
    in_place: bool = False,
) -> Evaluator:  # fmt: skip
    if instructions[-1][1] != Type.of(views[-1].dtype):
        raise TypeError(f"a formula of {instructions[-1][1]} cannot fill an array of {views[-1].dtype}")
    varies = [_how_it_varies(view, along[-1], shape[-1]) for view, along in zip(views, strides, strict=True)]
    varies[-1] = max(varies[-1], Varies.BY_COLUMN)
    sizes, row_strides = merge_axes(shape[:-1], [along[:-1] for along in strides])
    operands = [_Stream(v.ref, rows[-1], full[-1]) for v, rows, full in zip(views, row_strides, strides, strict=True)]
    layout = _Layout(Ref.record(operands), sizes[-1], Axes.merged(sizes[:-1], [along[:-1] for along in row_strides]))
    return Evaluator(Ref.code(Evaluate(isa, instructions, tuple(varies), in_place)), Ref.record(layout))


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
    instructions, views = linearize(formula)
    views.append(out)
    shape, strides = merge_axes(out.shape, [view.strides_in(out.shape) for view in views])
    return len(instructions), _evaluator(isa, instructions, views, shape, strides), shape[-1]
