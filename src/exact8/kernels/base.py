"""What all loop nests share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from exact8.isa import Isa
from exact8.jit import Kernel, Target
from exact8.numerics import ceil_div, round_up
from exact8.runtime import CACHE_LINE, SCRATCH_HEADER
from exact8.sizes import derived

# Handing a task to another core costs a few cache misses, and its data has to follow it.
_MIN_TASK_CYCLES = 8_000
# With this many, the last task leaves the other threads idle for a few percent of the step.
_TASKS_PER_THREAD = 16
# A run can be stopped only between tasks.
_MAX_TASK_CYCLES = 200_000_000


@dataclass(frozen=True)
class IsaKernel(Kernel):
    isa: Isa

    @property
    def target(self) -> Target:
        return self.isa.target

    @property
    def widths(self) -> tuple[int, ...]:
        """Lanes for a loop along contiguous elements: unrolled, then for what is left."""
        lanes = self.isa.lanes
        return (4 * lanes, lanes, 4, 1) if lanes > 8 else (4 * lanes, lanes, 1)


def scratch_offsets(sizes: Iterable[int]) -> list[int]:
    """Where parts of these sizes start in a task's scratch, each on a cache line, and then where they end."""
    return list(itertools.accumulate([round_up(size, CACHE_LINE) for size in sizes], initial=SCRATCH_HEADER))


def task_size(items: int, work_each: int, work_a_cycle: int, threads: int) -> int:
    """How many items to put in one task, given a rough cost. At least 1."""
    return derived(_task_size, items, work_each, work_a_cycle, threads, least=1)


def _task_size(items: int, work_each: int, work_a_cycle: int, threads: int) -> int:
    fewest = ceil_div(_MIN_TASK_CYCLES * work_a_cycle, max(work_each, 1))
    most = ceil_div(_MAX_TASK_CYCLES * work_a_cycle, max(work_each, 1))
    share = items if threads == 1 else max(ceil_div(items, threads * _TASKS_PER_THREAD), fewest)
    return max(min(share, most), 1)
