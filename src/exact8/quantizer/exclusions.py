"""The layers that the user wants in float."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from exact8.frontend.feeds import listed
from exact8.graph.model import quoted

_COMPARED_NAMES = 5000


class Exclusions:
    """Names, or patterns as a shell has them. Called with a layer's name, it says whether any is for that layer."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self._patterns = (
            [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
        )
        if not all(isinstance(pattern, str) for pattern in self._patterns):
            raise TypeError("exclude must be a layer's name or a pattern, or a list of them")
        self._unused, self._names = dict.fromkeys(self._patterns), dict[str, None]()

    def __call__(self, name: str) -> bool:
        self._names[name] = None
        matching = [pattern for pattern in self._patterns if pattern == name or fnmatchcase(name, pattern)]
        for pattern in matching:
            self._unused.pop(pattern, None)
        return bool(matching)

    def check_all_used(self) -> None:
        """Once it has been asked about every layer."""
        for pattern in self._unused:
            names, words = list(self._names)[:_COMPARED_NAMES], pattern.strip("*").lower()
            near = (
                [name for name in names if words in name.lower()] or difflib.get_close_matches(pattern, names) or names
            )
            raise ValueError(
                f"no layer matches the exclusion {quoted(pattern)}. A pattern must match a whole name, with * for any"
                f" text; some of the names are {listed(near[:3])}"
            )
