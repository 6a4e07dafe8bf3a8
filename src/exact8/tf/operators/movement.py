"""Pooling, joining and reshaping."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from exact8.graph.operators.pooling import taps_within
from exact8.graph.tracing.movement import concatenate
from exact8.graph.tracing.reductions import reduce
from exact8.graph.tracing.tensor import INT8, INT32, INT64, UINT8, Tensor
from exact8.graph.tracing.windows import pool
from exact8.kernels.conv.window import Slide
from exact8.kernels.rows.reduction import Reduction
from exact8.layers import checks
from exact8.numerics import INT32_MAX, MAX_RANK, Array
from exact8.sizes import minimum

from ..dtypes import QUANTIZED
from .guards import expect, expect_type
from .numbers import both, equal, larger, once, smaller, where
from .ranges import Quantized, Range
from .registration import defines
from .sums import TO_NCHW, TO_NHWC, slides_over, spatial


def _pooled(
    input: Tensor, ksize: Sequence[int], strides: Sequence[int], padding: str, reduction: Reduction
) -> tuple[Tensor, list[Slide]]:
    slides = slides_over(input, "ksize", spatial("ksize", ksize), strides, padding)
    return pool(input.transpose(TO_NCHW), slides, reduction).transpose(TO_NHWC), slides


@defines("QuantizedMaxPool")
def max_pool(
    *, input: Tensor, min_input: Tensor, max_input: Tensor, ksize: Sequence[int], strides: Sequence[int], padding: str
) -> Quantized:
    expect("input", input, [UINT8, INT8], 4)
    ends = Range.of("*_input", min_input, max_input).ends
    if len(ksize) != 4 or ksize[3] <= 1:
        return _pooled(input, ksize, strides, padding, Reduction.MAX)[0], *ends
    checks.choice("padding", padding, ("VALID", "SAME"))
    (*pixels, channels), group = input.shape, ksize[3]
    if not tuple(ksize) == tuple(strides) == (1, 1, 1, group) or channels % group:
        raise ValueError(f"to pool channels, ksize and strides must both be [1, 1, 1, n], where n divides {channels}")
    shape = (*pixels, channels // group)
    return reduce(input.reshape((*shape, group)), [4], Reduction.MAX).reshape(shape), *ends


@defines("QuantizedAvgPool")
def average_pool(
    *, input: Tensor, min_input: Tensor, max_input: Tensor, ksize: Sequence[int], strides: Sequence[int], padding: str
) -> Quantized:
    expect("input", input, [UINT8, INT8], 4)
    ends = Range.of("*_input", min_input, max_input).ends
    sums, slides = _pooled(input, ksize, strides, padding, Reduction.SUM)
    most = math.prod(minimum(slide.taps, size) for slide, size in zip(slides, input.shape[1:3], strict=True))
    if most * 255 > INT32_MAX:
        raise ValueError(f"ksize covers {most} pixels, whose sum could overflow int32")
    counts = taps_within(slides, input.shape[1:3], [(0, 0)] * 2).to(INT32)
    return (sums / counts.reshape((*counts.shape, 1))).to(input.dtype), *ends


@defines("QuantizedConcat")
def concat(
    *, concat_dim: Array, values: Sequence[Tensor], input_mins: Sequence[Tensor], input_maxes: Sequence[Tensor]
) -> Quantized:
    first = values[0]
    expect("values", first, [UINT8, INT32])
    axis = checks.integer("concat_dim", concat_dim[()], 0, first.rank - 1)
    for value in values:
        expect("each of values", value, [first.dtype], first.rank)
        for at, (size, wanted) in enumerate(zip(value.shape, first.shape, strict=True)):
            if at != axis and size != wanted:
                raise ValueError(f"values have the sizes {wanted} and {size} on axis {at}")
    ranges = [
        Range.named(f"input_mins[{at}]", f"input_maxes[{at}]", *ends)
        for at, ends in enumerate(zip(input_mins, input_maxes, strict=True))
    ]
    low = smaller(functools.reduce(smaller, [each.low for each in ranges]), 0)
    high = functools.reduce(larger, [each.high for each in ranges])
    if first.dtype == INT32:
        high = larger(0 - low, high)
        low = 0 - high
    joint = Range("input_mins and input_maxes", once(low), once(high))

    def converted(codes: Tensor, own: Range) -> Tensor:
        is_same = both(equal(own.low, low), equal(own.high, high))
        if is_same.value is not None and is_same.value:
            return codes
        moved = joint.code32(own.value32(codes), codes.dtype)
        return where(is_same, codes, moved) if is_same.value is None else moved

    return concatenate(list(map(converted, values, ranges)), axis), *joint.ends


@defines("QuantizedReshape")
def reshape(*, tensor: Tensor, shape: Array, input_min: Tensor, input_max: Tensor) -> Quantized:
    expect("tensor", tensor, tuple(QUANTIZED.values()))
    expect_type("shape", shape.dtype, [INT32, INT64])
    if shape.ndim != 1 or shape.size > MAX_RANK or shape.min(initial=0) < -1 or (shape == -1).sum() > 1:
        raise ValueError(f"shape must be a vector of up to {MAX_RANK} sizes, of which one may be -1")
    known = math.prod(size for size in shape.tolist() if size != -1)
    sizes = tuple(tensor.size // max(known, 1) if size == -1 else size for size in shape.tolist())
    if math.prod(sizes) != tensor.size:
        raise ValueError(f"tensor has {tensor.size} elements, which do not fit the shape {shape.tolist()}")
    return tensor.reshape(sizes), *Range.of("input_*", input_min, input_max).ends
