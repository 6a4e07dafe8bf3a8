"""Keeps Python's cycle collector from walking the whole heap while a model loads.

A load makes many objects that all live on, which is just what sets off a full collection, and that finds nothing.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Of loads that overlap, the first decides, so a steady stream of them does not keep it off."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
