"""Resize, one axis at a time. Positions and weights are worked out while planning."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import Array

from ..model import quoted
from ..registry import operator
from ..tracing.movement import gather
from ..tracing.reductions import reduce
from ..tracing.tensor import FLOAT32, INT64, Tensor, apply
from ..tracing.trace import check_size
from .shape import distinct_axes, integers

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MAX_FUSED_TAPS = 4
_TABLES = 16
"""A bound on the arrays of an axis's positions or weights that exist at once."""


class _Axis(NamedTuple):
    number: int
    length: int
    new_length: int
    scale: tuple[float, float]
    """A numerator and a denominator, so that a position which is a whole number or a tie comes out as one."""
    region: tuple[float, float]

    def positions(self, transform: str) -> Array:
        """Where each element of the result lies in the input."""
        check_size(INT64, (_TABLES, self.new_length))
        x, (up, down), last = np.arange(self.new_length, dtype=np.float64), self.scale, self.length - 1
        match transform:
            case "pytorch_half_pixel" | "align_corners" if self.new_length == 1:
                return x
            case "half_pixel" | "pytorch_half_pixel":
                return (x + 0.5) * down / up - 0.5
            case "half_pixel_symmetric":
                return (self.length - self.new_length * down / up) / 2 + (x + 0.5) * down / up - 0.5
            case "tf_half_pixel_for_nn":
                return (x + 0.5) * down / up
            case "asymmetric":
                return x * down / up
            case "align_corners":
                return x * last / (self.new_length - 1)
            case "tf_crop_and_resize":
                start, end = self.region
                if self.new_length == 1:
                    return x + (start + end) * last / 2
                return start * last + x * (end - start) * last / (self.new_length - 1)
        raise ValueError(f"coordinate_transformation_mode is {quoted(transform)}")


@operator("Resize")
def resize(
    x: Tensor, roi: Array | None = None, scales: Array | None = None, sizes: Array | None = None, *,
    antialias: int = 0, axes: Sequence[int] | None = None, coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
) -> Tensor:  # fmt: skip
    if mode not in ("nearest", "linear", "cubic") or nearest_mode not in _ROUNDINGS:
        raise ValueError(f"mode is {quoted(mode)} and nearest_mode is {quoted(nearest_mode)}")
    along = list(range(x.rank)) if axes is None else distinct_axes(np.array(axes), x.rank)
    is_cropped, dtype = coordinate_transformation_mode == "tf_crop_and_resize", x.dtype
    regions = _regions(roi if is_cropped else None, len(along))
    lengths = [x.shape[axis] for axis in along]
    new_lengths, factors = _targets(lengths, regions, scales, sizes, keep_aspect_ratio_policy)
    resized = list(map(_Axis, along, lengths, new_lengths, factors, regions))
    shape = tuple(new_lengths[along.index(axis)] if axis in along else size for axis, size in enumerate(x.shape))
    check_size(dtype, shape)
    if not math.prod(shape):
        return Tensor.constant(np.zeros(shape, dtype))
    if not x.size:
        raise ValueError(f"cannot resize an empty tensor of shape {x.shape} to {shape}")

    outside = []
    # Shrinking first keeps what lies between small. Of equals, the last axis has the shortest runs to copy.
    for axis in sorted(resized, key=lambda axis: (axis.new_length / axis.length, -axis.number)):
        positions = axis.positions(coordinate_transformation_mode)
        if axis.scale[0] == axis.scale[1] and not is_cropped and axis.length == axis.new_length:
            continue
        # Scales and regions are float32, so the digits beyond are no reason to fall short of an element.
        rounded = positions.astype(np.float32).astype(np.float64) if axis.length < 1 << 22 else positions
        if is_cropped and (beyond := (rounded < 0) | (rounded > axis.length - 1)).any():
            outside.append(_laid_along(beyond, axis.number, x.rank))
            positions = np.clip(positions, 0, axis.length - 1)
        if mode == "nearest":
            x = _take(x, _ROUNDINGS[nearest_mode](rounded), axis.number)
        else:
            stretch = min(axis.scale[0] / axis.scale[1], 1) if antialias else 1
            taps, weights = _filter(positions, stretch, cubic_coeff_a if mode == "cubic" else None)
            if exclude_outside:
                weights = weights * ((taps >= 0) & (taps < axis.length))
            x = _blend(x if x.dtype.kind == "f" else x.to(FLOAT32), taps, weights / sum(weights), axis.number)
    for mask in outside:
        x = apply("where", mask, extrapolation_value, x, mixed=True)
    if x.dtype != dtype:
        x = apply("clamp", apply("round", x), np.iinfo(dtype).min, np.iinfo(dtype).max).to(dtype)
    return x


