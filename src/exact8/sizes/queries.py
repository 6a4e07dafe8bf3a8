"""What can be asked of a size, open or not, without leaving a guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .expression import OpenSize
from .scope import UNBOUNDED, SizeScope, example_of


def _scope(a: int, b: int) -> SizeScope | None:
    return a.scope if type(a) is OpenSize else b.scope if type(b) is OpenSize else None


def is_open(*sizes: object) -> bool:
    return OpenSize in map(type, sizes)


def same(a: int, b: int) -> bool:
    """Whether they are equal in every run. If not, they may still be equal in some."""
    if a is b:
        return True
    scope = a.scope if type(a) is OpenSize else b.scope if type(b) is OpenSize else None
    if scope is None:
        return a == b
    return example_of(a) == example_of(b) and scope.bounds(a - b) == (0, 0)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def surely_at_least(a: int, b: int) -> bool:
    scope = _scope(a, b)
    return scope.bounds(a - b)[0] >= 0 if scope else a >= b


def minimum(a: int, b: int) -> int:
    scope = _scope(a, b)
    return scope.minimum(a, b) if scope else min(a, b)


def maximum(a: int, b: int) -> int:
    scope = _scope(a, b)
    return scope.maximum(a, b) if scope else max(a, b)


def quotient(a: int, b: int) -> int | None:
    """`a / b`, if it is whole in every run."""
    if scope := _scope(a, b):
        return scope.quotient(a, b)
    return a // b if b and not a % b else None


def typical(size: int) -> int:
    """A likely value, for a choice that is right for every value."""
    return size.scope.typical(size) if type(size) is OpenSize else size


def derived(function: Callable[..., int], *sizes: int, least: int = -UNBOUNDED) -> int:
    """What a pure function of integers gives, which is never under `least`.

    Each new shape calls it, so it must be quick and never raise. It suits tuning, whose results nothing compares.
    """
    for size in sizes:
        if type(size) is OpenSize:
            return size.scope.apply(function, sizes, (least, UNBOUNDED))
    return function(*sizes)


def one_if_at_least(a: int, b: int) -> int:
    """1 in the runs where `a >= b`, and 0 in the others."""
    return minimum(maximum(a - b + 1, 0), 1)
