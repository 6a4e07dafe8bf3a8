"""Pooling. On quantized tensors it takes the maximum of the codes, or their exact sum."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from exact8.jit import Type
from exact8.kernels.conv.window import Slide
from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import INT32_MAX, Array, Shape
from exact8.plan.memory import check_size
from exact8.sizes import minimum, one_if_at_least, same_shape

from ..registry import operator
from ..tracing import reductions
from ..tracing.quantized import Affine, Dequantized, Scaled, Varying
from ..tracing.tensor import BOOL, INT32, INT64, Tensor, apply, require_floats
from ..tracing.windows import pool, slides_of, window_problem, with_channels_last


def largest(x: Tensor, take: Callable[[Tensor, Reduction], Tensor]) -> Tensor:
    if isinstance(x, Dequantized) and x.is_per_tensor and x.scale.value is not None:
        return x.with_codes(take(x.codes, Reduction.MIN if x.scale.value < 0 else Reduction.MAX))
    return take(x.plain(), Reduction.MAX)


def average(
    x: Tensor, take: Callable[[Tensor, Reduction], Tensor], taken: Tensor, divisor: Tensor, most: int
) -> Tensor:
    """`take` sums `taken` elements for each result, and never more than `most`."""
    require_floats(x)
    if isinstance(x, Dequantized) and x.is_per_tensor and x.codes.dtype.itemsize == 1:
        scale, zero_point = x.scale.value, x.zero_point.value
        if scale is not None and zero_point is not None and most * 255 <= INT32_MAX:
            steps = take(x.codes, Reduction.SUM) - (taken * int(zero_point)).to(INT32)
            step = np.float64(scale) / divisor.to(np.float64)
            bounds = abs(float(scale)) / INT32_MAX, abs(float(scale))
            return Scaled(Affine(((steps, Varying(step, *bounds) if step.value is None else step.value),)))
    return take(x.plain(), Reduction.SUM) / divisor.to(x.dtype)


def with_overhang(slides: Sequence[Slide], sizes: Shape, ceil_mode: int) -> list[Slide]:
    """Pad further for one more window, if that starts before the padding at the end.

    ONNX Runtime's division rounds towards 0, so a window that is larger than its input is always in `ceil_mode`.
    """
    result = []
    for slide, size in zip(slides, sizes, strict=True):
        if ceil_mode or not slide.fits(size):
            before, after = slide.padding
            extra = -(size + before + after - slide.span) % slide.stride
            is_kept = one_if_at_least(size + before - 1, slide.out_size(size) * slide.stride)
            slide = slide._replace(padding=(before, after + extra * is_kept))
            if not slide.fits(size) and slide.out_size(size) < 0:
                raise ValueError(f"its window of {slide.span} does not fit in an axis of {size}")
        result.append(slide)
    return result


@operator("MaxPool", checks=[window_problem])
def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Sequence[int] = (), pads: Sequence[int] = (), storage_order: int = 0, strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    declared = slides_of(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    slides = with_overhang(declared, x.shape[2:], ceil_mode)
    return largest(x, lambda values, reduction: pool(values, slides, reduction))


@operator("com.microsoft.NhwcMaxPool", checks=[window_problem])
def max_pool_with_channels_last(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Sequence[int] = (), pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    pooled = functools.partial(
        max_pool, kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode, dilations=dilations, pads=pads,
        strides=strides,
    )  # fmt: skip
    return with_channels_last(pooled, x)


@operator("MaxPool", host=True, when=lambda node: any(node.outputs[1:]), checks=[window_problem])
def max_pool_with_indices(
    x: Array, *, kernel_shape: Sequence[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Sequence[int] = (), pads: Sequence[int] = (), storage_order: int = 0, strides: Sequence[int] = (),
) -> tuple[Array, Array]:  # fmt: skip
    """Of equal elements the first is taken. A window that holds only padding has the index -1."""
    slides, sizes = slides_of(x.shape, kernel_shape, strides, dilations, pads, auto_pad), x.shape[2:]
    slides = with_overhang(slides, sizes, ceil_mode)
    shape = (*x.shape[:2], *(max(slide.out_size(size), 0) for slide, size in zip(slides, sizes, strict=True)))
    check_size(INT64, (2, *shape))
    check_size(INT64, x.shape)
    places = np.arange(math.prod(sizes)).reshape(sizes, order="F" if storage_order else "C")
    places = places + np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *(1,) * len(sizes)) * places.size
    best = np.full(shape, Reduction.MAX.identity(Type.of(x.dtype)), x.dtype)
    indices = np.full(shape, -1, INT64)
    for tap in itertools.product(*map(_reach_of_taps, slides, sizes)):
        windows, inputs = ((..., *slices) for slices in zip(*tap, strict=True))
        is_better = (x[inputs] > best[windows]) | np.isnan(x[inputs]) | (indices[windows] < 0)
        np.copyto(best[windows], x[inputs], where=is_better)
        np.copyto(indices[windows], places[inputs], where=is_better)
    return best, indices


def _reach_of_taps(slide: Slide, size: int) -> Iterator[tuple[slice, slice]]:
    """For each tap, the windows in which it falls on the input, and where it falls."""
    for offset in range(-slide.padding[0], min(slide.span - slide.padding[0], size), slide.dilation):
        first, end = max(-(offset // slide.stride), 0), min(-((offset - size) // slide.stride), slide.out_size(size))
        if first < end:
            yield slice(first, end), slice(offset + first * slide.stride, offset + end * slide.stride, slide.stride)


@operator("AveragePool", checks=[window_problem])
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Sequence[int] = (), pads: Sequence[int] = (), strides: Sequence[int] = (),
    opset: int = 19,
) -> Tensor:  # fmt: skip
    """What a window covers beyond the pads counts as padding where it does in ONNX Runtime."""
    slides = slides_of(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    return mean_of_windows(x, slides, ceil_mode, count_include_pad, counts_overhang=opset < 19 and not ceil_mode)


def mean_of_windows(
    x: Tensor, declared: Sequence[Slide], ceil_mode: int, counts_pads: int, *, counts_overhang: bool
) -> Tensor:
    sizes = x.shape[2:]
    slides = with_overhang(declared, sizes, ceil_mode)
    divisor = taken = taps_within(slides, sizes, [(0, 0)] * len(sizes))
    if counts_pads:
        divisor = taps_within(slides, sizes, [slide.padding for slide in (slides if counts_overhang else declared)])
    divisor = apply("where", apply("equal", divisor, 0, dtype=BOOL), 1, divisor, mixed=True)
    most = math.prod(minimum(slide.taps, size) for slide, size in zip(slides, sizes, strict=True))
    return average(x, lambda values, reduction: pool(values, slides, reduction), taken, divisor, most)


def taps_within(slides: Sequence[Slide], sizes: Shape, margins: Sequence[tuple[int, int]]) -> Tensor:
    """For each window, how many taps fall on the input or its margins."""
    counts = Tensor.constant(1, INT64)
    for axis, (slide, size, margin) in enumerate(zip(slides, sizes, margins, strict=True)):
        if same_shape(slide.padding, margin):
            counts = counts * slide.taps
        else:
            shape = (max(slide.out_size(size), 0), *(1,) * (len(slides) - 1 - axis))
            along = functools.partial(_taps_along, *slide[:3])
            counts = counts * Tensor.table(INT64, shape, along, shape[0], slide.padding[0], size, *margin)
    return counts


def _taps_along(
    taps: int, stride: int, dilation: int, windows: int, padding: int, size: int, before: int, after: int
) -> Array:
    starts = np.arange(windows) * stride - padding
    first, end = (np.clip(-((starts - edge) // dilation), 0, taps) for edge in (-before, size + after))
    return np.asarray(end - first)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean_over(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return largest(x, lambda values, reduction: reductions.reduce(values, range(2, x.rank), reduction))


def mean_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = math.prod([x.shape[axis] for axis in axes]) or 0  # Guarded, since `average` bounds its reciprocal.
    counts = Tensor.constant(count, INT64)
    return average(x, lambda values, reduction: reductions.reduce(values, axes, reduction), counts, counts, count)
