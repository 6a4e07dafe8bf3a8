"""Quantizes values by a scale that was found from their own range."""

from __future__ import annotations

from collections.abc import Callable

from exact8.isa import Isa
from exact8.jit import U8, Pointer, Value, strips, when

from ..formula.terms import to_codes

# Between these, neither the reciprocal nor a remainder that matters can overflow or underflow.
_LEAST, _MOST = 2.0**-60, 2.0**60


def divide_to_codes(
    isa: Isa, values: Pointer, count: Value, scale: Value, floor: Value, offset: Value, codes: Pointer
) -> None:
    """`to_codes(values / scale)` in uint8. No value is more than a few hundred times the scale.

    A product with the rounded reciprocal, corrected once by its exact remainder, is the correctly rounded quotient
    (Brisebarre, Muller and Raina, 2004). Those three instructions take a fraction of a division's time.
    """

    def quantize(divide: Callable[[Value], Value], widths: tuple[int, ...]) -> None:
        for index, lanes in strips(0, count, widths):
            (codes + index).view(U8).store(to_codes(isa, U8, divide((values + index).load(lanes)), floor, offset))

    def by_reciprocal(x: Value) -> Value:
        near = x * reciprocal
        return isa.fma(isa.fma(near, -scale, x), reciprocal, near)

    widths = (4 * isa.lanes, isa.lanes, 1)
    if not isa.has_fma:
        quantize(lambda x: x / scale, widths)
        return
    is_ordinary, reciprocal = (scale >= _LEAST) & (scale <= _MOST), 1.0 / scale
    with when(is_ordinary):
        quantize(by_reciprocal, widths)
    with when(~is_ordinary):
        quantize(lambda x: x / scale, widths[1:])
