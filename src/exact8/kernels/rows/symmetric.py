"""Symmetric quantization with one scale a row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F16, F32, F64, I8, I16, I32, U8, U16, Pointer, Type, Value, Var, loop, strips, when
from exact8.numerics import Span, ceil_div
from exact8.runtime import Ref, Step, read

from ..base import IsaKernel, task_size
from ..formula.operations import ceil
from ..formula.terms import ROUNDER_BITS, nearest_half_away
from ..view import View
from .division import divide_to_codes

_LIMIT = 127.0
SMALLEST_NORMAL = 2.0**-126
# Below this, 127 / largest could overflow. Scaling a row by a power of two changes none of its codes.
_TINY, _BOOST = 2.0**-100, 2.0**64


class _Arguments(NamedTuple):
    input: Ref
    codes: Ref
    scales: Ref
    columns: int
    first_row: int
    end_row: int
    task_rows: int


@dataclass(frozen=True)
class QuantizeRows(IsaKernel):
    real: Type
    scale: Type

    zero_point: ClassVar[int] = 0

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        bits = I16 if self.real == F16 else I32
        first = args.first_row + task * args.task_rows
        for row in loop(first, jit.minimum(args.end_row, first + args.task_rows)):
            values, codes = args.input.view(bits) + row * args.columns, args.codes.view(I8) + row * args.columns
            largest = self._to_float(self._largest_magnitude(values, args.columns))
            scale = self.quantize_row(values, args.columns, largest, codes)
            stored = self.isa.narrow_half(scale) if self.scale == F16 else scale
            args.scales.view(stored.type)[row] = stored

    def quantize_row(self, values: Pointer, columns: Value, largest: Value, codes: Pointer) -> Value:
        """Write the codes, and return the scale."""
        is_usable = (largest > 0) & (largest < math.inf)
        scale, info = Var(largest / _LIMIT), np.finfo(self.scale.dtype)
        is_normal = largest >= _LIMIT * float(info.tiny)
        with when(is_usable & (largest >= _TINY) & is_normal):
            factor = _LIMIT / largest
            self._quantize(values, codes, columns, lambda x: x * factor, self.widths)
        with when(is_usable & (largest < _TINY) & is_normal):
            boosted = _LIMIT / (largest * _BOOST)
            self._quantize(values, codes, columns, lambda x: x * _BOOST * boosted, (1,))
        with when(is_usable & ~is_normal):
            # A subnormal scale has few bits, so the codes must follow from it as it is stored.
            step = float(info.smallest_subnormal)
            coarse = ceil(self.isa, F64, largest.to(F64) / (_LIMIT * step)) * step
            self._quantize(values, codes, columns, lambda x: x.to(F64) / coarse, self.widths)
            scale.set(coarse.to(F32))
        with when(~is_usable):
            for column, lanes in strips(0, columns, self.widths):
                (codes + column).store(jit.constant(U8.x(lanes), self.zero_point).view(I8))
        return jit.select(is_usable, scale, jit.select(largest == 0, jit.constant(F32, 1), math.nan))

    def _largest_magnitude(self, values: Pointer, columns: Value) -> Value:
        """As bits. They order like the magnitudes, with NaN above infinity."""
        bits = values.element
        largest = {lanes: Var(jit.constant(bits.x(lanes), 0)) for lanes in self.widths}
        for column, lanes in strips(0, columns, self.widths):
            weighed = self.weighed((values + column).load(lanes))
            largest[lanes].set(jit.maximum(largest[lanes], weighed & bits.limits[1]))
        return functools.reduce(jit.maximum, [jit.fold(each.get(), jit.maximum) for each in largest.values()])

    def weighed(self, bits: Value) -> Value:
        """The value whose magnitude counts towards the scale."""
        return bits

    def _quantize(
        self,
        values: Pointer,
        codes: Pointer,
        columns: Value,
        in_steps: Callable[[Value], Value],
        widths: tuple[int, ...],
    ) -> None:
        """Needs no clamp: two roundings cannot take 127 as far as 127.5."""
        for column, lanes in strips(0, columns, widths):
            scaled = in_steps(self._to_float((values + column).load(lanes)))
            steps = self.isa.saturate(nearest_half_away(scaled), I8)
            (codes + column).store((steps.view(U8) + self.zero_point).view(I8))

    def _to_float(self, bits: Value) -> Value:
        return self.isa.widen_half(bits.view(U16)) if self.real == F16 else bits.view(F32)


@dataclass(frozen=True)
class QuantizeUnsignedRows(QuantizeRows):
    """The same codes as uint8, which an unsigned multiply instruction reads in place."""

    zero_point: ClassVar[int] = 128


@dataclass(frozen=True)
class DivideRows(QuantizeRows):
    """The scheme as standard ONNX operators spell it, with their roundings, for float32.

    `scale = max(largest / 127, the smallest normal)`, and uint8 codes `round_half_even(x / scale) + 128`.
    """

    top: ClassVar[int] = 127
    zero_point: ClassVar[int] = 128

    def quantize_row(self, values: Pointer, columns: Value, largest: Value, codes: Pointer) -> Value:
        scale = jit.select(largest != largest, math.nan, jit.maximum(largest / float(self.top), SMALLEST_NORMAL))
        floor, offset = jit.constant(F32, -self.zero_point), jit.constant(I32, self.zero_point - ROUNDER_BITS)
        divide_to_codes(self.isa, values.view(F32), columns, scale, floor, offset, codes)
        return scale


@dataclass(frozen=True)
class DivideSkewedRows(DivideRows):
    """For rows that are mostly positive, as after a GELU. `largest` is that of `max(x, -4 * x)`."""

    top: ClassVar[int] = 204
    zero_point: ClassVar[int] = 51
    skew: ClassVar[float] = -4.0

    def weighed(self, bits: Value) -> Value:
        return jit.select(bits < 0, (bits.view(F32) * self.skew).view(I32), bits)


def quantize_rows_step(
    isa: Isa,
    values: View,
    codes: Ref,
    scales: View,
    rows: Span,
    threads: int | None,
    kind: type[QuantizeRows] = QuantizeRows,
) -> Step:
    """`values` is dense. The codes have its shape. Without `threads`, each row is a task."""
    columns = values.shape[-1]
    size = task_size(rows.length, columns + 160, 4, threads) if threads else 1
    arguments = _Arguments(values.ref, codes, scales.ref, columns, rows.start, rows.stop, size)
    return Step(kind(isa, Type.of(values.dtype), Type.of(scales.dtype)), arguments, ceil_div(rows.length, size))
