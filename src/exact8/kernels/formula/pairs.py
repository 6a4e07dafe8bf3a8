"""Numbers of about twice float64's precision, each the sum of two. None may come near overflow."""

from __future__ import annotations

from dataclasses import dataclass

from exact8 import jit
from exact8.jit import Value


@dataclass(frozen=True, eq=False)
class Pair:
    high: Value
    low: Value

    @staticmethod
    def of(x: Value) -> Pair:
        return Pair(x, jit.constant(x.type, 0))

    def __add__(self, other: Pair) -> Pair:
        total = exact_sum(self.high, other.high)
        return exact_sum(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: Pair) -> Pair:
        product = exact_product(self.high, other.high)
        return exact_sum(product.high, product.low + (self.high * other.low + self.low * other.high))

    def __truediv__(self, other: Pair) -> Pair:
        quotient = self.high / other.high
        rest = self + other * Pair.of(-quotient)
        return Pair(quotient, rest.high / other.high)


def exact_sum(a: Value, b: Value) -> Pair:
    total = a + b
    b_part = total - a
    return Pair(total, (a - (total - b_part)) + (b - b_part))


def exact_product(a: Value, b: Value) -> Pair:
    """Halves of 26 bits multiply without rounding."""
    product, x, y = a * b, _halves(a), _halves(b)
    return Pair(product, x.high * y.high - product + x.high * y.low + x.low * y.high + x.low * y.low)


def _halves(x: Value) -> Pair:
    spread = x * (2**27 + 1)
    high = spread - (spread - x)
    return Pair(high, x - high)
