"""The process's worker threads. Each spins in native code while there is work, and then sleeps in Python."""

from __future__ import annotations

import ctypes
import functools
import operator
import os
import threading
import time
from queue import SimpleQueue

import numpy as np

from exact8 import jit

from .cpu import usable_cpus
from .records import aligned_empty
from .scheduler import MAX_THREADS, STATE_WORDS, WorkerLoop

# Long enough to bridge the Python between two calls, since waking a sleeper costs as much as a small layer.
_SPIN_SECONDS = 1e-3
_CALIBRATION_SPINS = 500


def resolve_threads(threads: int | None) -> int:
    """The argument if given, else `EXACT8_THREADS`, else the CPUs that this process may use."""
    if type(threads) is int and 1 <= threads <= MAX_THREADS:
        return threads
    name = "threads"
    if threads is None:
        name = "EXACT8_THREADS"
        text = os.environ.get(name, "").strip()
        if not text:
            return min(usable_cpus(), MAX_THREADS)
        if not text.isdecimal():
            raise ValueError(f"{name} must be a whole number, not {text!r}")
        threads = int(text)
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {type(threads).__name__}")
    if not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"{name} must be from 1 to {MAX_THREADS}, not {threads}")
    return operator.index(threads)


class Pool:
    def __init__(self) -> None:
        self._state = _new_state()
        # Never freed: a worker may still be spinning on it while the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))
        self.address: int = self._state.ctypes.data
        self.reset()

    def reset(self) -> None:
        """Forget the workers and their work: a forked child has neither."""
        self._state.fill(0)
        # Not Events: an interrupt inside `Event.set` can leave its lock held.
        self._alarms: list[SimpleQueue[None]] = []
        self._growing = threading.Lock()

    def wake(self, threads: int) -> None:
        """Have `threads - 1` workers look for work."""
        if len(self._alarms) < threads - 1:
            jit.shielded(functools.partial(self._grow, threads - 1))
        for alarm in self._alarms[: threads - 1]:
            if alarm.empty():
                alarm.put(None)

    def _grow(self, workers: int) -> None:
        with self._growing:
            patience = _spins_in(_SPIN_SECONDS)
            for thread in range(len(self._alarms) + 1, workers + 1):
                alarm = SimpleQueue[None]()
                worker = threading.Thread(
                    target=self._work, args=(thread, patience, alarm), name=f"exact8-{thread}", daemon=True
                )
                try:
                    worker.start()
                except RuntimeError:  # No more threads are to be had. The others take this one's tasks.
                    return
                self._alarms.append(alarm)

    def _work(self, thread: int, patience: int, alarm: SimpleQueue[None]) -> None:
        work = jit.function(WorkerLoop(jit.host_architecture()))
        # A worker without a CPU of its own would spin on one that has work to do.
        has_cpu = thread < usable_cpus()
        while True:
            _wait(alarm)
            work(self.address, thread, patience if has_cpu else patience // 50 + 1, has_cpu)


def _wait(alarm: SimpleQueue[None]) -> None:
    """Clears the alarm before the work, or a worker that waits for the GIL on its way to sleep would miss a run."""
    alarm.get()


def _new_state() -> np.ndarray:
    state = aligned_empty(STATE_WORDS, np.int64)
    state.fill(0)
    return state


def _spins_in(seconds: float) -> int:
    """A spin takes from 10 to 150 cycles depending on the CPU, and native code has no portable clock."""
    work, idle_state = jit.function(WorkerLoop(jit.host_architecture())), _new_state()
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        work(idle_state.ctypes.data, 1, _CALIBRATION_SPINS, False)
        timings.append(time.perf_counter() - start)
    return max(_CALIBRATION_SPINS, int(_CALIBRATION_SPINS * seconds / max(min(timings), 1e-7)))


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)
