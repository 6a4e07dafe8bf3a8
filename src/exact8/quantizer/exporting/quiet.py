"""Keeps what PyTorch and transformers print or raise from reaching the user as it is."""

from __future__ import annotations

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

from exact8.graph.model import ModelError, quoted

_PLEA = "Please feel free to request support"
"""In the exporter's errors, a stack trace follows it."""


@contextmanager
def quietly() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(_native_output_dropped())
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        if "transformers" in sys.modules:
            from transformers.utils import logging as bars

            if bars.is_progress_bar_enabled():
                stack.callback(bars.enable_progress_bar)
                bars.disable_progress_bar()
        yield


@contextmanager
def _native_output_dropped() -> Iterator[None]:
    """When an export fails, PyTorch's C++ writes the whole graph to the standard output."""
    if (stream := sys.__stdout__) is None or stream.closed:
        yield
        return
    stream.flush()
    saved = os.dup(stream.fileno())
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        yield
    finally:
        os.dup2(saved, stream.fileno())
        os.close(saved)


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """A model's code may raise anything."""
    try:
        yield
    except (ModelError, MemoryError):
        raise
    except Exception as error:
        first_paragraph = " ".join(str(error).strip().partition("\n\n")[0].partition(_PLEA)[0].split())
        raise ModelError(f"{problem}: {type(error).__name__}: {quoted(first_paragraph, limit=400)}") from error
