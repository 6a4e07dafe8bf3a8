"""Where the largest or the smallest element along one axis is. NaN counts as beyond every number."""

from __future__ import annotations

from dataclasses import dataclass

from exact8 import jit
from exact8.jit import I64, Pointer, Type, Value, Var, loop, while_

from .reduction import VIRTUAL_LANES, Reduce, Reduction


@dataclass(frozen=True)
class FindExtreme(Reduce):
    """For `Reduction.MIN` or `MAX`, along an axis that is not empty."""

    last: bool
    """Which of several equal extremes it finds."""

    def __str__(self) -> str:
        return f"find {self.reduction.name.lower()}"

    @property
    def result(self) -> Type:
        return I64

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.isa.lanes, 1)

    def along_row(self, row: Pointer, length: Value, out: Pointer) -> None:
        """Finds the extreme, and then skips the vectors and elements that are not it."""
        extreme, skipped = self.reduce_row(row, length), Var(0)

        def lacks_it(lanes: int) -> Value:
            start = jit.minimum(skipped, length - lanes)
            values = (row + (length - lanes - start if self.last else start)).load(lanes)
            return ~jit.fold((values == extreme) | (values != values), Value.__or__)

        for lanes in (VIRTUAL_LANES, 1):
            goes_on = Var(length >= lanes)
            for _ in while_(goes_on.get):
                goes_on.set(lacks_it(lanes) & (skipped + lanes < length))
                skipped += jit.select(goes_on, lanes, 0)
        out.store(length - 1 - skipped if self.last else skipped)

    def along_columns(self, first: Pointer, length: Value, pitch: Value, lanes: int, out: Pointer) -> None:
        start = length - 1 if self.last else jit.constant(I64, 0)
        extremes, places = Var((first + start * pitch).load(lanes)), Var(start.splat(lanes))
        for distance in loop(1, length):
            index = start - distance if self.last else distance
            values = (first + index * pitch).load(lanes)
            is_within = values <= extremes if self.reduction is Reduction.MAX else values >= extremes
            stays = is_within | (extremes != extremes)
            extremes.set(jit.select(stays, extremes, values))
            places.set(jit.select(stays, places, index))
        out.store(places)
