"""Operators that follow one axis: where its extreme is, and its running sums and products."""

from __future__ import annotations

import functools
import math

from exact8.jit import Type
from exact8.kernels.rows.along_axis import AxisKernel
from exact8.kernels.rows.extremes import FindExtreme
from exact8.kernels.rows.reduction import Reduction
from exact8.kernels.rows.running import Accumulate
from exact8.kernels.view import View
from exact8.numerics import Array
from exact8.plan.operations import AlongAxis

from ..registry import operator
from ..tracing.tensor import BOOL, Tensor, apply, normalize_axis
from ..tracing.trace import Trace
from .indexing import counting
from .shape import scalar


def _along(kernel: AxisKernel, x: Tensor, axis: int, length: int) -> Tensor:
    """The result has this length along the axis, and the layout of `x`."""
    trace, x = Trace.current(), x.plain()
    order = list(x.natural_order())
    source, place = x.dense(order), order.index(axis)
    out = trace.allocate(kernel.result.dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :]), order)
    if out.size:
        outer, inner = math.prod(source.shape[:place]), math.prod(source.shape[place + 1 :])
        values = View.dense(source.ref, x.dtype, (outer, x.shape[axis], inner))
        trace.add(AlongAxis(kernel, values, View.dense(out.ref, out.dtype, (outer, length, inner))))
    return Tensor.of(out)


def _find(reduction: Reduction, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    if not x.shape[axis]:
        raise ValueError(f"axis {axis} of shape {x.shape} is empty")
    found = _along(FindExtreme(Trace.current().isa, Type.of(x.dtype), reduction, bool(select_last_index)), x, axis, 1)
    return found if keepdims else found.reshape((*x.shape[:axis], *x.shape[axis + 1 :]))


operator("ArgMax")(functools.partial(_find, Reduction.MAX))
operator("ArgMin")(functools.partial(_find, Reduction.MIN))


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axis = normalize_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    if not x.size:
        return x
    rows = x if opset >= 13 else x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    places = counting(rows.shape[axis], rows.rank - 1 - axis)
    return apply("equal", _find(Reduction.MAX, rows, axis=axis), places, dtype=BOOL).to(x.dtype).reshape(x.shape)


def _accumulate(reduction: Reduction, x: Tensor, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = normalize_axis(scalar("axis", axis), x.rank)
    if x.dtype == BOOL:
        raise TypeError("it does not apply to bool")
    kernel = Accumulate(Trace.current().isa, Type.of(x.dtype), reduction, bool(exclusive), bool(reverse))
    return _along(kernel, x, along, x.shape[along])


operator("CumSum")(functools.partial(_accumulate, Reduction.SUM))
operator("CumProd")(functools.partial(_accumulate, Reduction.PRODUCT))
