"""Checks on elements that only a run knows."""

from __future__ import annotations

import numpy as np

from exact8.kernels.view import View
from exact8.plan.operations import Gathering

from .tensor import BOOL, INT64, UINT8, Tensor, apply
from .trace import Trace

_ONE_BYTE = View.of(np.zeros((1, 1, 1), np.uint8))


def ensure(condition: Tensor, message: str) -> None:
    """Fails unless every element is true: now if they are known, or else at the end of each run."""
    if condition.value is not None:
        if not condition.value.all():
            raise ValueError(message)
    elif condition.size:
        # A false element becomes an index past the end of one byte, which the gather kernel reports.
        trace, indices = Trace.current(), apply("logical_not", condition, dtype=BOOL).to(INT64).dense()
        out = trace.allocate(UINT8, (condition.size,))
        trace.add(Gathering(_ONE_BYTE, indices, out.ref, trace.new_fault(message), is_check=True))
