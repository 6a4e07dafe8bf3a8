"""Orders of axes in memory. An order lists them from the outermost.

The order of a float sum follows the layout. So with open sizes, the axes that are longer than 1 in a run must lie in
the order that fixed sizes would give them. Where the others lie matters only if one of them is about to grow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from exact8.kernels.view import View, settle_unit_axes
from exact8.numerics import Shape
from exact8.sizes import example_of, is_open, same, surely_at_least, typical

CHANNELS_LAST = [0, 2, 3, 1]
NARROW = 8
"""A pixel of fewer channels is too short for a vector."""


def is_identity(order: Sequence[int]) -> bool:
    return list(order) == list(range(len(order)))


def memory_order(view: View) -> list[int]:
    """Axes along which nothing changes keep their places."""
    moving = [axis for axis in _moving_axes(view) if not same(view.shape[axis], 0)]
    order, strides = list(range(len(view.shape))), [abs(typical(view.strides[axis])) for axis in moving]
    if len({0, *strides}) <= len(strides) and is_open(*view.strides):  # Sizes that are typically 0 or 1 hide the order.
        settle_unit_axes(view.shape)
        moving = [axis for axis in moving if view.shape[axis] > 1]
        strides = [abs(example_of(view.strides[axis])) for axis in moving]
    for place, at in zip(moving, sorted(range(len(moving)), key=strides.__getitem__, reverse=True), strict=True):
        order[place] = moving[at]
    return order


def settle_moved_axes(shape: Shape, order: Sequence[int]) -> None:
    """Guard on which axes are 1, wherever that could change this order."""
    settle_unit_axes(shape[next((place for place, axis in enumerate(order) if place != axis), len(order)) :])


def has_narrow_pixels(view: View) -> bool:
    return len(view.shape) == 4 and memory_order(view) == CHANNELS_LAST and view.shape[1] < NARROW


def order_of_largest(views: Sequence[View], shape: Shape) -> list[int]:
    """That of the first view with the most elements of its own. It leaves a guard only where the order is at stake."""
    counts = [math.prod([view.shape[axis] for axis in _moving_axes(view)]) for view in views]
    if is_open(*counts):
        rivals = [at for at, count in enumerate(counts) if not any(surely_at_least(c, count) for c in counts[:at])]
        orders = [_broadcast_order(views[at], shape) for at in rivals]
        if orders.count(orders[0]) == len(orders):
            return orders[0]
    return _broadcast_order(views[max(range(len(views)), key=counts.__getitem__)], shape)


def _broadcast_order(view: View, shape: Shape) -> list[int]:
    order = memory_order(view := view.broadcast_to(shape))
    if is_identity(order) or not is_open(*shape) or len(_moving_axes(view)) == sum(not same(n, 1) for n in shape):
        return order
    settle_moved_axes(shape, order)
    return memory_order(view)


def _moving_axes(view: View) -> list[int]:
    return [axis for axis, stride in enumerate(view.strides) if not same(stride, 0) and not same(view.shape[axis], 1)]
