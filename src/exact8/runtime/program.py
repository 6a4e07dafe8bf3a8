"""A list of steps that runs in one native call."""

from __future__ import annotations

import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exact8 import jit
from exact8.jit import Kernel
from exact8.numerics import round_up

from .pool import POOL
from .records import CACHE_LINE, Ref, aligned_empty
from .scheduler import MAX_TASKS, ProgramRecord, RunProgram, StepRecord

WORKSPACE = Ref(buffer=1)
"""Memory that lasts for one run, for what one step leaves to the next."""

SCRATCH_HEADER = CACHE_LINE
"""A task's scratch starts with a word that is -1 for a thread's first task of a step. The rest follows
this many bytes in."""

_FIRST_ARGUMENT = 2
# A thread keeps its workspace for the next run, unless it is so large that allocating it is no cost to
# speak of beside the work.
_MAX_KEPT_BYTES = 64 << 20


def argument(index: int) -> Ref:
    """The memory at the address that `Program.run` is given in this position."""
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


class _Workspace(threading.local):
    spare: Ref | None = None
    spare_bytes = 0


_workspace = _Workspace()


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

    def run(self, *addresses: int) -> None:
        """The caller keeps the memory at these addresses alive, and has checked its size."""
        local = _workspace
        # Taken, not shared: a signal handler may run another program on this thread.
        memory, size, local.spare = local.spare, local.spare_bytes, None
        if memory is None or size < self._bytes:
            memory, size = Ref.to(aligned_empty(self._bytes)), self._bytes
        if self._threads > 1:
            POOL.wake(self._threads)
        self._run(self._record.offset, self._pack_buffers(0, memory.offset, *addresses), POOL.address)
        if size <= _MAX_KEPT_BYTES:
            local.spare, local.spare_bytes = memory, size
