"""Turns a scope's guards and sizes into one Python function of its symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .expression import OpenSize
from .scope import SizeScope, floor_or_zero

_MAX_CHAIN = 32
"""Python's compiler recurses for each `+`."""


class SizeFunction:
    """Its source holds only numbers and numbered names."""

    evaluate: Callable[..., list[int] | None]
    """From the symbols, in the order that they were made, to the sizes. None if a guard fails."""

    def __init__(self, scope: SizeScope, sizes: Iterable[int]) -> None:
        self._atoms, self._lines = scope.atoms, list[str]()
        self._names: dict[str, Any] = {}
        symbols = [index for index, atom in enumerate(scope.atoms) if atom.function is None]
        self._defined = set(symbols)
        for size, relation, number in scope.guards:
            self._lines.append(f"if not {self._expression(size)} {relation} {number}: return None")
        self._lines.append(f"return [{', '.join(map(self._expression, sizes))}]")
        parameters = ", ".join(f"a{index}" for index in symbols)
        exec("\n ".join([f"def evaluate({parameters}):", *self._lines]), self._names)
        self.evaluate = self._names.pop("evaluate")

    def _expression(self, size: int) -> str:
        """Defines the atoms that it needs first."""
        needed, pending = set[int](), [size]
        while pending:
            if isinstance(each := pending.pop(), OpenSize):
                atoms = {atom for monomial in each.terms for atom in monomial} - self._defined - needed
                needed |= atoms
                pending += [argument for atom in atoms for argument in self._atoms[atom].arguments]
        self._lines += [f"a{atom} = {self._definition(atom)}" for atom in sorted(needed)]
        self._defined |= needed
        return _spelled(size)

    def _definition(self, index: int) -> str:
        function, arguments = self._atoms[index].function, [*map(_spelled, self._atoms[index].arguments)]
        if function is floor_or_zero:
            return "({}) // ({})".format(*arguments)
        if function in (min, max) and len(arguments) == 2:  # A call would take longer than all the rest.
            return "x if (x := {}) {} (y := {}) else y".format(arguments[0], "<>"[function is max], arguments[1])
        self._names[f"f{index}"] = function
        return f"f{index}({', '.join(arguments)})"


def _spelled(size: int) -> str:
    if not isinstance(size, OpenSize):
        return str(int(size))
    terms = [
        "*".join([str(coefficient)] * (coefficient != 1 or not monomial) + [f"a{atom}" for atom in monomial])
        for monomial, coefficient in size.terms.items()
    ]
    return " + ".join(terms) if len(terms) <= _MAX_CHAIN else f"sum([{', '.join(terms)}])"
