"""Overwrites slices chosen by coordinates that are checked as they are read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import BOOL, I64, Pointer, Value, Var, loop, when
from exact8.runtime import Ref, Step, read

from ..base import IsaKernel
from ..view import View
from .copies import copy_bytes
from .gather import Fault, checked_index


class _Arguments(NamedTuple):
    updates: Ref
    coordinates: Ref
    output: Ref
    points: int
    lengths: Ref
    axes: int
    slice_bytes: int
    fault: Fault


@dataclass(frozen=True)
class Scatter(IsaKernel):
    """One task, so that the last of several updates to a slice wins. One that is out of range is left out."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        for point in loop(0, args.points):
            place, is_inside = Var(0), Var(jit.constant(BOOL, 1))
            for axis in loop(0, args.axes):
                length = args.lengths.view(I64)[axis]
                index, fits = checked_index(args.coordinates.view(I64)[point * args.axes + axis], length, args.fault)
                place.set(place * length + index)
                is_inside.set(is_inside & fits)
            with when(is_inside):
                size = args.slice_bytes
                copy_bytes(self.isa, args.output + place * size, size, args.updates + point * size)


def scatter_step(isa: Isa, out: View, coordinates: View, updates: Ref, fault: Fault) -> Step:
    """All are dense. The coordinates are int64 [points, axes], along the first axes of `out`."""
    points, axes = coordinates.shape
    lengths, slice_bytes = Ref.record(out.shape[:axes]), math.prod(out.shape[axes:]) * out.dtype.itemsize
    return Step(
        Scatter(isa), _Arguments(updates, coordinates.ref, out.ref, points, lengths, axes, slice_bytes, fault), 1
    )
