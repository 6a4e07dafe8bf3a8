"""Collects the steps of one plan while operators are called on tensors of known shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from exact8.isa import Isa
from exact8.kernels.moves.gather import Fault
from exact8.kernels.view import View
from exact8.numerics import MAX_RANK, DType, Shape
from exact8.runtime import Slabs, Step, argument, physical_memory, temporary

from ..model import Node

Kind: TypeAlias = Literal["int8", "float", "integer", "numpy"]
T = TypeVar("T")

MAX_BYTES = physical_memory() // 2
"""For any one tensor, and for all that a run keeps at once."""

_current: ContextVar[Trace] = ContextVar("trace")


class Label(NamedTuple):
    """What `explain` says about a step."""

    kernel: str
    kind: Kind
    note: str = ""


@dataclass
class Shared:
    """What all plans of one model have in common."""

    isa: Isa
    threads: int
    after_packing: Callable[[], None] | None = None
    """Called when some of the model's weights have a packed copy."""
    packed: dict[Hashable, Any] = field(default_factory=dict)
    slabs: Slabs = field(default_factory=Slabs)


class Trace:
    """Its program's arguments are the status words, the inputs, and then the outputs."""

    def __init__(self, shared: Shared, least_rows: int = 1) -> None:
        self.isa, self.threads, self._shared = shared.isa, shared.threads, shared
        self.least_rows = least_rows
        """Weights are tuned for at least this many rows, where the traced shapes are only a guess."""
        self.node: Node | None = None
        self.steps: list[Step] = []
        self.labels: list[tuple[Node | None, Label]] = []
        self.temporaries: list[int] = []
        self.arguments: list[tuple[Shape, DType]] = [((2,), np.dtype(np.int64))]
        self.faults: list[Callable[[int], str]] = []

    @staticmethod
    def current() -> Trace:
        return _current.get()

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            _current.reset(token)

    @contextmanager
    def within(self, node: Node | None) -> Iterator[None]:
        """For work that a node put off. After an error it stays the current one, to be blamed."""
        current, self.node = self.node, node
        yield
        self.node = current

    def add(self, step: Step, label: Label, origin: Node | None = None) -> None:
        self.steps.append(step)
        self.labels.append((origin or self.node, label))

    def new_argument(self, dtype: DType, shape: Shape) -> View:
        check_size(dtype, shape)
        self.arguments.append((shape, dtype))
        return View.dense(argument(len(self.arguments) - 1), dtype, shape)

    def allocate(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> View:
        """Room in the arena. `order` lists the axes from the outermost in memory."""
        check_size(dtype, shape)
        self.temporaries.append(math.prod(shape) * dtype.itemsize)
        ref = temporary(len(self.temporaries) - 1)
        if order is None:
            return View.dense(ref, dtype, shape)
        return View.dense(ref, dtype, tuple([shape[axis] for axis in order])).transpose(inverse(order))

    def index_fault(self, length: int) -> Fault:
        """Where a kernel of the current node reports an index outside an axis of this length."""
        return self.fault(lambda index: f"an axis of length {length} has no index {index}")

    def fault(self, describe: Callable[[int], str]) -> Fault:
        """Where a kernel of the current node reports a number, which `describe` turns into the run's error."""
        node = self.node
        self.faults.append(lambda number: f"{node}: {describe(number)}")
        return Fault(argument(0), len(self.faults))

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Computed once for the model. The key must cover everything that the result depends on."""
        shared = self._shared
        if key not in shared.packed:
            with shared.slabs.serving():
                shared.packed[key] = make()
            if shared.after_packing:
                shared.after_packing()
        result: T = shared.packed[key]
        return result


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def check_size(dtype: DType, shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"a tensor would have {len(shape)} dimensions, and the limit is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise ValueError(f"a tensor would have the shape {shape}")
    size = math.prod(shape) or math.prod([size for size in shape if size]) >> 24
    if size * dtype.itemsize > MAX_BYTES:
        raise ValueError(f"a {dtype} tensor of shape {shape} is too large for this machine's memory")
