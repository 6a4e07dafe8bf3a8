"""Reports a failed allocation as one type of error, wherever it happened."""

from __future__ import annotations

import errno
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .model import ModelError, ModelMemoryError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def reports_failed_allocations(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It raises a ModelMemoryError for each, also for one that another error has been raised in place of."""

    @functools.wraps(work)
    def reporting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        callers_own = sys.exception()
        try:
            return work(*args, **kwargs)
        except ModelMemoryError:
            raise
        except (ModelError, MemoryError, OSError) as error:
            if not _follows_failed_allocation(error, callers_own):
                raise
            raise ModelMemoryError(_message(error)) from error

    return reporting


def _follows_failed_allocation(error: BaseException | None, callers_own: BaseException | None) -> bool:
    while error is not None and error is not callers_own:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        error = error.__context__
    return False


def _message(error: Exception) -> str:
    """Python's own MemoryError has no text."""
    text = str(error).rstrip(": ")
    return text if "of memory" in text or "for memory" in text else ": ".join(filter(None, [text, "out of memory"]))
