"""The general elementwise operations. Importing this module registers them, and the special ones too.

Each is defined for every input. Booleans are bytes: results are 0 or 1, and any input but 0 is true.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F16, F32, F64, I32, U8, U16, U32, Type, Value, Var, select, while_

from . import fixed_point, transcendental  # noqa: F401
from .float_parts import any_lane, copy_sign
from .terms import OPERATIONS, Emitter, convert, operation, typeless

_BFLOAT16_NAN = 0x7FC0


def _predicate(test: Callable[..., Value]) -> Emitter:
    return lambda _isa, _type, *inputs: test(*inputs).to(U8)


OPERATIONS.update(
    negate=typeless(operator.neg),
    bitwise_and=typeless(operator.and_),
    bitwise_or=typeless(operator.or_),
    bitwise_xor=typeless(operator.xor),
    bitwise_not=typeless(operator.invert),
    equal=_predicate(operator.eq),
    less=_predicate(operator.lt),
    less_equal=_predicate(operator.le),
    greater=_predicate(operator.gt),
    greater_equal=_predicate(operator.ge),
    is_nan=_predicate(lambda x: x != x),
    logical_and=_predicate(lambda a, b: (a != 0) & (b != 0)),
    logical_or=_predicate(lambda a, b: (a != 0) | (b != 0)),
    logical_xor=_predicate(lambda a, b: (a != 0) ^ (b != 0)),
    logical_not=_predicate(lambda x: x == 0),
)


@operation
def to_bool(isa: Isa, _: Type, x: Value) -> Value:
    return ((convert(isa, F32, x) if x.type.element == F16 else x) != 0).to(U8)


@operation
def where(_isa: Isa, type: Type, condition: Value, a: Value, b: Value) -> Value:
    if type == F16:
        return select(condition != 0, a.view(U16), b.view(U16)).view(F16)
    return select(condition != 0, a, b)


@operation
def absolute(_isa: Isa, type: Type, x: Value) -> Value:
    """The lowest integer wraps to itself."""
    return x if type.kind == "u" else abs(x)


@operation
def sign(_isa: Isa, type: Type, x: Value) -> Value:
    """NaN stays NaN."""
    if type.is_float:
        return select(x > 0, 1, select(x < 0, -1, abs(x)))
    return (x > 0).to(type) - (x < 0).to(type)


@operation
def sqrt(_isa: Isa, _: Type, x: Value) -> Value:
    return jit.intrinsic(f"sqrt.{x.type.suffix}", x.type, x)


@operation
def minimum(_isa: Isa, _: Type, a: Value, b: Value) -> Value:
    """NaN if either is. Of two zeros, `b`."""
    return select(a != a, a, jit.minimum(a, b))


@operation
def maximum(_isa: Isa, _: Type, a: Value, b: Value) -> Value:
    """NaN if either is. Of two zeros, `b`."""
    return select(a != a, a, jit.maximum(a, b))


@operation
def round(_isa: Isa, type: Type, x: Value) -> Value:
    """Half to even, at any magnitude. The sign survives a result of zero."""
    if not type.is_float:
        return x
    magnitude, all_integers = abs(x), 2.0 ** (23 if type == F32 else 52)
    return select(magnitude < all_integers, copy_sign((magnitude + all_integers) - all_integers, x), x)


@operation
def floor(isa: Isa, type: Type, x: Value) -> Value:
    nearest = round(isa, type, x)
    return select(nearest > x, nearest - 1, nearest)


@operation
def ceil(isa: Isa, type: Type, x: Value) -> Value:
    return -floor(isa, type, -x)


def _unsigned(x: Value) -> Value:
    return x.to(Type("u", x.type.bits))


@operation
def shift_left(_isa: Isa, type: Type, x: Value, count: Value) -> Value:
    """A count that is negative, or the width or more, shifts every bit out."""
    return select(_unsigned(count) < type.bits, x << (count.to(type) & type.bits - 1), 0)


@operation
def shift_right(_isa: Isa, type: Type, x: Value, count: Value) -> Value:
    """Counts are as in `shift_left`. A signed integer is filled with its sign."""
    shifted = x >> jit.minimum(_unsigned(count), type.bits - 1).to(type)
    return shifted if type.kind == "i" else select(_unsigned(count) < type.bits, shifted, 0)


@operation
def integer_divide(_isa: Isa, type: Type, a: Value, b: Value) -> Value:
    """Truncates. Dividing by 0 gives 0, and the lowest integer over -1 wraps to itself."""
    could_trap = (b == 0) | (b == -1) if type.kind == "i" else b == 0
    divisor = select(could_trap, 1, b)
    if type.bits == 64:
        quotient = a // divisor
    else:  # Only floats have a vector division, and with these spare bits it never rounds up to an integer.
        real = F64 if type.bits == 32 else F32
        quotient = (a.to(real) / divisor.to(real)).to(type)
    return select(could_trap, a * b, quotient)


@operation
def integer_fmod(isa: Isa, type: Type, a: Value, b: Value) -> Value:
    """Has the sign of `a`, and is 0 where `b` is."""
    return select(b == 0, 0, a - integer_divide(isa, type, a, b) * b)


@operation
def remainder(isa: Isa, type: Type, a: Value, b: Value) -> Value:
    """For integers. Has the sign of `b`, and is 0 where `b` is."""
    rest = integer_fmod(isa, type, a, b)
    return select((rest != 0) & ((rest ^ b) < 0), rest + b, rest)


@operation
def float_fmod(_isa: Isa, _: Type, a: Value, b: Value) -> Value:
    """As C's `fmod`. It is long division in base 2, in which every subtraction is exact."""
    is_defined = (abs(a) < math.inf) & (abs(b) > 0)
    divisor = select(is_defined, abs(b), 1)
    rest, multiple = Var(select(is_defined, abs(a), 0)), Var(divisor)
    for _round in while_(lambda: any_lane(multiple * 2 <= rest)):
        multiple.set(select(multiple * 2 <= rest, multiple * 2, multiple))
    for _round in while_(lambda: any_lane(rest >= divisor)):
        rest.set(select((rest >= multiple) & (rest >= divisor), rest - multiple, rest))
        multiple.set(multiple * 0.5)
    return select(is_defined, copy_sign(rest.get(), a), math.nan)


