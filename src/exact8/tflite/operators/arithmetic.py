"""Functions of several tensors, with broadcasting."""

from __future__ import annotations

import functools

import numpy as np

from exact8.graph.operators import elementwise
from exact8.graph.tracing.tensor import BOOL, FLOAT32, INT32, UINT8, Tensor, apply, require
from exact8.graph.tracing.trace import Trace
from exact8.numerics import Array

from .. import integers
from ..fitting import WeightedSum, fit
from ..integers import Multiplier
from ..model import CODES, Declaration, Operation
from .stages import (
    activated,
    as_stored,
    centred,
    code_bounds,
    every_code,
    fused_bounds,
    ratio_of,
    requantized,
    rescaled,
    to_output,
)
from .table import ANY, FLOAT, INDICES, NUMBERS, builtin

_SUM_HEADROOM, _SQUARE_HEADROOM, _COMPARISON_HEADROOM = 20, 7, 8
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def _pair(a: Tensor, b: Tensor, operation: Operation) -> list[tuple[Tensor, Declaration]]:
    """Only one can be a layer's output stage. The other is best stored now, while it is bytes."""
    require(a.dtype, b)
    pair = [(a, operation.input(0)), (b, operation.input(1))]
    if all(as_stored(*each)[0].is_pending for each in pair):
        b.settle()
    return pair


def _on_one_scale(a: Tensor, b: Tensor, operation: Operation, headroom: int, unit: float) -> list[Tensor]:
    """In steps of `unit / 2^headroom`."""
    return [
        rescaled(centred(x, declared) * (1 << headroom), Multiplier.of(float(declared.scale) / unit))
        for x, declared in _pair(a, b, operation)
    ]


def _twice_the_larger_scale(operation: Operation) -> float:
    return 2 * float(max(operation.input(0).scale, operation.input(1).scale))


