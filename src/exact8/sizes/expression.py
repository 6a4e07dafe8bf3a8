"""The open size, with Python's operators for integers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .polynomials import Polynomial

if TYPE_CHECKING:
    from .scope import SizeScope

    _Integer = int
else:
    _Integer = object  # Native code would read a real `int` without leaving a guard.


def _binary(name: str, plain: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    """The scope's method of this name for integers. With a float, the size is pinned."""

    def method(self: OpenSize, other: Any) -> Any:
        if type(other) is not int and type(other) is not OpenSize:
            if isinstance(other, np.integer | bool):
                other = int(other)
            elif isinstance(other, float | np.floating):
                return plain(other, int(self)) if reflected else plain(int(self), other)
            else:
                return NotImplemented
        combine = getattr(self.scope, name)
        return combine(other, self) if reflected else combine(self, other)

    return method


def _pinning(plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator that has no open form, and its reflection."""
    return lambda self, other: plain(int(self), other), lambda self, other: plain(other, int(self))


class OpenSize(_Integer):
    """A polynomial of its scope's atoms. A scope makes only one object for each."""

    terms: Polynomial
    scope: SizeScope
    serial: int
    """Its number in the scope."""
    example: int
    """Its value for the inputs that are being planned."""

    def __init__(self, scope: SizeScope, terms: Polynomial, serial: int, example: int) -> None:
        self.scope, self.terms, self.serial, self.example = scope, terms, serial, example

    __add__ = __radd__ = _binary("add", operator.add)
    __mul__ = __rmul__ = _binary("multiply", operator.mul)
    __sub__ = _binary("subtract", operator.sub)
    __rsub__ = _binary("subtract", operator.sub, reflected=True)
    __floordiv__ = _binary("floor_divide", operator.floordiv)
    __rfloordiv__ = _binary("floor_divide", operator.floordiv, reflected=True)
    __mod__ = _binary("remainder", operator.mod)
    __rmod__ = _binary("remainder", operator.mod, reflected=True)

    __eq__ = _binary("is_equal", operator.eq)  # Python derives `!=`.
    __ge__ = _binary("is_at_least", operator.ge)
    __le__ = _binary("is_at_least", operator.ge, reflected=True)
    __lt__ = _binary("is_less", operator.lt)
    __gt__ = _binary("is_less", operator.lt, reflected=True)

    __truediv__, __rtruediv__ = _pinning(operator.truediv)
    __pow__, __rpow__ = _pinning(operator.pow)

    def __neg__(self) -> int:
        return self.scope.multiply(self, -1)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self.scope.pin(self)

    __int__ = __index__

    def __hash__(self) -> int:
        return hash(int(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __repr__(self) -> str:
        """For a message about the example."""
        return format(self)

    def __format__(self, specification: str) -> str:
        self.scope.was_shown = True
        return format(self.example, specification)
