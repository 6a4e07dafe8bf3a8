"""What every kind of data becomes, and the settings for preparing it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from exact8.generation.folder import ModelFolder
from exact8.graph.operators.dtypes import DTYPES
from exact8.graph.ports import NodeArg, type_name
from exact8.numerics import Array, DType

Feed: TypeAlias = dict[str, Array]
Batches: TypeAlias = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Preparation:
    """What is left out is taken from the model and the files beside it."""

    model: str | Path | None = None
    """As the user gave it: a file, a folder or an hf:// address."""
    image_size: tuple[int, int] | None = None
    """Height and width."""
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    tokenizer: Path | None = None
    max_tokens: int | None = None

    def model_folder(self) -> ModelFolder | None:
        """Nothing is downloaded until a file is asked of it."""
        return None if self.model is None else ModelFolder(self.model)


@dataclass(frozen=True)
class Samples:
    """Feeds that are read anew, one at a time, on each iteration.

    A feed has one sample, or as many as the model's fixed batch size. Repeats fill up the last feed.
    """

    read: Callable[[Batches], Iterator[Feed]]
    indices: Sequence[int]
    batch: int = 1
    notes: Sequence[str] = ()
    """What was assumed, skipped or cut."""

    def __len__(self) -> int:
        return -(-len(self.indices) // self.batch)

    def __iter__(self) -> Iterator[Feed]:
        groups = [self.indices[start : start + self.batch] for start in range(0, len(self.indices), self.batch)]
        return self.read([[group[slot % len(group)] for slot in range(self.batch)] for group in groups])

    def at_most(self, count: int) -> Samples:
        """Evenly spaced, because neighbours tend to be alike."""
        total = len(self.indices)
        if total <= count:
            return self
        return replace(self, indices=[self.indices[step * total // count] for step in range(count)])


def dtype_of(port: NodeArg) -> DType:
    return next(dtype for dtype in DTYPES.values() if type_name(dtype) == port.type)


def fixed_size(port: NodeArg, axis: int) -> int | None:
    size = port.shape[axis] if axis < len(port.shape) else None
    return size if isinstance(size, int) else None
