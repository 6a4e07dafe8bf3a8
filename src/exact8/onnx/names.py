"""Keeps apart the names that functions, subgraphs and rewrites repeat."""

from __future__ import annotations

from collections import Counter


class UniqueNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._renamed = Counter[str]()

    def claim(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._renamed[wish] += 1
            name = f"{wish}#{self._renamed[wish]}"
        self._taken.add(name)
        return name
