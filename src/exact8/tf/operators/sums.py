"""The exact int32 sums of a matmul or convolution, from TensorFlow's layouts and attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exact8.graph.tracing import products
from exact8.graph.tracing.convolution import integer_convolution
from exact8.graph.tracing.matmul import integer_matmul
from exact8.graph.tracing.products import IntegerOperand
from exact8.graph.tracing.reductions import reduce
from exact8.graph.tracing.tensor import INT32, Tensor
from exact8.graph.tracing.trace import Trace
from exact8.graph.tracing.windows import slides_of, window_of
from exact8.kernels.conv.window import MAX_GEOMETRY, Slide
from exact8.kernels.rows.reduction import Reduction
from exact8.layers import checks
from exact8.numerics import Array, Shape
from exact8.sizes import same_shape

from .numbers import at_most, both, less

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


@dataclass(frozen=True, eq=False)
class Contraction:
    """`x` times `weights`, whose last axis is the output channels. Without slides, they are matrices."""

    names: str
    x: Tensor
    weights: Tensor
    slides: Sequence[Slide] = ()
    groups: int = 1

    @staticmethod
    def of_matrices(a: Tensor, b: Tensor, transpose_a: int, transpose_b: int) -> Contraction:
        a, b = (x.transpose((1, 0)) if flag else x for x, flag in ((a, transpose_a), (b, transpose_b)))
        if a.shape[1] != b.shape[0]:
            raise ValueError(f"a has {a.shape[1]} columns but b has {b.shape[0]} rows, after any transposes")
        return Contraction("a and b", a, b)

    @staticmethod
    def of_images(
        input: Tensor, filter: Tensor, strides: Sequence[int], padding: str, dilations: Sequence[int],
        padding_list: Sequence[int] = (),
    ) -> Contraction:  # fmt: skip
        channels, (group_channels, out_channels) = input.shape[3], filter.shape[2:]
        groups = max(channels // max(group_channels, 1), 1)
        if channels != groups * group_channels:
            raise ValueError(f"input has {channels} channels, not a multiple of the {group_channels} that filter reads")
        if out_channels % groups:
            raise ValueError(f"filter has {out_channels} output channels, which {groups} groups of input do not divide")
        slides = slides_over(input, "filter", filter.shape[:2], strides, padding, dilations, padding_list)
        return Contraction("input and filter", input, filter, slides, groups)

    @property
    def depth(self) -> int:
        return math.prod(self.weights.shape[:-1])

    @property
    def channels(self) -> int:
        return self.weights.shape[-1]

    def sums(self, x_zero: Tensor | None = None, weight_zero: Tensor | None = None) -> Tensor:
        """Of the products of codes less their zero points, which are codes too. Padding adds nothing."""
        x, weights = (
            IntegerOperand(codes, Tensor.constant(0, codes.dtype) if zero is None else zero)
            for codes, zero in ((self.x, x_zero), (self.weights, weight_zero))
        )
        x.sum_bound(weights, self.depth, self.names)
        if not self.slides:
            return integer_matmul(x, weights)
        x, weights = x._replace(codes=x.codes.transpose(TO_NCHW)), weights._replace(codes=self._filters_first())
        return integer_convolution(x, weights, window_of(self.slides), self.groups).transpose(TO_NHWC)

    def weight_sums(self, zero_point: Tensor | None = None) -> Tensor:
        """For each result, the sum of the weights that meet the input and not its padding. It may wrap."""
        total = _summed(self.weights, self.weights.rank - 2)
        if zero_point is not None:
            total = total - zero_point * self.weights.shape[-2]
        for axis, slide in enumerate(self.slides):
            total = total.reshape((*total.shape[:axis], 1, *total.shape[axis:]))
            if not same_shape(slide.padding, (0, 0)):
                inside = _taps_inside(slide, self.x.shape[1 + axis])
                total = total * inside.reshape(inside.shape + (1,) * (total.rank - axis - 2))
            total = _summed(total, axis + 1)
        return total

    def _filters_first(self) -> Tensor:
        return self.weights.transpose((3, 2, 0, 1))


def slides_over(
    input: Tensor, name: str, taps: Shape, strides: Sequence[int], padding: str,
    dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (),
) -> list[Slide]:  # fmt: skip
    """For NHWC images. `name` is the argument that gives the taps."""
    if min(taps) < 1 or math.prod(taps) > MAX_GEOMETRY:
        raise ValueError(f"{name} must cover from 1 to {MAX_GEOMETRY} pixels, not {taps[0]} by {taps[1]}")
    is_same = checks.choice("padding", padding, ("VALID", "SAME")) == "SAME"
    top, bottom, left, right = spatial("padding_list", padding_list or (0,) * 8, per_axis=2, neutral=0)
    pads, sizes = (top, left, bottom, right), input.shape[1:3]
    mode = "SAME_UPPER" if is_same and not any(pads) else "NOTSET"
    slides = slides_of((1, 1, *sizes), taps, spatial("strides", strides), spatial("dilations", dilations), pads, mode)
    for slide, size in zip(slides, sizes, strict=True):
        if not slide.fits(size):
            raise ValueError(f"{name} spans {slide.span} pixels, but input has {size + sum(slide.padding)}, padded")
    return slides


def spatial(name: str, entries: Sequence[int], *, per_axis: int = 1, neutral: int = 1) -> Shape:
    """The entries for height and width, from a list in NHWC order whose others must be `neutral`."""
    if len(entries) != 4 * per_axis:
        raise ValueError(f"{name} must have {4 * per_axis} entries, not {len(entries)}")
    entries = [checks.integer(f"each of {name}", entry, neutral, MAX_GEOMETRY) for entry in entries]
    if any(entry != neutral for entry in entries[:per_axis] + entries[-per_axis:]):
        raise ValueError(f"{name} must be {neutral} for the batch and the channels, but is {entries}")
    return tuple(entries[per_axis:-per_axis])


def _taps_inside(slide: Slide, size: int) -> Tensor:
    """For each window and tap, whether it falls on the input."""
    windows = max(slide.out_size(size), 0)
    starts = Tensor.counting(windows, -slide.padding[0], slide.stride).reshape((windows, 1))
    places = starts + Tensor.counting(slide.taps, step=slide.dilation)
    return both(at_most(0, places), less(places, size)).to(INT32)


def _summed(x: Tensor, axis: int) -> Tensor:
    values = x.value
    if values is None:
        return reduce(x, [axis], Reduction.SUM).reshape(x.shape[:axis] + x.shape[axis + 1 :])

    def add_up() -> Array:
        return np.asarray(values.sum(axis, INT32))

    return Tensor.constant(
        Trace.current().remember(("sums", products.identity(x), axis), add_up) if x.is_static else add_up()
    )