@operation
def float_remainder(isa: Isa, type: Type, a: Value, b: Value) -> Value:
    """As Python's `%`: it has the sign of `b`."""
    rest = float_fmod(isa, type, a, b)
    return select(rest == 0, copy_sign(abs(rest), b), select((rest < 0) ^ (b < 0), rest + b, rest))


@operation
def integer_power(_isa: Isa, type: Type, base: Value, exponent: Value) -> Value:
    """Wraps. The exponent is of any integer type.

    A negative exponent truncates the true result, and from a base of 0 it gives the lowest integer, as
    ONNX Runtime does on x86.
    """
    result, square = Var(jit.constant(base.type, 1)), Var(base)
    bits = Var(_unsigned(select(exponent < 0, exponent & 1, exponent)))
    for _ in while_(lambda: any_lane(bits != 0)):
        result.set(select((bits & 1) == 1, result * square, result))
        square.set(square * square)
        bits.set(bits >> 1)
    is_unit = (abs(base) if type.kind == "i" else base) == 1
    return select((exponent < 0) & ~is_unit, select(base == 0, type.limits[0], base & 0), result)


def _truncate(x: Value, type: Type) -> Value:
    """Saturates, and NaN gives 0. Both bounds are exact in either float type."""
    low, high = type.limits
    too_high = x >= float(high + 1)
    in_range = select(too_high | (x != x), 0, jit.maximum(x, float(low)))
    return select(too_high, high, in_range.to(type))


def _narrow_to_odd(x: Value) -> Value:
    """float64 to a float32 that rounds to the same 16-bit float: an inexact result gets an odd last bit."""
    nearest = x.to(F32)
    bits, back = nearest.view(I32), nearest.to(F64)
    return select(abs(back - x) > 0, (bits - (abs(back) > abs(x)).to(I32)) | 1, bits).view(F32)


@operation
def narrow_bfloat16(isa: Isa, _: Type, x: Value) -> Value:
    """Any type to the bits of the nearest bfloat16, half to even. An integer is first rounded to float32."""
    real = _narrow_to_odd(x) if x.type.element == F64 else cast(isa, F32, x)
    bits = real.view(U32)
    return select(real != real, _BFLOAT16_NAN, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(U16)


@operation
def widen_bfloat16(_isa: Isa, _: Type, bits: Value) -> Value:
    return (bits.to(U32) << 16).view(F32)


@operation
def cast(isa: Isa, type: Type, x: Value) -> Value:
    """Any type to any. Floats round to nearest, and integers wrap.

    A float is truncated to an integer, with 0 for NaN. It saturates at the limits of a 32- or 64-bit
    type, and reaches a narrower one by way of int32.
    """
    if x.type.element == type:
        return x
    if x.type.element == F16:
        x = convert(isa, F32, x)
    if type == F16:
        return convert(isa, F16, _narrow_to_odd(x) if x.type.element == F64 else x.to(F32))
    if x.type.is_float and not type.is_float:
        x = _truncate(x, type if type.bits >= 32 else I32)
    return x.to(type)
