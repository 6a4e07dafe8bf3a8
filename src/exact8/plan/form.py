"""A plan before it is lowered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exact8.kernels.moves.gather import Fault
from exact8.kernels.view import View, inverse
from exact8.numerics import DType, Shape
from exact8.runtime import argument, temporary
from exact8.sizes import SizeScope

from .memory import Buffer, SizeTable, check_shape
from .operations import PlanOperation

STATUS = argument(0)
"""Words that are zero when a run starts. The other arguments follow it."""
FAULT_WORDS = 3
"""The first of them, where a kernel reports a fault. Each of the rest holds a tensor's range."""


class FaultMessage(NamedTuple):
    origin: Any
    text: str | None
    """None for an index that is out of range."""


@dataclass(eq=False)
class Form:
    """Operations in an order in which they can run, with their buffers and the guards on their sizes."""

    scope: SizeScope = field(default_factory=SizeScope)
    operations: list[PlanOperation] = field(default_factory=list)
    arguments: list[Buffer] = field(default_factory=list)
    temporaries: list[Buffer] = field(default_factory=list)
    faults: list[FaultMessage] = field(default_factory=list)

    @property
    def origin(self) -> Any:
        """The node that is being traced."""
        return self.scope.subject

    def add(self, operation: PlanOperation, origin: Any = None) -> None:
        operation.origin = origin or self.origin
        self.operations.append(operation)

    def new_argument(self, dtype: DType, shape: Shape, source: int | SizeTable | None = None) -> View:
        check_shape(shape)
        self.arguments.append(Buffer(dtype, shape, self.origin, source))
        return View.dense(argument(len(self.arguments)), dtype, shape)

    def allocate(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None, origin: Any = None) -> View:
        """Room in the arena. `order` lists the axes from the outermost in memory."""
        check_shape(shape)
        self.temporaries.append(Buffer(dtype, shape, origin or self.origin))
        ref = temporary(len(self.temporaries) - 1)
        if order is None:
            return View.dense(ref, dtype, shape)
        return View.dense(ref, dtype, tuple([shape[axis] for axis in order])).transpose(inverse(order))

    def new_fault(self, text: str | None = None) -> Fault:
        self.faults.append(FaultMessage(self.origin, text))
        return Fault(STATUS, len(self.faults))
