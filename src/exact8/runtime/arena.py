"""Places a program's temporary buffers in one block of memory, sharing space between disjoint lifetimes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from exact8.numerics import round_up
from exact8.sizes import derived, typical

from .records import CACHE_LINE


def lay_out(sizes: Sequence[int], uses: Sequence[Iterable[int]]) -> tuple[list[int], int]:
    """The offset of each buffer, and the total size. `uses` lists the buffers of each step in turn.

    Buffers that never live at once share a slot, which is as large as the largest of them. That is right for any
    value of an open size. The largest buffers choose first.
    """
    first_use: dict[int, int] = {}
    lifetimes: dict[int, int] = {}  # A bit for each step.
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            lifetimes[buffer] = (2 << step) - (1 << first_use.setdefault(buffer, step))
    taken: list[int] = []
    members: list[list[int]] = []
    distinct = {id(sizes[buffer]): sizes[buffer] for buffer in lifetimes}
    likely = {key: typical(size) for key, size in distinct.items()}
    for buffer in sorted(lifetimes, key=lambda buffer: (-likely[id(sizes[buffer])], buffer)):
        slot = next((slot for slot, steps in enumerate(taken) if not steps & lifetimes[buffer]), len(taken))
        if slot == len(taken):
            taken.append(0)
            members.append([])
        taken[slot] |= lifetimes[buffer]
        members[slot].append(buffer)
    widths = [round_up(largest(sizes[buffer] for buffer in slot), CACHE_LINE) for slot in members]
    *starts, total = itertools.accumulate(widths, initial=0)
    offsets = {buffer: start for slot, start in zip(members, starts, strict=True) for buffer in slot}
    return [offsets.get(buffer, 0) for buffer in range(len(sizes))], total


def largest(sizes: Iterable[int]) -> int:
    """Of sizes that may be open, and that mostly repeat. 0 if there are none."""
    return derived(max, 0, 0, *{id(size): size for size in sizes}.values(), least=0)
