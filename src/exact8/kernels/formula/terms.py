"""Formulas: what is computed for each element of a result.

The same formula can be an elementwise operator or the output stage of a matmul or convolution. It is a
graph of `Term`s. Its shape and types decide the kernel; every number in it is a run-time operand.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F16, F32, I32, I64, U8, Pointer, Type, Value
from exact8.numerics import Array
from exact8.runtime import Ref

from ..view import View

TermLike: TypeAlias = "Term | ArrayLike"

Emitter: TypeAlias = Callable[..., Value]
"""Called as `(isa, result's element type, *inputs)`."""

OPERATIONS: dict[str, Emitter] = {}
PLAIN_OPERATIONS = frozenset((
    "add", "subtract", "multiply", "fma", "cast", "convert", "clamp", "at_least", "at_most", "round_half_even",
    "nearest_int32", "nearest_away", "shift_right", "high_product", "rescale_half_up", "rescale_half_away",
))  # fmt: skip
"""Those that take a few instructions, and no branch or memory."""


@dataclass(slots=True, eq=False)
class Term:
    operation: str
    type: Type
    inputs: tuple[Term, ...] = ()
    view: View | None = None

    __array_ufunc__ = None  # NumPy leaves `array * term` to us.

    @staticmethod
    def load(view: View) -> Term:
        """A tensor that broadcasts to the result's shape."""
        return Term("load", Type.of(view.dtype), view=view)

    @staticmethod
    def constant(values: ArrayLike, type: Type) -> Term:
        """A copy of the values, rounded or wrapped to the type."""
        with np.errstate(over="ignore", under="ignore"):
            return Term("load", type, (), View.of(np.asarray(values).astype(f"{type.kind}{type.size}", order="C")))

    @staticmethod
    def table(values: Array) -> Term:
        """The entries for a look-up. Its view is of the first byte, so that it is the same for every element."""
        return Term("table", U8, (), View.of(values.view(np.uint8)[0, ...]))

    @staticmethod
    def index(start: int, step: int, count: int) -> Term:
        """The vector `start + step * position`. Its view's addresses are those numbers, and nothing is read."""
        return Term("index", I64, (), View(Ref(0, start), I64.dtype, (count,), (step,)))

    @property
    def loaded(self) -> View | None:
        """The tensor that it reads, if it does nothing else."""
        return self.view if self.operation == "load" else None

    def apply(self, operation: str, *others: TermLike, type: Type | None = None) -> Term:
        """An operation on this term and others. Arrays among them become constants of this term's type."""
        terms = (other if isinstance(other, Term) else Term.constant(other, self.type) for other in others)
        return Term(operation, type or self.type, (self, *terms))

    def to(self, type: Type) -> Term:
        return self if type == self.type else self.apply("convert", type=type)

    def __add__(self, other: TermLike) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: TermLike) -> Term:
        return self.apply("subtract", other)

    def __mul__(self, other: TermLike) -> Term:
        return self.apply("multiply", other)

    def __truediv__(self, other: TermLike) -> Term:
        return self.apply("divide", other)

    def __rsub__(self, other: ArrayLike) -> Term:
        return Term.constant(other, self.type) - self

    __radd__ = __add__
    __rmul__ = __mul__

    def transposed(self, axes: Sequence[int]) -> Term:
        """The same formula on transposed operands."""
        if list(axes) == list(range(len(axes))):
            return self
        changed: dict[Term, Term] = {}
        for term in in_order(self):
            view = term.view.transpose(axes) if term.view and term.view.shape else term.view
            changed[term] = Term(term.operation, term.type, tuple([changed[source] for source in term.inputs]), view)
        return changed[self]

    def replacing(self, old: Term, new: Term) -> Term:
        changed = {old: new}
        for term in in_order(self):
            inputs = tuple([changed[source] for source in term.inputs])
            changed.setdefault(term, Term(term.operation, term.type, inputs, term.view))
        return changed[self]


def accumulator(type: Type) -> Term:
    """In an output stage, what the kernel in front of it produced for this element."""
    return Term("accumulator", type)


def row_value(type: Type) -> Term:
    """In an output stage, what that kernel produced for this row: for a matmul, the sum of its codes."""
    return Term("row_value", type)


Instruction: TypeAlias = tuple[str, Type, tuple[int, ...]]
"""An operation, its result's type, and the positions of its inputs."""


