"""Where the largest or the smallest element along one axis is. NaN counts as beyond every number."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from exact8 import jit
from exact8.jit import BOOL, I64, U16, Pointer, Type, Value, Var, loop, when, while_

from .reduction import VIRTUAL_LANES, Reduce, Reduction, load_tail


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
        """Finds the extreme, and then the first vector that has it. A long row's last vector overlaps the others."""
        lanes, combine = VIRTUAL_LANES, functools.partial(self.reduction.combine, self.isa)
        with when(length < lanes):
            values = load_tail(self.isa, row, length, self.reduction.identity(self.element))
            hits = _are(values, jit.fold(values, combine)) & jit.first_lanes(length, lanes)
            out.store(self._lane_of(hits.view(U16)))
        with when(length >= lanes):
            last_start = length - lanes
            extremes = Var((row + last_start).load(lanes))
            for start in loop(0, last_start, lanes):
                extremes.set(combine(extremes, (row + start).load(lanes)))
            extreme, skipped, found = jit.fold(extremes.get(), combine), Var(0), Var(jit.constant(U16, 0))
            for _ in while_(lambda: (found == 0) & (skipped < length)):
                start = jit.maximum(last_start - skipped, 0) if self.last else jit.minimum(skipped, last_start)
                found.set(_are((row + start).load(lanes), extreme).view(U16))
                out.store(start + self._lane_of(found))
                skipped += lanes

    def _lane_of(self, hits: Value) -> Value:
        """From a bit for each lane."""
        zeros = jit.intrinsic("ctlz.i16" if self.last else "cttz.i16", U16, hits, jit.constant(BOOL, 0)).to(I64)
        return VIRTUAL_LANES - 1 - zeros if self.last else zeros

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


def _are(values: Value, extreme: Value) -> Value:
    return (values == extreme) | (values != values)
