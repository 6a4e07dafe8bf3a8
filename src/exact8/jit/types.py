"""The types of the vector language."""

from __future__ import annotations

import functools
import struct
from typing import Any, Literal, NamedTuple

import numpy as np


class Type(NamedTuple):
    """A number, or a vector of `lanes` numbers. Unlike LLVM's, an integer type knows its sign."""

    kind: Literal["i", "u", "f"]
    bits: int
    lanes: int = 1

    @staticmethod
    @functools.cache
    def of(dtype: np.dtype[Any]) -> Type:
        """The type that holds one element of a NumPy array. Booleans are bytes."""
        return Type("u" if dtype.kind == "b" else dtype.kind, 8 * dtype.itemsize)  # type: ignore[arg-type]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{self.kind}{self.bits // 8}")

    @functools.cache  # noqa: B019
    def x(self, lanes: int) -> Type:
        """The same element with another number of lanes: `I32.x(8)`."""
        return Type(self.kind, self.bits, lanes)

    @property
    def element(self) -> Type:
        return self.x(1)

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer type."""
        low = -(1 << self.bits - 1) if self.kind == "i" else 0
        return low, low + (1 << self.bits) - 1

    @property
    @functools.cache  # noqa: B019
    def ir(self) -> str:
        element = {16: "half", 32: "float", 64: "double"}[self.bits] if self.is_float else f"i{self.bits}"
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in the name of an overloaded intrinsic."""
        element = f"{'f' if self.is_float else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def literal(self, number: float) -> str:
        """One element, as LLVM reads it."""
        if self.is_float:
            rounded = float(np.dtype(f"f{self.bits // 8}").type(number))
            return "0x" + struct.pack(">d", rounded).hex()
        if number != int(number):
            raise TypeError(f"{number} is not a value of {self}")
        return str(int(number))

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + (f"x{self.lanes}" if self.lanes > 1 else "")


BOOL = Type("u", 1)
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
