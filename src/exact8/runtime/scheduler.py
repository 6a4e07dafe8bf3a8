"""The native side of the thread pool.

The caller deals each step's tasks into one queue a thread, as contiguous ranges, so that neighbouring
tasks and the same rows of the next step stay on one core. A thread drains its own queue from the front
and then the others from the back. A step ends when its tasks are done, so a worker that is asleep or
descheduled delays nothing that it has not claimed.

A thread reads the step only after it has claimed a task. The step cannot end before that task does, so
what it reads is stable.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.jit import BOOL, I64, Kernel, Pointer, Target, Value, Var, loop, when, while_

from . import cpu
from .floats import default_float_control
from .records import CACHE_LINE, Ref, read, record_bytes
from .stopping import InterpreterRecord, Watch, watching_without_gil

MAX_THREADS = 1024
MAX_TASKS = (1 << 24) - 1

# The pool's state, in words. What different threads write is two cache lines apart, as lines load in pairs.
_APART = 2 * CACHE_LINE // 8
_BUSY, _UNFINISHED, _EPOCH, _QUEUES = (index * _APART for index in range(4))
_WANTED_THREADS = _BUSY + 1
"""Summed over the programs that are running."""
_THREADS, _TASK, _ARGUMENTS, _BUFFERS, _SCRATCH, _SCRATCH_STRIDE, _FIRST_TASK = range(_EPOCH + 1, _EPOCH + 8)
STATE_WORDS = _QUEUES + MAX_THREADS * _APART

# A queue is one word, so that one atomic operation checks the thread limit and claims a task.
_END_SHIFT, _LIMIT_SHIFT = 24, 48


class StepRecord(NamedTuple):
    task: Ref
    arguments: Ref
    task_count: int
    body_count: int = 0
    """If this is not 0, `arguments` are so many other steps, and `task_count` is how many rounds they run."""


class _Place(NamedTuple):
    address: Ref


class ProgramRecord(NamedTuple):
    steps: Ref
    step_count: int
    threads: int
    scratch_offset: int
    scratch_stride: int
    temporary_places: Ref
    """A `Ref` for each, into the workspace or an argument."""
    temporary_count: int
    given_count: int
    interpreter: Ref


@dataclass(frozen=True)
class _SchedulerKernel(Kernel):
    architecture: str

    @property
    def target(self) -> Target:
        return Target(self.architecture)


@dataclass(frozen=True)
class RunProgram(_SchedulerKernel):
    """Runs every step. While another caller has the pool, this one works alone rather than wait.

    It is called with the GIL.
    """

    def emit(self, record: Pointer, given: Pointer, workspace: Pointer, pool: Pointer) -> None:
        program, state = read(ProgramRecord, record, given), pool.view(I64)
        # The table of buffers opens the workspace. Temporaries have negative indices.
        buffers, scratch = workspace.view(I64) + program.temporary_count, workspace + program.scratch_offset
        for index in loop(0, program.given_count):
            (buffers + index).store_pointer((given.view(I64) + index).load_pointer())
        for index in loop(0, program.temporary_count):
            (buffers + ~index).store_pointer(read(_Place, program.temporary_places, buffers, index).address)
        interpreter = read(InterpreterRecord, program.interpreter, given)
        with (
            watching_without_gil(self.architecture, interpreter) as watch,
            default_float_control(self.architecture),
            _wanting_threads(state, program.threads),
        ):
            for index in _watched_loop(program.step_count, watch):
                step = read(StepRecord, program.steps, buffers, index)
                has_body = step.body_count > 0
                body = step.arguments.unless(~has_body, program.steps + index * record_bytes(StepRecord))
                for round_ in _watched_loop(jit.select(has_body, step.task_count, 1), watch):
                    for part in loop(0, jit.maximum(step.body_count, 1)):
                        own = read(StepRecord, body, buffers, part)
                        self._run_step(program, own, round_ * own.task_count, buffers, scratch, state, watch)

    def _run_step(
        self, program: Any, step: Any, first: Value, buffers: Pointer, scratch: Pointer, state: Pointer, watch: Watch
    ) -> None:
        """Its tasks are numbered from `first`."""
        threads = jit.minimum(program.threads, step.task_count)
        shared = Var(threads > 1)
        with when(shared):
            shared.set((state + _BUSY).compare_and_swap(0, 1))
        with when(shared):
            (state + _TASK).store_pointer(step.task)
            (state + _ARGUMENTS).store_pointer(step.arguments)
            (state + _BUFFERS).store_pointer(buffers)
            (state + _SCRATCH).store_pointer(scratch)
            state[_SCRATCH_STRIDE], state[_FIRST_TASK] = program.scratch_stride, first
            self._share(state, step.task_count, threads, watch)
            (state + _BUSY).store_release(0)
        with when(~shared):
            _forget(scratch)
            for task in _watched_loop(step.task_count, watch):
                step.task.call(step.arguments, buffers, first + task, scratch)

    def _share(self, state: Pointer, tasks: Value, threads: Value, watch: Watch) -> None:
        (state + _UNFINISHED).store_release(tasks)
        for thread in loop(0, threads):
            first, end = tasks * thread // threads, tasks * (thread + 1) // threads
            _queue(state, thread).store_release(first | (end << _END_SHIFT) | (threads << _LIMIT_SHIFT))
        (state + _THREADS).store_release(threads)
        (state + _EPOCH).store_release(state[_EPOCH] + 1)
        _drain(state, jit.constant(I64, 0), threads, watch)
        for _ in while_(lambda: (state + _UNFINISHED).load_acquire() > 0):
            cpu.spin_hint(self.architecture)


@dataclass(frozen=True)
class WorkerLoop(_SchedulerKernel):
    """A worker's loop. It returns after `patience` spins in a row with no step that it may join.

    Only the start of a run wakes it again. So if it `sees_runs_out`, it stays through their long or serial steps.
    """

    def emit(self, pool: Pointer, thread: Value, patience: Value, sees_runs_out: Value) -> None:
        state = pool.view(I64)
        seen, idle = Var(-1), Var(0)
        with default_float_control(self.architecture):
            for _ in while_(lambda: idle < patience):
                epoch = (state + _EPOCH).load_acquire()
                with when(epoch != seen):
                    seen.set(epoch)
                    threads = (state + _THREADS).load_acquire()
                    with when(thread < threads):
                        _drain(state, thread, threads)
                        idle.set(0)
                cpu.spin_hint(self.architecture)
                idle += 1
                with when((idle == patience) & (sees_runs_out != 0)):
                    idle.set(jit.select(thread < (state + _WANTED_THREADS).load_acquire(), 0, idle))


@contextlib.contextmanager
def _wanting_threads(state: Pointer, threads: Value) -> Iterator[None]:
    with when(threads > 1):
        (state + _WANTED_THREADS).atomic_add(threads)
    yield
    with when(threads > 1):
        (state + _WANTED_THREADS).atomic_add(-threads)


def _watched_loop(count: Value, watch: Watch) -> Iterator[Value]:
    """Polls between its rounds, and ends early if the run is stopped."""
    index = Var(0)
    for _ in while_(lambda: (index < count) & watch.may_go_on):
        yield index.get()
        index += 1
        with when(index < count):
            watch.poll()


def _queue(state: Pointer, thread: Value) -> Pointer:
    return state + (_QUEUES + thread * _APART)


def _forget(scratch: Pointer) -> None:
    """Clear the word in which a task may note what it left in scratch for the step's next task."""
    scratch.view(I64).store(-1)


