"""Copies slices chosen by indices that are checked as they are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I64, U64, Pointer, Value, Var, loop, when
from exact8.numerics import ceil_div
from exact8.runtime import Ref, Step, read

from ..base import IsaKernel, task_size
from ..view import View
from .copies import copy_bytes


class Fault(NamedTuple):
    """Where to report a bad index: three int64 that start as zeros, and receive `code`, the index and the length."""

    status: Ref
    code: int
    """With 0, a bad index is no fault."""


class _Arguments(NamedTuple):
    input: Ref
    indices: Ref
    output: Ref
    length: int
    index_count: int
    slice_bytes: int
    items: int
    task_items: int
    fault: Fault


def checked_index(given: Value, length: Value, fault: Any) -> tuple[Value, Value]:
    """The index, and whether it is in range. A negative one counts from the end. A bad one is reported, and is 0."""
    index, status = jit.select(given < 0, given + length, given), fault.status.view(I64)
    is_inside = index.to(U64) < length.to(U64)
    with when(~is_inside & (fault.code != 0)), when(status.compare_and_swap(0, fault.code)):
        status[1], status[2] = given, length
    return jit.select(is_inside, index, 0), is_inside


@dataclass(frozen=True)
class Gather(IsaKernel):
    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        first = task * args.task_items
        outer, position = Var(first // args.index_count), Var(first % args.index_count)
        for item in loop(first, jit.minimum(args.items, first + args.task_items)):
            index, _ = checked_index(args.indices.view(I64)[position], args.length, args.fault)
            source = args.input + (outer * args.length + index) * args.slice_bytes
            copy_bytes(self.isa, args.output + item * args.slice_bytes, args.slice_bytes, source)
            position += 1
            with when(position == args.index_count):
                position.set(0)
                outer += 1


def gather_step(isa: Isa, values: View, indices: View, out: Ref, fault: Fault, threads: int) -> Step:
    """From dense [outer, length, inner] to [outer, indices, inner], by dense int64 indices. No size is 0."""
    (outer, length, inner), count = values.shape, indices.size
    slice_bytes = inner * values.dtype.itemsize
    size = task_size(outer * count, slice_bytes + 80, 16, threads)
    arguments = _Arguments(values.ref, indices.ref, out, length, count, slice_bytes, outer * count, size, fault)
    return Step(Gather(isa), arguments, ceil_div(outer * count, size))
