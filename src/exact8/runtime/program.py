"""A list of steps that runs in one native call, once it is bound to sizes."""

from __future__ import annotations

import functools
import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exact8 import jit
from exact8.jit import Kernel
from exact8.numerics import Array, round_up
from exact8.sizes import OpenSize

from .arena import largest, lay_out
from .pool import POOL
from .records import BOUND_RECORDS, CACHE_LINE, OpenRecord, Ref, address_of, record_bytes
from .scheduler import MAX_TASKS, ProgramRecord, RunProgram, StepRecord
from .stopping import current_flag, interpreter_record, raise_if_set
from .workspaces import Workspace, take_workspace

SCRATCH_HEADER = CACHE_LINE
"""A task's scratch starts with a word that is -1 for a thread's first task of a step. The rest follows
this many bytes in."""

_WORKSPACE, _FIRST_ARGUMENT = BOUND_RECORDS + 1, BOUND_RECORDS + 2
_INTERPRETER = Ref.record(interpreter_record())


def argument(index: int) -> Ref:
    """The array that `BoundProgram.run` is given in this position."""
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

    def record(self) -> StepRecord:
        return StepRecord(Ref.code(self.kernel), Ref.record(self.arguments), self.tasks)


class Rounds:
    """Steps that run in turn, again and again, and count as one. A step's tasks are numbered on from round to round."""

    def __init__(self, body: Sequence[Step], rounds: int) -> None:
        self._body, self._rounds = body, rounds
        self.tasks, self.scratch_bytes = largest([x.tasks for x in body]), largest([x.scratch_bytes for x in body])
        self.products = rounds * sum([step.products for step in body])
        self.weight_bytes = sum([step.weight_bytes for step in body])

    def record(self) -> StepRecord:
        return StepRecord(Ref(), Ref.record([step.record() for step in self._body]), self._rounds, len(self._body))


class Program:
    """Steps, and a template of the records that hold open sizes. It never changes."""

    def __init__(
        self, steps: Sequence[Step | Rounds], arguments: int, threads: int, temporaries: Sequence[int] = (),
        placed: Mapping[int, Ref] | None = None,
    ) -> None:  # fmt: skip
        """`temporaries` has the size in bytes of each `temporary`. Those that are `placed` lie in an argument."""
        placed = placed or {}
        records = [step.record() for step in steps]
        self.buffers_of_steps = [record.arguments.reaches for record in records]
        uses = [[~b for b in reached if b < 0 and ~b not in placed] for reached in self.buffers_of_steps]
        offsets, arena_bytes = lay_out(temporaries, uses)
        given = _FIRST_ARGUMENT + arguments
        table_bytes = round_up(8 * (given + len(offsets)), CACHE_LINE)
        scratch_stride = round_up(SCRATCH_HEADER + largest([step.scratch_bytes for step in steps]), 2 * CACHE_LINE)

        self.open_sizes: list[int] = []
        """What `bind` needs the values of."""
        self._places: dict[int, int] = {}
        self._threads, self._step_count, self._given = threads, len(steps), given
        self._extents = table_bytes + arena_bytes, scratch_stride, largest([step.tasks for step in steps])
        self.include(self._extents)
        places = [placed.get(index) or Ref(_WORKSPACE, table_bytes + offset) for index, offset in enumerate(offsets)]
        self._tables = Ref.record(records), Ref.record(places) if places else Ref()
        self._temporary_count = len(offsets)
        self._workspaces: set[Workspace] = set()
        if self._tables[0].buffer or self._tables[1].buffer:
            self._link()

    def include(self, sizes: Iterable[int]) -> None:
        """Have `bind` ask for these sizes too, so that `values_of` knows them."""
        for size in sizes:
            if type(size) is OpenSize and size.serial not in self._places:
                self._places[size.serial] = len(self.open_sizes)
                self.open_sizes.append(size)

    def values_of(self, sizes: Iterable[int], values: Sequence[int]) -> tuple[int, ...]:
        return tuple([values[self._places[size.serial]] if type(size) is OpenSize else size for size in sizes])

    def workspace_bytes(self, values: Sequence[int] = ()) -> int:
        scratch_offset, scratch_stride, most_tasks = self.values_of(self._extents, values)
        return scratch_offset + scratch_stride * max(1, min(self._threads, most_tasks))

    def bind(self, values: Sequence[int] = ()) -> BoundProgram:
        """For these values of `open_sizes`."""
        scratch_offset, scratch_stride, most_tasks = self.values_of(self._extents, values)
        if most_tasks > MAX_TASKS:
            raise ValueError(f"the operands are too large: one step has {most_tasks} tasks")
        words = None
        if self._tables[0].buffer or self._tables[1].buffer:
            words = self._template.copy()
            words[self._open_words] = np.array([values[place] for place in self._in_words], np.int64)[self._choices]
        address = 0 if words is None else address_of(words)
        steps, places = (Ref(0, address + ref.offset, ref.owner) if ref.buffer else ref for ref in self._tables)
        threads = max(1, min(self._threads, most_tasks))
        fields = ProgramRecord(
            steps, self._step_count, threads, scratch_offset, scratch_stride, places, self._temporary_count,
            self._given, _INTERPRETER,
        )  # fmt: skip
        return BoundProgram(fields, words, self._workspaces)

    def _link(self) -> None:
        """Lay the open records side by side."""
        words: list[Any] = []
        starts: dict[OpenRecord, int] = {}

        def offset_of(ref: Ref) -> int:
            record = ref.owner
            assert isinstance(record, OpenRecord)
            if record not in starts:
                starts[record] = 8 * len(words)
                words.extend(record.words)
            return starts[record] + ref.offset

        first, second = (Ref(ref.buffer, offset_of(ref), ref.owner) if ref.buffer else ref for ref in self._tables)
        choices: dict[int, int] = {}
        open_words: dict[int, int] = {}
        for position, word in enumerate(words):  # The list grows meanwhile.
            if type(word) is Ref:
                word = words[position] = offset_of(word)
            if type(word) is OpenSize:
                self.include([word])
                open_words[position] = choices.setdefault(self._places[word.serial], len(choices))
                words[position] = 0
        self._tables, self._template, self._in_words = (first, second), np.array(words, np.int64), list(choices)
        self._open_words, self._choices = np.array([[*open_words], [*open_words.values()]], np.intp)