def _regions(roi: Array | None, count: int) -> list[tuple[float, float]]:
    if roi is None or not roi.size:
        return [(0, 1)] * count
    if roi.shape != (2 * count,) or not np.isfinite(roi).all():
        raise ValueError(f"roi must be {2 * count} finite numbers")
    return list(zip(roi[:count].tolist(), roi[count:].tolist(), strict=True))


def _targets(
    lengths: list[int], regions: list[tuple[float, float]], scales: Array | None, sizes: Array | None, policy: str
) -> tuple[list[int], list[tuple[float, float]]]:
    """The new lengths, and the scales as fractions."""
    given = [values for values in (scales, sizes) if values is not None and values.size]
    if len(given) != 1 or given[0].shape != (len(lengths),):
        raise ValueError(f"it needs either scales or sizes, with {len(lengths)} elements")
    if given[0] is scales:
        if not np.all((given[0] > 0) & np.isfinite(given[0])):
            raise ValueError(f"scales {given[0].tolist()} must be positive and finite")
        spans = np.array([n * (end - start) for n, (start, end) in zip(lengths, regions, strict=True)], np.float32)
        return [int(n) for n in spans * given[0]], [(scale, 1) for scale in given[0].tolist()]
    wanted = integers("sizes", given[0])
    fractions: list[tuple[float, float]] = list(zip(wanted, lengths, strict=True))
    if policy == "stretch":
        return wanted, fractions
    if policy not in ("not_larger", "not_smaller"):
        raise ValueError(f"keep_aspect_ratio_policy is {quoted(policy)}")
    up, down = (min if policy == "not_larger" else max)(fractions, key=lambda pair: pair[0] / max(pair[1], 1))
    return [math.floor(length * up / max(down, 1) + 0.5) for length in lengths], [(up, down)] * len(lengths)


def _filter(positions: Array, stretch: float, cubic_coefficient: float | None) -> tuple[Array, Array]:
    """The taps around each position and their weights, both [taps, positions]."""
    reach = math.ceil((1 if cubic_coefficient is None else 2) / stretch)
    check_size(INT64, (_TABLES, 2 * reach, positions.size))
    taps = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - positions) * stretch
    if cubic_coefficient is None:
        return taps, np.maximum(1 - distance, 0)
    return taps, cubic_weights(distance, cubic_coefficient)


def cubic_weights(distance: Array, a: float) -> Array:
    """Keys' cubic convolution filter."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _take(x: Tensor, taps: Array, axis: int) -> Tensor:
    """Beyond its ends, an axis repeats its edge."""
    indices = np.clip(taps, 0, x.shape[axis] - 1).astype(np.int64)
    return x if np.array_equal(indices, np.arange(x.shape[axis])) else gather(x, Tensor.constant(indices), axis)


def _laid_along(values: Array, axis: int, rank: int) -> Tensor:
    return Tensor.constant(values.reshape(*values.shape, *(1,) * (rank - 1 - axis)))


def _blend(x: Tensor, taps: Array, weights: Array, axis: int) -> Tensor:
    x.settle()
    weights = weights.astype(x.dtype)
    if len(taps) > _MAX_FUSED_TAPS:
        total = reduce(_take(x, taps, axis) * _laid_along(weights, axis, x.rank), [axis], Reduction.SUM)
        return total.reshape(total.shape[:axis] + total.shape[axis + 1 :])
    (first, weight), *others = [
        (_take(x, tap, axis), _laid_along(weight, axis, x.rank)) for tap, weight in zip(taps, weights, strict=True)
    ]
    return functools.reduce(lambda total, pair: total + pair[0] * pair[1], others, first * weight)
