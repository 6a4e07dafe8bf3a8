"""Places a program's temporary buffers in one block of memory, sharing space between disjoint lifetimes."""

from __future__ import annotations

import bisect
import os
from collections.abc import Iterable, Sequence

from exact8.numerics import round_up

from .records import CACHE_LINE


def lay_out(sizes: Sequence[int], uses: Sequence[Iterable[int]]) -> tuple[list[int], int]:
    """The offset of each buffer, and the total size. `uses` lists the buffers of each step in turn."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # (start, end, buffer), in order of address
    total = 0
    for step, buffers in enumerate(uses):
        for buffer in sorted(buffer for buffer in buffers if buffer not in offsets):
            size, start = round_up(sizes[buffer], CACHE_LINE), 0
            for taken_start, taken_end, _ in live:
                if start + size <= taken_start:
                    break
                start = max(start, taken_end)
            bisect.insort(live, (start, start + size, buffer))
            offsets[buffer], total = start, max(total, start + size)
        live = [taken for taken in live if last_use[taken[2]] > step]
    return [offsets.get(buffer, 0) for buffer in range(len(sizes))], total


def physical_memory() -> int:
    """In bytes, or a generous guess where the system does not say."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 1 << 40
