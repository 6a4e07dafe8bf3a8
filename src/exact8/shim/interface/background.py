"""Runs that report to a callback, from another thread."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from exact8.numerics import Array
from exact8.runtime import resolve_threads

Callback: TypeAlias = Callable[[list[Array], Any, str], object]
"""It gets the outputs, the caller's own data and "", or else no outputs, that data and the error's text."""


def start(compute: Callable[[], list[Array]], callback: Callback, user_data: Any) -> None:
    _runners(os.getpid()).submit(functools.partial(_report, compute, callback, user_data))


def _report(compute: Callable[[], list[Array]], callback: Callback, user_data: Any) -> None:
    try:
        outputs, fault = compute(), ""
    except Exception as error:
        outputs, fault = [], str(error) or type(error).__name__
    try:
        callback(outputs, user_data, fault)
    except BaseException as error:  # Not even `sys.exit` may strand the runs that are waiting.
        sys.excepthook(type(error), error, error.__traceback__)


class _Runners:
    """Threads that end when no job is left, so the interpreter's exit waits for the jobs and no longer.

    A `ThreadPoolExecutor` refuses jobs once the main thread has ended, though other threads may serve on for days.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            if len(self._threads) < self._limit:
                thread = threading.Thread(target=self._work, name="exact8-run-async", daemon=False)
                try:
                    thread.start()
                except RuntimeError:  # No more threads are to be had.
                    if not self._threads:
                        raise
                else:
                    self._threads.add(thread)
            self._jobs.append(job)

    def _work(self) -> None:
        while job := self._next_job():
            job()

    def _next_job(self) -> Callable[[], None] | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._threads.discard(threading.current_thread())
            return None


@functools.cache
def _runners(_process: int) -> _Runners:
    """A forked child has none of its parent's threads, so it gets its own. Two let a callback wait for another run."""
    return _Runners(max(2, resolve_threads(None)))