def in_order(result: Term) -> dict[Term, int]:
    """Each term once, after its inputs."""
    positions: dict[Term, int] = {}
    _visit(result, positions)
    return positions


def _visit(term: Term, positions: dict[Term, int]) -> None:
    for source in term.inputs:
        if source not in positions:
            _visit(source, positions)
    positions[term] = len(positions)


def linearize(result: Term) -> tuple[tuple[Instruction, ...], list[View]]:
    """The terms in an order that ends with `result`, and the view of each load, index and table in that order."""
    positions = in_order(result)
    instructions = [(term.operation, term.type, tuple(map(positions.__getitem__, term.inputs))) for term in positions]
    return tuple(instructions), [term.view for term in positions if term.view is not None]


def operation(emit: Emitter) -> Emitter:
    """Register an emitter under its name."""
    OPERATIONS[emit.__name__] = emit
    return emit


def typeless(function: Callable[..., Any]) -> Emitter:
    return lambda _isa, _type, *inputs: function(*inputs)


OPERATIONS.update(
    add=typeless(operator.add),
    subtract=typeless(operator.sub),
    multiply=typeless(operator.mul),
    divide=typeless(operator.truediv),
)


@operation
def convert(isa: Isa, type: Type, x: Value) -> Value:
    """float16 travels as its bits, and converts to and from float32 only."""
    if type == F16:
        return isa.narrow_half(x).view(F16)
    return isa.widen_half(x.view(jit.U16)) if x.type.element == F16 else x.to(type)


@operation
def look_up(isa: Isa, _: Type, index: Value, table: Pointer) -> Value:
    return isa.look_up(table, index)


@operation
def fma(isa: Isa, _: Type, a: Value, b: Value, c: Value) -> Value:
    return isa.fma(a, b, c)


@operation
def at_least(_isa: Isa, _: Type, x: Value, low: Value) -> Value:
    """NaN stays NaN."""
    return jit.maximum(low, x)


@operation
def at_most(_isa: Isa, _: Type, x: Value, high: Value) -> Value:
    """NaN stays NaN."""
    return jit.minimum(high, x)


@operation
def clamp(_isa: Isa, _: Type, x: Value, low: Value, high: Value) -> Value:
    """NaN becomes `low`."""
    return jit.clamp(x, low, high)


def _rounder(type: Type) -> float:
    """Floats near this number are 1 apart, so adding it rounds to an integer, half to even."""
    return 1.5 * 2.0 ** (23 if type.element == F32 else 52)


ROUNDER_BITS = int(np.float32(_rounder(F32)).view(np.int32))


@operation
def round_half_even(_isa: Isa, type: Type, x: Value) -> Value:
    """For magnitudes up to 2^22 in float32, or 2^51 in float64."""
    return (x + _rounder(type)) - _rounder(type)


@operation
def round_half_away(_isa: Isa, type: Type, x: Value) -> Value:
    """For values in the range of int32."""
    return nearest_half_away(x).to(type)


def nearest_half_away(x: Value) -> Value:
    """To int32. Adding 0.5 itself would carry the largest float below a half up to 1."""
    real = np.dtype(f"f{x.type.bits // 8}").type
    almost_half = jit.constant(x.type, float(np.nextafter(real(0.5), real(0))))
    return (x + jit.intrinsic(f"copysign.{x.type.suffix}", x.type, almost_half, x)).to(I32)


@operation
def to_codes(isa: Isa, type: Type, x: Value, floor: Value, offset: Value) -> Value:
    """`saturate(round_half_even(max(x, floor)) + zero_point)`, for a floor from -2^22 on. NaN is `floor`.

    The bits of `x + rounder` count the integers, and go on rising with `x` up to infinity.
    `offset` is the zero point less `ROUNDER_BITS`.
    """
    return isa.saturate((jit.maximum(x, floor) + _rounder(F32)).view(I32) + offset, type)


@operation
def nearest_int32(isa: Isa, _: Type, x: Value) -> Value:
    return isa.nearest_int32(x)


@operation
def saturate(isa: Isa, type: Type, x: Value) -> Value:
    return isa.saturate(x, type)


@operation
def nearest_away(_isa: Isa, _: Type, x: Value) -> Value:
    """To int32, for values in its range."""
    return nearest_half_away(x)
