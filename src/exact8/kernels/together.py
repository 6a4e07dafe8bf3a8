"""Steps that do not depend on one another, as one step. Threads then wait for each other once, not after each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from exact8.isa import Isa
from exact8.jit import I64, Pointer, Value, Var, when, while_
from exact8.runtime import SCRATCH_HEADER, Ref, Step, read
from exact8.runtime.arena import largest

from .base import IsaKernel


class _Member(NamedTuple):
    task: Ref
    arguments: Ref
    first_task: int
    end_task: int


@dataclass(frozen=True)
class RunTogether(IsaKernel):
    def emit(self, members: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        index, inner = Var(0), scratch + SCRATCH_HEADER
        for _ in while_(lambda: task >= read(_Member, members, buffers, index).end_task):
            index += 1
        with when(scratch.view(I64).load() != index):
            scratch.view(I64).store(index)
            inner.view(I64).store(-1)
        member = read(_Member, members, buffers, index)
        member.task.call(member.arguments, buffers, task - member.first_task, inner)


def together(isa: Isa, steps: Sequence[Step]) -> Step:
    ends = list(itertools.accumulate([step.tasks for step in steps], initial=0))
    members = [
        _Member(Ref.code(step.kernel), Ref.record(step.arguments), *tasks)
        for step, tasks in zip(steps, itertools.pairwise(ends), strict=True)
    ]
    scratch_bytes = SCRATCH_HEADER + largest([step.scratch_bytes for step in steps])
    products, weight_bytes = sum([step.products for step in steps]), sum([step.weight_bytes for step in steps])
    return Step(RunTogether(isa), tuple(members), ends[-1], scratch_bytes, products, weight_bytes)
