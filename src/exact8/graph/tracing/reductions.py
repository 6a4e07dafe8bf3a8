"""Operations on traced tensors that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Collection

from exact8.jit import F32, Type
from exact8.kernels.formula.elementwise import Evaluator
from exact8.kernels.formula.terms import accumulator, row_value
from exact8.kernels.rows.normalization import Normalize, RowKernel, Softmax, rows_step
from exact8.kernels.rows.reduction import Reduce, Reduction, reduce_step
from exact8.runtime import Step

from .tensor import FLOAT32, Producer, Tensor, require
from .trace import Label, Trace, inverse


def reduce(x: Tensor, axes: Collection[int], reduction: Reduction) -> Tensor:
    """The axes are not negative, and stay with a size of 1. A sum of 8-bit codes is int32."""
    trace, x = Trace.current(), x.plain()
    order = list(x.natural_order())
    places = [place for place, axis in enumerate(order) if axis in axes]
    if not places or places[-1] - places[0] >= len(places):  # They must adjoin in memory.
        order = [axis for axis in order if axis not in axes] + [axis for axis in order if axis in axes]
        places = list(range(x.rank - len(axes), x.rank))
    start, end = (places[0], places[-1] + 1) if places else (x.rank, x.rank)
    source, kernel = x.dense(order), Reduce(trace.isa, Type.of(x.dtype), reduction)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    out = trace.allocate(reduction.accumulator(kernel.element).dtype, shape, order)
    if out.size:
        sizes = math.prod(source.shape[:start]), math.prod(source.shape[start:end]), math.prod(source.shape[end:])
        label = Label(f"reduce {reduction.name.lower()}", "float" if x.dtype.kind == "f" else "integer")
        trace.add(reduce_step(kernel, source.ref, sizes, out.ref, trace.threads), label)
    return Tensor.of(out)


def softmax(x: Tensor, axis: int, *, log: bool = False) -> Tensor:
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    return _by_rows(Softmax(Trace.current().isa, log), "softmax", x.transpose(order), log=log).transpose(inverse(order))


def normalize(x: Tensor, axis: int, epsilon: float, *, centre: bool = True) -> Tensor:
    """To a mean of 0 and a variance of 1, over all axes from `axis` on."""
    rows = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    return _by_rows(Normalize(Trace.current().isa, centre), "normalize", rows, epsilon).reshape(x.shape)


def _by_rows(kernel: RowKernel, name: str, x: Tensor, epsilon: float = 0.0, *, log: bool = False) -> Tensor:
    require(FLOAT32, x)
    threads, x = Trace.current().threads, x.plain()
    # Scores wait, in case a second product follows and all three become one kernel.
    waits = isinstance(kernel, Softmax) and not log and x.waits_for and x.waits_for.factors
    values = None if waits else x.dense()
    term = accumulator(F32) - row_value(F32).apply("log1p") if log else accumulator(F32) * row_value(F32)

    def step(output: Evaluator) -> Step:
        return rows_step(kernel, values or x.dense(), epsilon, output, threads)

    producer = Producer(step, Label(name, "float"), scores=x if waits else None)
    return Tensor.produced(term, FLOAT32, x.shape, producer)
