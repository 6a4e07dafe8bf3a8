"""TensorFlow's operators that rearrange elements, on the graph's own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exact8.graph.operators import indexing, padding
from exact8.graph.operators import shape as standard
from exact8.graph.operators.shape import integers, scalar
from exact8.graph.registry import Sizes, SizesOrReals, operator
from exact8.graph.tracing.size_arithmetic import boxed
from exact8.graph.tracing.tensor import Tensor, normalize_axis
from exact8.kernels.view import picked
from exact8.numerics import Array

from .tensors import dtype_named

operator("tf.Identity", "tf.StopGradient", "tf.Snapshot", "tf.PlaceholderWithDefault", elementwise=True)(
    standard.identity
)
operator("tf.Tile")(indexing.tile)


@operator("tf.IdentityN")
def identity_n(*values: Tensor) -> list[Tensor]:
    return list(values)


@operator("tf.Shape", reads_shape_only=True)
def shape_of(x: Tensor, *, out_type: str = "int32") -> Tensor:
    return Tensor.constant(x.shape, dtype_named(out_type))


@operator("tf.Size", reads_shape_only=True)
def size_of(x: Tensor, *, out_type: str = "int32") -> Tensor:
    return Tensor.constant(x.size, dtype_named(out_type))


@operator("tf.Reshape")
def reshape(x: Tensor, shape: Sizes) -> Tensor:
    return standard.reshape(x, shape, allowzero=1)


@operator("tf.Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    return standard.squeeze(x, np.array(squeeze_dims) if squeeze_dims else None)


@operator("tf.ExpandDims")
def expand_dims(x: Tensor, dim: Array) -> Tensor:
    return standard.unsqueeze(x, np.array(scalar("dim", dim)))


@operator("tf.Transpose")
def transpose(x: Tensor, perm: Array) -> Tensor:
    return standard.transpose(x, perm=standard.distinct_axes(perm, x.rank))


@operator("tf.Fill")
def fill(dims: Sizes, value: Tensor) -> Tensor:
    return value.plain().reshape(()).broadcast_to(tuple(integers("dims", dims)))


@operator("tf.Range")
def range_(start: SizesOrReals, limit: SizesOrReals, delta: Array) -> Tensor:
    return standard.range_(start, limit, delta)


@operator("tf.Pad", "tf.PadV2")
def pad(x: Tensor, paddings: Sizes, constant_values: Tensor | None = None) -> Tensor:
    if paddings.shape != (x.rank, 2):
        raise ValueError(f"paddings of shape {paddings.shape} do not fit an input of shape {x.shape}")
    if any(amount < 0 for amount in paddings.flat):
        raise ValueError(f"paddings {paddings.tolist()} must not be negative")
    return padding.pad(x, paddings.T.ravel(), constant_values)


@operator("tf.Slice")
def slice_(x: Tensor, begin: Sizes, size: Sizes) -> Tensor:
    starts, counts = integers("begin", begin), integers("size", size)
    ends = [n if count == -1 else start + count for start, count, n in zip(starts, counts, x.shape, strict=False)]
    if not len(starts) == len(counts) == x.rank or not all(
        0 <= start <= end <= n for start, end, n in zip(starts, ends, x.shape, strict=True)
    ):
        raise ValueError(f"begin {starts} and size {counts} do not fit an input of shape {x.shape}")
    return x[list(map(slice, starts, ends))]


@operator("tf.StridedSlice")
def strided_slice(
    x: Tensor, begin: Sizes, end: Sizes, strides: Array, *, begin_mask: int = 0, end_mask: int = 0,
    ellipsis_mask: int = 0, new_axis_mask: int = 0, shrink_axis_mask: int = 0,
) -> Tensor:  # fmt: skip
    """Python's indexing. Bit `i` of a mask says what the `i`th item between the brackets is."""
    if not begin.shape == end.shape == strides.shape or ellipsis_mask.bit_count() > 1:
        raise ValueError("begin, end and strides must have one length, and there may be only one ellipsis")
    items = list(zip(integers("begin", begin), integers("end", end), integers("strides", strides), strict=True))
    skipped = x.rank - sum(not (ellipsis_mask | new_axis_mask) >> item & 1 for item in range(len(items)))
    if skipped < 0:
        raise ValueError(f"it has too many indices for an input of shape {x.shape}")
    index: list[slice] = []
    shape: list[int] = []
    for item, (start, stop, step) in enumerate(items):
        if ellipsis_mask >> item & 1:
            shape += x.shape[len(index) : len(index) + skipped]
            index += [slice(None)] * skipped
        elif new_axis_mask >> item & 1:
            shape.append(1)
        elif shrink_axis_mask >> item & 1:
            length = x.shape[len(index)]
            if not -length <= start < length:
                raise IndexError(f"an axis of length {length} has no index {start}")
            first = start + length if start < 0 else start
            index.append(slice(first, first + 1))
        else:
            part = slice(None if begin_mask >> item & 1 else start, None if end_mask >> item & 1 else stop, step)
            shape.append(picked(part, x.shape[len(index)])[1])
            index.append(part)
    rest = x.shape[len(index) :]
    return x[index + [slice(None)] * len(rest)].reshape((*shape, *rest))


@operator("tf.ConcatV2")
def concat(first: Tensor, *others: Tensor) -> Tensor:
    """The last input is the axis."""
    if not others or (axis := others[-1].pinned().value) is None:
        raise ValueError("its last input must be a constant axis")
    return standard.concat(first, *others[:-1], axis=scalar("axis", axis))


@operator("tf.Pack")
def pack(first: Tensor, *others: Tensor, axis: int = 0) -> Tensor:
    return standard.concat(*(standard.unsqueeze(x, np.array(axis)) for x in (first, *others)), axis=axis)


@operator("tf.Unpack")
def unpack(x: Tensor, *, num: int, axis: int = 0) -> list[Tensor]:
    parts = standard.split(x, np.ones(num, np.int64), axis=axis, outputs=num)
    return [standard.squeeze(part, np.array(axis)) for part in parts]


@operator("tf.Split")
def split(split_dim: Array, x: Tensor, *, num_split: int) -> list[Tensor]:
    axis = normalize_axis(scalar("split_dim", split_dim), x.rank)
    return standard.split(x, boxed([x.shape[axis] // num_split] * num_split), axis=axis, outputs=num_split)


@operator("tf.SplitV")
def split_v(x: Tensor, size_splits: Sizes, split_dim: Array, *, num_split: int) -> list[Tensor]:
    axis = normalize_axis(scalar("split_dim", split_dim), x.rank)
    sizes = size_splits
    if sizes.ndim == 1 and sizes.dtype.kind in "iO":
        rest = x.shape[axis] - sum(given := sizes.tolist()) - 1
        sizes = boxed([rest if size == -1 else size for size in given])
    return standard.split(x, sizes, axis=axis, outputs=num_split)


@operator("tf.GatherV2")
def gather(x: Tensor, indices: Tensor, axis: Array, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise ValueError(f"batch_dims is {batch_dims}, and only 0 is supported")
    return standard.gather(x, indices, axis=scalar("axis", axis))
