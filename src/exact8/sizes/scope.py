"""The open sizes of one plan: how they combine, what is known of them, and the guards that made it known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from . import polynomials
from .expression import OpenSize
from .polynomials import Polynomial

Relation: TypeAlias = Literal["==", "!=", "<=", ">="]
Bounds: TypeAlias = tuple[int, int]

# Past these a product stays unexpanded, and a bound counts as none.
_MAX_TERMS, _MAX_DEGREE, UNBOUNDED = 64, 8, 1 << 512
_TYPICAL_SIZE = 32


class Atom(NamedTuple):
    """A variable of the polynomials: a function of earlier sizes, or without one, a size that each run gives."""

    function: Callable[..., int] | None
    arguments: tuple[int, ...]
    example: int
    typical: int


class Guard(NamedTuple):
    size: OpenSize
    relation: Relation
    number: int


class SizeScope:
    """Belongs to the thread that is planning."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: list[Guard] = []
        """In order. Each expression is defined wherever the guards before it hold."""
        self.replacements: dict[int, int] = {}
        """The symbols that a guard has shown to be a constant, or a polynomial of the others."""
        self.subject: object = None
        """What is being planned, to be named if it pins a size."""
        self.pinned_by: list[object] = []
        self.was_shown = False
        """Whether a message has given an open size, and so is about the example alone."""
        self._atom_bounds: list[Bounds] = []
        self._part_bounds: dict[int, Bounds] = {}
        self._sizes: dict[frozenset[object], OpenSize] = {}
        self._applied: dict[tuple[object, ...], int] = {}
        # Every layer of a model repeats the same arithmetic, and asks the same questions.
        self._results: dict[tuple[object, ...], int] = {}
        self._bounds: dict[int, Bounds] = {}
        self._resolved: dict[int, int] = {}

    def symbol(self, example: int, low: int, high: int) -> OpenSize:
        """A size that each run gives, from `low` to `high`."""
        return self._new_atom(Atom(None, (), example, example if example > 1 else _TYPICAL_SIZE), (low, high))

    def close(self) -> None:
        """Free what only planning needs. The sizes that a plan keeps are just names from now on."""
        vars(self).clear()

    def add(self, a: int, b: int) -> int:
        return self._memoized(SizeScope._add, a, b)

    def subtract(self, a: int, b: int) -> int:
        return 0 if a is b else self._memoized(SizeScope._subtract, a, b)

    def multiply(self, a: int, b: int) -> int:
        return self._memoized(SizeScope._multiply, a, b)

    def floor_divide(self, a: int, b: int) -> int:
        return self._memoized(SizeScope._floor_divide, a, b)

    def remainder(self, a: int, b: int) -> int:
        return self._memoized(SizeScope._remainder, a, b)

    def minimum(self, a: int, b: int) -> int:
        return self._memoized(SizeScope._minimum, a, b)

    def maximum(self, a: int, b: int) -> int:
        return self._memoized(SizeScope._maximum, a, b)

    def is_equal(self, a: int, b: int) -> bool:
        return a is b or bool(self._memoized(SizeScope._is_equal, a, b))

    def is_at_least(self, a: int, b: int) -> bool:
        return bool(self._memoized(SizeScope._is_at_least, a, b))

    def is_less(self, a: int, b: int) -> bool:
        return not self.is_at_least(a, b)

    def pin(self, size: OpenSize) -> int:
        low, high = self.bounds(size)
        if low != high:
            self.note_pin()
            self.is_equal(size, size.example)
        return size.example

    def note_pin(self) -> None:
        if self.subject not in self.pinned_by:
            self.pinned_by.append(self.subject)

    def apply(self, function: Callable[..., int], arguments: tuple[int, ...], bounds: Bounds) -> int:
        """A size that a pure function gives, for any arguments."""
        key = (function, *map(_key, arguments))
        if key not in self._applied:
            example, typical = function(*map(example_of, arguments)), function(*map(self.typical, arguments))
            self._applied[key] = self._new_atom(Atom(function, arguments, example, typical), bounds)
        return self._applied[key]

    def quotient(self, a: int, b: int) -> int | None:
        """`a / b`, if that is a polynomial."""
        divisor = _terms(self.resolve(b))
        terms = polynomials.divide(_terms(self.resolve(a)), divisor) if divisor else None
        return None if terms is None else self._size(terms)

    def typical(self, size: int) -> int:
        """Its value when no open axis is 0 or 1."""
        size, atoms = self.resolve(size), self.atoms
        if type(size) is not OpenSize:
            return size
        return sum([c * math.prod([atoms[atom].typical for atom in m]) for m, c in size.terms.items()])

    def bounds(self, size: int) -> Bounds:
        size = self.resolve(size)
        if not isinstance(size, OpenSize):
            return size, size
        if size.serial not in self._bounds:
            low, high = self._interval(size)
            terms, factor, constant = polynomials.primitive(size.terms)
            part = self._sizes.get(frozenset(terms.items()))
            if part is not None and part.serial in self._part_bounds:
                low, high = sorted(bound * factor + constant for bound in self._bounds_of_part(part))
            self._bounds[size.serial] = low, high
        return self._bounds[size.serial]

    def resolve(self, size: int) -> int:
        """Without the symbols that have been replaced."""
        if not self.replacements or not isinstance(size, OpenSize):
            return size
        if size.serial not in self._resolved:
            total: Polynomial = {}
            for monomial, coefficient in size.terms.items():
                term = {tuple([atom for atom in monomial if atom not in self.replacements]): coefficient}
                for atom in filter(self.replacements.__contains__, monomial):
                    term = polynomials.multiply(term, _terms(self.resolve(self.replacements[atom])))
                total = polynomials.add(total, term)
            self._resolved[size.serial] = self._size(total)
        return self._resolved[size.serial]

    def _memoized(self, method: Callable[[SizeScope, int, int], int], a: int, b: int) -> int:
        key = (method, (a.serial,) if type(a) is OpenSize else a, (b.serial,) if type(b) is OpenSize else b)
        if (result := self._results.get(key)) is None:
            result = self._results[key] = method(self, self.resolve(a), self.resolve(b))
        return result

    def _size(self, terms: Polynomial) -> int:
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._sizes:
            example = sum([c * math.prod([self.atoms[atom].example for atom in m]) for m, c in terms.items()])
            self._sizes[key] = OpenSize(self, terms, len(self._sizes), example)
        return self._sizes[key]

    def _new_atom(self, atom: Atom, bounds: Bounds) -> OpenSize:
        self.atoms.append(atom)
        self._atom_bounds.append((max(bounds[0], -UNBOUNDED), min(bounds[1], UNBOUNDED)))
        size = self._size({(len(self.atoms) - 1,): 1})
        assert isinstance(size, OpenSize)
        return size

    def _add(self, a: int, b: int) -> int:
        return self._size(polynomials.add(_terms(a), _terms(b)))

    def _subtract(self, a: int, b: int) -> int:
        return self._size(polynomials.add(_terms(a), _terms(b), -1))

    def _multiply(self, a: int, b: int) -> int:
        if type(a) is not OpenSize or type(b) is not OpenSize:
            size, factor = (a, b) if type(a) is OpenSize else (b, a)
            return self._size({monomial: c * factor for monomial, c in _terms(size).items()}) if factor else 0
        first, second = a.terms, b.terms
        degrees = [max(map(len, terms), default=0) for terms in (first, second)]
        if len(first) * len(second) > _MAX_TERMS or sum(degrees) > _MAX_DEGREE:
            return self.apply(operator.mul, (a, b), _product(self.bounds(a), self.bounds(b)))
        return self._size(polynomials.multiply(first, second))

    def _floor_divide(self, a: int, b: int) -> int:
        if b == 0:
            raise ZeroDivisionError("a size is divided by 0")
        if b < 0:
            return self.floor_divide(-a, -b)
        if isinstance(b, OpenSize):
            if (exact := self.quotient(a, b)) is not None:
                return exact
            least, most = self.bounds(b)
            ends = [bound // divisor for bound in self.bounds(a) for divisor in (max(least, 1), most)]
            return self.apply(floor_or_zero, (a, b), (min(ends), max(ends)))
        whole = {m: c // b for m, c in _terms(a).items() if c // b and (c % b == 0 or not m)}
        rest = self._size(polynomials.add(_terms(a), whole, -b))
        if not isinstance(rest, OpenSize):
            return self._size(whole)
        if rest.terms[polynomials.leading(rest.terms)] < 0:  # So that a ceiling has one form, however it is spelled.
            return self._size(whole) - self.floor_divide(b - 1 - rest, b)
        low, high = (bound // b for bound in self.bounds(rest))
        return self._size(whole) + (low if low == high else self.apply(floor_or_zero, (rest, b), (low, high)))

    def _remainder(self, a: int, b: int) -> int:
        return a - self.floor_divide(a, b) * b

    def _minimum(self, a: int, b: int) -> int:
        low, high = self.bounds(a - b)
        (a_low, a_high), (b_low, b_high) = self.bounds(a), self.bounds(b)
        return b if low >= 0 else a if high <= 0 else self.apply(min, (a, b), (min(a_low, b_low), min(a_high, b_high)))

    def _maximum(self, a: int, b: int) -> int:
        low, high = self.bounds(a - b)
        (a_low, a_high), (b_low, b_high) = self.bounds(a), self.bounds(b)
        return a if low >= 0 else b if high <= 0 else self.apply(max, (a, b), (max(a_low, b_low), max(a_high, b_high)))

    def _is_equal(self, a: int, b: int) -> bool:
        difference = self.resolve(a - b)
        if not isinstance(difference, OpenSize):
            return difference == 0
        part, factor, constant = self._split(difference)
        (number, remainder), (low, high) = divmod(-constant, factor), self._bounds_of_part(part)
        if remainder or not low <= number <= high:
            return False
        if low == high:
            return True
        if part.example == number:
            self._guard(part, "==", number)
        elif number == low:
            self._guard(part, ">=", number + 1)
        else:
            self._guard(part, "!=", number)
        return part.example == number

    def _is_at_least(self, a: int, b: int) -> bool:
        difference = self.resolve(a - b)
        low, high = self.bounds(difference)
        if low >= 0 or high < 0:
            return low >= 0
        assert isinstance(difference, OpenSize)
        holds = difference.example >= 0
        part, factor, constant = self._split(difference)
        if not holds:
            factor, constant = -factor, -constant - 1
        if factor > 0:
            self._guard(part, ">=", -(constant // factor))
        else:
            self._guard(part, "<=", constant // -factor)
        return holds

    def _split(self, size: OpenSize) -> tuple[OpenSize, int, int]:
        terms, factor, constant = polynomials.primitive(size.terms)
        part = self._size(terms)
        assert isinstance(part, OpenSize)
        return part, factor, constant

    def _interval(self, size: OpenSize) -> Bounds:
        low = high = 0
        for monomial, coefficient in size.terms.items():
            term = coefficient, coefficient
            for atom in monomial:
                term = _product(term, self._atom_bounds[atom])
            low, high = low + term[0], high + term[1]
        return low, high

    def _bounds_of_part(self, part: OpenSize) -> Bounds:
        (low, high), known = self._interval(part), self._part_bounds.get(part.serial)
        return (max(low, known[0]), min(high, known[1])) if known else (low, high)

    def _guard(self, part: OpenSize, relation: Relation, number: int) -> None:
        """Record what holds for the example, and from now on take it as known."""
        self.guards.append(Guard(part, relation, number))
        if relation == "!=":
            return
        low, high = self._bounds_of_part(part)
        low, high = low if relation == "<=" else number, high if relation == ">=" else number
        self._part_bounds[part.serial] = low, high
        self._bounds.clear()
        if len(part.terms) == 1:
            (monomial,) = part.terms
            if len(monomial) == 1:
                self._atom_bounds[monomial[0]] = low, high
            elif low > 0:
                for atom in monomial:
                    if self._atom_bounds[atom][0] == 0:
                        self._atom_bounds[atom] = 1, self._atom_bounds[atom][1]
        if low == high:
            self._replace_a_symbol(part, low)

    def _replace_a_symbol(self, part: OpenSize, number: int) -> None:
        """Solve `part == number` for the last symbol that allows it, so that equal sizes have one form."""
        used = [atom for monomial in part.terms for atom in monomial]
        if any(self.atoms[atom].function for atom in used):
            return
        for atom in sorted(used, reverse=True):
            if used.count(atom) == 1 and (sign := part.terms.get((atom,), 0)) in (1, -1):
                rest = polynomials.add({(atom,): 1}, polynomials.add(part.terms, _terms(number), -1), -sign)
                self.replacements[atom] = self._size(rest)
                self._resolved.clear()
                self._results.clear()
                return


def floor_or_zero(a: int, b: int) -> int:
    """A guard keeps a run's divisor from 0, but not a typical one."""
    return a // b if b else 0


def example_of(size: int) -> int:
    return size.example if isinstance(size, OpenSize) else size


def _key(size: int) -> object:
    return (size.serial,) if isinstance(size, OpenSize) else size


def _terms(size: int) -> Polynomial:
    return size.terms if isinstance(size, OpenSize) else {(): size} if size else {}


def _product(a: Bounds, b: Bounds) -> Bounds:
    if a[0] >= 0 and b[0] >= 0:
        return a[0] * b[0], a[1] * b[1]
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)
