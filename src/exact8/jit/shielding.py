"""Keeps signal handlers out of code that an exception at an arbitrary point would damage.

llvmlite is such code: it would free an object twice or keep its lock, and its finalisers would swallow the exception.
Python runs handlers only in the main thread, so that thread hands the work to another.
"""

from __future__ import annotations

import _thread
import contextvars
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

from .room import reserved

Result = TypeVar("Result")

_ROOM_BESIDE_STACK = 2 << 20
"""A thread whose stack took the last of the memory could neither report back nor exit."""


def shielded(work: Callable[[], Result]) -> Result:
    """If a signal handler raises meanwhile, so does this, at once, and the work finishes in the background."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[Result] = []
    errors: SimpleQueue[BaseException | None] = SimpleQueue()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # So that what they hold is finalised in this thread.
            errors.put(error)
        else:
            errors.put(None)

    try:
        # A `threading.Thread` starts and ends in Python code, which is itself not safe to interrupt.
        with reserved(_ROOM_BESIDE_STACK):
            _thread.start_new_thread(contextvars.copy_context().run, (run,))
    except RuntimeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # It has a handler's frame.
            raise
        run()  # No more threads are to be had.
    if (failure := errors.get()) is not None:
        raise failure
    return results[0]
