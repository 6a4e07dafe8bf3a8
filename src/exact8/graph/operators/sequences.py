"""Operators that treat each sequence of a batch by a length or a position of its own."""

from __future__ import annotations

import numpy as np

from exact8.numerics import Array

from ..registry import one_of, operator
from ..tracing import movement
from ..tracing.tensor import BOOL, INT64, Tensor, apply, normalize_axis
from .indexing import counting


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError(f"batch_axis is {batch_axis} and time_axis is {time_axis}, and one must be 0 and the other 1")
    if x.rank < 2 or sequence_lens.shape != (x.shape[batch_axis],) or sequence_lens.dtype.kind != "i":
        raise ValueError(f"{sequence_lens.dtype} lengths of shape {sequence_lens.shape} do not fit shape {x.shape}")
    batch, steps, given = x.shape[batch_axis], x.shape[time_axis], sequence_lens.to(INT64)
    # Looking the lengths up checks them, once the negative ones are too large instead.
    beyond = Tensor.constant(steps + 1, INT64)
    given = apply("where", apply("less", given, 0, dtype=BOOL), beyond, given, mixed=True)
    lengths = movement.gather(Tensor.counting(steps + 1), given, 0).reshape((batch, 1) if time_axis else (batch,))
    times = counting(steps, 1 - time_axis)
    sources = apply("where", apply("less", times, lengths, dtype=BOOL), lengths - 1 - times, times, mixed=True)
    rows = (
        sources + counting(batch, 1, steps) if time_axis else sources * Tensor.constant(batch, INT64) + counting(batch)
    )
    return movement.gather(x.reshape((batch * steps, *x.shape[2:])), rows, 0)


@operator("TensorScatter", host=True, checks=[one_of("mode", ("linear", "circular"))])
def tensor_scatter(
    past_cache: Array, update: Array, write_indices: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    if not (axis := normalize_axis(axis, past_cache.ndim)):
        raise ValueError("its axis is that of the batch")
    room, count = past_cache.shape[axis], update.shape[axis] if update.ndim == past_cache.ndim else 0
    shape = (*past_cache.shape[:axis], min(count, room), *past_cache.shape[axis + 1 :])
    if (update.dtype, update.shape) != (past_cache.dtype, shape):
        raise ValueError(
            f"its update, {update.dtype} of shape {update.shape}, does not fit a cache that is {past_cache.dtype} of"
            f" shape {past_cache.shape}"
        )
    starts = np.broadcast_to(np.int64(0), len(update)) if write_indices is None else write_indices
    if starts.dtype != INT64 or starts.shape != (len(update),):
        raise ValueError(f"write_indices must be {len(update)} int64, not {starts.dtype} of shape {starts.shape}")
    present = past_cache.copy()
    if not update.size:
        return present
    if (wrong := starts[(starts < 0) | ((starts > room - count) & (mode == "linear"))]).size:
        raise IndexError(f"a cache of length {room} cannot take {count} from position {wrong[0]} on")
    places = (starts[:, None] % room + np.arange(count)) % room
    np.moveaxis(present, axis, 1)[np.arange(len(update))[:, None], places] = np.moveaxis(update, axis, 1)
    return present
