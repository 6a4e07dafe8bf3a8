"""Collects the operations of one plan while operators are called on tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from exact8.isa import Isa
from exact8.plan.form import Form
from exact8.plan.operations import AlongAxis, Elementwise, Gathering, RangeQuantization
from exact8.runtime import Ref, Slabs

T = TypeVar("T")

_current: ContextVar[Trace] = ContextVar("trace")


@dataclass
class ModelResources:
    """What all plans of one model have in common."""

    isa: Isa
    threads: int
    after_packing: Callable[[], None] | None = None
    """Called when some of the model's weights have a packed copy."""
    packed: dict[Hashable, Any] = field(default_factory=dict)
    slabs: Slabs = field(default_factory=Slabs)


class LayoutMattersError(Exception):
    """A layout was chosen without a guard, and a float sum's order might depend on it. Trace again, guarding it."""


class Trace(Form):
    """The form that operators are adding to."""

    def __init__(self, resources: ModelResources, *, guards_layouts: bool = False) -> None:
        super().__init__()
        self.isa, self.resources, self.guards_layouts = resources.isa, resources, guards_layouts
        self.unguarded_layouts: set[int] = set()
        """The buffers that fixed sizes might lay out in another order."""
        self._followed = 0
        self._shared: dict[tuple[int, ...], tuple[Any, object]] = {}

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

    def has_unguarded_layout(self, ref: Ref) -> bool:
        """Whether it is one of `unguarded_layouts`, or may have taken its order from one."""
        unguarded = self.unguarded_layouts
        for operation in self.operations[self._followed :] if unguarded else ():
            keeps_order = isinstance(operation, Elementwise | Gathering | AlongAxis | RangeQuantization)
            if keeps_order and any(source.buffer in unguarded for source in operation.reads()):
                unguarded.update([result.buffer for result in operation.writes()])
        self._followed = len(self.operations)
        return ref.buffer in unguarded

    def shared(self, function: Callable[..., T], *arguments: object) -> T:
        """Traced once in this plan for these very objects."""
        if (key := tuple(map(id, (function, *arguments)))) not in self._shared:
            self._shared[key] = function(*arguments), arguments  # Held, so that their ids stay theirs.
        result: T = self._shared[key][0]
        return result

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Computed once for the model. The key must cover everything that the result depends on."""
        resources = self.resources
        if key not in resources.packed:
            with resources.slabs.serving():
                resources.packed[key] = make()
            if resources.after_packing:
                resources.after_packing()
        result: T = resources.packed[key]
        return result
