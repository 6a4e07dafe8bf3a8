"""A list of steps that runs in one native call."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from exact8 import jit
from exact8.jit import Kernel
from exact8.numerics import Array, round_up

from .pool import POOL
from .records import CACHE_LINE, Ref, address_of, aligned_empty
from .scheduler import MAX_TASKS, ProgramRecord, RunProgram, StepRecord

WORKSPACE = Ref(buffer=1)
"""Memory that lasts for one run, for what one step leaves to the next."""

SCRATCH_HEADER = CACHE_LINE
"""A task's scratch starts with a word that is -1 for a thread's first task of a step. The rest follows
this many bytes in."""

_FIRST_ARGUMENT = 2
# A workspace is kept for the next run, unless it is so large that allocating it is no cost to
# speak of beside the work.
_MAX_KEPT_BYTES = 64 << 20


def argument(index: int) -> Ref:
    """The array that `Program.run` is given in this position."""
    return Ref(buffer=_FIRST_ARGUMENT + index)


@dataclass(frozen=True)
class Step:
    """Tasks that may run in any order and at once.

    The kernel is called as `(arguments, buffers, task index, scratch)`.
    """

    kernel: Kernel
    arguments: tuple[Any, ...]
    tasks: int
    scratch_bytes: int = 0


_spare_workspaces: list[tuple[Ref, int]] = []


class Program:
    """Immutable, so any number of threads may run it at once."""

    def __init__(self, steps: Sequence[Step], arguments: int, threads: int, workspace_bytes: int = 0) -> None:
        most_tasks = max((step.tasks for step in steps), default=0)
        if most_tasks > MAX_TASKS:
            raise ValueError(f"the operands are too large: one step has {most_tasks} tasks")
        self._threads = max(1, min(threads, most_tasks))
        scratch_start = round_up(workspace_bytes, CACHE_LINE)
        scratch_bytes = SCRATCH_HEADER + max((step.scratch_bytes for step in steps), default=0)
        scratch_stride = round_up(scratch_bytes, 2 * CACHE_LINE)
        self._bytes = scratch_start + scratch_stride * self._threads
        records = Ref.record(StepRecord(Ref.code(s.kernel), Ref.record(s.arguments), s.tasks) for s in steps)
        self._record = Ref.record(
            ProgramRecord(records, len(steps), self._threads, WORKSPACE + scratch_start, scratch_stride)
        )
        self._pack_buffers = struct.Struct(f"{_FIRST_ARGUMENT + arguments}Q").pack
        self._run = jit.function(RunProgram(jit.host_architecture()))

    def run(self, arrays: Iterable[Array] = ()) -> None:
        """The caller has checked that each array is what the steps take it for."""
        try:
            workspace = _spare_workspaces.pop()
        except IndexError:
            workspace = (WORKSPACE, 0)
        if workspace[1] < self._bytes:
            workspace = (Ref.to(aligned_empty(self._bytes)), self._bytes)
        if self._threads > 1:
            POOL.wake(self._threads)
        buffers = self._pack_buffers(0, workspace[0].offset, *map(address_of, arrays))
        self._run(self._record.offset, buffers, POOL.address)
        if workspace[1] <= _MAX_KEPT_BYTES:
            _spare_workspaces.append(workspace)
