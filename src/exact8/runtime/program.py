"""A list of steps that runs in one native call."""

from __future__ import annotations

import struct
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from exact8 import jit
from exact8.jit import Kernel
from exact8.numerics import Array, round_up

from .arena import lay_out
from .pool import POOL
from .records import CACHE_LINE, Ref, address_of, record_bytes
from .scheduler import MAX_TASKS, ProgramRecord, RunProgram, StepRecord
from .slabs import huge_empty

SCRATCH_HEADER = CACHE_LINE
"""A task's scratch starts with a word that is -1 for a thread's first task of a step. The rest follows
this many bytes in."""

_FIRST_ARGUMENT = 1
# A workspace is kept for the next run, unless it is so large that allocating it is no cost to
# speak of beside the work.
_MAX_KEPT_BYTES = 64 << 20


def argument(index: int) -> Ref:
    """The array that `Program.run` is given in this position."""
    return Ref(buffer=_FIRST_ARGUMENT + index)


def temporary(index: int) -> Ref:
    """Memory that lives from the first step that refers to it until the last."""
    return Ref(buffer=~index)


@dataclass(frozen=True)
class Step:
    """Tasks that may run in any order and at once.

    The kernel is called as `(arguments, buffers, task index, scratch)`.
    """

    kernel: Kernel
    arguments: tuple[Any, ...]
    tasks: int
    scratch_bytes: int = 0
    products: int = 0
    """For the roofline: the products that it multiplies, and the bytes of constant weights that it reads."""
    weight_bytes: int = 0


_spare_workspaces: list[tuple[Ref, int]] = []


class Program:
    """Immutable, so any number of threads may run it at once."""

    def __init__(self, steps: Sequence[Step], arguments: int, threads: int, temporaries: Sequence[int] = ()) -> None:
        """`temporaries` has the size in bytes of each `temporary`."""
        most_tasks = max((step.tasks for step in steps), default=0)
        if most_tasks > MAX_TASKS:
            raise ValueError(f"the operands are too large: one step has {most_tasks} tasks")
        self._threads = max(1, min(threads, most_tasks))
        records = [StepRecord(Ref.code(step.kernel), Ref.record(step.arguments), step.tasks) for step in steps]
        self.buffers_of_steps = [tuple(record.arguments.reaches) for record in records]
        uses = [[~buffer for buffer in reached if buffer < 0] for reached in self.buffers_of_steps]
        offsets, arena_bytes = lay_out(temporaries, uses)

        given = _FIRST_ARGUMENT + arguments
        table_bytes = round_up(8 * (given + len(offsets)), CACHE_LINE)
        scratch_bytes = SCRATCH_HEADER + max((step.scratch_bytes for step in steps), default=0)
        scratch_stride = round_up(scratch_bytes, 2 * CACHE_LINE)
        self.workspace_bytes = table_bytes + arena_bytes + scratch_stride * self._threads
        self._fields = ProgramRecord(
            steps=Ref.record(records),
            step_count=len(steps),
            threads=self._threads,
            scratch_offset=table_bytes + arena_bytes,
            scratch_stride=scratch_stride,
            temporary_offsets=Ref.record(table_bytes + offset for offset in offsets),
            temporary_count=len(offsets),
            given_count=given,
        )
        self._record = Ref.record(self._fields)
        self._pack_buffers = struct.Struct(f"{given}Q").pack
        self._run = jit.function(RunProgram(jit.host_architecture()))

    def run(self, arrays: Iterable[Array] = (), timings: list[float] | None = None) -> None:
        """The caller has checked that each array is what the steps take it for.

        With `timings`, each step is a call of its own, and its seconds are appended.
        """
        try:
            workspace, size = _spare_workspaces.pop()
        except IndexError:
            size = -1
        if size < self.workspace_bytes:
            workspace = Ref()  # Frees the smaller one first.
            workspace, size = Ref.to(huge_empty(self.workspace_bytes)), self.workspace_bytes
        given = self._pack_buffers(0, *map(address_of, arrays))
        if self._threads > 1:
            POOL.wake(self._threads)
        if timings is None:
            self._run(self._record.offset, given, workspace.offset, POOL.address)
        else:
            self._time_steps(given, workspace, timings)
        if size <= _MAX_KEPT_BYTES:
            _spare_workspaces.append((workspace, size))

    def _time_steps(self, given: bytes, workspace: Ref, timings: list[float]) -> None:
        for index in range(self._fields.step_count):
            step = self._fields.steps + index * record_bytes(StepRecord)
            record = Ref.record(self._fields._replace(steps=step, step_count=1))
            POOL.wake(self._threads)
            start = time.perf_counter()
            self._run(record.offset, given, workspace.offset, POOL.address)
            timings.append(time.perf_counter() - start)