class BoundProgram:
    """Immutable, so any number of threads may run it at once."""

    def __init__(self, fields: ProgramRecord, words: Array | None, workspaces: set[Workspace]) -> None:
        """`words` are its copy of the open records. `workspaces` keeps those that it allocates."""
        self._workspaces = workspaces
        self._words, self._address = words, 0 if words is None else address_of(words)
        self.nbytes = 0 if words is None else words.nbytes
        self._fields, self._record, self._threads = fields, Ref.record(fields), fields.threads
        self._workspace_bytes = fields.scratch_offset + fields.scratch_stride * fields.threads
        self._pack_buffers, self._run = _entry(fields.given_count)

    def run(self, arrays: Iterable[Array] = (), timings: list[float] | None = None) -> None:
        """The caller has checked that each array is what the steps take it for.

        With `timings`, each step is a call of its own, and its seconds are appended. Whatever it raises, no thread
        is still at work on the arrays.
        """
        if (flag := current_flag.get()) is not None:
            raise_if_set(flag)
        workspace = take_workspace(self._workspace_bytes, self._workspaces)
        try:
            given = self._pack_buffers(0, self._address, workspace.address, *map(address_of, arrays))
            if self._threads > 1:
                POOL.wake(self._threads)
            if timings is None:
                self._run(self._record.offset, given, workspace.address, POOL.address)
            else:
                self._time_steps(given, workspace, timings)
        finally:
            workspace.give_back()

    def repeater(self, arrays: Sequence[Array]) -> Callable[[], None]:
        """Does what `run(arrays)` does, with less Python. With its own workspace, it serves one thread at a time."""
        workspace = Workspace(self._workspace_bytes, set())
        given = self._pack_buffers(0, self._address, workspace.address, *map(address_of, arrays))
        scheduler, threads = RunProgram(jit.host_architecture()), self._threads
        run = jit.bound_call(scheduler, self._record.offset, given, workspace.address, POOL.address)
        vars(run)["kept_alive"] = self, tuple(arrays), given, workspace

        def run_in_threads() -> None:
            POOL.wake(threads)
            run()

        return run_in_threads if threads > 1 else run

    def _time_steps(self, given: bytes, workspace: Workspace, timings: list[float]) -> None:
        for index in range(self._fields.step_count):
            step = self._fields.steps + index * record_bytes(StepRecord)
            record = Ref.record(self._fields._replace(steps=step, step_count=1))
            POOL.wake(self._threads)
            start = time.perf_counter()
            self._run(record.offset, given, workspace.address, POOL.address)
            timings.append(time.perf_counter() - start)


@functools.lru_cache
def _entry(buffers: int) -> tuple[Callable[..., bytes], Callable[..., None]]:
    """What packs this many addresses, and the scheduler."""
    return struct.Struct(f"{buffers}Q").pack, jit.function(RunProgram(jit.host_architecture()), keeps_gil=True)
