"""Operations on traced tensors that combine the elements along some axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

import numpy as np

from exact8.jit import F32, Type
from exact8.kernels.formula.terms import accumulator, row_value
from exact8.kernels.rows.normalization import Normalize, RowKernel, Softmax
from exact8.kernels.rows.reduction import Reduce, Reduction
from exact8.kernels.view import View, inverse
from exact8.plan.layout import settle_moved_axes
from exact8.plan.operations import AlongAxis, RowNormalization

from .tensor import BOOL, FLOAT32, INT64, Tensor, apply, require
from .trace import LayoutMattersError, Trace


def reduce(x: Tensor, axes: Collection[int], reduction: Reduction) -> Tensor:
    """The axes are not negative, and stay with a size of 1. A sum of 8-bit codes is int32."""
    trace, x = Trace.current(), x.plain()
    if x.sizes is not None and x.rank == len(axes) == 1:
        items = [x.along(0, slice(index, index + 1)) for index in range(x.size)]
        if x.dtype.kind != "f" and x.dtype.itemsize >= 4:
            return functools.reduce(functools.partial(apply, reduction.value), items)
    follows_layout = x.dtype.kind == "f" and reduction in (Reduction.SUM, Reduction.PRODUCT)
    if follows_layout and len(axes) > 1:
        settle_moved_axes(x.shape, x.natural_order())
    order = list(x.natural_order())
    places = [place for place, axis in enumerate(order) if axis in axes]
    if not places or places[-1] - places[0] >= len(places):  # They must adjoin in memory.
        order = [axis for axis in order if axis not in axes] + [axis for axis in order if axis in axes]
        places = list(range(x.rank - len(axes), x.rank))
    start, end = (places[0], places[-1] + 1) if places else (x.rank, x.rank)
    source = x.dense(order)
    if follows_layout and trace.has_unguarded_layout(source.ref):
        raise LayoutMattersError
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    out = trace.allocate(reduction.accumulator(Type.of(x.dtype)).dtype, shape, order)
    if out.size:
        sizes = math.prod(source.shape[:start]), math.prod(source.shape[start:end]), math.prod(source.shape[end:])
        values, results = (
            View.dense(source.ref, x.dtype, sizes),
            View.dense(out.ref, out.dtype, (sizes[0], 1, sizes[2])),
        )
        trace.add(AlongAxis(Reduce(trace.isa, Type.of(x.dtype), reduction), values, results))
    return Tensor.of(out)


def softmax(x: Tensor, axis: int, *, log: bool = False) -> Tensor:
    if x.dtype == np.float64:
        return _wide_softmax(x, axis, log=log)
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    return _by_rows(Softmax(Trace.current().isa, log), x.transpose(order), log=log).transpose(inverse(order))


def _wide_softmax(x: Tensor, axis: int, *, log: bool) -> Tensor:
    """The row kernels are float32. The largest elements are counted apart, so that a small logarithm is accurate."""
    x.settle()
    shifted = x - reduce(x, [axis], Reduction.MAX)
    shifted.settle()
    powers, is_top = apply("exp", shifted), apply("equal", shifted, 0, dtype=BOOL)
    powers.settle()
    if not log:
        return powers / reduce(powers, [axis], Reduction.SUM)
    others = reduce(apply("where", is_top, 0, powers, mixed=True), [axis], Reduction.SUM)
    return shifted - apply("log1p", others + (reduce(is_top.to(x.dtype), [axis], Reduction.SUM) - 1))


def normalize(x: Tensor, axis: int, epsilon: float, *, centre: bool = True) -> Tensor:
    """To a mean of 0 and a variance of 1, over all axes from `axis` on."""
    rows = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    if x.dtype == np.float64:
        return _wide_normalize(rows, epsilon, centre=centre).reshape(x.shape)
    return _by_rows(Normalize(Trace.current().isa, centre), rows, epsilon).reshape(x.shape)


def _wide_normalize(rows: Tensor, epsilon: float, *, centre: bool) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        return reduce(x, [x.rank - 1], Reduction.SUM) / Tensor.constant(x.shape[-1], INT64).to(x.dtype)

    rows.settle()
    centred = rows - mean(rows) if centre else rows
    return centred / apply("sqrt", mean(centred * centred) + epsilon)


def _by_rows(kernel: RowKernel, x: Tensor, epsilon: float = 0.0, *, log: bool = False) -> Tensor:
    require(FLOAT32, x)
    term = accumulator(F32) - row_value(F32).apply("log1p") if log else accumulator(F32) * row_value(F32)

    return Tensor.produced(term, FLOAT32, x.shape, RowNormalization(kernel, x.plain().dense(), epsilon))