@builtin("ADD", "SUB", types=NUMBERS, elementwise=True)
def add(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    name = "add" if operation.code == "ADD" else "subtract"
    if a.dtype not in CODES:
        return activated(apply(name, a, b), operation)
    unit = _twice_the_larger_scale(operation)
    ratio = Multiplier.of(unit / (2**_SUM_HEADROOM * float(operation.output.scale)))
    fitted = Trace.current().remember(("sum", operation), lambda: _as_weighted_sum(operation, unit, ratio))
    if fitted is None:
        return requantized(apply(name, *_on_one_scale(a, b, operation, _SUM_HEADROOM, unit)), ratio, operation, 1 << 29)
    terms, offset = [], fitted.offset
    for (x, declared), weight in zip(_pair(a, b, operation), (fitted.first, fitted.second), strict=True):
        codes, zero_point = as_stored(x, declared)
        terms.append(codes.to(INT32) * weight)
        offset -= weight * (zero_point - declared.zero_point)
    total = apply("shift_right", terms[0] + terms[1] + np.int64(offset).astype(INT32), fitted.places)
    return to_output(lambda lift: total + (fitted.middle + lift), operation)


def _as_weighted_sum(operation: Operation, unit: float, ratio: Multiplier) -> WeightedSum | None:
    (a, b), output, sign = map(operation.input, (0, 1)), operation.output, 1 if operation.code == "ADD" else -1
    codes = np.arange(a.limits[0], a.limits[1] + 1)
    first, second = (Multiplier.of(float(x.scale) / unit).times(codes - x.zero_point << _SUM_HEADROOM) for x in (a, b))
    slopes = float(a.scale) / float(output.scale), sign * float(b.scale) / float(output.scale)
    results = ratio.times(first[:, None] + sign * second) + output.zero_point
    return fit(codes, results, slopes, code_bounds(output, *fused_bounds(operation)))


@builtin("MUL", types=NUMBERS, elementwise=True)
def multiply(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    if a.dtype not in CODES:
        return activated(a * b, operation)
    first, second = _pair(a, b, operation)
    ratio = ratio_of(operation, first[1].scale, second[1].scale)
    return requantized(centred(*first) * centred(*second), ratio, operation, 1 << 16)


@builtin("SQUARED_DIFFERENCE", types=(*FLOAT, "int8", "int32"), elementwise=True)
def squared_difference(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    if a.dtype not in CODES:
        return (difference := a - b) * difference
    unit = _twice_the_larger_scale(operation)
    difference = apply("subtract", *_on_one_scale(a, b, operation, _SQUARE_HEADROOM, unit))
    ratio = Multiplier.of(unit * unit / (4**_SQUARE_HEADROOM * float(operation.output.scale)))
    return requantized(difference * difference, ratio, operation, 1 << 30)


@builtin("DIV", types=NUMBERS, elementwise=True)
def divide(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    if a.dtype not in CODES:
        return activated(a / b, operation)
    require(a.dtype, b)
    pairs = a.to(UINT8).to(np.uint16) * 256 + b.to(UINT8).to(np.uint16)
    return pairs.looked_up(Trace.current().remember(("quotients", operation), lambda: _quotients(operation)))


def _quotients(operation: Operation) -> Array:
    """For each pair of codes. A divisor of zero, which LiteRT refuses, gives the limit with the dividend's sign."""
    (a, b), output = map(operation.input, (0, 1)), operation.output
    dividends, divisors = (every_code(a) - a.zero_point)[:, None], every_code(b) - b.zero_point
    signed, inverse = np.where(divisors < 0, -dividends, dividends), integers.reciprocal(np.abs(divisors).clip(1))
    headroom = 31 - np.frexp(np.where(signed < 0, ~signed, signed))[1].astype(np.int64)
    by = Multiplier.of(float(a.scale) / (float(b.scale) * float(output.scale))).shifted(inverse.exponent - headroom)
    quotients = integers.product(signed << headroom, inverse.fraction)
    # The reference shifts an int32 by as much as it takes, and 64-bit CPUs take that modulo 32.
    wrapped = (unshifted := integers.product(quotients, by.fraction)) >> -by.exponent % 32
    steps = np.where(by.exponent > -32, by.times(quotients), wrapped + (unshifted >= 0))
    steps = np.where(divisors == 0, dividends * 256, steps)
    codes = np.clip((steps + output.zero_point).astype(INT32), *code_bounds(output, *fused_bounds(operation)))
    return np.asarray(codes).astype(output.dtype).ravel()


@builtin("FLOOR_MOD", types=(*FLOAT, *INDICES), elementwise=True)
def floor_mod(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    return apply("float_remainder" if a.dtype == FLOAT32 else "remainder", a, b)


@builtin("FLOOR_DIV", types=(*FLOAT, *INDICES), elementwise=True)
def floor_divide(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    return apply("floor", a / b) if a.dtype == FLOAT32 else (a - apply("remainder", a, b)) / b


@builtin("POW", types=(*FLOAT, "int32"), elementwise=True)
def power(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    return elementwise.power(a, b)


@builtin("MAXIMUM", "MINIMUM", types=(*NUMBERS, "int16"), elementwise=True)
@builtin("LOGICAL_AND", "LOGICAL_OR", types=["bool"], elementwise=True)
def on_raw_values(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    return apply(operation.code.lower(), a, b)


@builtin("ADD_N", types=(*FLOAT, "int32"), elementwise=True)
def add_all(first: Tensor, *others: Tensor, operation: Operation) -> Tensor:
    return functools.reduce(Tensor.__add__, others, first)


@builtin(*_COMPARISONS, types=(*NUMBERS, "bool"), elementwise=True)
def compare(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    if a.dtype in CODES and operation.input().scales.size:
        a, b = _on_one_scale(a, b, operation, _COMPARISON_HEADROOM, 1)
    result = apply(operation.code.removeprefix("NOT_").lower(), a, b, dtype=BOOL)
    return apply("logical_not", result) if operation.code == "NOT_EQUAL" else result


@builtin("SELECT", "SELECT_V2", types=ANY, position=1)
def select(condition: Tensor, a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    """In the older form, a vector chooses along the first axis."""
    if operation.code == "SELECT" and condition.rank == 1 < a.rank:
        condition = condition.reshape((*condition.shape, *(1,) * (a.rank - 1)))
    return elementwise.where(condition, a, b)
