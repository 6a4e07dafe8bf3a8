"""Runs that report to a callback, from another thread."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from exact8.numerics import Array
from exact8.runtime import resolve_threads

if TYPE_CHECKING:
    from concurrent.futures import Executor

Callback: TypeAlias = Callable[[list[Array], Any, str], object]
"""It gets the outputs, the caller's own data and "", or else no outputs, that data and the error's text."""


def start(compute: Callable[[], list[Array]], callback: Callback, user_data: Any) -> None:
    _executor(os.getpid()).submit(_report, compute, callback, user_data)


def _report(compute: Callable[[], list[Array]], callback: Callback, user_data: Any) -> None:
    try:
        outputs, fault = compute(), ""
    except Exception as error:
        outputs, fault = [], str(error) or type(error).__name__
    try:
        callback(outputs, user_data, fault)
    except Exception as error:  # The executor would keep it in a future that nobody reads.
        sys.excepthook(type(error), error, error.__traceback__)


@functools.cache
def _executor(_process: int) -> Executor:
    """A forked child has none of its parent's threads, so it gets its own. Two let a callback wait for another run."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(2, resolve_threads(None)), "exact8-run-async")
