"""Pooling and resizing."""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.operators.pooling import taps_within
from exact8.graph.tracing import movement
from exact8.graph.tracing.tensor import FLOAT32, INT32, INT64, Tensor, apply
from exact8.graph.tracing.windows import pool, with_channels_last
from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..integers import half_away
from ..model import Operation
from .convolutions import slides_for
from .stages import activated, code_bounds, fused_bounds, narrowed, where_less
from .table import ANY, REAL, builtin

_MAX_WINDOW = 1 << 23
_WEIGHT_BITS = 10


@builtin("MAX_POOL_2D", "AVERAGE_POOL_2D", types=REAL)
def pooled(x: Tensor, *, operation: Operation) -> Tensor:
    """Codes are taken as they are, whatever the output's scale."""
    taps = operation.option("filter_height"), operation.option("filter_width")
    slides, is_largest = slides_for(x.shape, taps, operation), operation.code == "MAX_POOL_2D"
    if math.prod(taps) > _MAX_WINDOW:
        raise ValueError(f"the sum over a window of {taps} could overflow int32")
    y = with_channels_last(lambda image: pool(image, slides, Reduction.MAX if is_largest else Reduction.SUM), x)
    if not is_largest:
        counts = taps_within(slides, x.shape[1:3], [(0, 0)] * 2).to(y.dtype)
        counts = counts.reshape((*counts.shape, 1)) if counts.rank else counts
        half = apply("shift_right", counts, 1) if x.dtype != FLOAT32 else None
        y = (y if half is None else where_less(y, 0, y - half, y + half)) / counts
    if x.dtype == FLOAT32:
        return activated(y, operation)
    output = operation.output
    bounds = code_bounds(output, *fused_bounds(operation)) if output.scales.size else output.limits
    return y if is_largest and bounds == output.limits else narrowed(y.to(INT32), output, bounds)


def _new_sides(x: Tensor, size: Array) -> list[tuple[int, int, int]]:
    """Each axis, with its length before and after."""
    if x.rank != 4 or size.size != 2 or size.dtype.kind != "i" or size.min() < 1 or not all(x.shape[1:3]):
        raise ValueError(f"an input of shape {x.shape} cannot be resized to {size.ravel().tolist()[:4]}")
    check_size(INT64, (int(size.max()),))
    return [(axis, int(x.shape[axis]), new) for axis, new in zip((1, 2), size.ravel().tolist(), strict=True)]


def _step(old: int, new: int, operation: Operation) -> np.float32:
    ends = int(bool(operation.option("align_corners")) and new > 1)
    return np.float32(old - ends) / np.float32(new - ends)


@builtin("RESIZE_NEAREST_NEIGHBOR", types=ANY)
def resize_nearest(x: Tensor, size: Array, *, operation: Operation) -> Tensor:
    offset = np.float32(0.5 * bool(operation.option("half_pixel_centers")))
    for axis, old, new in reversed(_new_sides(x, size)):
        places = (np.arange(new, dtype=np.float32) + offset) * _step(old, new, operation)
        nearest = half_away(places) if operation.option("align_corners") else np.floor(places).astype(INT64)
        x = movement.gather(x, Tensor.constant(np.minimum(nearest, old - 1)), axis)
    return x


@builtin("RESIZE_BILINEAR", types=REAL)
def resize_bilinear(x: Tensor, size: Array, *, operation: Operation) -> Tensor:
    """int8 has weights of 10 bits. uint8 goes through float32, and its four products are added in order."""
    is_fixed = x.dtype == np.int8
    (above, below, down), (left, right, across) = (
        _neighbours(old, new, operation, is_fixed) for _, old, new in _new_sides(x, size)
    )
    (batch, height, _, channels), wide = x.shape, INT32 if is_fixed else FLOAT32
    one = wide.type(1 << _WEIGHT_BITS if is_fixed else 1)
    # Whole lines are one axis, so that few channels still fill the vectors.
    check_size(wide, (len(across), int(channels)))
    x.settle()
    down, across, line = down[:, None], np.repeat(across, int(channels)), (batch, height, len(across) * channels)
    columns = [movement.gather(x, Tensor.constant(each), 2).reshape(line) for each in (left, right)]
    if is_fixed:
        lines = columns[0].to(wide) * (one - across) + columns[1].to(wide) * across
        lines.settle()
        upper, lower = (movement.gather(lines, Tensor.constant(each), 1) for each in (above, below))
        total = upper * (one - down) + lower * down
        half = apply("shift_right", total, 31) + (1 << 2 * _WEIGHT_BITS - 1)
        y = apply("saturate", apply("shift_right", total + half, 2 * _WEIGHT_BITS), dtype=x.dtype)
    else:
        first, second, third, fourth = (
            movement.gather(column, Tensor.constant(rows), 1).to(wide) * vertical * horizontal
            for column, horizontal in zip(columns, (one - across, across), strict=True)
            for rows, vertical in ((above, one - down), (below, down))
        )
        y = first + second + third + fourth
        y = y if x.dtype == FLOAT32 else apply("saturate", apply("convert", y + 0.5, dtype=INT32), dtype=x.dtype)
    return y.reshape((batch, len(down), len(left), channels))


def _neighbours(old: int, new: int, operation: Operation, is_fixed: bool) -> tuple[Array, Array, Array]:
    """For each place along an axis, the one before and the one after, and the weight of the latter."""
    is_centred = bool(operation.option("half_pixel_centers"))
    if is_fixed:
        ends, unit = int(bool(operation.option("align_corners")) and new > 1), 1 << _WEIGHT_BITS
        step = (unit * (old - ends) + (new - ends) // 2) // (new - ends)
        places = np.arange(new) * step + (step // 2 - unit // 2) * is_centred
        before, after = np.clip(places // unit, 0, old - 1), np.clip((places + unit - 1) // unit, 0, old - 1)
        return before, after, (places - before * unit).astype(INT32)
    half = np.float32(0.5 * is_centred)
    positions = (np.arange(new, dtype=np.float32) + half) * _step(old, new, operation) - half
    before, after = (np.clip(each(positions), 0, old - 1) for each in (np.floor, np.ceil))
    return before.astype(INT64), after.astype(INT64), positions - before
