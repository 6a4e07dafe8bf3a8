"""Windows over traced images, and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from exact8.jit import Type
from exact8.kernels.conv.window import MAX_GEOMETRY, Slide, Window
from exact8.kernels.formula.terms import accumulator
from exact8.kernels.rows.reduction import Reduction
from exact8.kernels.view import View
from exact8.numerics import Shape
from exact8.plan.operations import Pooling
from exact8.runtime import Ref
from exact8.sizes import same

from ..model import quoted
from .tensor import Tensor
from .trace import Trace


def slides_of(
    x_shape: Shape, taps: Sequence[int], strides: Sequence[int] = (), dilations: Sequence[int] = (),
    pads: Sequence[int] = (), auto_pad: str = "NOTSET",
) -> list[Slide]:  # fmt: skip
    """From ONNX's attributes, for an input [N, C, ...]."""
    rank = len(x_shape) - 2
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * (2 * rank)
    if rank < 1 or (len(taps), len(strides), len(dilations), len(pads)) != (rank, rank, rank, 2 * rank):
        raise ValueError(f"its kernel, strides, dilations and pads do not all fit an input of shape {x_shape}")
    if problem := _geometry_problem(taps, strides, dilations, pads, auto_pad):
        raise ValueError(problem)
    slides = []
    for axis, size in enumerate(x_shape[2:]):
        slide = Slide(taps[axis], strides[axis], dilations[axis])
        if auto_pad.startswith("SAME"):
            slide = slide.padded_same(size)
            slide = slide if auto_pad == "SAME_UPPER" else slide._replace(padding=slide.padding[::-1])
        elif auto_pad != "VALID":
            slide = slide._replace(padding=(pads[axis], pads[rank + axis]))
        slides.append(slide)
    return slides


def _geometry_problem(
    taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int], auto_pad: str
) -> str | None:
    if (
        min((*taps, *strides, *dilations), default=1) < 1
        or min(pads, default=0) < 0
        or max((math.prod(taps), *strides, *dilations, *pads)) > MAX_GEOMETRY
    ):
        return f"its kernel, strides and dilations must be from 1, and its pads from 0, to {MAX_GEOMETRY}"
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""):
        return f"auto_pad is {quoted(auto_pad)}"
    return None


def window_problem(attributes: Mapping[str, Any]) -> str | None:
    """What is wrong with ONNX's attributes for every input."""
    taps, strides, dilations, pads = (
        attributes.get(name, ()) for name in ("kernel_shape", "strides", "dilations", "pads")
    )
    if len(pads) % 2 or len({len(taps), len(strides), len(dilations), len(pads) // 2} - {0}) > 1:
        return "its kernel, strides, dilations and pads are for different numbers of axes"
    return _geometry_problem(taps, strides, dilations, pads, attributes.get("auto_pad", ""))


def window_of(slides: Sequence[Slide]) -> Window:
    if len(slides) > 2:
        raise ValueError(f"it is supported in one and two spatial dimensions, not in {len(slides)}")
    return Window(*[Slide(), *slides][-2:])


def result_shape(x: Tensor, window: Window, channels: int) -> Shape:
    """With channels last."""
    sizes = window.result_sides(*(1, *x.shape[2:])[-2:])
    if sizes is None:
        raise ValueError(f"its window does not fit in an input of shape {x.shape}")
    return (x.shape[0], *sizes[4 - x.rank :], channels)


def images_of(x: Tensor) -> View:
    """As NHWC with contiguous channels. A line is an image 1 high."""
    order = (0, *range(2, x.rank), 1)
    view = x.stored(order).transpose(order)
    if not same(view.strides[-1], x.dtype.itemsize) and view.shape[-1] > 1:
        view = x.dense(order)
    return view if x.rank == 4 else view.transpose((1, 0, 2, 3))


def channels_first(x: Tensor) -> Tensor:
    return x.transpose((0, x.rank - 1, *range(1, x.rank - 1)))


def with_channels_last(operation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """An operation on [N, C, ...], for an input and a result that are [N, ..., C]."""
    if x.rank < 3:
        raise ValueError(f"an input of shape {x.shape} has no spatial dimension")
    return operation(channels_first(x)).transpose((0, *range(2, x.rank), 1))


def pool(x: Tensor, slides: Sequence[Slide], reduction: Reduction) -> Tensor:
    """Padding takes no part. A sum of 8-bit codes is int32. An axis that no window fits has no results."""
    element, axes = Type.of(x.dtype), list(zip(slides, x.shape[2:], strict=True))
    sums = reduction.accumulator(element)
    if not all(slide.fits(size) for slide, size in axes):
        sides = [max(slide.out_size(size), 0) for slide, size in axes]
        return Tensor.of(Trace.current().allocate(sums.dtype, (*x.shape[:2], *sides)))
    if len(slides) > 2:
        (batch, channels, depth), rest = x.shape[:3], x.shape[3:]
        planes = pool(x.reshape((batch, channels * depth, *rest)), slides[1:], reduction)
        lines = pool(
            planes.reshape((batch, channels, depth, math.prod(planes.shape[2:]))), [slides[0], Slide(1)], reduction
        )
        return lines.reshape((*lines.shape[:3], *planes.shape[2:]))
    window = window_of(slides)
    shape = result_shape(x, window, x.shape[1])
    producer = Pooling(images_of(x), window, Ref.to(np.array(reduction.identity(element), x.dtype)), reduction)
    return channels_first(Tensor.produced(accumulator(sums), sums.dtype, shape, producer))
