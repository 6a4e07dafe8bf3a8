"""Numbers and vectors: Python's operators on a `Value` emit the matching instruction.

Both sides of an operator have one element type; nothing converts silently. A Python number takes the
other side's type, and a scalar is repeated to fill the other side's lanes. Integers wrap. Float
operations are IEEE's, one rounding each, and are never reordered or contracted.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Self, TypeAlias

from .function import Function
from .types import BOOL, I32, I64, Type

Operand: TypeAlias = "Value | int | float"


class Value:
    def __init__(self, type: Type, name: str) -> None:
        self.type = type
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    @property
    def typed(self) -> str:
        return f"{self.type.ir} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time: use when() or select()")

    def __add__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "add", "add", "fadd")

    def __sub__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "sub", "sub", "fsub")

    def __rsub__(self, other: Operand) -> Value:
        return _arithmetic(other, self, "sub", "sub", "fsub")

    def __mul__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "mul", "mul", "fmul")

    def __truediv__(self, other: Operand) -> Value:
        return _arithmetic(self, other, None, None, "fdiv")

    def __rtruediv__(self, other: Operand) -> Value:
        return _arithmetic(other, self, None, None, "fdiv")

    def __floordiv__(self, other: Operand) -> Value:
        """Integer division. It truncates, so it is Python's only for operands that are not negative."""
        return _arithmetic(self, other, "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "srem", "urem")

    def __and__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "and", "and")

    def __or__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "or", "or")

    def __xor__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "xor", "xor")

    def __lshift__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "shl", "shl")

    def __rshift__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "ashr", "lshr")

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return compute(self.type, f"fneg {self.typed}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        """The lowest integer is its own absolute value, which is right when it is viewed as unsigned."""
        if self.type.is_float:
            return intrinsic(f"fabs.{self.type.suffix}", self.type, self)
        return intrinsic(f"abs.{self.type.suffix}", self.type, self, constant(BOOL, 0))

    def __lt__(self, other: Operand) -> Value:
        return _compare(self, other, "slt", "ult", "olt")

    def __le__(self, other: Operand) -> Value:
        return _compare(self, other, "sle", "ule", "ole")

    def __gt__(self, other: Operand) -> Value:
        return _compare(self, other, "sgt", "ugt", "ogt")

    def __ge__(self, other: Operand) -> Value:
        return _compare(self, other, "sge", "uge", "oge")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare(self, other, "eq", "eq", "oeq")

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare(self, other, "ne", "ne", "une")

    def to(self, element: Type) -> Value:
        """Convert each lane. A float must be in the integer type's range, and is truncated."""
        source, target = self.type, element.x(self.type.lanes)
        if source.is_float != target.is_float:
            signed = "i" in (source.kind, target.kind)
            opcode = (("uitofp", "sitofp") if target.is_float else ("fptoui", "fptosi"))[signed]
        elif source.bits == target.bits:
            return Value(target, self.name)
        elif source.bits > target.bits:
            opcode = "fptrunc" if source.is_float else "trunc"
        else:
            opcode = {"f": "fpext", "i": "sext", "u": "zext"}[source.kind]
        return compute(target, f"{opcode} {self.typed} to {target.ir}")

    def view(self, element: Type) -> Value:
        """The same bits, as lanes of another type."""
        target = element.x(self.type.bits * self.type.lanes // element.bits)
        return compute(target, f"bitcast {self.typed} to {target.ir}")

    def opaque(self) -> Value:
        """The same value, which LLVM keeps as it is rather than fold it into each address that uses it."""
        return compute(self.type, f"freeze {self.typed}")

    def splat(self, lanes: int) -> Value:
        """A scalar, in every lane. A vector that has those lanes already is left alone."""
        if self.type.lanes == lanes:
            return Value(self.type, self.name)
        if self.type.lanes != 1:
            raise TypeError(f"cannot repeat {self.type} to {lanes} lanes")
        vector = self.type.x(lanes)
        first = compute(vector, f"insertelement {vector.ir} poison, {self.typed}, i32 0")
        return compute(vector, f"shufflevector {first.typed}, {vector.ir} poison, {I32.x(lanes).ir} zeroinitializer")

    def __getitem__(self, lanes: int | slice) -> Value:
        picked = range(self.type.lanes)[lanes]
        return shuffle(self, self, [picked] if isinstance(picked, int) else picked)

    def split(self, lanes: int) -> list[Value]:
        return [self[start : start + lanes] for start in range(0, self.type.lanes, lanes)]


class Var(Value):
    """A variable, for what changes in a loop or a branch. Each use reads its current value."""

    def __init__(self, initial: Value | int) -> None:
        initial = as_value(initial, I64)
        super().__init__(initial.type, Function.current().allocate(initial.type.ir))
        self.set(initial)

    @property
    def name(self) -> str:
        return Function.current().compute(f"load {self.type.ir}, ptr {self._name}")

    def get(self) -> Value:
        """The value now, which later assignments leave alone."""
        return Value(self.type, self.name)

    def set(self, value: Operand) -> None:
        Function.current().do(f"store {coerce(value, self.type).typed}, ptr {self._name}")

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self

    def __isub__(self, other: Operand) -> Self:
        self.set(self - other)
        return self


def compute(type: Type, instruction: str) -> Value:
    return Value(type, Function.current().compute(instruction))


def constant(type: Type, numbers: float | Iterable[float]) -> Value:
    """A literal: one number for all lanes, or one for each."""
    if isinstance(numbers, int | float) or not isinstance(numbers, Iterable):
        literal = type.literal(numbers)
        return Value(type, literal if type.lanes == 1 else f"splat ({type.element.ir} {literal})")
    literals, element = list(map(type.literal, numbers)), type.element.ir
    return Value(type, literals[0] if type.lanes == 1 else f"<{element} " + f", {element} ".join(literals) + ">")


def as_value(operand: Operand, default: Type) -> Value:
    return operand if isinstance(operand, Value) else constant(default, operand)


def coerce(operand: Operand, type: Type) -> Value:
    value = as_value(operand, type).splat(type.lanes)
    if value.type != type:
        raise TypeError(f"expected {type}, got {value.type}")
    return value


def unify(*operands: Operand) -> list[Value]:
    """The operands in one type. Python numbers alone are 64-bit integers."""
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    widest = max(types, key=lambda type: type.lanes, default=I64)
    return [coerce(operand, widest) for operand in operands]


def _unify_pair(a: Operand, b: Operand) -> Sequence[Value]:
    """Most operations are on two scalars or two vectors, and take most of the time to emit a kernel."""
    if isinstance(a, Value) and not isinstance(b, Value):
        return a, constant(a.type, b)
    return (a, b) if isinstance(a, Value) and isinstance(b, Value) and a.type == b.type else unify(a, b)


def _arithmetic(a: Operand, b: Operand, signed: str | None, unsigned: str | None, real: str = "") -> Value:
    a, b = _unify_pair(a, b)
    opcode = {"i": signed, "u": unsigned, "f": real}[a.type.kind]
    if not opcode:
        raise TypeError(f"{signed or real} does not apply to {a.type}")
    return compute(a.type, f"{opcode} {a.typed}, {b.name}")


def _compare(a: Operand, b: Operand, signed: str, unsigned: str, real: str) -> Value:
    a, b = unify(a, b)
    opcode = {"i": f"icmp {signed}", "u": f"icmp {unsigned}", "f": f"fcmp {real}"}[a.type.kind]
    return compute(BOOL.x(a.type.lanes), f"{opcode} {a.typed}, {b.name}")


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false)
    lanes = max(a.type.lanes, condition.type.lanes)
    return compute(a.type.x(lanes), f"select {condition.typed}, {a.splat(lanes).typed}, {b.splat(lanes).typed}")


def minimum(a: Operand, b: Operand) -> Value:
    """`a` if it is less, otherwise `b`: so `b` if either is NaN, on every CPU."""
    a, b = unify(a, b)
    return select(a < b, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """`a` if it is greater, otherwise `b`: so `b` if either is NaN, on every CPU."""
    a, b = unify(a, b)
    return select(a > b, a, b)


def clamp(value: Operand, low: Operand, high: Operand) -> Value:
    """NaN becomes `low`."""
    return minimum(maximum(value, low), high)


def add_saturating(a: Operand, b: Operand) -> Value:
    return _saturating("add", a, b)


def subtract_saturating(a: Operand, b: Operand) -> Value:
    return _saturating("sub", a, b)


def _saturating(opcode: str, a: Operand, b: Operand) -> Value:
    a, b = unify(a, b)
    return intrinsic(f"{'s' if a.type.kind == 'i' else 'u'}{opcode}.sat.{a.type.suffix}", a.type, a, b)


def shuffle(a: Value, b: Value, indices: Sequence[int]) -> Value:
    """The given lanes of `a` followed by `b`."""
    a, b = unify(a, b)
    result = a.type.x(len(indices))
    if a.type.lanes == 1:
        return concatenate([(a, b)[index] for index in indices])
    if len(indices) == 1:
        source, lane = divmod(indices[0], a.type.lanes)
        return compute(result, f"extractelement {(a, b)[source].typed}, i32 {lane}")
    mask = constant(I32.x(len(indices)), indices)
    return compute(result, f"shufflevector {a.typed}, {b.typed}, {mask.typed}")


def concatenate(parts: Sequence[Value]) -> Value:
    """Join scalars, or a power of two of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].type.lanes == 1:
        vector = Value(parts[0].type.x(len(parts)), "poison")
        for lane, part in enumerate(parts):
            vector = compute(vector.type, f"insertelement {vector.typed}, {part.typed}, i32 {lane}")
        return vector
    middle = len(parts) // 2
    low, high = concatenate(parts[:middle]), concatenate(parts[middle:])
    return shuffle(low, high, range(2 * low.type.lanes))


def intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    """Call `llvm.<name>`."""
    function = Function.current()
    types = ", ".join(argument.type.ir for argument in arguments)
    function.declarations[f"llvm.{name}"] = f"declare {result.ir} @llvm.{name}({types})"
    return compute(result, f"call {result.ir} @llvm.{name}({', '.join(a.typed for a in arguments)})")
