"""The memory that a run works in, and the spares that all programs share between runs.

A workspace belongs to the program that first needed it, and the list of spares refers to it weakly. So it goes with its
session, and no finaliser has to run. Nothing here takes a lock: a workspace is had by taking it off the list.
"""

from __future__ import annotations

import contextlib
import weakref

from .records import address_of
from .slabs import huge_empty

MAX_KEPT_BYTES = 64 << 20
"""Allocating a larger workspace is no cost to speak of beside the work."""
MAX_SPARE_BYTES = 2 * MAX_KEPT_BYTES
"""Of all spares together. Workspaces in use do not count, so busy threads keep theirs."""

_spares: list[weakref.ref[Workspace]] = []


class Workspace:
    __slots__ = ("__weakref__", "_memory", "_owner", "address", "size")

    def __init__(self, size: int, owner: set[Workspace]) -> None:
        self._memory, self._owner = huge_empty(size), weakref.ref(owner)
        self.address, self.size = address_of(self._memory), size
        if size <= MAX_KEPT_BYTES:
            owner.add(self)

    def give_back(self) -> None:
        if self.size <= MAX_KEPT_BYTES:
            _spares.append(weakref.ref(self))
            if len(_spares) > MAX_SPARE_BYTES // MAX_KEPT_BYTES:
                _trim_spares()

    def disown(self) -> None:
        if owner := self._owner():
            owner.discard(self)


def take_workspace(size: int, owner: set[Workspace]) -> Workspace:
    """A spare, or else a new one that lives no longer than `owner`."""
    workspace = None
    try:
        while workspace is None:
            workspace = _spares.pop()()
    except IndexError:
        pass
    else:
        if workspace.size >= size:
            return workspace
        workspace.disown()
        del workspace  # Frees the smaller one first.
    return Workspace(_room_to_grow(size), owner)


def spare_bytes() -> int:
    return sum([workspace.size for spare in _spares.copy() if (workspace := spare())])


def _trim_spares() -> None:
    """Drops the longest unused, and places at that end whose workspace is gone."""
    with contextlib.suppress(IndexError):  # Other threads took the rest.
        while spare_bytes() > MAX_SPARE_BYTES or not _spares[0]():
            if workspace := _spares.pop(0)():
                workspace.disown()


def _room_to_grow(size: int) -> int:
    """A sequence that grows would need new pages at every run. Those that are never touched cost nothing."""
    return max(size, min(1 << (size - 1).bit_length(), MAX_KEPT_BYTES))
