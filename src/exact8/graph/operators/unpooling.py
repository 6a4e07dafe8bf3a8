"""Operators that put what windows took back into an image. They run in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from exact8.numerics import Array
from exact8.plan.memory import check_shape, check_size

from ..registry import Sizes, operator
from ..same_bits import with_plain_nans
from ..tracing import movement
from ..tracing.checks import ensure
from ..tracing.tensor import BOOL, Tensor, apply
from ..tracing.windows import slides_of
from .shape import integers

_PLANES = (slice(None), slice(None))


@operator("Col2Im", host=True)
def columns_to_image(
    x: Array, image_shape: Array, block_shape: Array, *, dilations: Sequence[int] = (), pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:  # fmt: skip
    """Where blocks overlap, their elements are added in the order of the taps."""
    sides, block = integers("image_shape", image_shape), integers("block_shape", block_shape)
    slides = slides_of((1, 1, *sides), block, strides, dilations, pads)
    counts = [slide.out_size(side) for slide, side in zip(slides, sides, strict=True)]
    if x.ndim != 3 or min(*sides, *counts) < 1 or x.shape[1] % math.prod(block) or x.shape[2] != math.prod(counts):
        raise ValueError(f"its input of shape {x.shape} does not hold the {block} blocks of an image of {sides}")
    planes = len(x), x.shape[1] // math.prod(block)
    padded = (*planes, *(side + sum(slide.padding) for slide, side in zip(slides, sides, strict=True)))
    check_size(x.dtype, (2, *padded))
    image, columns = np.zeros(padded, x.dtype), x.reshape(*planes, math.prod(block), *counts)
    for number, tap in enumerate(np.ndindex(*block) if x.size else ()):
        places = [
            slice(at * slide.dilation, at * slide.dilation + count * slide.stride, slide.stride)
            for at, slide, count in zip(tap, slides, counts, strict=True)
        ]
        image[(*_PLANES, *places)] += columns[:, :, number]
    inner = [slice(slide.padding[0], slide.padding[0] + side) for slide, side in zip(slides, sides, strict=True)]
    return with_plain_nans(image[(*_PLANES, *inner)])


@operator("MaxUnpool")
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Sizes | None = None, *, kernel_shape: Sequence[int],
    pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    """The indices count the elements of the whole result. Of several that are equal, the last wins."""
    slides = slides_of(x.shape, kernel_shape, strides, (), pads)
    sides = [(n - 1) * each.stride + each.taps - sum(each.padding) for each, n in zip(slides, x.shape[2:], strict=True)]
    shape = (*x.shape[:2], *sides) if output_shape is None else tuple(integers("output_shape", output_shape))
    if indices.shape != x.shape or len(shape) != x.rank:
        raise ValueError(f"indices of shape {indices.shape} and a result of shape {shape} do not fit shape {x.shape}")
    check_shape(shape)
    ensure(apply("greater_equal", indices, 0, dtype=BOOL), "it has a negative index")
    zeros = Tensor.constant(0, x.dtype).broadcast_to((math.prod(shape),))
    return movement.scatter(zeros, indices.reshape((x.size, 1)), x.reshape((x.size,))).reshape(shape)
