"""Times engines in turns, so that a drift in the machine's speed falls on them all."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

Turns: TypeAlias = Sequence[Sequence[float]]
"""For each round, the seconds of each call."""

SPIN_DOWN_SECONDS = 0.08
"""After this long, a rival's threads have stopped spinning."""

_LEAST_ROUNDS = 3
_TURN_SECONDS = 0.02


def take_turns(engines: Mapping[str, Callable[[], object]], seconds: float, pause: float) -> dict[str, Turns]:
    rounds: list[list[list[float]]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([_turn(call, pause) for call in engines.values()])
    return dict(zip(engines, zip(*rounds, strict=True), strict=True))


def _turn(call: Callable[[], object], pause: float) -> list[float]:
    time.sleep(pause)
    call()  # Wakes its threads and refills the caches.
    durations: list[float] = []
    began = now = time.perf_counter()
    while now - began < _TURN_SECONDS:
        start = time.perf_counter()
        call()
        now = time.perf_counter()
        durations.append(now - start)
    return durations


def speedup(ours: Turns, theirs: Turns) -> float:
    """The median ratio between neighbours in time."""
    return statistics.median(statistics.median(b) / statistics.median(a) for a, b in zip(ours, theirs, strict=True))
