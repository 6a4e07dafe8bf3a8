"""Replaces a costly function of one 8-bit code, such as a quantized SiLU, by a table of its 256 results.

A kernel fills the table from the formula itself, so the bits are the same.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exact8.isa import Isa
from exact8.jit import F32, I32, U8
from exact8.numerics import Array
from exact8.runtime import Program
from exact8.sizes import is_open

from ..view import View
from .elementwise import elementwise_step
from .terms import PLAIN_OPERATIONS, ROUNDER_BITS, Term, in_order

_CODES = 256
# A lookup takes about as long as this many plain operations. Any other operation costs half a lookup.
_LOOKUP_COST = 16


class _Span(NamedTuple):
    """The whole numbers that a rounded float can be."""

    low: float
    high: float


def with_tables(isa: Isa, formula: Term) -> Term:
    terms = in_order(formula)
    if not any(term.inputs and _is_code(term) for term in terms) or _cost(terms) < _LOOKUP_COST:
        return formula
    # For each term, the one code that it follows from, or else itself. A constant has none.
    sources: dict[Term, set[Term]] = {}
    for term in terms:
        found = set().union(*(sources[source] for source in term.inputs))
        is_tabular = len(found) == 1 and _is_code(*found)
        sources[term] = found if is_tabular or _is_constant(term) or (term.inputs and not found) else {term}
    return _rewrite(isa, formula, sources, {})


def _rewrite(isa: Isa, term: Term, sources: dict[Term, set[Term]], done: dict[Term, Term]) -> Term:
    if term not in done:
        source = next(iter(sources[term]), term)
        if source is not term and _is_code(term) and _cost(in_order(term)) - _cost(in_order(source)) >= _LOOKUP_COST:
            done[term] = _look_up(isa, term, source, _rewrite(isa, source, sources, done))
        else:
            inputs = tuple(_rewrite(isa, each, sources, done) for each in term.inputs)
            done[term] = Term(term.operation, term.type, inputs, term.view)
    return done[term]


def _cost(terms: dict[Term, int]) -> int:
    return sum([1 if term.operation in PLAIN_OPERATIONS else _LOOKUP_COST // 2 for term in terms if term.inputs])


def _is_constant(term: Term) -> bool:
    view = term.view
    if view is None or term.operation == "index":
        return False
    return not view.shape and view.ref.buffer == 0 and not is_open(view.ref.offset)


def _span(term: Term) -> _Span | None:
    if term.operation != "round_half_even" or term.type != F32 or term.inputs[0].operation != "clamp":
        return None
    bounds = term.inputs[0].inputs[1:]
    if not all(map(_is_constant, bounds)):
        return None
    low, high = (float(np.rint(bound.view.scalar())) for bound in bounds if bound.view)
    return _Span(low, high) if -_CODES <= low <= high < low + _CODES <= 2 * _CODES else None


def _is_code(term: Term) -> bool:
    return term.type.bits == 8 or _span(term) is not None


def _look_up(isa: Isa, function: Term, source: Term, rewritten_source: Term) -> Term:
    arguments: Array = np.arange(_CODES, dtype=np.uint8)
    if span := _span(source):
        value, low, _ = rewritten_source.inputs[0].inputs
        index = value.apply("to_codes", low, Term.constant(-span.low - ROUNDER_BITS, I32), type=U8)
        arguments = np.minimum(np.arange(_CODES) + span.low, span.high)
    else:
        index = rewritten_source.to(U8)
    results = function.replacing(source, Term.constant(arguments, source.type))
    result_span, table = _span(function), np.empty(_CODES, np.uint8)
    codes = ((results - result_span.low).to(I32) if result_span else results).to(U8)
    Program([elementwise_step(isa, codes, View.of(table), 1)], 0, 1).bind().run()
    found = index.apply("look_up", Term.table(table))
    return found.to(I32).to(F32) + result_span.low if result_span else found.to(function.type)
