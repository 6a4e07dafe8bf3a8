"""Operators that order or select elements by value. They run in NumPy."""

from __future__ import annotations

import numpy as np

from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..registry import operator
from ..tracing.tensor import BOOL, INT64, normalize_axis
from .shape import scalar

_SORTED_WHOLE = 256
"""Rows up to this length are sorted without first finding the elements that matter."""


@operator("TopK", host=True)
def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Always sorted. Of equal elements the first comes first, and NaN comes last."""
    axis, count = normalize_axis(axis, x.ndim), scalar("K", k)
    if k.dtype.kind != "i" or not 0 <= count <= x.shape[axis]:
        raise ValueError(f"K is {count}, and the axis has {x.shape[axis]} elements")
    check_size(INT64, (2, *x.shape))
    rows = np.moveaxis(x, axis, -1)
    keys = (-rows if x.dtype.kind == "f" else ~rows) if largest else rows
    if count and x.size and x.shape[axis] > max(_SORTED_WHOLE, 2 * count):
        chosen = _smallest(keys, count)
        order = np.take_along_axis(chosen, np.take_along_axis(keys, chosen, -1).argsort(kind="stable"), -1)
    else:
        order = keys.argsort(kind="stable")[..., :count]
    indices = np.moveaxis(order, -1, axis).astype(INT64)
    return np.take_along_axis(x, indices, axis), indices


def _smallest(keys: Array, count: int) -> Array:
    """The places of each row's smallest keys, in rising order. Which ties `argpartition` takes depends on the CPU."""
    limit = np.partition(keys, count - 1)[..., count - 1 : count]
    is_number, has_limit = keys == keys, limit == limit
    below, level = np.where(has_limit, keys < limit, is_number), np.where(has_limit, keys == limit, ~is_number)
    taken = below | (level & (level.cumsum(-1) <= count - below.sum(-1, keepdims=True)))
    return np.flatnonzero(taken).reshape(*keys.shape[:-1], count) % int(keys.shape[-1])


@operator("NonZero", host=True)
def non_zero(x: Array) -> Array:
    count = int(np.count_nonzero(x))
    check_size(INT64, (2, x.ndim, count))
    return np.array(np.nonzero(x), INT64) if x.ndim else np.zeros((0, count), INT64)


@operator("Compress", host=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.dtype != BOOL or condition.ndim != 1:
        raise TypeError(f"its condition must be a vector of bool, not {condition.dtype} of shape {condition.shape}")
    return np.compress(condition, x, None if axis is None else normalize_axis(axis, x.ndim))
