"""Stops a run between two tasks, for a signal handler that raises or for a caller's flag.

The scheduler is called as an extension function is: with the GIL, which it releases itself. In a long run it takes the
GIL back now and then to call `_check`. If that raises, the remaining tasks are dropped, and the exception stays pending
until the workers have left the run's memory and the scheduler has returned.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from exact8 import jit
from exact8.jit import BOOL, I64, Pointer, Value, Var, when

from .floats import default_float_control
from .records import Ref

Result = TypeVar("Result")

CHECK_NANOSECONDS = 100_000_000
"""Long beside the 5 ms that a check waits for the GIL while another thread runs Python."""

_NEVER = 2**63 - 1
# Reading the clock costs a tenth of a tiny step. So after a poll that came this soon, a few do nothing.
_SOON_NANOSECONDS, _IDLE_POLLS = 20_000, 3


class StopFlag(Protocol):
    """A `RunOptions`, ours or ONNX Runtime's. Any thread may set it."""

    @property
    def terminate(self) -> bool: ...


class RunStoppedError(RuntimeError):
    """The current flag was set."""


current_flag: contextvars.ContextVar[StopFlag | None] = contextvars.ContextVar("stop flag", default=None)


def stoppable(flag: StopFlag, work: Callable[[], Result]) -> Result:
    """Does the work, in which every program raises a RunStoppedError once the flag is set."""
    context = contextvars.copy_context()  # A copy, so that no interrupt can leave the flag current.
    context.run(current_flag.set, flag)
    raise_if_set(flag)
    return context.run(work)


def raise_if_set(flag: StopFlag) -> None:
    if flag.terminate:
        raise RunStoppedError("the run was stopped, because run_options.terminate is set")


def _check(process: int) -> bool:
    """Returns whether anything could stop this run later."""
    ctypes.pythonapi.PyErr_CheckSignals()
    if process != os.getpid():
        raise RuntimeError("a signal handler forked during this run, which cannot go on without its workers")
    if (flag := current_flag.get()) is not None:
        raise_if_set(flag)
    return flag is not None or threading.get_ident() == threading.main_thread().ident


class InterpreterRecord(NamedTuple):
    """Functions of Python's C interface, and then objects."""

    release_gil: Ref
    take_gil: Ref
    read_clock: Ref
    call: Ref
    call_with: Ref
    release_object: Ref
    process_id: Ref
    check: Ref
    false: Ref
    check_nanoseconds: int


def interpreter_record() -> InterpreterRecord:
    # Both clocks write nanoseconds through their first argument, and need no GIL.
    clock = "PyTime_MonotonicRaw" if sys.version_info >= (3, 13) else "_PyTime_GetMonotonicClockWithInfo"
    names = (
        "PyEval_SaveThread",
        "PyEval_RestoreThread",
        clock,
        "PyObject_CallNoArgs",
        "PyObject_CallOneArg",
        "Py_DecRef",
    )
    addresses = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0 for name in names]
    fields: list[Any] = [Ref(0, address) for address in addresses]
    fields += [Ref(0, id(each), each) for each in (os.getpid, _check, False)]
    return InterpreterRecord._make([*fields, CHECK_NANOSECONDS])


class Watch:
    """In the scheduler: the calling thread's view of whether to go on."""

    def __init__(self, architecture: str, interpreter: Any, thread_state: Pointer) -> None:
        self._architecture, self._python, self._thread_state = architecture, interpreter, thread_state
        self._due = Var(0)
        """0 until the first poll, so that a run of one task reads no clock."""
        self._polled, self._idle_polls = Var(0), Var(0)
        self.may_go_on = Var(jit.constant(BOOL, 1))

    def poll(self) -> None:
        self._idle_polls -= 1
        with when((self._due != _NEVER) & (self._idle_polls < 0)):
            now = self._now()
            self._idle_polls.set(jit.select(now - self._polled < _SOON_NANOSECONDS, _IDLE_POLLS, 0))
            self._polled.set(now)
            with when(self._due == 0):
                self._due.set(now + self._python.check_nanoseconds)
            with when(now >= self._due):
                self._check()

    def _now(self) -> Value:
        nanoseconds = jit.stack(I64)
        self._python.read_clock.call(nanoseconds, 0)
        return nanoseconds.load()

    def _check(self) -> None:
        python = self._python
        with default_float_control(self._architecture):  # Undoes what a handler does to it.
            python.take_gil.call(self._thread_state)
            process = python.call.call_for_pointer(python.process_id)
            self.may_go_on.set(process.as_integer() != 0)
            self._due.set(_NEVER)
            with when(self.may_go_on):
                answer = python.call_with.call_for_pointer(python.check, process)
                self.may_go_on.set(answer.as_integer() != 0)
                with when(self.may_go_on & (answer.as_integer() != python.false.as_integer())):
                    self._due.set(self._now() + python.check_nanoseconds)
                python.release_object.call(answer)
                python.release_object.call(process)
            python.release_gil.call_for_pointer()


@contextlib.contextmanager
def watching_without_gil(architecture: str, interpreter: Any) -> Iterator[Watch]:
    """In a kernel that is called with the GIL. `interpreter` is a loaded InterpreterRecord."""
    thread_state = interpreter.release_gil.call_for_pointer()
    yield Watch(architecture, interpreter, thread_state)
    interpreter.take_gil.call(thread_state)
