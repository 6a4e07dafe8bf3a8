"""DeformConv: it gathers and interpolates the patch under each result, and multiplies the patches by the weights."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from exact8.kernels.conv.window import Slide
from exact8.numerics import Shape

from ..registry import operator
from ..tracing import movement
from ..tracing.matmul import matmul
from ..tracing.tensor import BOOL, FLOAT32, INT64, Tensor, apply, require
from ..tracing.windows import slides_of
from .indexing import counting

_MAX_AXES = 3


class _Neighbour(NamedTuple):
    """Of each place that is sampled. Each is [batch, pixels, taps, offset groups]."""

    offset: Tensor
    """In pixels. It is within the image even where the neighbour is not."""
    weight: Tensor
    is_inside: Tensor

    def along_with(self, other: _Neighbour) -> _Neighbour:
        is_inside = apply("logical_and", self.is_inside, other.is_inside)
        return _Neighbour(self.offset + other.offset, self.weight * other.weight, is_inside)


@operator("DeformConv")
def deformable_convolution(
    x: Tensor, weights: Tensor, offset: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, *,
    dilations: Sequence[int] = (), group: int = 1, kernel_shape: Sequence[int] = (), offset_group: int = 1,
    pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    require(FLOAT32, *filter(None, (x, weights, offset, bias, mask)))
    kernel = tuple(int(size) for size in weights.shape[2:])
    slides = slides_of(x.shape, kernel, strides, dilations, pads)
    (batch, channels, *sides), filters, taps = x.shape, weights.shape[0], math.prod(kernel)
    out = tuple(slide.out_size(side) for slide, side in zip(slides, sides, strict=True))
    if len(sides) > _MAX_AXES or any(size < 1 for size in (*sides, *out)) or tuple(kernel_shape or kernel) != kernel:
        raise ValueError(f"it needs 1 to {_MAX_AXES} spatial axes that hold its kernel {kernel}, not shape {x.shape}")
    if (
        min(group, offset_group) < 1
        or weights.shape[1] * group != channels
        or filters % group
        or channels % offset_group
    ):
        raise ValueError(f"weights of shape {weights.shape} and its groups do not fit an input of shape {x.shape}")
    for name, tensor, shape in (
        ("offset", offset, (batch, offset_group * taps * len(sides), *out)),
        ("mask", mask, (batch, offset_group * taps, *out)),
        ("bias", bias, (filters,)),
    ):
        if tensor and tensor.shape != shape:
            raise ValueError(f"its {name} has shape {tensor.shape}, and must have shape {shape}")

    pixels, depth = math.prod(out), weights.shape[1]
    shifts = offset.plain().reshape((batch, offset_group, taps, len(sides), pixels))
    samples = _interpolated(x.plain(), _positions(shifts, slides, out))
    if mask:
        samples *= mask.plain().reshape((batch, offset_group, taps, pixels, 1)).transpose((0, 3, 2, 1, 4))
    patches = samples.reshape((batch * pixels, taps, group, depth)).transpose((2, 0, 3, 1))
    matrices = weights.plain().reshape((group, filters // group, depth * taps)).transpose((0, 2, 1))
    sums = matmul(patches.reshape((group, batch * pixels, depth * taps)), matrices)
    result = sums.transpose((1, 0, 2)).reshape((batch, *out, filters))
    return (result + bias if bias else result).transpose((0, x.rank - 1, *range(1, x.rank - 1)))


def _positions(shifts: Tensor, slides: Sequence[Slide], out: Shape) -> list[Tensor]:
    """Along each spatial axis, from shifts that are [batch, offset groups, taps, axes, pixels]."""
    batch, groups, taps, _, pixels = shifts.shape
    positions, kernel = [], [slide.taps for slide in slides]
    for axis, (slide, tap) in enumerate(zip(slides, np.indices(kernel), strict=True)):
        starts = counting(out[axis], len(out) - 1 - axis, slide.stride).broadcast_to(out).reshape((pixels, 1, 1))
        regular = starts + (tap.reshape(taps, 1) * slide.dilation - slide.padding[0])
        shift = shifts.along(3, slice(axis, axis + 1)).reshape((batch, groups, taps, pixels)).transpose((0, 3, 2, 1))
        positions.append(Tensor.of((regular.to(FLOAT32) + shift).dense()))
    return positions


def _interpolated(x: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """With one more axis than the positions, for the channels of an offset group. Outside, the image is 0."""
    (batch, channels, *sides), shape = x.shape, positions[0].shape
    groups, pixels = shape[-1], math.prod(sides)
    rows = x.transpose((0, *range(2, x.rank), 1)).reshape((batch * pixels * groups, channels // groups))
    rows, first_rows = Tensor.of(rows.dense()), counting(batch, 3, pixels * groups) + counting(groups)
    first_rows.settle()
    along_axes = [_neighbours(at, sides[axis], math.prod(sides[axis + 1 :])) for axis, at in enumerate(positions)]
    parts = []
    for choice in itertools.product(*along_axes):
        offset, weight, is_inside = functools.reduce(_Neighbour.along_with, choice)
        values = movement.gather(rows, offset * Tensor.constant(groups, INT64) + first_rows, 0)
        parts.append(
            apply("where", is_inside.reshape((*shape, 1)), values * weight.reshape((*shape, 1)), 0, mixed=True)
        )
    return functools.reduce(Tensor.__add__, parts)


def _neighbours(position: Tensor, side: int, pitch: int) -> list[_Neighbour]:
    floor = apply("floor", position)
    fraction, last = position - floor, Tensor.constant(side - 1, INT64)
    neighbours = []
    for step, weight in enumerate((1 - fraction, fraction)):
        index = apply("clamp", floor, -2, 2.0**60).to(INT64) + step
        within = apply("at_most", apply("at_least", index, 0), last)
        neighbours.append(
            _Neighbour(within * Tensor.constant(pitch, INT64), weight, apply("equal", index, within, dtype=BOOL))
        )
    return neighbours
