"""The loop nest of kernels that work along the middle axis of dense values [outer, length, inner]."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from exact8 import jit
from exact8.jit import Pointer, Type, Value, loop, strips, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import Ref, Step, read
from exact8.sizes import same

from ..base import IsaKernel, task_size
from ..view import View


class _Arguments(NamedTuple):
    input: Ref
    output: Ref
    length: int
    out_length: int
    inner: int
    items: int
    task_items: int


@dataclass(frozen=True)
class AxisKernel(IsaKernel):
    """The result is dense too, with another length. A task is a range of [outer, inner]."""

    element: Type

    @property
    def result(self) -> Type:
        return self.element

    @abstractmethod
    def along_row(self, values: Pointer, length: Value, out: Pointer) -> None:
        """For contiguous elements."""

    @abstractmethod
    def along_columns(self, values: Pointer, length: Value, pitch: Value, lanes: int, out: Pointer) -> None:
        """For neighbouring columns, one in each lane."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        source, out, inner = args.input.view(self.element), args.output.view(self.result), args.inner
        start = task * args.task_items
        end = jit.minimum(args.items, start + args.task_items)
        with when(inner == 1):
            for row in loop(start, end):
                self.along_row(source + row * args.length, args.length, out + row * args.out_length)
        with when(inner > 1):
            for outer in loop(start // inner, (end - 1) // inner + 1):
                row = outer * inner
                for column, lanes in strips(jit.maximum(start - row, 0), jit.minimum(end - row, inner), self.widths):
                    values, results = source + (row * args.length + column), out + (row * args.out_length + column)
                    self.along_columns(values, args.length, inner, lanes, results)

    def step(self, values: View, out: View, threads: int) -> Step:
        outer, length, inner = values.shape
        items, is_along_rows = outer * inner, same(inner, 1)
        size = round_up(task_size(items, length + 80 * is_along_rows, 8, threads), 1 if is_along_rows else 32)
        return Step(self, _arguments(values, out, size), ceil_div(items, size))

    def round(self, values: View, out: View, rounds: int) -> Step:
        """One task for each of so many equal parts of the outer axis."""
        return Step(self, _arguments(values, out, values.shape[0] // rounds * values.shape[2]), 1)


def _arguments(values: View, out: View, task_items: int) -> _Arguments:
    outer, length, inner = values.shape
    return _Arguments(values.ref, out.ref, length, out.shape[1], inner, outer * inner, task_items)
