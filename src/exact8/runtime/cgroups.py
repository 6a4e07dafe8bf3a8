"""The limits that Linux's control groups, and so containers, put on this process."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path


def cpu_quotas(root: Path) -> Iterator[int]:
    """Of each group around this process that has one, in whole CPUs."""
    for quota, period in _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max"):
        yield math.ceil(quota / period)


def memory_limits(root: Path) -> Iterator[int]:
    """Of each group around this process that has one, in bytes."""
    for (limit,) in _limits(root, "memory", ["memory.limit_in_bytes"], "memory.max"):
        yield limit


def _limits(root: Path, controller: str, v1_files: Sequence[str], v2_file: str) -> Iterator[list[int]]:
    """Positive numbers, one for each of version 1's files. Version 2 has them all in one."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except (OSError, ValueError):
        return
    for _, controllers, group in (fields for fields in memberships if len(fields) == 3):
        if controllers and controller not in controllers.split(","):
            continue
        mount, files = (f"sys/fs/cgroup/{controller}", v1_files) if controllers else ("sys/fs/cgroup", [v2_file])
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                numbers = [int(word) for file in files for word in (root / mount / folder / file).read_text().split()]
                if len(numbers) == len(v1_files) and min(numbers) > 0:
                    yield numbers
