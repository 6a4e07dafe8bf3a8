"""Operators that rearrange elements. Most only change a view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from exact8.numerics import MAX_RANK, Array
from exact8.plan.memory import check_size
from exact8.sizes import is_open, same

from ..registry import Quantizations, Sizes, SizesOrReals, operator
from ..tracing import movement, size_arithmetic
from ..tracing.tensor import INT64, Tensor, broadcast_shapes, normalize_axis

_INT_MAXES = (2**31 - 1, 2**63 - 1)


def integers(name: str, values: Array) -> list[int]:
    """A short list, such as a shape or some axes. From `Sizes`, they may be open."""
    if values.ndim > 1 or (values.size and values.dtype.kind not in "iuO") or values.size > 2 * MAX_RANK:
        raise TypeError(f"{name} must be a short list of integers, not {values.dtype} of shape {values.shape}")
    return list(values.reshape(-1).tolist())


def scalar(name: str, value: Array) -> Any:
    if value.size != 1:
        raise ValueError(f"{name} has shape {value.shape}, and must be one element")
    return value.item()


def distinct_axes(axes: Array, rank: int) -> list[int]:
    normalized = [normalize_axis(axis, rank) for axis in integers("axes", axes)]
    if len(set(normalized)) != len(normalized):
        raise ValueError(f"axes {axes.tolist()} name an axis twice")
    return normalized


@operator("Identity", elementwise=True, keeps_codes=Quantizations.ANY, only_picks=True)
def identity(x: Tensor) -> Tensor:
    return x


@operator("Shape", reads_shape_only=True)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Tensor.constant(x.shape[start:end], INT64)


@operator("Size", reads_shape_only=True)
def size_of(x: Tensor) -> Tensor:
    return Tensor.constant(x.size, INT64)


@operator("Reshape", keeps_codes=Quantizations.PER_TENSOR, only_picks=True)
def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    sizes = [
        x.shape[axis] if not allowzero and not _is_size_of(x, axis, size) and size == 0 else size
        for axis, size in enumerate(integers("shape", shape))
    ]
    unknown = [axis for axis, size in enumerate(sizes) if size < 0]
    if len(unknown) == 1 and sizes[unknown[0]] == -1:
        # Beside a 0 any size would do. As in ONNX Runtime it follows from the other axes, so an empty batch passes.
        total = math.prod(filter(None, x.shape)) if 0 in sizes else x.size
        if total % (rest := -math.prod(filter(None, sizes))) == 0:
            sizes[unknown.pop()] = total // rest
    if unknown:
        raise ValueError(f"cannot reshape {x.shape} to {shape.tolist()}")
    return x.reshape(tuple(sizes))


def _is_size_of(x: Tensor, axis: int, size: int) -> bool:
    return axis < x.rank and same(x.shape[axis], size)


@operator("Flatten", keeps_codes=Quantizations.PER_TENSOR, only_picks=True)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", keeps_codes=Quantizations.PER_TENSOR, only_picks=True)
def squeeze(x: Tensor, axes: Array | None = None) -> Tensor:
    removed = [axis for axis, size in enumerate(x.shape) if size == 1] if axes is None else distinct_axes(axes, x.rank)
    if any(x.shape[axis] != 1 for axis in removed):
        raise ValueError(f"cannot squeeze axes {removed} of shape {x.shape}")
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in removed))


@operator("Unsqueeze", keeps_codes=Quantizations.PER_TENSOR, only_picks=True)
def unsqueeze(x: Tensor, axes: Array) -> Tensor:
    sizes = list(x.shape)
    for axis in sorted(distinct_axes(axes, x.rank + axes.size)):
        sizes.insert(axis, 1)
    return x.reshape(tuple(sizes))


@operator("Transpose", keeps_codes=Quantizations.ANY, only_picks=True)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    axes = range(x.rank)[::-1] if perm is None else perm
    if sorted(axes) != list(range(x.rank)):
        raise ValueError(f"perm {perm} does not fit shape {x.shape}")
    return x.transpose(axes)


@operator("Expand", only_picks=True)
def expand(x: Tensor, shape: Sizes) -> Tensor:
    return x.plain().broadcast_to(broadcast_shapes([x.shape, tuple(integers("shape", shape))]))


@operator("Slice", only_picks=True)
def slice_(x: Tensor, starts: Sizes, ends: Sizes, axes: Array | None = None, steps: Array | None = None) -> Tensor:
    index = [slice(None)] * x.rank
    along = distinct_axes(np.arange(starts.size) if axes is None else axes, x.rank)
    strides = [1] * len(along) if steps is None else integers("steps", steps)
    for axis, start, end, step in zip(along, integers("starts", starts), integers("ends", ends), strides, strict=True):
        if step == 0:
            raise ValueError("a step is 0")
        if step < 0 and end in _INT_MAXES:  # ONNX takes nothing, which no exporter means.
            end = -end - 1
        # Python would take nothing from before the first element. ONNX clamps the start to it.
        index[axis] = slice(0 if step < 0 and start < -x.shape[axis] else start, end, step)
    return x[index]


@operator("Split")
def split(x: Tensor, split: Sizes | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    length = x.shape[axis]
    if split is None or not split.size:
        ends = [min(length, -(-length // outputs) * (index + 1)) for index in range(outputs)]
    else:
        parts = split.tolist()
        if (
            split.shape != (outputs,)
            or split.dtype.kind not in "iO"
            or any(n < 0 for n in parts)
            or sum(parts) != length
        ):
            raise ValueError(f"cannot split an axis of length {length} into {outputs} parts of {parts}")
        ends = list(itertools.accumulate(parts))
    return [x.along(axis, slice(start, end)) for start, end in zip([0, *ends], ends, strict=False)]


@operator("Concat", only_picks=True)
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    return movement.concatenate([first, *others], normalize_axis(axis, first.rank))


@operator("Gather", takes_codes=Quantizations.PER_TENSOR, only_picks=True)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return movement.gather(x, indices, normalize_axis(axis, x.rank))


@operator("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: Array | None = None) -> Tensor:
    element = np.zeros((), np.float32) if value is None else value.reshape(())
    return Tensor.constant(element).broadcast_to(tuple(integers("shape", shape)))


@operator("Range")
def range_(start: SizesOrReals, limit: SizesOrReals, delta: Array, *, stash_type: int = 1) -> Tensor:
    first, end, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise ValueError("delta is 0")
    if any(map(size_arithmetic.has_open, (start, limit))) and not is_open(first, end):
        low, high, stride = map(size_arithmetic.whole, (first, end, step))
        if delta.dtype.kind == "f" and low is not None and high is not None and stride is not None:
            count = -((low - high) // stride)
            offsets = Tensor.counting(count if count >= 0 else 0).to(delta.dtype) * float(step)
            return offsets + (Tensor.constant(low, delta.dtype) if is_open(low) else float(first))
        start, limit = (size_arithmetic.pinned(each, delta.dtype) for each in (start, limit))
        first, end = start.item(), limit.item()
    if delta.dtype.kind != "f" and is_open(first, end):
        count = -((first - end) // step)
        return Tensor.counting(count if count >= 0 else 0, first, step).to(delta.dtype)
    count = max(0, math.ceil((end - first) / step) if start.dtype.kind == "f" else -((first - end) // step))
    check_size(INT64, (count,))
    return Tensor.constant(start.reshape(()) + np.arange(count).astype(start.dtype) * delta.reshape(()), start.dtype)
