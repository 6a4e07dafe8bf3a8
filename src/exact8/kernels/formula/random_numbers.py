"""Random numbers as pure functions of a counter and a key. Importing this module registers the operations."""

from __future__ import annotations

import math

from exact8.isa import Isa
from exact8.jit import F32, F64, I32, U32, U64, Type, Value

from .operations import sqrt
from .terms import operation
from .transcendental import log

_ROUNDS, _ROUNDS_PER_KEY = 20, 4
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_ONE_IN_FLOAT64 = 0x3FF << 52
_SINE: tuple[float, ...] = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(1, 15, 2))


def _words(x: Value) -> tuple[Value, Value]:
    return x.to(U32), (x >> 32).to(U32)


@operation
def threefry(_isa: Isa, _: Type, counter: Value, key: Value) -> Value:
    """Threefry-2x32 of 20 rounds (Salmon et al., 2011). Each uint64 is two words, of which the low one is first."""
    keys = [*_words(key)]
    keys.append(keys[0] ^ keys[1] ^ _KEY_PARITY)
    low, high = (word + part for word, part in zip(_words(counter), keys, strict=False))
    for index in range(_ROUNDS):
        rotation = _ROTATIONS[index % len(_ROTATIONS)]
        low = low + high
        high = ((high << rotation) | (high >> 32 - rotation)) ^ low
        injection, rest = divmod(index + 1, _ROUNDS_PER_KEY)
        if not rest:
            low, high = low + keys[injection % 3], high + keys[(injection + 1) % 3] + injection
    return low.to(U64) | (high.to(U64) << 32)


@operation
def uniform_from_bits(_isa: Isa, _: Type, bits: Value) -> Value:
    """A float64 that is the middle of one of 2^52 equal parts of the unit interval, and so never 0 or 1."""
    return ((bits >> 12) | _ONE_IN_FLOAT64).view(F64) - (1 - 2.0**-53)


@operation
def normal_from_bits(isa: Isa, _: Type, bits: Value) -> Value:
    """A standard normal float32 of at most 6.7 in magnitude, by Box and Muller's transform over half a turn."""
    low, high = _words(bits)
    uniform = ((high >> 1).to(I32).to(F32) + 0.5) * 2.0**-31
    radius = sqrt(isa, F32, abs(log(isa, F32, uniform) * 2))
    angle = (low.to(I32).to(F32) + 0.5) * (math.pi * 2.0**-32)
    square = angle * angle
    series = square * _SINE[-1]
    for coefficient in reversed(_SINE[1:-1]):
        series = (series + coefficient) * square
    return radius * (angle + angle * series)
