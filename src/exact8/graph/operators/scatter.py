"""The Scatter operators. Updates to one element apply in order. With a reduction they run in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from exact8.numerics import Array, Shape
from exact8.plan.memory import check_size

from ..model import Node
from ..registry import one_of, operator
from ..tracing import movement
from ..tracing.tensor import INT64, Tensor, normalize_axis
from .indexing import check_element_indices, element_offsets

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum,
}  # fmt: skip
_KNOWN_REDUCTION = one_of("reduction", ("mean", *_REDUCTIONS))


def _reduces(node: Node) -> bool:
    reduction = node.attributes.get("reduction")
    return isinstance(reduction, str) and reduction != "none"


def _check_coordinates(shape: Shape, indices: Shape) -> None:
    if not indices or indices[-1] > len(shape):
        raise ValueError(f"indices of shape {indices} do not fit data of shape {shape}")


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    _check_coordinates(x.shape, indices.shape)
    return movement.scatter(x, indices, updates)


@operator("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    offsets = element_offsets(x, indices, axis).reshape((*indices.shape, 1))
    return movement.scatter(x.reshape((x.size,)), offsets, updates).reshape(x.shape)


@operator("ScatterElements", host=True, when=_reduces, checks=[_KNOWN_REDUCTION])
def reduce_into_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str) -> Array:
    axis = normalize_axis(axis, x.ndim)
    check_element_indices(x.shape, indices.shape, axis)
    check_size(INT64, indices.shape)
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    return _scatter(x, coordinates, updates, reduction)


@operator("ScatterND", host=True, when=_reduces, checks=[_KNOWN_REDUCTION])
def reduce_into_slices(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    _check_coordinates(x.shape, indices.shape)
    if not indices.shape[-1]:  # Each update is of the whole tensor.
        everywhere = np.broadcast_to(np.int64(0), indices.shape[:-1])
        return _scatter(x[None], [everywhere], updates, reduction).reshape(x.shape)
    return _scatter(x, list(np.moveaxis(indices, -1, 0)), updates, reduction)


def _scatter(x: Array, coordinates: Sequence[Array], updates: Array, reduction: str) -> Array:
    """The coordinates are along the first axes, and broadcast together."""
    outer, inner = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    shape = np.broadcast_shapes(*(along.shape for along in coordinates)) + inner
    if (updates.dtype, updates.shape) != (x.dtype, shape):
        raise ValueError(f"updates must be {x.dtype} of shape {shape}, not {updates.dtype} of shape {updates.shape}")
    places: Array = np.zeros((), INT64)
    for along, length in zip(coordinates, outer, strict=True):
        if along.dtype.kind != "i":
            raise TypeError(f"indices must be signed integers, not {along.dtype}")
        if (wrong := along[(along < -length) | (along >= length)]).size:
            raise IndexError(f"an axis of length {length} has no index {wrong[0]}")
        places = places * length + along.astype(INT64) % length
    places = places.reshape(-1)
    result, slices = (
        x.copy().reshape(math.prod(outer), math.prod(inner)),
        updates.reshape(places.size, math.prod(inner)),
    )
    if reduction == "mean":
        distinct, groups, counts = np.unique(places, return_inverse=True, return_counts=True)
        wide, divide = (np.float64, np.divide) if x.dtype.kind == "f" else (object, np.floor_divide)
        totals = result[distinct].astype(wide)
        np.add.at(totals, groups, slices.astype(wide))
        result[distinct] = divide(totals, counts[:, None] + 1)
    else:
        _REDUCTIONS[reduction].at(result, places, slices)
    return result.reshape(x.shape)
