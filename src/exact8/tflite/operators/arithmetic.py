"""Functions of several tensors, with broadcasting."""

from __future__ import annotations

import functools

import numpy as np

from exact8.graph.operators import elementwise
from exact8.graph.tracing.tensor import BOOL, FLOAT32, Tensor, apply, require

from ..integers import Multiplier
from ..model import CODES, Declaration, Operation
from .stages import activated, centred, requantized, rescaled
from .table import ANY, FLOAT, INDICES, NUMBERS, builtin

_SUM_HEADROOM, _SQUARE_HEADROOM, _COMPARISON_HEADROOM = 20, 7, 8
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def _on_one_scale(a: Tensor, b: Tensor, operation: Operation, headroom: int, unit: float) -> list[Tensor]:
    """In steps of `unit / 2^headroom`."""
    require(a.dtype, b)

    def steps(x: Tensor, declared: Declaration) -> Tensor:
        if (ratio := float(declared.scale) / unit) == 0.5:  # The usual case for one of the two, and exact.
            return centred(x, declared) * (1 << headroom - 1)
        return rescaled(centred(x, declared) * (1 << headroom), Multiplier.of(ratio))

    return [steps(a, operation.input(0)), steps(b, operation.input(1))]


def _twice_the_larger_scale(operation: Operation) -> float:
    return 2 * float(max(operation.input(0).scale, operation.input(1).scale))


@builtin("ADD", "SUB", types=NUMBERS, elementwise=True)
def add(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    name = "add" if operation.code == "ADD" else "subtract"
    if a.dtype not in CODES:
        return activated(apply(name, a, b), operation)
    unit = _twice_the_larger_scale(operation)
    total = apply(name, *_on_one_scale(a, b, operation, _SUM_HEADROOM, unit))
    return requantized(
        total, Multiplier.of(unit / (2**_SUM_HEADROOM * float(operation.output.scale))), operation, 1 << 29
    )


@builtin("MUL", types=NUMBERS, elementwise=True)
def multiply(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    if a.dtype not in CODES:
        return activated(a * b, operation)
    require(a.dtype, b)
    (first, second), wide = map(operation.input, (0, 1)), np.float64 if operation.is_micro else np.float32
    ratio = Multiplier.of(wide(first.scale) * second.scale / operation.output.scale)
    return requantized(centred(a, first) * centred(b, second), ratio, operation, 1 << 16)


@builtin("SQUARED_DIFFERENCE", types=(*FLOAT, "int8", "int32"), elementwise=True)
def squared_difference(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    if a.dtype not in CODES:
        return (difference := a - b) * difference
    unit = _twice_the_larger_scale(operation)
    difference = apply("subtract", *_on_one_scale(a, b, operation, _SQUARE_HEADROOM, unit))
    ratio = Multiplier.of(unit * unit / (4**_SQUARE_HEADROOM * float(operation.output.scale)))
    return requantized(difference * difference, ratio, operation, 1 << 30)


@builtin("DIV", types=(*FLOAT, *INDICES), elementwise=True)
def divide(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    return activated(a / b, operation)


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
