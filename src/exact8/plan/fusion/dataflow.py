"""What a fusion rule can ask about the operations around the one that it is given."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from exact8.isa import Isa
from exact8.kernels.view import View
from exact8.runtime import Ref
from exact8.sizes import same

from ..form import FAULT_WORDS, STATUS
from ..memory import Buffer
from ..operations import Placement, PlanOperation, Staged


class Mismatch(NamedTuple):
    """Why a rule does not apply to operations that look like its pattern. `explain` shows it."""

    reason: str


class Dataflow:
    """It starts without the operations on which no argument depends."""

    def __init__(self, operations: list[PlanOperation], isa: Isa, temporaries: Sequence[Buffer]) -> None:
        self.isa, self._temporaries = isa, temporaries
        self._sources = {operation: _buffers(operation.reads()) for operation in operations}
        self.operations = self.live(operations)
        self._reads = Counter([buffer for operation in self.operations for buffer in self._sources[operation]])
        self.status_words = FAULT_WORDS
        self._placed: set[int] = set()
        self._writers: dict[int, list[int]] = defaultdict(list)
        self._readers: dict[int, list[int]] = defaultdict(list)
        for position, operation in enumerate(self.operations):
            for buffer in self._sources[operation]:
                self._readers[buffer].append(position)
            for ref in operation.writes():
                self._writers[ref.buffer].append(position)

    def writers(self, ref: Ref) -> list[PlanOperation]:
        """Of a temporary. Other memory has none."""
        return [self.operations[position] for position in self._writers[ref.buffer]] if ref.buffer < 0 else []

    def readers(self, ref: Ref) -> list[PlanOperation]:
        """Of a temporary: the operations that stand where one read it before any rule applied."""
        return [self.operations[position] for position in self._readers[ref.buffer]] if ref.buffer < 0 else []

    def producer(self, view: View) -> Staged | None:
        """The operation whose result this is, with the same elements along the same axes."""
        match self.writers(view.ref):
            case [Staged() as writer] if writer.stage.out.is_same(view):
                return writer
        return None

    def is_read_once(self, view: View) -> bool:
        return self._reads[view.ref.buffer] == 1

    def is_movable(self, view: View) -> bool:
        """Whether it is the whole of a temporary, in order, and that has not been given a place."""
        buffer = view.ref.buffer
        is_whole = view.is_dense and same(view.size * view.dtype.itemsize, self._temporaries[~buffer].nbytes)
        return is_whole and buffer not in self._placed

    def new_zero_word(self) -> Ref:
        self.status_words += 1
        return STATUS + 8 * (self.status_words - 1)

    def replace(self, position: int, operation: PlanOperation) -> None:
        """It writes what the old one did. What it has absorbed still counts as reading."""
        self._sources[operation] = _buffers(operation.reads())
        self._reads.subtract(self._sources[self.operations[position]])
        self._reads.update(self._sources[operation])
        self.operations[position] = operation
        if isinstance(operation, Placement):
            self._placed.add(operation.temporary.buffer)

    def live(self, operations: list[PlanOperation]) -> list[PlanOperation]:
        """Those on which an argument depends."""
        needed, kept = set[int](), []
        for operation in reversed(operations):
            if any(ref.buffer > 0 or ref.buffer in needed for ref in operation.writes()):
                needed.update(self._sources[operation])
                kept.append(operation)
        return kept[::-1]


def _buffers(refs: list[Ref]) -> list[int]:
    return [ref.buffer for ref in refs]
