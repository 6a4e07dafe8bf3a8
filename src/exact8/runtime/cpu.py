"""What the runtime needs from the processor: how many there are, and how to spin."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from exact8 import jit
from exact8.jit import I32

_ARM_ISB_FULL_SYSTEM = 15


@functools.cache
def usable_cpus() -> int:
    """The CPUs that this process may run on, capped by its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([count, *cgroup_quotas(Path("/"))]))


def cgroup_quotas(root: Path) -> Iterator[int]:
    """The CPU limit of each control group around this process that has one, in whole CPUs."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except (OSError, ValueError):
        return
    for _, controllers, group in (fields for fields in memberships if len(fields) == 3):
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                text = " ".join((root / mount / folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def spin_hint(architecture: str) -> None:
    if architecture == "x86_64":
        jit.effect("x86.sse2.pause")
    elif architecture == "aarch64":  # Most Arm cores ignore `yield`, while `isb` does wait.
        jit.effect("aarch64.isb", jit.constant(I32, _ARM_ISB_FULL_SYSTEM))
