"""Which sizes of a segment's inputs are open, and how a run's arrays give their values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from exact8.numerics import Array, DType, Shape, limits
from exact8.sizes import SizeScope

from ..tracing.size_arithmetic import MAX_ELEMENTS

Declaration: TypeAlias = tuple[Hashable, ...]
"""For each axis: its fixed size, a name that it shares with the axes that should equal it, or None."""

_MAX_AXIS = 2**63 - 1


class Example(NamedTuple):
    """What a plan can depend on: the type and shape of each input, and the bytes of those needed by value."""

    inputs: tuple[tuple[DType, Shape], ...]
    """Those needed by value come last."""
    values: tuple[bytes, ...] = ()

    def value(self, index: int) -> Array:
        dtype, shape = self.inputs[index - len(self.values)]
        return np.frombuffer(self.values[index], dtype).reshape(shape)

    def holds_sizes(self, index: int) -> bool:
        """Whether the elements of this value are open sizes themselves."""
        dtype, shape = self.inputs[index - len(self.values)]
        return dtype.kind == "i" and len(shape) < 3 and len(self.values[index]) <= MAX_ELEMENTS * dtype.itemsize

    def kinds(self) -> tuple[Hashable, ...]:
        return *[(dtype, len(shape)) for dtype, shape in self.inputs], *map(self.holds_sizes, range(len(self.values)))

    def numbers(self) -> list[int]:
        """Every axis, and then the elements of the values that hold sizes."""
        numbers = [size for _, shape in self.inputs for size in shape]
        for index in filter(self.holds_sizes, range(len(self.values))):
            numbers += self.value(index).ravel().tolist()
        return numbers


@dataclass(frozen=True)
class Signature:
    kinds: tuple[Hashable, ...]
    firsts: tuple[int, ...]
    """For each symbol, the first of an example's numbers that it stands for."""
    fixed: tuple[int, ...]
    choices: tuple[int, ...]
    """For each number, its place among the symbols followed by the fixed sizes."""

    @staticmethod
    def of(example: Example, declarations: Sequence[Declaration], scope: SizeScope) -> tuple[Signature, list[int]]:
        """Makes the symbols, and also returns the numbers in terms of them."""
        first_value = len(example.inputs) - len(example.values)
        names: list[Hashable] = []
        bounds: list[tuple[int, int]] = []
        for position, ((_, shape), declared) in enumerate(zip(example.inputs, declarations, strict=True)):
            holds_sizes = position >= first_value and example.holds_sizes(position - first_value)
            names += shape if holds_sizes else declared
            bounds += [(0, _MAX_AXIS)] * len(shape)
        for index in filter(example.holds_sizes, range(len(example.values))):
            value = example.value(index)
            names += [None] * value.size
            bounds += [limits(value.dtype)] * value.size

        symbols: dict[Hashable, tuple[int, int, int]] = {}
        keys: list[Hashable] = []
        numbers = example.numbers()
        for at, (name, number) in enumerate(zip(names, numbers, strict=True)):
            keys.append(None if isinstance(name, int) else at if name is None else (name, number))
            if keys[-1] is not None and keys[-1] not in symbols:
                symbols[keys[-1]] = len(symbols), at, scope.symbol(number, *bounds[at])
        fixed = list(dict.fromkeys(number for key, number in zip(keys, numbers, strict=True) if key is None))
        pairs = list(zip(keys, numbers, strict=True))
        choices = [len(symbols) + fixed.index(number) if key is None else symbols[key][0] for key, number in pairs]
        signature = Signature(example.kinds(), tuple(at for _, at, _ in symbols.values()), tuple(fixed), tuple(choices))
        return signature, [number if key is None else symbols[key][2] for key, number in pairs]

    def symbols(self, kinds: tuple[Hashable, ...], numbers: list[int]) -> list[int] | None:
        """Their values, if an example with these kinds and numbers fits."""
        if kinds != self.kinds or len(numbers) != len(self.choices):
            return None
        symbols = [numbers[at] for at in self.firsts]
        return symbols if self.numbers(symbols) == numbers else None

    def numbers(self, symbols: Sequence[int]) -> list[int]:
        return list(map([*symbols, *self.fixed].__getitem__, self.choices))
