"""How long work reports its progress."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int | None], None]
"""Called with a stage's name, the items done, and their total if it is known."""


def ignore_progress(_stage: str, _done: int, _total: int | None) -> None:
    pass
