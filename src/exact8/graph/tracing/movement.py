"""Operations that copy elements of traced tensors to new places."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from exact8.kernels.view import View, inverse
from exact8.numerics import Array, Shape
from exact8.plan.layout import is_identity
from exact8.plan.memory import check_shape, check_size
from exact8.plan.operations import Gathering, Scattering
from exact8.sizes import is_open, same, surely_at_least

from .blocks import BlockDequantized, look_up
from .cache import CachedPast
from .quantized import Dequantized, same_quantization
from .size_arithmetic import MAX_ELEMENTS
from .tensor import INT64, Tensor
from .trace import Trace


def assemble(shape: Shape, pieces: Iterable[tuple[Sequence[slice], Tensor]], order: Sequence[int]) -> Tensor:
    """Write pieces of one dtype, in order, to the slices of a new tensor. A pending one is computed in place."""
    pieces = list(pieces)
    out = Trace.current().allocate(pieces[0][1].dtype, shape, order)
    for index, piece in pieces:
        if piece.dtype != out.dtype:
            raise TypeError(f"its inputs must have one type, but are {out.dtype} and {piece.dtype}")
        piece.store_in(out[index])
    return Tensor.of(out)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    if isinstance(first, CachedPast) and (len(parts), axis) == (2, 2):
        return first.extended(parts[1])
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    if any(x.dtype != first.dtype for x in parts):
        raise TypeError(f"its inputs must have one type, but are {', '.join(str(x.dtype) for x in parts)}")
    if any((x.rank, x.shape[:axis], x.shape[axis + 1 :]) != (first.rank, before, after) for x in parts):
        raise ValueError(f"cannot join shapes {', '.join(str(x.shape) for x in parts)} along axis {axis}")
    shape = (*before, sum([x.shape[axis] for x in parts]), *after)
    check_shape(shape)
    if all(x.value is not None for x in parts) or (
        all(x.elements is not None for x in parts) and math.prod(shape) <= MAX_ELEMENTS
    ):
        check_size(first.dtype, shape)
        return Tensor.rearranging(lambda *arrays: np.concatenate(arrays, axis), *parts)
    if isinstance(first, Dequantized) and first.is_per_tensor:
        alike = [x for x in parts if isinstance(x, Dequantized) and same_quantization(x, first.scale, first.zero_point)]
        if len(alike) == len(parts):
            return first.with_codes(concatenate([x.codes for x in alike], axis))
    pieces, start = [], 0
    for x in parts:
        index = [slice(start, start + x.shape[axis]) if at == axis else slice(None) for at in range(x.rank)]
        pieces.append((index, x))
        start += x.shape[axis]
    order, is_guarded = _joint_order(parts, axis)
    result = assemble(shape, pieces, order)
    if not is_guarded:
        Trace.current().unguarded_layouts.add(result.stored().ref.buffer)
    return result


def _joint_order(parts: Sequence[Tensor], axis: int) -> tuple[Sequence[int], bool]:
    """That of the largest part, and whether that is certain.

    A decoder's past may be longer or shorter than what it gains, and needs one plan.
    """
    if is_open(*[x.size for x in parts]):
        trace, orders = Trace.current(), [list(x.natural_order()) for x in parts]
        if (is_alike := orders.count(orders[0]) == len(orders)) and is_identity(orders[0]):
            return orders[0], True
        innermost = {order[-1] for order in orders}
        if len(innermost) == 1 and not trace.guards_layouts and surely_at_least(parts[0].shape[innermost.pop()], 2):
            return orders[0], is_alike and all(surely_at_least(x.shape[axis], 2) for x in parts)
        if is_alike and all(x.shape[axis] != 1 for x in parts):
            return orders[0], True
    return max(parts, key=lambda x: x.size).order_for_growing([axis]), True


def _check_indices(indices: Array, length: int) -> None:
    for index in (int(indices.min()), int(indices.max())):
        if not -length <= index < length:
            raise IndexError(f"an axis of length {length} has no index {index}")


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `numpy.take`. Indices that are known only during a run are checked then."""
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    if isinstance(x, Dequantized) and x.is_per_tensor:
        return x.with_codes(gather(x.codes, indices, axis))
    if isinstance(x, BlockDequantized) and axis == 0 and (panels := x.panels(0)):
        return look_up(panels, indices, checks_indices=True)
    length, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    check_shape(shape)
    if not length and indices.size:
        raise IndexError("an axis of length 0 has no indices")
    if (positions := indices.value) is not None and indices.size:
        _check_indices(positions, length)
        if x.value is not None:
            check_size(x.dtype, shape)
        if x.value is not None or (x.sizes is not None and math.prod(shape) <= MAX_ELEMENTS):
            return Tensor.rearranging(lambda array: np.take(array, positions, axis), x)
        if indices.shape == ():
            start = index + length if (index := int(positions)) < 0 else index
            return x.along(axis, slice(start, start + 1)).reshape(shape)

    trace, order = Trace.current(), list(x.plain().order_for_growing([] if same(indices.size, 1) else [axis]))
    source, place = x.plain().dense(order), order.index(axis)
    outer, inner = source.shape[:place], source.shape[place + 1 :]
    out = trace.allocate(x.dtype, (*outer, *indices.shape, *inner))
    if out.size:
        values = View.dense(source.ref, x.dtype, (math.prod(outer), length, math.prod(inner)))
        trace.add(Gathering(values, indices.to(INT64).dense(), out.ref, trace.new_fault()))
    # In the result's axes, the gathered one has become as many as the indices have.
    moved = [range(a, a + indices.rank) if a == axis else [a + (indices.rank - 1) * (a > axis)] for a in order]
    return Tensor.of(out.transpose(inverse([each for axes in moved for each in axes])))


def scatter(x: Tensor, coordinates: Tensor, updates: Tensor) -> Tensor:
    """A copy with other slices at these coordinates, which lie along the last axis. Of equal ones, the last wins."""
    trace, (*points, axes) = Trace.current(), coordinates.shape
    shape = (*points, *x.shape[axes:])
    if coordinates.dtype.kind != "i":
        raise TypeError(f"indices must be signed integers, not {coordinates.dtype}")
    if (updates.dtype, updates.shape) != (x.dtype, shape):
        raise ValueError(f"updates must be {x.dtype} of shape {shape}, not {updates.dtype} of shape {updates.shape}")
    if coordinates.value is not None and coordinates.size:
        for axis, length in enumerate(x.shape[:axes]):
            if not is_open(length):  # The kernel checks the others, which needs no guard.
                _check_indices(coordinates.value[..., axis], length)
    out, x = trace.allocate(x.dtype, x.shape), x.plain()
    x.settle()  # Or its other readers would find it in `out`.
    x.store_in(out)
    overwrite(out, coordinates, updates)
    return Tensor.of(out)


def overwrite(out: View, coordinates: Tensor, updates: Tensor) -> None:
    """As `scatter`, in a dense tensor that nothing has read yet. The types and shapes fit."""
    trace, (*points, axes) = Trace.current(), coordinates.shape
    rows = View.dense(coordinates.to(INT64).dense().ref, INT64, (math.prod(points), int(axes)))
    trace.add(Scattering(out, rows, updates.plain().dense().ref, trace.new_fault()))
