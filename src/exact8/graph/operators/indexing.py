"""Operators that pick or repeat elements by position."""

from __future__ import annotations

import math

from exact8.kernels.view import inverse
from exact8.numerics import Array, Shape
from exact8.sizes import same

from ..registry import Sizes, one_of, operator
from ..tracing import movement
from ..tracing.quantized import on_codes
from ..tracing.tensor import BOOL, INT64, Tensor, apply, normalize_axis
from .shape import integers, scalar


def counting(length: int, axes_after: int = 0, step: int = 1) -> Tensor:
    """0, step, 2 * step and so on, along an axis that has this many after it."""
    return Tensor.counting(length, step=step).reshape((length, *(1,) * axes_after))


def _offsets(indices: Tensor, shape: Shape, axis: int) -> Tensor:
    """Looking them up checks each index against its own axis, and resolves the negative ones."""
    return movement.gather(counting(shape[axis], step=math.prod(shape[axis + 1 :])), indices, 0)


def check_element_indices(shape: Shape, indices: Shape, axis: int) -> None:
    if len(indices) != len(shape) or any(indices[at] > size for at, size in enumerate(shape) if at != axis):
        raise ValueError(f"indices of shape {indices} do not fit data of shape {shape}")


def element_offsets(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Into the flattened tensor. Along the other axes, an index has its own position."""
    axis = normalize_axis(axis, x.rank)
    check_element_indices(x.shape, indices.shape, axis)
    offsets = _offsets(indices, x.shape, axis)
    for at, size in enumerate(indices.shape):
        if at != axis and not same(size, 1):
            offsets += counting(size, x.rank - 1 - at, math.prod(x.shape[at + 1 :]))
    return offsets


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    offsets = element_offsets(x, indices, axis)
    return movement.gather(x.reshape((x.size,)), offsets, 0)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not (
        0 <= batch_dims < indices.rank
        and 1 <= indices.shape[-1] <= x.rank - batch_dims
        and x.shape[:batch_dims] == indices.shape[:batch_dims]
    ):
        raise ValueError(f"indices of shape {indices.shape} with {batch_dims} batch axes do not fit shape {x.shape}")
    end, points = batch_dims + indices.shape[-1], indices.shape[:-1]
    batches = counting(math.prod(points[:batch_dims]), step=math.prod(x.shape[batch_dims:end]))
    offsets = batches.reshape(points[:batch_dims] + (1,) * (len(points) - batch_dims))
    for column, axis in enumerate(range(batch_dims, end)):
        coordinates = indices.along(len(points), slice(column, column + 1)).reshape(points)
        offsets += _offsets(coordinates, x.shape[:end], axis)
    return movement.gather(x.reshape((math.prod(x.shape[:end]), *x.shape[end:])), offsets, 0)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Array, values: Tensor, *, axis: int = -1) -> Tensor:
    axis, count = normalize_axis(axis, indices.rank + 1), int(scalar("depth", depth))
    if values.shape != (2,):
        raise ValueError(f"values has shape {values.shape}, and must be a pair")
    classes = counting(count, indices.rank - axis)
    chosen = indices.to(INT64).reshape((*indices.shape[:axis], 1, *indices.shape[axis:]))
    is_on = apply("logical_or", *(apply("equal", chosen, name, dtype=BOOL) for name in (classes, classes - count)))
    return apply("where", is_on, values[[slice(1, 2)]], values[[slice(1)]], mixed=True)


@operator("Trilu", only_picks=True)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise ValueError(f"its input has shape {x.shape}, and must hold matrices")
    diagonal = Tensor.constant(0, INT64) if k is None else k.reshape(())
    distance = counting(x.shape[-1]) - counting(x.shape[-2], 1)
    is_kept = apply("greater_equal" if upper else "less_equal", distance, diagonal, dtype=BOOL)
    is_kept.follows_from_sizes = is_kept.is_pending and (diagonal.follows_from_sizes or diagonal.elements is not None)
    return apply("where", is_kept, x, 0, mixed=True)


@operator("Tile", only_picks=True)
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    counts = integers("repeats", repeats)
    if len(counts) != x.rank or any(count < 0 for count in counts):
        raise ValueError(f"repeats {counts} do not fit shape {x.shape}")
    pairs = list(zip(counts, x.shape, strict=True))
    single, repeated = tuple(n for size in x.shape for n in (1, size)), tuple(n for pair in pairs for n in pair)
    shape = tuple(count * size for count, size in pairs)
    return on_codes(x, lambda values: values.reshape(single).broadcast_to(repeated).reshape(shape))


def _block_axes(x: Tensor, blocksize: int, mode: str) -> tuple[int, ...]:
    """The transposition from channels that are split in three to [N, C, H, block, W, block]."""
    if x.rank != 4 or blocksize < 1:
        raise ValueError(f"blocksize {blocksize} does not fit shape {x.shape}")
    return (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)


@operator("DepthToSpace", checks=[one_of("mode", ("DCR", "CRD"))])
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    axes, (batch, channels, height, width) = _block_axes(x, blocksize, mode), x.shape
    blocks = (batch, channels // blocksize**2, height, blocksize, width, blocksize)
    moved = x.reshape(tuple(blocks[axis] for axis in inverse(axes))).transpose(axes)
    return moved.reshape((*blocks[:2], height * blocksize, width * blocksize))


@operator("SpaceToDepth", checks=[one_of("mode", ("DCR", "CRD"))])
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    axes, (batch, channels, height, width) = _block_axes(x, blocksize, mode), x.shape
    height, width = height // blocksize, width // blocksize
    moved = x.reshape((batch, channels, height, blocksize, width, blocksize)).transpose(inverse(axes))
    return moved.reshape((batch, channels * blocksize**2, height, width))
