"""For layers whose weights are int8 and whose inputs are floats, which each run quantizes a row at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exact8.graph.tracing.reductions import reduce
from exact8.graph.tracing.tensor import BOOL, FLOAT32, INT8, INT32, UINT8, Tensor, apply
from exact8.graph.tracing.trace import Trace
from exact8.kernels.rows.reduction import Reduction
from exact8.kernels.rows.symmetric import QuantizeRows, QuantizeUnsignedRows
from exact8.plan.operations import RowQuantization

from ..model import Declaration
from .lifting import is_worth_lifting


class QuantizedRows(NamedTuple):
    codes: Tensor
    scales: Tensor
    zero_points: Tensor


def quantize_rows(x: Tensor, *, is_asymmetric: bool, is_recurrent: bool = False) -> QuantizedRows:
    if is_asymmetric:
        return _over_their_range(x)
    if is_recurrent:
        return _symmetrically_in_formulas(x)
    trace = Trace.current()
    dtype, scheme = (UINT8, QuantizeUnsignedRows) if is_worth_lifting(INT8) else (INT8, QuantizeRows)
    values, codes, scales = x.dense(), trace.allocate(dtype, x.shape), trace.allocate(FLOAT32, (*x.shape[:-1], 1))
    if x.size:
        trace.add(RowQuantization(values, codes.ref, scales, scheme))
    return QuantizedRows(Tensor.of(codes), Tensor.of(scales), Tensor.constant(scheme.zero_point, dtype))


def _symmetrically_in_formulas(x: Tensor) -> QuantizedRows:
    """A recurrence cannot hold the kernel that does this."""
    x.settle()
    largest = reduce(apply("absolute", x), [x.rank - 1], Reduction.MAX)
    largest = apply("where", apply("equal", largest, 0, dtype=BOOL), 127, largest, mixed=True)
    largest.settle()
    steps = apply("nearest_away", apply("clamp", x * (127 / largest), -127, 127), dtype=INT32)
    return QuantizedRows(apply("saturate", steps, dtype=INT8), largest / 127, Tensor.constant(0, INT8))


def _over_their_range(x: Tensor) -> QuantizedRows:
    x.settle()
    low = apply("minimum", reduce(x, [x.rank - 1], Reduction.MIN), 0).to(np.float64)
    high = apply("maximum", reduce(x, [x.rank - 1], Reduction.MAX), 0).to(np.float64)
    is_flat = apply("equal", low, high, dtype=BOOL)
    step = apply("where", is_flat, 1, (high - low) / 255, mixed=True)
    offsets = apply("nearest_away", apply("clamp", -128 - low / step, -128, 127), dtype=INT32)
    scales, zero_points = step.to(FLOAT32), apply("where", is_flat, 0, offsets, mixed=True).to(INT8)
    for each in (scales, zero_points):
        each.settle()
    steps = apply("clamp", zero_points.to(FLOAT32) + x * (1 / scales), -128, 127)
    return QuantizedRows(apply("saturate", apply("nearest_away", steps, dtype=INT32), dtype=INT8), scales, zero_points)


def signed_weights(weights: Tensor, declared: Declaration) -> Tensor:
    """The oldest converters wrote the same bytes as uint8."""
    if declared.dtype.itemsize != 1 or weights.value is None:
        raise TypeError(f"its weights must be float32, or constant and of 8 bits, not {declared.type_name}")
    return Tensor.constant(weights.value.view(INT8), is_static=weights.is_static)
