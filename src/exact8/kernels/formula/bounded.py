"""Rounds to codes in fewer instructions, where a formula's constants prove that the value fits in int32."""

from __future__ import annotations

import math

import numpy as np

from exact8.jit import F32, I32
from exact8.numerics import Array

from .terms import ROUNDER_BITS, Term, in_order

# Far enough below 2^31 for a formula's roundings and a zero point.
_SAFE = 2.0**30
_MAX_READ = 1 << 16


def with_bounded_rounding(formula: Term) -> Term:
    if formula.operation == "look_up":
        return with_bounded_rounding(formula.inputs[0]).apply("look_up", formula.inputs[1])
    if formula.operation != "to_codes":
        return formula
    value, floor, offset = formula.inputs
    floors, offsets = _constant(floor), _constant(offset)
    if floors is None or offsets is None or floors.size != 1 or offsets.size != 1:
        return formula
    zero_point = offsets.item() + ROUNDER_BITS
    if not floors.item() <= formula.type.limits[0] - zero_point or not _magnitude(value) < _SAFE:
        return formula
    whole = value.apply("nearest_int32", type=I32)
    return (whole + zero_point if zero_point else whole).apply("saturate", type=formula.type)


def _constant(term: Term) -> Array | None:
    """An array that has all of its elements, and perhaps others."""
    if (view := term.loaded) is None or view.ref.buffer or not isinstance(values := view.ref.owner, np.ndarray):
        return None
    return values if values.dtype == view.dtype and values.size <= _MAX_READ else None


def _magnitude(formula: Term) -> float:
    """A bound on it, apart from rounding. It is infinite unless the value is sure to be a number."""
    bounds: dict[Term, float] = {}
    for term in in_order(formula):
        bound = _bound(term, [bounds[source] for source in term.inputs])
        if term.type.is_float:
            # Rounding can double a subnormal.
            bounds[term] = max(bound, 2.0**-126) if term.type == F32 and bound < 2.0**100 else math.inf
        else:
            bounds[term] = min(bound, float(max(map(abs, term.type.limits))))
    return bounds[formula]


def _bound(term: Term, inputs: list[float]) -> float:
    match term.operation:
        case "load" if term.type == F32 and (values := _constant(term)) is not None:
            return abs(values.item()) if values.size == 1 else float(np.abs(values).max(initial=0))
        case "load" if term.type == I32 and (values := _constant(term)) is not None and values.size == 1:
            return float(abs(values.item()))
        case "cast" | "convert" if term.type in (F32, I32) and not term.inputs[0].type.is_float:
            return inputs[0]
        case "add" | "subtract" if term.type in (F32, I32):
            return inputs[0] + inputs[1]
        case "multiply" if term.type == F32:
            return inputs[0] * inputs[1]
        case "fma":
            return inputs[0] * inputs[1] + inputs[2]
        case "round_half_even":
            return inputs[0] + 1 if inputs[0] <= 2.0**22 else math.inf
        case "clamp":
            return inputs[1] + inputs[2]
        case "at_most" | "at_least":
            return inputs[0] + inputs[1]
    return math.inf
