"""Evaluates a formula over a tensor: on its own, or on each tile of sums that another kernel produces."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F16, I32, I64, U16, Pointer, Type, Value, Var, loop, when, while_
from exact8.numerics import Shape, ceil_div, round_up
from exact8.runtime import Ref, Step, read

from .base import IsaKernel, task_size
from .formula import OPERATIONS, ROW_SUM, Instruction, Term, linearize
from .view import View, merge_axes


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
    """An `_Operand` for each load, then one for the result."""
    inner_rows: int
    """The size of the innermost axis among the rows."""
    outer_axes: Ref
    """For each other row axis, from the inside out: its size, then each operand's stride."""
    outer_rank: int


class _Operand(NamedTuple):
    data: Ref
    row_stride: int


def evaluate(
    evaluator: Any, buffers: Pointer, tile: Tile, sums: Pointer, pitch: Value | int, row_sums: Pointer
) -> None:
    """In a kernel, finish a tile whose accumulators are at `sums`, with rows `pitch` elements apart."""
    evaluator.code.call(evaluator.arguments, buffers, *tile, sums, pitch, row_sums)


class Varies(IntEnum):
    """How often a value changes. It is computed no more often than that."""

    NEVER = 0
    BY_ROW = 1
    BY_COLUMN = 2


@dataclass(frozen=True)
class Evaluate(IsaKernel):
    instructions: tuple[Instruction, ...]
    loads_vary: tuple[Varies, ...]

    def emit(
        self, arguments: Pointer, buffers: Pointer, first_row: Value, rows: Value, first_column: Value,
        columns: Value, sums: Pointer, pitch: Value, row_sums: Pointer,
    ) -> None:  # fmt: skip
        layout = read(_Layout, arguments, buffers)
        types = [step.type for step in self.instructions if step.operation == "load"]
        types.append(self.instructions[-1].type)
        operands = [read(_Operand, layout.operands, buffers, index) for index in range(len(types))]
        scalars = self._compute(Varies.NEVER, {}, [operand.data for operand in operands], sums)

        done = Var(0)
        for _ in while_(lambda: done < rows):
            inner = (first_row + done) % layout.inner_rows
            count = jit.minimum(rows - done, layout.inner_rows - inner)
            offsets = _outer_offsets(layout, (first_row + done) // layout.inner_rows, len(operands))
            covered = Var(0)
            for lanes in (4 * self.isa.lanes, self.isa.lanes, 1):
                end = columns - (columns - covered) % lanes
                with when(covered < end):
                    splats = _splat(scalars, lanes)
                    for row in loop(done.get(), done + count):
                        starts = [
                            operand.data + (offset + (inner + row - done) * operand.row_stride)
                            for operand, offset in zip(operands, offsets, strict=True)
                        ]
                        of_row = self._compute(Varies.BY_ROW, scalars, starts, row_sums.view(I32) + row)
                        known = _splat(of_row, lanes) | splats
                        for column in loop(covered, end, lanes):
                            at = [s + (first_column + column) * t.size for s, t in zip(starts, types, strict=True)]
                            accumulators = sums.view(I32) + (row * pitch + column)
                            values = self._compute(Varies.BY_COLUMN, known, at, accumulators, lanes)
                            _store(at[-1], values[len(self.instructions) - 1])
                covered.set(end)
            done += count

    def _compute(
        self, level: Varies, known: dict[int, Value], operands: list[Pointer], sums: Pointer, lanes: int = 1
    ) -> dict[int, Value]:
        """Add every value that can be had at this level. `sums` is the row's sum, or the accumulators."""
        values, loads = dict(known), zip(operands, self.loads_vary, strict=False)
        for index, (operation, type, inputs) in enumerate(self.instructions):
            if operation == "load":
                address, varies = next(loads)
                if varies == level:
                    values[index] = _load(address, type, lanes)
            elif not inputs:
                if level == (Varies.BY_ROW if operation == ROW_SUM.operation else Varies.BY_COLUMN):
                    values[index] = sums.view(type).load(lanes)
            elif index not in values and all(source in values for source in inputs):
                values[index] = OPERATIONS[operation](self.isa, type, *(values[source] for source in inputs))
        return values


def _splat(values: dict[int, Value], lanes: int) -> dict[int, Value]:
    return {index: value.splat(lanes) for index, value in values.items()}


def _outer_offsets(layout: Any, outer: Value, operands: int) -> list[Var]:
    offsets, rest = [Var(0) for _ in range(operands)], Var(outer)
    for axis in loop(0, layout.outer_rank):
        size_and_strides = layout.outer_axes.view(I64) + axis * (1 + operands)
        index = rest % size_and_strides[0]
        rest.set(rest // size_and_strides[0])
        for operand, offset in enumerate(offsets):
            offset += index * size_and_strides[1 + operand]
    return offsets


def _load(address: Pointer, type: Type, lanes: int) -> Value:
    if type == F16:  # Moved as integers: LLVM calls a library for floats that the CPU lacks.
        return address.view(U16).load(lanes).view(F16)
    return address.view(type).load(lanes)


def _store(address: Pointer, value: Value) -> None:
    if value.type.element == F16:
        bits = value.view(U16)
        value = jit.select((bits & 0x7FFF) > 0x7C00, 0x7E00, bits)
    elif value.type.is_float:  # CPUs differ in the NaN that an operation produces.
        value = jit.select(value != value, math.nan, value)
    address.view(value.type.element).store(value)


def output_stage(isa: Isa, formula: Term, out: View) -> Evaluator:
    """Evaluates into `out`, whose last axis is the columns. Operands are contiguous or constant along it."""
    instructions, views = linearize(formula)
    strides = [view.broadcast_to(out.shape).strides for view in (*views, out)]
    return _evaluator(isa, instructions, [*views, out], out.shape, strides)


def _evaluator(
    isa: Isa, instructions: tuple[Instruction, ...], views: list[View], shape: Shape, strides: list[Shape]
) -> Evaluator:
    if instructions[-1].type != Type.of(views[-1].dtype):
        raise TypeError(f"a formula of {instructions[-1].type} cannot fill an array of {views[-1].dtype}")
    varies = []
    for view, along in zip(views, strides, strict=True):
        if along[-1] not in (0, view.dtype.itemsize):
            raise ValueError(f"an operand has a stride of {along[-1]} bytes between columns")
        is_scalar = view.shape == ()  # Not any single element, or a batch of one would need its own kernel.
        varies.append(Varies.NEVER if is_scalar else Varies.BY_COLUMN if along[-1] or shape[-1] == 1 else Varies.BY_ROW)
    sizes, row_strides = merge_axes(shape[:-1], [along[:-1] for along in strides])
    operands = Ref.record(_Operand(view.ref, along[-1]) for view, along in zip(views, row_strides, strict=True))
    outer_axes = Ref.record(
        (sizes[axis], *(along[axis] for along in row_strides)) for axis in reversed(range(len(sizes) - 1))
    )
    kernel = Evaluate(isa, instructions, tuple(varies[:-1]))
    return Evaluator(Ref.code(kernel), Ref.record(_Layout(operands, sizes[-1], outer_axes, len(sizes) - 1)))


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


def elementwise_step(isa: Isa, formula: Term, out: View, threads: int, elements: range | None = None) -> Step:
    """Fill `out`, or a range of its elements in row-major order. It is not empty."""
    elements = range(out.size) if elements is None else elements
    instructions, views = linearize(formula)
    views.append(out)
    shape, strides = merge_axes(out.shape, [view.broadcast_to(out.shape).strides for view in views])
    size = round_up(task_size(len(elements), len(instructions) / 32, threads), 64)
    evaluator = _evaluator(isa, instructions, views, shape, strides)
    arguments = _MapArguments(evaluator, shape[-1], elements.start, elements.stop, size)
    return Step(Map(isa), arguments, ceil_div(len(elements), size))
