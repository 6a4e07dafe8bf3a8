"""What the runtime needs from the processor: how many there are, and how to spin."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from exact8 import jit
from exact8.jit import I32

from .cgroups import cpu_quotas

_ARM_ISB_FULL_SYSTEM = 15


@functools.cache
def usable_cpus() -> int:
    """The CPUs that this process may run on, capped by its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([count, *cpu_quotas(Path("/"))]))


def spin_hint(architecture: str) -> None:
    if architecture == "x86_64":
        jit.effect("x86.sse2.pause")
    elif architecture == "aarch64":  # Most Arm cores ignore `yield`, while `isb` does wait.
        jit.effect("aarch64.isb", jit.constant(I32, _ARM_ISB_FULL_SYSTEM))
