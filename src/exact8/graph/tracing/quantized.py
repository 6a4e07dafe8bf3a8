"""float32 tensors that are known to be integers times a scale.

Keeping that form until something needs the floats is how QDQ models run in integers: a product of two
`Dequantized` tensors multiplies their codes, and quantizing a `Scaled` one folds the scales together.
Every rounding to an integer type that the model has still happens.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from exact8.kernels.formula import stages
from exact8.kernels.formula.terms import ROUNDER_BITS, Term
from exact8.kernels.rows.symmetric import SMALLEST_NORMAL
from exact8.kernels.view import View
from exact8.numerics import FLOAT32_MAX, Array, Codes, DType, Shape
from exact8.sizes import same_shape

from .tensor import FLOAT32, INT32, Tensor, apply, broadcast_shapes

_MAX_PARTS = 16
"""A longer sum goes on in float32, so that the time to trace it does not grow as its square."""


@dataclass(frozen=True, eq=False)
class Varying:
    """float64 numbers that follow from open sizes. Kernels do with them what NumPy would do with known ones."""

    values: Tensor
    least: float
    """With `most`, bounds on the magnitudes that are not 0."""
    most: float
    exact: Callable[[], Array] | None = None
    """Gives the numbers, and pins the sizes."""

    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def __add__(self, other: Reals) -> Varying:
        most = self.most + _magnitudes(other)[1]
        return Varying(self.values + _operand(other), 0.0, most, lambda: _exact(self) + _exact(other))

    __radd__ = __add__

    def __mul__(self, factor: float) -> Varying:
        least, most = self.least * abs(factor), self.most * abs(factor)
        return Varying(self.values * factor, least, most, lambda: _exact(self) * factor)

    def __truediv__(self, unit: Array | float) -> Varying:
        least, most = _magnitudes(np.asarray(unit))
        return Varying(self.values / unit, self.least / most, self.most / least)


Reals: TypeAlias = Array | Varying


def _operand(reals: Reals) -> Tensor | Array:
    return reals.values if isinstance(reals, Varying) else reals


def _exact(reals: Reals | None) -> Array:
    if isinstance(reals, Varying):
        assert reals.exact, "every bias has it"
        return reals.exact()
    assert reals is not None
    return reals


def _rounded(reals: Reals) -> Tensor | Array:
    return reals.values.to(FLOAT32) if isinstance(reals, Varying) else reals


def _magnitudes(reals: Reals) -> tuple[float, float]:
    """The least that is not 0, and the largest."""
    if isinstance(reals, Varying):
        return reals.least, reals.most
    magnitudes = np.abs(reals)
    return np.min(magnitudes, initial=math.inf, where=magnitudes != 0), np.max(magnitudes, initial=0.0)


@dataclass(frozen=True, eq=False)
class Affine:
    """`clamp(sum(steps * scale) + bias)`. The steps are whole numbers, and the rest is float64."""

    parts: tuple[tuple[Tensor, Reals], ...]
    bias: Reals | None = None
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_clamped(self) -> bool:
        return self.low > -math.inf or self.high < math.inf

    @property
    def shape(self) -> Shape:
        shapes = [item.shape for part in self.parts for item in part]
        return broadcast_shapes(shapes if self.bias is None else [*shapes, self.bias.shape])

    def in_units(self, unit: Array | float) -> Tensor:
        """Before the clamp. Each factor is rounded to float32 once, and each part is one FMA."""
        parts = [(steps.to(FLOAT32), _rounded(scale / unit)) for steps, scale in self.parts]
        return stages.weighted_sum(parts, None if self.bias is None else _rounded(self.bias / unit))

    def fits(self, unit: Array | float) -> bool:
        """Whether every factor is a normal float32."""
        factors = [_magnitudes(scale / unit) for _, scale in self.parts]
        fits_bias = self.bias is None or _magnitudes(self.bias / unit)[1] <= FLOAT32_MAX
        if not fits_bias and isinstance(self.bias, Varying):
            fits_bias = _magnitudes(_exact(self.bias) / unit)[1] <= FLOAT32_MAX
        return bool(fits_bias and all(least >= SMALLEST_NORMAL and most <= FLOAT32_MAX for least, most in factors))


class Structured(Tensor):
    """Anything that is asked of it as an ordinary tensor goes to `plain`."""

    _plain: Tensor | None = None

    def _lower(self) -> Tensor:
        raise NotImplementedError

    def plain(self) -> Tensor:
        if self._plain is None:
            self._plain = self._lower()
            self._plain._origin = self._origin
        return self._plain

    def term(self) -> Term:
        return self.plain().term()

    def stored(self, order: Sequence[int] | None = None) -> View:
        return self.plain().stored(order)

    def store_in(self, out: View) -> None:
        self.plain().store_in(out)

    def natural_order(self) -> Sequence[int]:
        return self.plain().natural_order()

    def transpose(self, axes: Sequence[int]) -> Tensor:
        return self.plain().transpose(axes)

    def reshape(self, shape: Shape) -> Tensor:
        return self.plain().reshape(shape)


class Scaled(Structured):
    def __init__(self, affine: Affine) -> None:
        super().__init__(FLOAT32, affine.shape)
        self.affine: Affine | None = affine

    def _lower(self) -> Tensor:
        assert self.affine
        return _clamp_floats(self.affine.in_units(1.0), self.affine.low, self.affine.high)

    def settle(self) -> None:
        self.plain().settle()
        self.round_to_floats()

    def round_to_floats(self) -> None:
        self.plain()
        self.affine = None


class Dequantized(Structured):
    """`(codes - zero_point) * scale`. The two parameters broadcast against the codes."""

    def __init__(self, codes: Tensor, scale: Tensor, zero_point: Tensor) -> None:
        if codes.dtype.kind not in "iu" or codes.dtype.itemsize > 4 or zero_point.dtype != codes.dtype:
            raise TypeError(f"cannot dequantize {codes.dtype} with a {zero_point.dtype} zero point")
        scale, zero_point = scale.pinned(), zero_point.pinned()
        _check_parameters(codes, scale, zero_point)
        super().__init__(FLOAT32, codes.shape)
        self.codes, self.scale, self.zero_point = codes, scale, zero_point

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.shape == self.zero_point.shape == ()

    def steps(self) -> Tensor:
        """`codes - zero_point`, as int32 or float32."""
        codes = self.codes
        if isinstance(codes, _Rounded) and codes.is_pending and _same_constant(codes.zero_point, self.zero_point):
            return codes.steps
        is_zero = self.zero_point.value is not None and not self.zero_point.value.any()
        return codes.to(INT32) if is_zero else codes.to(INT32) - self.zero_point.to(INT32)

    def with_codes(self, codes: Tensor) -> Dequantized:
        return Dequantized(codes, self.scale, self.zero_point)

    def _lower(self) -> Tensor:
        return self.steps().to(FLOAT32) * self.scale

    def settle(self) -> None:
        for part in (self.codes, self.scale, self.zero_point):
            part.settle()
        if self._plain is not None and self._plain.is_pending:
            self._plain = None

    def transpose(self, axes: Sequence[int]) -> Tensor:
        scale, zero_point = (
            part.reshape((1,) * (self.rank - part.rank) + part.shape).transpose(axes) if part.rank else part
            for part in (self.scale, self.zero_point)
        )
        return Dequantized(self.codes.transpose(axes), scale, zero_point)

    def reshape(self, shape: Shape) -> Tensor:
        return self.with_codes(self.codes.reshape(shape)) if self.is_per_tensor else super().reshape(shape)

    def __getitem__(self, index: Sequence[slice]) -> Tensor:
        def sliced(part: Tensor) -> Tensor:
            own = zip(part.shape, index[self.rank - part.rank :], strict=True)
            return part[[slice(None) if size == 1 else along for size, along in own]]

        return Dequantized(self.codes[index], sliced(self.scale), sliced(self.zero_point))


class _Rounded(Tensor):
    """Codes that remember the floats that they round, so that dequantizing them need not narrow and widen."""

    def __init__(self, value: Tensor, zero_point: Tensor, output: stages.ResultFormat) -> None:
        super().__init__(output.dtype, value.shape)
        self._extend(value, stages.finish(value.term(), output))
        self._value, self.zero_point, self._output = value, zero_point, output

    @functools.cached_property
    def steps(self) -> Tensor:
        """One tensor for all readers, so that they are seen to follow from the same codes."""
        codes = self._output.codes
        assert codes
        lowest, highest = (limit - codes.zero_point for limit in codes.limits)
        low, high = (np.clip(bound, lowest, highest) for bound in self._output.bounds(codes.scale))
        return apply("round_half_even", apply("clamp", self._value, low, high))


def _check_parameters(x: Tensor, scale: Tensor, zero_point: Tensor) -> None:
    if scale.dtype != FLOAT32:
        raise TypeError(f"a scale must be float32, not {scale.dtype}")
    if broadcast_shapes([x.shape, scale.shape, zero_point.shape]) != x.shape:
        raise ValueError(f"a scale {scale.shape} and zero point {zero_point.shape} do not fit a tensor {x.shape}")


def _same_constant(a: Tensor, b: Tensor) -> bool:
    if a.value is None or b.value is None:
        return False
    return a.dtype == b.dtype and a.shape == b.shape and a.value.tobytes() == b.value.tobytes()


def same_quantization(x: Dequantized, scale: Tensor, zero_point: Tensor) -> bool:
    return _same_constant(x.scale, scale) and _same_constant(x.zero_point, zero_point)


def affine_of(x: Tensor) -> Affine | None:
    if isinstance(x, Scaled):
        return x.affine
    if isinstance(x, Dequantized) and x.scale.value is not None:
        return Affine(((x.steps(), x.scale.value.astype(np.float64)),))
    return None


def real_values(x: Tensor) -> Reals | None:
    """In float64, if they follow from constants and sizes. Open sizes must not change how a sum is rounded."""

    def exact() -> Array:
        return _exact(real_values(x.pinned()))

    if x.derivation or x.sizes is not None:
        return Varying(x.to(np.float64), 0.0, x.derivation.bound() if x.derivation else math.inf, exact)
    if isinstance(x, Dequantized):
        if x.scale.value is None or x.zero_point.value is None:
            return None
        if x.codes.value is None:
            if not x.codes.follows_from_sizes:
                return None
            values = (x.codes.to(np.float64) - x.zero_point.value) * x.scale.value
            return Varying(values, 0.0, dequantized_bound(x.codes.dtype, x.scale.value), exact)
        return np.asarray((x.codes.value.astype(np.float64) - x.zero_point.value) * x.scale.value)
    x = x.pinned()
    if isinstance(x, Scaled) and x.affine and len(x.affine.parts) == 1 and not x.affine.is_clamped:
        ((steps, scale),), bias = x.affine.parts, x.affine.bias
        if steps.value is None or isinstance(scale, Varying):
            return None
        total: Reals = steps.value * scale + (np.zeros(()) if bias is None else bias)
        return total
    return None if x.value is None else x.value.astype(np.float64)


def dequantized_bound(codes: DType, scale: Array) -> float:
    return 2.0 ** (8 * codes.itemsize) * float(_magnitudes(scale)[1])


def on_codes(x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply an operation that only moves elements, to the codes if one quantization covers them all."""
    return x.with_codes(move(x.codes)) if isinstance(x, Dequantized) and x.is_per_tensor else move(x.plain())


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """`saturate(round_half_even(x / scale) + zero_point)`, in the zero point's type. NaN is the lowest code."""
    dtype = zero_point.dtype
    if x.dtype != FLOAT32 or dtype.kind not in "iu" or dtype.itemsize > 2:
        raise TypeError(f"cannot quantize {x.dtype} to {dtype}")
    scale, zero_point = scale.pinned(), zero_point.pinned()
    _check_parameters(x, scale, zero_point)
    if scale.value is None or zero_point.value is None or dtype.itemsize > 1:
        return _to_codes(x / scale, zero_point, dtype)

    unit = scale.value.astype(np.float64)
    is_ordinary = bool(np.all((np.abs(unit) >= SMALLEST_NORMAL) & (np.abs(unit) <= FLOAT32_MAX / 256)))
    if is_ordinary and isinstance(x, Dequantized) and same_quantization(x, scale, zero_point):
        return x.codes
    affine, codes = affine_of(x) if is_ordinary else None, Codes(dtype, unit, zero_point.value.astype(np.int64))
    if affine and affine.fits(unit):
        return _Rounded(affine.in_units(unit), zero_point, stages.ResultFormat(dtype, codes, affine.low, affine.high))
    return _Rounded(x / scale, zero_point, stages.ResultFormat(dtype, replace(codes, scale=np.ones(()))))


