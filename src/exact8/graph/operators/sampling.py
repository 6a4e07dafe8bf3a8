"""Operators that interpolate an image at places that are known only during a run. They run in NumPy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..registry import one_of, operator
from ..tracing.tensor import INT64
from .resize import cubic_weights

Taps: TypeAlias = list[tuple[Array, Array]]
"""Along one axis: pairs of indices and their weights."""

_MAX_GRID_AXES = 3
_FAR = 2.0**30

_GRID_MODES = "nearest", "linear", "bilinear", "cubic", "bicubic"
_GRID_PADDINGS = "zeros", "border", "reflection"
_ROI_TRANSFORMS = "half_pixel", "output_half_pixel"


def _weighted_neighbours(image: Array, taps: Sequence[Taps]) -> Iterator[Array]:
    """The taps are along the axes after the channels, and broadcast together."""
    for neighbour in itertools.product(*taps):
        indices, weights = zip(*neighbour, strict=True)
        yield image[(slice(None), *indices)] * functools.reduce(np.multiply, weights).astype(image.dtype)


def _reflected(position: Array, low: float, high: float) -> Array:
    period = max(2 * (high - low), 1)
    return np.asarray(low + np.minimum((position - low) % period, (low - position) % period))


def _grid_taps(coordinate: Array, length: int, mode: str, padding_mode: str, align_corners: int) -> Taps:
    position = (coordinate + 1) / 2 * (length - 1) if align_corners else ((coordinate + 1) * length - 1) / 2
    position, margin = np.clip(np.nan_to_num(position, nan=-_FAR), -_FAR, _FAR), 0 if align_corners else 0.5
    if padding_mode == "reflection":
        position = _reflected(position, -margin, length - 1 + margin)
    taps = []
    for offset in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        index = np.rint(position) if mode == "nearest" else np.floor(position) + offset
        distance = np.abs(index - position) * (mode != "nearest")
        weight = cubic_weights(distance, -0.75) if mode == "cubic" else 1 - distance
        if padding_mode == "zeros":
            weight = weight * ((index >= 0) & (index < length))
        elif padding_mode == "reflection":
            index = _reflected(index, -margin, length - 1 + margin)
        taps.append((np.clip(index.astype(INT64), 0, length - 1), weight))
    return taps


@operator("GridSample", host=True, checks=[one_of("mode", _GRID_MODES), one_of("padding_mode", _GRID_PADDINGS)])
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    mode = mode.removeprefix("bi")
    if x.dtype.kind != "f" or grid.dtype.kind != "f":
        raise TypeError(f"it is supported for floats, not for {x.dtype} and {grid.dtype}")
    if not 1 <= (axes := x.ndim - 2) <= _MAX_GRID_AXES or not all(x.shape[2:]):
        raise ValueError(f"its input has shape {x.shape}, and must have 1 to {_MAX_GRID_AXES} spatial axes, none empty")
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], axes):
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
    shape = (*x.shape[:2], *grid.shape[1:-1])
    check_size(x.dtype, (3, *shape))
    result = np.zeros(shape, x.dtype)
    for index in range(len(x) if result.size else 0):
        taps = [
            _grid_taps(grid[index, ..., -1 - axis], length, mode, padding_mode, align_corners)
            for axis, length in enumerate(x.shape[2:])
        ]
        for part in _weighted_neighbours(x[index], taps):
            result[index] += part
    return result


def _region_taps(start: float, extent: float, bins: int, samples: int, length: int) -> Taps:
    """Each is [bins, samples]."""
    position = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * (extent / bins)
    is_inside, position = (position >= -1) & (position <= length), np.clip(position, 0, length - 1)
    low = position.astype(INT64)
    return [(low, (1 - (position - low)) * is_inside), (np.minimum(low + 1, length - 1), (position - low) * is_inside)]


@operator(
    "RoiAlign",
    host=True,
    checks=[one_of("mode", ("avg", "max")), one_of("coordinate_transformation_mode", _ROI_TRANSFORMS)],
)
def roi_align(
    x: Array, rois: Array, batch_indices: Array, *, coordinate_transformation_mode: str = "", mode: str = "avg",
    output_height: int = 1, output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0, opset: int,
) -> Array:  # fmt: skip
    """As in ONNX's tests, "max" takes the largest of the weighted neighbours, and not of their sums."""
    transform = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    if x.dtype.kind != "f" or batch_indices.dtype.kind != "i":
        raise TypeError(f"it needs floats and integer indices, not {x.dtype} and {batch_indices.dtype}")
    if x.ndim != 4 or not all(x.shape[2:]) or batch_indices.ndim != 1 or rois.shape != (batch_indices.size, 4):
        raise ValueError(f"rois {rois.shape} and batch_indices {batch_indices.shape} do not fit an input {x.shape}")
    corners = (rois * np.float32(spatial_scale) - (0.5 if transform == "half_pixel" else 0)).reshape(-1, 2, 2)
    if not np.isfinite(corners).all() or ((batch_indices < 0) | (batch_indices >= len(x))).any():
        raise ValueError(f"rois must be finite, and batch_indices from 0 to {len(x) - 1}")
    bins = (output_height, output_width)
    check_size(x.dtype, (len(rois), x.shape[1], *bins))
    result = np.zeros((len(rois), x.shape[1], *bins), x.dtype)
    for index, (start, end) in enumerate(corners[..., ::-1] if result.size else ()):
        extent = end - start if transform == "half_pixel" else np.maximum(end - start, 1)
        samples = [sampling_ratio or math.ceil(size / count) for size, count in zip(extent, bins, strict=True)]
        if min(samples) < 1:
            continue
        check_size(INT64, (4, x.shape[1], *bins, *samples))
        rows, columns = map(_region_taps, start, extent, bins, samples, x.shape[2:])
        rows = [(taps[..., None, None], weights[..., None, None]) for taps, weights in rows]
        parts = _weighted_neighbours(x[batch_indices[index]], [rows, columns])
        if mode == "max":
            result[index] = functools.reduce(np.maximum, parts).max((2, 4))
        else:  # A running sum has one order on every CPU.
            total = functools.reduce(np.add, parts).cumsum(2)[:, :, -1].cumsum(3)[..., -1]
            result[index] = total / math.prod(samples)
    return result
