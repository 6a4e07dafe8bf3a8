"""What is left of optionals and sequences in a graph that holds only tensors."""

from __future__ import annotations

from ..registry import Quantizations, Sizes, operator
from ..tracing.tensor import INT64, Tensor, normalize_axis
from .shape import identity, scalar

operator("Optional", "OptionalGetElement", elementwise=True, keeps_codes=Quantizations.ANY, only_picks=True)(identity)


@operator("OptionalHasElement", reads_shape_only=True)
def optional_has_element(x: Tensor | None = None) -> Tensor:
    return Tensor.constant(x is not None)


def _count_parts(length: int, split: Sizes | None) -> int:
    if split is None:
        return length
    sizes = split.reshape(-1).tolist()
    is_valid = split.dtype.kind in "iO" and split.ndim < 2
    if not is_valid or not (all(size >= 0 for size in sizes) and sum(sizes) == length if split.ndim else sizes[0] > 0):
        raise ValueError(f"cannot split an axis of length {length} by {split.tolist()}")
    return len(sizes) if split.ndim else -(-length // sizes[0])


@operator("exact8.SplitCount")
def split_count(x: Tensor, split: Sizes | None = None, *, axis: int) -> Tensor:
    """The length of what SplitToSequence gives."""
    return Tensor.constant(_count_parts(x.shape[normalize_axis(axis, x.rank)], split), INT64)


@operator("exact8.SplitPart", only_picks=True)
def split_part(x: Tensor, position: Sizes, split: Sizes | None = None, *, axis: int, keepdims: int) -> Tensor:
    """One tensor of what SplitToSequence gives."""
    axis, index = normalize_axis(axis, x.rank), scalar("position", position)
    count = _count_parts(x.shape[axis], split)
    if position.dtype.kind not in "iO" or not -count <= index < count:
        raise IndexError(f"a sequence of length {count} has no position {index}")
    index = index if index >= 0 else index + count
    if split is not None and split.ndim:
        start, size = sum(split.tolist()[: int(index)]), split.tolist()[int(index)]
    else:
        size = 1 if split is None else split.item()
        start = index * size
    part = x.along(axis, slice(start, start + size))
    return part if keepdims or split is not None else part.reshape(x.shape[:axis] + x.shape[axis + 1 :])
