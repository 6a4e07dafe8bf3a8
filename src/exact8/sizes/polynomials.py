"""Polynomials with integer coefficients. Their variables are numbered."""

from __future__ import annotations

import math
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]
"""The variables of a product, sorted. The empty one is the constant term's."""
Polynomial: TypeAlias = dict[Monomial, int]
"""No coefficient is 0."""


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """`a + factor * b`."""
    total = dict(a)
    for monomial, coefficient in b.items():
        if summed := total.pop(monomial, 0) + factor * coefficient:
            total[monomial] = summed
    return total


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for first, factor in a.items():
        total = add(total, {tuple(sorted(first + second)): other for second, other in b.items()}, factor)
    return total


def leading(polynomial: Polynomial) -> Monomial:
    if len(polynomial) == 1:
        return next(iter(polynomial))
    return max(polynomial, key=lambda monomial: (len(monomial), monomial[::-1]))


def divide(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """None if something would be left over."""
    result: Polynomial = {}
    head = leading(divisor)
    while dividend:
        top = leading(dividend)
        rest = list(top)
        for variable in head:
            if variable not in rest:
                return None
            rest.remove(variable)
        coefficient, remainder = divmod(dividend[top], divisor[head])
        if remainder:
            return None
        result[tuple(rest)] = coefficient
        dividend = add(dividend, multiply({tuple(rest): coefficient}, divisor), -1)
    return result


def primitive(polynomial: Polynomial) -> tuple[Polynomial, int, int]:
    """A part, a factor and a constant, such that it is `part * factor + constant`. It is not a constant itself.

    Polynomials that differ only by a factor and a constant have the same part.
    """
    varying = {monomial: coefficient for monomial, coefficient in polynomial.items() if monomial}
    factor = math.gcd(*varying.values()) * (1 if varying[leading(varying)] > 0 else -1)
    return {monomial: value // factor for monomial, value in varying.items()}, factor, polynomial.get((), 0)
