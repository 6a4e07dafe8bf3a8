"""Pad."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from exact8.numerics import Array, Shape
from exact8.plan.memory import check_shape
from exact8.sizes import same, same_shape

from ..registry import Sizes, one_of, operator
from ..tracing import movement
from ..tracing.quantized import Dequantized, Scaled
from ..tracing.tensor import INT64, Tensor
from .shape import distinct_axes, integers


@operator("Pad", checks=[one_of("mode", ("constant", "edge", "reflect", "wrap"))])
def pad(
    x: Tensor, pads: Sizes, value: Tensor | None = None, axes: Array | None = None, *, mode: str = "constant"
) -> Tensor:
    along, amounts = range(x.rank) if axes is None else distinct_axes(axes, x.rank), integers("pads", pads)
    if len(amounts) != 2 * len(along):
        raise ValueError(f"pads {amounts} do not fit {len(along)} axes")
    margins = [(0, 0)] * x.rank
    for axis, before, after in zip(along, amounts, amounts[len(along) :], strict=False):
        margins[axis] = before, after
    shape = tuple(size + sum(margin) for size, margin in zip(x.shape, margins, strict=True))
    check_shape(shape)
    if any(amount < 0 for amount in amounts):
        x = x[[slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (a, b) in zip(x.shape, margins, strict=True)]]
    starts = [before if before >= 0 else 0 for before, _ in margins]
    if mode == "constant":
        return surrounded(x, shape, starts, value)
    for axis, (size, start) in enumerate(zip(shape, starts, strict=True)):
        if not _is_unchanged(x, (size,), (x.shape[axis],)):
            sources = Tensor.table(INT64, (size,), functools.partial(_sources, mode), size, start, x.shape[axis])
            x = movement.gather(x, sources, axis)
    return x


def surrounded(x: Tensor, shape: Shape, starts: Sequence[int], value: Tensor | None = None) -> Tensor:
    """A tensor of this shape that holds `x` from `starts` on, and elsewhere `value`, or 0."""
    if value is not None and value.size and (value.size != 1 or value.dtype != x.dtype):
        raise TypeError(f"the value must be one {x.dtype}, not {value.dtype} of shape {value.shape}")
    if _is_unchanged(x, shape, x.shape):
        return x
    value = value.pinned() if value and isinstance(x, Dequantized) else value
    value = value.reshape(()) if value is not None and value.size else Tensor.constant(0, x.dtype)
    if isinstance(x, Dequantized) and x.is_per_tensor and value.value is not None and value.value == 0:
        return x.with_codes(surrounded(x.codes, shape, starts, x.zero_point))
    value.settle()
    inner, pieces = [slice(None)] * x.rank, []
    for axis, (start, size) in enumerate(zip(starts, x.shape, strict=True)):
        pieces += [
            ([*inner[:axis], side, *inner[axis + 1 :]], value) for side in (slice(start), slice(start + size, None))
        ]
        inner[axis] = slice(start, start + size)
    order = x.order_for_growing(axis for axis, size in enumerate(shape) if not same(size, x.shape[axis]))
    return movement.assemble(shape, [(inner, x), *pieces] if x.size else pieces, order)


def _is_unchanged(x: Tensor, new: Shape, old: Shape) -> bool:
    """A needless copy changes no bits of plain floats, so only integers times a scale need a guard."""
    return same_shape(new, old) or (isinstance(x, Scaled | Dequantized) and new == old)


def _sources(mode: str, size: int, start: int, length: int) -> Array:
    positions = np.arange(size) - start
    if size and not length:
        raise ValueError("an axis of length 0 can only be padded with a constant")
    if mode == "edge":
        return np.asarray(np.clip(positions, 0, length - 1))
    if mode == "wrap":
        return positions % max(length, 1)
    period = max(2 * length - 2, 1)
    return np.asarray(np.minimum(positions % period, -positions % period))
