"""Finds where an element lies in several tensors at once, from its position along their common axes."""

from __future__ import annotations

from typing import Any, NamedTuple

from exact8.jit import I64, Value, Var, loop
from exact8.numerics import Shape
from exact8.runtime import Ref
from exact8.sizes import same

from .view import merge_axes


class Axes(NamedTuple):
    """Part of a kernel's record."""

    table: Ref
    """For each axis, from the inside out: its size, then each tensor's stride."""
    rank: int

    @staticmethod
    def of(shape: Shape, strides: list[Shape]) -> Axes:
        return Axes.merged(*merge_axes(shape, strides))

    @staticmethod
    def merged(shape: Shape, strides: list[Shape]) -> Axes:
        table = [axis for axis in zip(shape, *strides, strict=True) if not same(axis[0], 1)]
        return Axes(Ref.record(reversed(table)) if table else Ref(), len(table))


def offsets_at(axes: Any, position: Value, tensors: int) -> list[Var]:
    """In a kernel, each tensor's offset for a position that counts in row-major order."""
    offsets, rest = [Var(0) for _ in range(tensors)], Var(position)
    for axis in loop(0, axes.rank):
        size_and_strides = axes.table.view(I64) + axis * (1 + tensors)
        index = rest % size_and_strides[0]
        rest.set(rest // size_and_strides[0])
        for tensor, offset in enumerate(offsets):
            offset += index * size_and_strides[1 + tensor]
    return offsets
