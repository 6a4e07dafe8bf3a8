"""Memory on huge pages. A run of few rows streams all of a model's weights, and would miss the TLB on every page."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from exact8.numerics import Array, round_up

from .records import CACHE_LINE, address_of, aligned_empty

HUGE_PAGE = 2 << 20
_SLAB_BYTES = 16 << 20

_current: ContextVar[Slabs | None] = ContextVar("slabs", default=None)


def huge_empty(size: int) -> Array:
    """Bytes that start on a huge page, where the system has them on request and the size is worth one."""
    if size < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_empty(size)
    try:
        pages = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError:
        return aligned_empty(size)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(pages, np.uint8)
    start = -address_of(raw) % HUGE_PAGE
    return raw[start : start + size]


class Slabs:
    """Packs buffers that live as long as each other side by side. The first megabyte goes on ordinary pages."""

    def __init__(self) -> None:
        self._spare: list[Array] = []  # Taken while it is cut, so that threads need no lock.
        self._total = 0

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def take(self, size: int) -> Array:
        self._total += size
        if self._total < HUGE_PAGE // 2:
            return aligned_empty(size)
        try:
            rest = self._spare.pop()
        except IndexError:
            rest = np.empty(0, np.uint8)
        if len(rest) <= size:
            rest = huge_empty(max(size, _SLAB_BYTES))
        self._spare.append(rest[round_up(size, CACHE_LINE) :])
        return rest[:size]


def weight_memory(size: int) -> Array:
    """Bytes for packed weights, from the slabs that are being served, if any."""
    slabs = _current.get()
    return slabs.take(size) if slabs else aligned_empty(size)
