"""Paired timing on a shared machine.

Speed drifts within seconds, so engines take turns in one process and each ratio compares neighbours in time.
"""

from __future__ import annotations

import functools
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

SPIN_DOWN_SECONDS = 0.08
"""Between engines that use threads, so that a rival's have stopped spinning."""

_TURN_SECONDS = 0.004


@dataclass(frozen=True)
class Race:
    seconds: dict[str, list[float]]
    """For each engine, the time of one call in each round."""

    def median(self, engine: str) -> float:
        return statistics.median(self.seconds[engine])

    def speedup(self, engine: str, over: str) -> float:
        return statistics.median(b / a for a, b in zip(self.seconds[engine], self.seconds[over], strict=True))


def race(engines: Mapping[str, Callable[[], object]], rounds: int, pause: float = 0.0) -> Race:
    return race_timers({name: functools.partial(time_calls, call) for name, call in engines.items()}, rounds, pause)


def race_timers(timers: Mapping[str, Callable[[int], float]], rounds: int, pause: float = 0.0) -> Race:
    """For engines that time themselves, as one in another process must. A timer is like `time_calls`."""
    for timer in timers.values():
        timer(1)
    calls = max(1, round(_TURN_SECONDS / min(timer(1) for timer in timers.values())))
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(pause)
            timer(1 + calls // 2)  # Wakes its threads and refills the caches.
            seconds[name].append(timer(calls))
    return Race(seconds)


def time_calls(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def print_header(columns: Sequence[str]) -> None:
    print()
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Iterable[object]) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
