"""Shows a caller the tensors inside branches and loops, which cannot be outputs of the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from exact8.numerics import Array

from ..registry import operator

OBSERVE = "exact8.Observe"

_seen: ContextVar[dict[str, list[Array]]] = ContextVar("seen")


@contextmanager
def observing() -> Iterator[dict[str, list[Array]]]:
    """By label, each value that passes an Observe node meanwhile."""
    seen: dict[str, list[Array]] = defaultdict(list)
    token = _seen.set(seen)
    try:
        yield seen
    finally:
        _seen.reset(token)


@operator(OBSERVE, host=True)
def observe(x: Array, *, label: str) -> Array:
    if (seen := _seen.get(None)) is not None:
        seen[label].append(x.copy())
    return x
