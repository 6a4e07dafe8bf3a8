"""Resize, one axis at a time. Positions and weights are tables that NumPy makes from the sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import Array, DType, Shape
from exact8.plan.memory import check_shape, check_size
from exact8.sizes import derived, is_open, typical

from ..model import quoted
from ..registry import Sizes, one_of, operator
from ..tracing.movement import gather
from ..tracing.quantized import Dequantized, Scaled
from ..tracing.reductions import reduce
from ..tracing.tensor import BOOL, FLOAT32, INT64, Tensor, apply
from .shape import distinct_axes, integers

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": tuple(_ROUNDINGS),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
        "tf_half_pixel_for_nn", "tf_crop_and_resize",
    ),
}  # fmt: skip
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

    def table(self, dtype: DType, outer: Shape, function: Callable[[_Axis], Array]) -> Tensor:
        """An array [*outer, new length] that `function` makes, once this axis has its sizes."""
        number, region, scale = self.number, self.region, None if is_open(*self.scale) else self.scale

        def make(length: int, new_length: int, *open_scale: int) -> Array:
            return function(_Axis(number, length, new_length, scale or (open_scale[0], open_scale[1]), region))

        sizes: Any = () if scale else self.scale
        return Tensor.table(dtype, (*outer, self.new_length), make, self.length, self.new_length, *sizes)


class _Method(NamedTuple):
    transform: str
    mode: str
    rounding: str
    cubic_coefficient: float
    excludes_outside: int

    def rounded(self, axis: _Axis) -> Array:
        """Scales and regions are float32, so the digits beyond are no reason to fall short of an element."""
        positions = axis.positions(self.transform)
        return positions.astype(np.float32).astype(np.float64) if axis.length < 1 << 22 else positions

    def beyond(self, axis: _Axis) -> Array:
        rounded = self.rounded(axis)
        return (rounded < 0) | (rounded > axis.length - 1)

    def nearest(self, axis: _Axis) -> Array:
        return np.asarray(np.clip(_ROUNDINGS[self.rounding](self.rounded(axis)), 0, axis.length - 1))

    def reach(self, stretch: float) -> int:
        return math.ceil((2 if self.mode == "cubic" else 1) / stretch)

    def taps(self, stretch: float, axis: _Axis) -> Array:
        """Beyond its ends, an axis repeats its edge."""
        return np.asarray(np.clip(self._around(stretch, axis)[0], 0, axis.length - 1))

    def weights(self, stretch: float, axis: _Axis) -> Array:
        taps, positions = self._around(stretch, axis)
        distance = np.abs(taps - positions) * stretch
        is_cubic = self.mode == "cubic"
        weights = cubic_weights(distance, self.cubic_coefficient) if is_cubic else np.maximum(1 - distance, 0)
        if self.excludes_outside:
            weights = weights * ((taps >= 0) & (taps < axis.length))
        return np.asarray(weights / sum(weights))

    def _around(self, stretch: float, axis: _Axis) -> tuple[Array, Array]:
        """The taps around each position, as [taps, positions], and the positions."""
        positions, reach = axis.positions(self.transform), self.reach(stretch)
        if self.transform == "tf_crop_and_resize" and self.beyond(axis).any():
            positions = np.clip(positions, 0, axis.length - 1)
        check_size(INT64, (_TABLES, 2 * reach, positions.size))
        return np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None], positions


def _shrinking_first(only_copies: bool, a: _Axis, b: _Axis) -> int:
    """That keeps what lies between small. Of equals, the last axis has the shortest runs to copy."""
    difference = a.new_length * b.length - b.new_length * a.length
    difference = typical(difference) if only_copies else difference  # The order of blends decides their bits.
    return b.number - a.number if difference == 0 else -1 if difference < 0 else 1


@operator("Resize", checks=[one_of(name, values) for name, values in _CHOICES.items()])
def resize(
    x: Tensor, roi: Array | None = None, scales: Array | None = None, sizes: Sizes | None = None, *,
    antialias: int = 0, axes: Sequence[int] | None = None, coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
) -> Tensor:  # fmt: skip
    along = list(range(x.rank)) if axes is None else distinct_axes(np.array(axes), x.rank)
    is_cropped, dtype = coordinate_transformation_mode == "tf_crop_and_resize", x.dtype
    regions = _regions(roi if is_cropped else None, len(along))
    lengths = [x.shape[axis] for axis in along]
    new_lengths, factors = _targets(lengths, regions, scales, sizes, keep_aspect_ratio_policy)
    resized = list(map(_Axis, along, lengths, new_lengths, factors, regions))
    shape = tuple(new_lengths[along.index(axis)] if axis in along else size for axis, size in enumerate(x.shape))
    check_shape(shape)
    if not math.prod(shape):
        return Tensor.constant(0, dtype).broadcast_to(shape)
    if not x.size:
        raise ValueError(f"cannot resize an empty tensor of shape {x.shape} to {shape}")
    if not is_cropped and shape == x.shape:  # Whatever the scales, as in ONNX Runtime and PyTorch's linear modes.
        return x

    method = _Method(coordinate_transformation_mode, mode, nearest_mode, cubic_coeff_a, exclude_outside)
    changed = [
        axis for axis in resized if is_cropped or axis.length != axis.new_length or axis.scale[0] != axis.scale[1]
    ]
    outside = []
    for axis in sorted(changed, key=functools.cmp_to_key(functools.partial(_shrinking_first, mode == "nearest"))):
        if is_cropped:
            outside.append(_laid_along(axis.table(BOOL, (), method.beyond), axis.number, x.rank))
        if mode == "nearest" and isinstance(x, Scaled | Dequantized) and axis.length == axis.new_length:
            # If no element moves it keeps its structure, and so its rounding. Only the table tells.
            known = axis._replace(length=int(axis.length), new_length=int(axis.length))
            x = _take(x, known.table(INT64, (), method.nearest), axis.number)
        elif mode == "nearest":
            x = _take(x, axis.table(INT64, (), method.nearest), axis.number)
        else:
            x, stretch = x if x.dtype.kind == "f" else x.to(FLOAT32), 1.0
            if antialias and axis.scale[0] < axis.scale[1]:
                stretch = axis.scale[0] / axis.scale[1]
            count = (2 * method.reach(stretch),)
            taps = axis.table(INT64, count, functools.partial(method.taps, stretch))
            x = _blend(x, taps, axis.table(x.dtype, count, functools.partial(method.weights, stretch)), axis.number)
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
        factors = given[0].tolist()
        return list(map(_scaled, lengths, regions, given[0])), [(scale, 1) for scale in factors]
    wanted = integers("sizes", given[0])
    fractions: list[tuple[float, float]] = list(zip(wanted, lengths, strict=True))
    if policy == "stretch":
        return wanted, fractions
    lengths, fractions = list(map(int, lengths)), [(int(up), int(down)) for up, down in fractions]
    up, down = (min if policy == "not_larger" else max)(fractions, key=lambda pair: pair[0] / max(pair[1], 1))
    return [math.floor(length * up / max(down, 1) + 0.5) for length in lengths], [(up, down)] * len(lengths)


def _scaled(length: int, region: tuple[float, float], scale: Any) -> int:
    span = region[1] - region[0]
    if span == 1 and scale % 1 == 0 and length * int(scale) <= 1 << 24:  # Exact, and other sizes can equal it.
        return length * int(scale)
    return derived(lambda size: int(min(np.float32(size * span) * scale, 2.0**63)), length)


def cubic_weights(distance: Array, a: float) -> Array:
    """Keys' cubic convolution filter."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    known = indices.value
    is_all = known is not None and known.shape == (x.shape[axis],) and np.array_equal(known, np.arange(known.size))
    return x if is_all else gather(x, indices, axis)


def _laid_along(values: Tensor, axis: int, rank: int) -> Tensor:
    return values.reshape((*values.shape, *(1,) * (rank - 1 - axis)))


def _blend(x: Tensor, taps: Tensor, weights: Tensor, axis: int) -> Tensor:
    x.settle()
    if taps.shape[0] > _MAX_FUSED_TAPS:
        total = reduce(_take(x, taps, axis) * _laid_along(weights, axis, x.rank), [axis], Reduction.SUM)
        return total.reshape(total.shape[:axis] + total.shape[axis + 1 :])

    def row(table: Tensor, index: int) -> Tensor:
        return table.along(0, slice(index, index + 1)).reshape(table.shape[1:])

    (first, weight), *others = [
        (_take(x, row(taps, index), axis), _laid_along(row(weights, index), axis, x.rank))
        for index in range(taps.shape[0])
    ]
    return functools.reduce(lambda total, pair: total + pair[0] * pair[1], others, first * weight)