def quantize_after_zero_point(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """`saturate(round_half_even(x / scale + zero_point))`, which differs from `quantize` at ties.

    Only the zero point's lowest bit can move a tie, so only that is added first, and no digits of `x` are lost.
    """
    scale, zero_point = scale.pinned(), zero_point.pinned()
    known = zero_point.value
    odd = apply("bitwise_and", zero_point, 1) if known is None else Tensor.constant(known & 1)
    if odd.value is not None and not odd.value.any():
        return quantize(x, scale, zero_point)
    if _takes_a_bias(x) and scale.value is not None and odd.value is not None:
        return quantize(add(x, odd.to(FLOAT32) * scale), scale, zero_point - odd)
    return quantize(x / scale + odd.to(FLOAT32), Tensor.constant(1, FLOAT32), zero_point - odd)


def _to_codes(steps: Tensor, zero_point: Tensor, dtype: DType) -> Tensor:
    if dtype.itemsize == 1:
        floor = Tensor.constant(-256, FLOAT32)
        return apply("to_codes", steps, floor, zero_point.to(INT32) - ROUNDER_BITS, dtype=dtype, mixed=True)
    rounded = apply("round_half_even", apply("clamp", steps, -(2.0**17), 2.0**17)) + zero_point.to(FLOAT32)
    return apply("clamp", rounded, np.iinfo(dtype).min, np.iinfo(dtype).max).to(dtype)


def add(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == b.dtype and (isinstance(a, Structured) or isinstance(b, Structured)):
        for x, other in ((a, b), (b, a)):
            if _takes_a_bias(x) and (bias := real_values(other)) is not None and (first := affine_of(x)):
                return Scaled(replace(first, bias=bias if first.bias is None else first.bias + bias))
        _settle_rival(a, b)
        first, second = affine_of(a), affine_of(b)
        if first and second and len(first.parts) + len(second.parts) > _MAX_PARTS:
            return a + b
        if first and second and not first.is_clamped and isinstance(b, Dequantized):
            return Scaled(replace(first, parts=first.parts + second.parts))
        if first and second and not second.is_clamped and isinstance(a, Dequantized):
            return Scaled(replace(second, parts=second.parts + first.parts))
    return a + b


def _takes_a_bias(x: Tensor) -> bool:
    """Whether it is an `Affine` with no clamp."""
    if isinstance(x, Scaled):
        return x.affine is not None and not x.affine.is_clamped
    return isinstance(x, Dequantized) and x.scale.value is not None


def multiply(a: Tensor, b: Tensor) -> Tensor:
    if (
        isinstance(a, Dequantized)
        and isinstance(b, Dequantized)
        and a.codes.dtype.itemsize == b.codes.dtype.itemsize == 1
    ):
        _settle_rival(a, b)
        if a.scale.value is not None and b.scale.value is not None:
            # Two centred codes multiply exactly in float32.
            products = a.steps().to(FLOAT32) * b.steps().to(FLOAT32)
            return Scaled(Affine(((products, a.scale.value.astype(np.float64) * b.scale.value),)))
    return a * b


def times(x: Tensor, factor: float) -> Tensor:
    affine = affine_of(x)
    if factor == 1 or affine is None or affine.is_clamped:
        return x if factor == 1 else x * factor
    parts = tuple((steps, scale * factor) for steps, scale in affine.parts)
    return Scaled(Affine(parts, None if affine.bias is None else affine.bias * factor))


def _settle_rival(a: Tensor, b: Tensor) -> None:
    """Where only one of two formulas can go on, store the other as codes and not as floats."""
    shape = broadcast_shapes([a.shape, b.shape])
    for x in (a, b):
        if isinstance(x, Dequantized) and not same_shape(x.shape, shape):
            x.settle()
    if isinstance(a, Dequantized) and isinstance(b, Dequantized):
        producers = a.codes._producer, b.codes._producer
        if all(producers) and producers[0] is not producers[1]:
            b.settle()


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """`min(max(x, low), high)` for float32."""
    affine = affine_of(x)
    if affine and low <= high:
        return Scaled(replace(affine, low=min(max(affine.low, low), high), high=min(max(affine.high, low), high)))
    return _clamp_floats(x, low, high)


def _clamp_floats(x: Tensor, low: float, high: float) -> Tensor:
    x = apply("at_least", x, low) if low != -math.inf else x
    return apply("at_most", x, high) if high != math.inf else x
