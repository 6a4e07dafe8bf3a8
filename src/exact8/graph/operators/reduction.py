"""The Reduce operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import Array

from ..registry import operator
from ..tracing.reductions import reduce
from ..tracing.tensor import BOOL, FLOAT32, UINT8, Tensor, apply
from .elementwise import function
from .pooling import mean_over
from .shape import distinct_axes

Reducer: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]


def _reduce(
    reducer: Reducer, x: Tensor, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    chosen = [] if axes is None else distinct_axes(axes, x.rank)
    chosen = chosen if chosen or noop_with_empty_axes else list(range(x.rank))
    result = reducer(x, chosen).to(x.dtype)
    return (
        result if keepdims else result.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in chosen))
    )


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce(x, axes, Reduction.SUM)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return mean_over(x, axes) if x.dtype == FLOAT32 else _sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _extreme(reduction: Reduction, x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce(x.to(UINT8) if x.dtype == BOOL else x, axes, reduction)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = _real(x)
    x.settle()
    top = reduce(x, axes, Reduction.MAX)
    shift = apply("where", apply("less", apply("absolute", top), math.inf, dtype=BOOL), top, 0, mixed=True)
    return function("log", _sum(function("exp", x - shift), axes)) + shift


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else x.to(FLOAT32)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": functools.partial(_extreme, Reduction.MAX),
    "ReduceMin": functools.partial(_extreme, Reduction.MIN),
    "ReduceProd": lambda x, axes: reduce(x, axes, Reduction.PRODUCT),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL1": lambda x, axes: _sum(apply("absolute", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", _real(_sum(x * x, axes))),
    "ReduceLogSum": lambda x, axes: function("log", _real(_sum(x, axes))),
    "ReduceLogSumExp": _log_sum_exp,
}
for _op, _reducer in _REDUCERS.items():
    operator(_op)(functools.partial(_reduce, _reducer))
