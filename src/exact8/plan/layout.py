"""Orders of axes in memory. An order lists them from the outermost."""

from __future__ import annotations

import math
from collections.abc import Sequence

from exact8.kernels.view import View
from exact8.numerics import Shape
from exact8.sizes import is_open, same, surely_at_least, typical

CHANNELS_LAST = [0, 2, 3, 1]
NARROW = 8
"""A pixel of fewer channels is too short for a vector."""


def is_identity(order: Sequence[int]) -> bool:
    return list(order) == list(range(len(order)))


def memory_order(view: View) -> list[int]:
    """Axes along which nothing changes keep their places."""
    moving = [axis for axis in _moving_axes(view) if not same(view.shape[axis], 0)]
    order = list(range(len(view.shape)))
    for place, axis in zip(moving, sorted(moving, key=lambda axis: -abs(typical(view.strides[axis]))), strict=True):
        order[place] = axis
    return order


def has_narrow_pixels(view: View) -> bool:
    return len(view.shape) == 4 and memory_order(view) == CHANNELS_LAST and view.shape[1] < NARROW


def order_of_largest(views: Sequence[View], shape: Shape) -> list[int]:
    """That of the first view with the most elements of its own. It leaves a guard only where the order is at stake."""
    counts = [math.prod([view.shape[axis] for axis in _moving_axes(view)]) for view in views]
    if is_open(*counts):
        rivals = [at for at, count in enumerate(counts) if not any(surely_at_least(c, count) for c in counts[:at])]
        orders = [memory_order(views[at].broadcast_to(shape)) for at in rivals]
        if orders.count(orders[0]) == len(orders):
            return orders[0]
    return memory_order(views[max(range(len(views)), key=counts.__getitem__)].broadcast_to(shape))


def _moving_axes(view: View) -> list[int]:
    return [axis for axis, stride in enumerate(view.strides) if not same(stride, 0) and not same(view.shape[axis], 1)]
