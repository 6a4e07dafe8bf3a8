"""Sums, products, minima and maxima along one axis.

Along contiguous elements, element i goes to virtual lane i % 16, and the lanes are folded in a fixed
tree. The order is the same for any vector width, and trailing zeros change no sum. Along any other axis
the elements are taken in order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I32, Pointer, Type, Value, Var, loop, strips, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import Ref, Step, read
from exact8.sizes import same

from ..base import IsaKernel, task_size
from ..formula import operations  # noqa: F401  Registers minimum and maximum.
from ..formula.terms import OPERATIONS
from ..view import View

VIRTUAL_LANES = 16


class Reduction(Enum):
    """The value names the operation that combines two elements."""

    SUM = "add"
    PRODUCT = "multiply"
    MIN = "minimum"
    MAX = "maximum"

    def accumulator(self, element: Type) -> Type:
        return I32 if self is Reduction.SUM and element.bits < 32 else element

    def identity(self, element: Type) -> float:
        low, high = (-math.inf, math.inf) if element.is_float else element.limits
        return {Reduction.SUM: 0, Reduction.PRODUCT: 1, Reduction.MIN: high, Reduction.MAX: low}[self]

    def start(self, element: Type, lanes: int) -> Value:
        return jit.constant(self.accumulator(element).x(lanes), self.identity(element))

    def combine(self, isa: Isa, total: Value, values: Value) -> Value:
        return OPERATIONS[self.value](isa, total.type.element, total, values.to(total.type.element))


class _Arguments(NamedTuple):
    input: Ref
    output: Ref
    length: int
    inner: int
    items: int
    task_items: int


@dataclass(frozen=True)
class Reduce(IsaKernel):
    """From dense [outer, length, inner] to [outer, inner]. A task is a range of the result's elements."""

    element: Type
    reduction: Reduction

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        source, out = args.input.view(self.element), args.output.view(self.reduction.accumulator(self.element))
        start = task * args.task_items
        end = jit.minimum(args.items, start + args.task_items)
        with when(args.inner == 1):
            for row in loop(start, end):
                out[row] = self._reduce_row(source + row * args.length, args.length)
        with when(args.inner > 1):
            for outer in loop(start // args.inner, (end - 1) // args.inner + 1):
                row = outer * args.inner
                columns = jit.maximum(start - row, 0), jit.minimum(end - row, args.inner)
                for column, lanes in strips(*columns, self.widths):
                    total = Var(self.reduction.start(self.element, lanes))
                    for index in loop(0, args.length):
                        values = (source + ((outer * args.length + index) * args.inner + column)).load(lanes)
                        total.set(self.reduction.combine(self.isa, total, values))
                    (out + (row + column)).store(total)

    def _reduce_row(self, row: Pointer, length: Value) -> Value:
        total, whole = Var(self.reduction.start(self.element, VIRTUAL_LANES)), length & -VIRTUAL_LANES
        for index in loop(0, whole, VIRTUAL_LANES):
            total.set(self.reduction.combine(self.isa, total, (row + index).load(VIRTUAL_LANES)))
        with when(whole < length):
            rest = load_tail(row + whole, length - whole, self.reduction.identity(self.element))
            total.set(self.reduction.combine(self.isa, total, rest))
        return jit.fold(total.get(), lambda a, b: self.reduction.combine(self.isa, a, b))


def load_tail(source: Pointer, count: Value, fill: float) -> Value:
    """Fewer elements than `VIRTUAL_LANES`, followed by `fill`."""
    lanes = jit.stack(source.element, VIRTUAL_LANES)
    lanes.store(jit.constant(source.element.x(VIRTUAL_LANES), fill))
    for index, width in strips(0, count, (4, 1)):
        (lanes + index).store((source + index).load(width))
    return lanes.load(VIRTUAL_LANES)


def reduce_step(kernel: Reduce, values: View, out: Ref, threads: int) -> Step:
    outer, length, inner = values.shape
    items = outer * inner
    is_along_rows = same(inner, 1)
    size = round_up(task_size(items, length + 80 * is_along_rows, 8, threads), 1 if is_along_rows else 32)
    return Step(kernel, _Arguments(values.ref, out, length, inner, items, size), ceil_div(items, size))
