"""Turns the matmul kernel's raw sums into `sum((a - za) * (w - zw))`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from exact8.jit import I32
from exact8.numerics import Array, DType, Shape
from exact8.sizes import is_open

from ..formula.terms import Term, accumulator, row_value
from .multipliers import PackedWeights
from .operands import RightOperand

Integers: TypeAlias = "Array | Term"
"""int64 if known now, or an int32 term if known only during a run. It broadcasts against the result."""


@dataclass(frozen=True, eq=False)
class Product:
    """The terms may wrap in int32. Their total is still right, since the caller has shown that it fits."""

    operand: RightOperand
    stored_zero_point: Integers
    centred_sums: Integers
    offsets: Integers

    @staticmethod
    def of(weights: PackedWeights, dtypes: tuple[DType, DType], zero_point: Integers, shape: Shape) -> Product:
        """`dtypes` are the activations' and the weights'. `shape` lays [matrices, N] against the result."""
        sums, negative_sums = (part.astype(np.int64).reshape(shape) for part in weights.sums)
        return Product.from_sums(weights, dtypes, zero_point, sums, negative_sums)

    @staticmethod
    def from_sums(
        weights: PackedWeights, dtypes: tuple[DType, DType], zero_point: Any, sums: Any, negative_sums: Any
    ) -> Product:
        stored_zero_point = zero_point - (128 if dtypes[1] == np.uint8 else 0)
        needs_row_sums = isinstance(stored_zero_point, Term) or bool(stored_zero_point.any())
        depth = Term.index(weights.depth, 0, 1).to(I32) if is_open(weights.depth) else weights.depth
        centred_sums = sums - stored_zero_point * depth if needs_row_sums else sums
        offsets = weights.multiplier.offsets(dtypes[0], centred_sums, negative_sums)
        return Product(RightOperand(weights, needs_row_sums), stored_zero_point, centred_sums, offsets)

    @functools.cached_property
    def _terms(self) -> list[Term]:
        """Shared by all plans, where a zero point that comes at run time leaves nothing to fold."""
        return [x if isinstance(x, Term) else Term.constant(x, I32) for x in (self.offsets, self.centred_sums)]

    def exact_sums(self, input_zero_point: Integers, bias: Array | int = 0) -> Term:
        if isinstance(input_zero_point, Term) and isinstance(bias, int) and not bias:
            sums = _less_zero_point(self._terms[0], input_zero_point, self._terms[1])
        else:
            sums = _less_zero_point(self.offsets + bias, input_zero_point, self.centred_sums)
        return sums - row_value(I32) * self.stored_zero_point if self.operand.needs_row_sums else sums


@dataclass(frozen=True, eq=False)
class CentredWeights:
    """For kernels that widen the codes, and so can take the zero point off the weights."""

    packed: Array
    sums: Array

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.sums.nbytes

    def exact_sums(self, input_zero_point: Integers, bias: Array | int = 0) -> Term:
        return _less_zero_point(bias, input_zero_point, self.sums)


def _less_zero_point(offsets: Any, zero_point: Any, weight_sums: Any) -> Term:
    """`accumulator + offsets - zero_point * weight_sums`, with all that can be computed now folded."""
    if isinstance(zero_point, Term) or zero_point.size != 1:
        zero_point = zero_point if isinstance(zero_point, Term) else Term.constant(zero_point, I32)
        sums: Term = accumulator(I32) + (offsets - zero_point * weight_sums)
    else:
        sums = accumulator(I32) + (offsets - weight_sums * zero_point.reshape(()))
    return sums
