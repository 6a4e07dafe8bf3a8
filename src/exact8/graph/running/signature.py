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

    def may_hold_sizes(self, index: int) -> bool:
        """Whether this value is a few integers, each of which could be a symbol."""
        dtype, shape = self.inputs[index - len(self.values)]
        return dtype.kind == "i" and len(shape) < 3 and len(self.values[index]) <= MAX_ELEMENTS * dtype.itemsize

    def kinds(self) -> list[tuple[DType, int]]:
        return [(dtype, len(shape)) for dtype, shape in self.inputs]

    def numbers(self, size_values: Sequence[int] = ()) -> list[int]:
        """Every axis, and then the elements of these values."""
        numbers = [size for _, shape in self.inputs for size in shape]
        for index in size_values:
            numbers += self.value(index).ravel().tolist()
        return numbers


@dataclass(frozen=True)
class Signature:
    kinds: list[tuple[DType, int]]
    size_values: Sequence[int]
    """The values whose elements are symbols. Their own shapes are fixed."""
    firsts: tuple[int, ...]
    """For each symbol, the first of an example's numbers that it stands for."""
    fixed: tuple[int, ...]
    choices: tuple[int, ...]
    """For each number, its place among the symbols followed by the fixed sizes."""

    @staticmethod
    def of(
        example: Example, declarations: Sequence[Declaration], size_values: Sequence[int], scope: SizeScope
    ) -> tuple[Signature, list[int]]:
        """Makes the symbols, and also returns the numbers in terms of them."""
        first_value = len(example.inputs) - len(example.values)
        names: list[Hashable] = []
        bounds: list[tuple[int, int]] = []
        for position, ((_, shape), declared) in enumerate(zip(example.inputs, declarations, strict=True)):
            names += shape if position - first_value in size_values else declared
            bounds += [(0, _MAX_AXIS)] * len(shape)
        for index in size_values:
            value = example.value(index)
            names += [None] * value.size
            bounds += [limits(value.dtype)] * value.size

        symbols: dict[Hashable, tuple[int, int, int]] = {}
        keys: list[Hashable] = []
        numbers = example.numbers(size_values)
        for at, (name, number) in enumerate(zip(names, numbers, strict=True)):
            keys.append(None if isinstance(name, int) else at if name is None else (name, number))
            if keys[-1] is not None and keys[-1] not in symbols:
                symbols[keys[-1]] = len(symbols), at, scope.symbol(number, *bounds[at])
        fixed = list(dict.fromkeys(number for key, number in zip(keys, numbers, strict=True) if key is None))
        pairs = list(zip(keys, numbers, strict=True))
        choices = [len(symbols) + fixed.index(number) if key is None else symbols[key][0] for key, number in pairs]
        firsts = tuple(at for _, at, _ in symbols.values())
        signature = Signature(example.kinds(), size_values, firsts, tuple(fixed), tuple(choices))
        return signature, [number if key is None else symbols[key][2] for key, number in pairs]

    def symbols(self, example: Example) -> list[int] | None:
        """Their values, if the example fits."""
        if example.kinds() != self.kinds or not all(map(example.may_hold_sizes, self.size_values)):
            return None
        if len(numbers := example.numbers(self.size_values)) != len(self.choices):
            return None
        symbols = [numbers[at] for at in self.firsts]
        return symbols if self.numbers(symbols) == numbers else None

    def numbers(self, symbols: Sequence[int]) -> list[int]:
        return list(map([*symbols, *self.fixed].__getitem__, self.choices))