def _drain(state: Pointer, thread: Value, threads: Value, watch: Watch | None = None) -> None:
    """The caller has a `watch`. Once that stops the run, it claims the remaining tasks and drops them."""
    # Reported only at the end. Until then the step cannot finish, so all tasks done here are of one step.
    done = Var(0)
    for distance in loop(0, threads):
        is_own = distance == 0
        queue = _queue(state, (thread + distance) % threads)
        is_open = Var(jit.constant(BOOL, 1))
        for _ in while_(is_open.get):
            word = queue.load_acquire()
            first, end = word & MAX_TASKS, (word >> _END_SHIFT) & MAX_TASKS
            is_open.set((first < end) & (thread < (word >> _LIMIT_SHIFT)))
            rest = jit.select(is_own, word + 1, word - (1 << _END_SHIFT))
            with when(is_open), when(queue.compare_and_swap(word, rest)):
                scratch = (state + _SCRATCH).load_pointer() + thread * state[_SCRATCH_STRIDE]
                with when(done == 0):
                    _forget(scratch)
                task, arguments, buffers = ((state + at).load_pointer() for at in (_TASK, _ARGUMENTS, _BUFFERS))
                with when(watch.may_go_on) if watch else contextlib.nullcontext():
                    task.call(arguments, buffers, state[_FIRST_TASK] + jit.select(is_own, first, end - 1), scratch)
                    if watch:
                        watch.poll()
                done += 1
    with when(done > 0):
        (state + _UNFINISHED).atomic_add(-done)
