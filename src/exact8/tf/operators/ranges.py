"""TensorFlow's min/max ranges, and the ways in which its operators read them."""

from __future__ import annotations

from dataclasses import dataclass

from exact8.graph.tracing.checks import ensure
from exact8.graph.tracing.tensor import FLOAT32, Tensor, apply
from exact8.layers.checks import FLOAT64
from exact8.numerics import FLOAT32_TINIEST, DType, limits

from .guards import expect, fits_float32
from .numbers import absolute, at_most, away, both, clamp, larger, less, once, where

Quantized = tuple[Tensor, Tensor, Tensor]
"""Codes, and the two ends of their range."""

_LARGEST_INT32_FLOAT = 2**31 - 128


@dataclass(frozen=True, eq=False)
class Range:
    """Finite float32 ends, in order. Results are float64 unless a method's name ends in 32."""

    names: str
    low: Tensor
    high: Tensor

    @staticmethod
    def of(pattern: str, low: Tensor, high: Tensor, channels: int | None = None) -> Range:
        """The inputs are called as `pattern` with min and max for its star. With `channels`, they may be vectors."""
        return Range.named(pattern.replace("*", "min"), pattern.replace("*", "max"), low, high, channels)

    @staticmethod
    def named(low_name: str, high_name: str, low: Tensor, high: Tensor, channels: int | None = None) -> Range:
        for name, end in ((low_name, low), (high_name, high)):
            expect_end(name, end, channels)
        if low.shape != high.shape:
            raise ValueError(f"{low_name} has shape {low.shape}, but {high_name} has shape {high.shape}")
        checked = Range(f"{low_name} and {high_name}", once(low.plain()), once(high.plain()))
        is_finite = both(fits_float32(checked.low), fits_float32(checked.high))
        ensure(both(is_finite, at_most(checked.low, checked.high)), f"{checked} must be finite and in order")
        return checked

    def __str__(self) -> str:
        return self.names

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        return self.low, self.high

    def magnitude(self) -> Tensor:
        return larger(absolute(self.low), absolute(self.high)).to(FLOAT64)

    def width(self) -> Tensor:
        return self.high.to(FLOAT64) - self.low.to(FLOAT64)

    def width32(self) -> Tensor:
        width = once(self.high - self.low)
        ensure(fits_float32(width), f"{self} are too far apart for float32")
        return width

    def symmetric_scale(self, dtype: DType) -> Tensor:
        """The step when code 0 is 0.0 and the highest code is the range's largest magnitude."""
        return self._usable(self.magnitude() / limits(dtype)[1])

    def spanning_scale(self) -> Tensor:
        """The step when 8-bit codes run from one end to the other."""
        return self._usable(self.width() / 255)

    def code(self, x: Tensor, dtype: DType) -> Tensor:
        """The nearest code, on a grid that holds 0.0. It is not clamped to the type."""
        density = self._density(dtype)
        return away(x.to(FLOAT64) * density) - once(away(self.low.to(FLOAT64) * density) - limits(dtype)[0])

    def zero_point(self, dtype: DType) -> Tensor:
        return once(limits(dtype)[0] - away(once(self.low.to(FLOAT64) * self._density(dtype))))

    def value(self, codes: Tensor, dtype: DType) -> Tensor:
        """The inverse of `code`, rounded to float32."""
        step = once(self.width() / _steps(dtype))
        above_low = (codes.to(FLOAT64) - limits(dtype)[0]) * step
        return (self._snapped_low32(step.to(FLOAT32)).to(FLOAT64) + above_low).to(FLOAT32)

    def code32(self, x: Tensor, dtype: DType) -> Tensor:
        """As `code`, but in float32 throughout, and saturated to the type. NaN is the lowest code."""
        (lowest, highest), density = limits(dtype), self.density32(dtype)
        offset = once(away(self.low * density) - lowest)
        if dtype.itemsize < 4:
            steps = apply("round_half_away", apply("clamp", x * density, -(2.0**31), _LARGEST_INT32_FLOAT))
        else:
            steps = away(clamp(x * density, -(2.0**100), 2.0**100))
        return apply("clamp", steps - offset, lowest, min(highest, _LARGEST_INT32_FLOAT)).to(dtype)

    def value32(self, codes: Tensor) -> Tensor:
        step = once((self.width32().to(FLOAT64) / _steps(codes.dtype)).to(FLOAT32))
        return codes.to(FLOAT32) * step + once(self._snapped_low32(step) - step * limits(codes.dtype)[0])

    def density32(self, dtype: DType) -> Tensor:
        """Codes for each unit of the range, or 0 if it has no width."""
        density = once(_ratio(_steps(dtype), self.width32().to(FLOAT64)).to(FLOAT32))
        ensure(fits_float32(density), f"{self} give a scale of zero")
        return density

    def _density(self, dtype: DType) -> Tensor:
        """In TensorFlow's order of operations, since the zero point of a symmetric range is a tie."""
        count = _steps(dtype) + 1
        return once(_ratio(count, self.width() * (count / (count - 1))))

    def _snapped_low32(self, step: Tensor) -> Tensor:
        return once(where(less(0, step), away(self.low / step) * step, self.low))

    def _usable(self, scale: Tensor) -> Tensor:
        ensure(at_most(FLOAT32_TINIEST, once(scale)), f"{self} give a scale of zero")
        return scale


def expect_end(name: str, end: Tensor, channels: int | None = None) -> None:
    """The type and shape of one end of a range, whatever its values."""
    expect(name, end, [FLOAT32])
    if end.shape not in ([()] if channels is None else [(), (1,), (channels,)]):
        wanted = "a scalar" if channels is None else f"a scalar or {channels} values, one for each channel"
        raise ValueError(f"{name} must be {wanted}, but has shape {end.shape}")


def symmetric_range(sources: str, magnitude: Tensor) -> Range:
    """The range of a result. `sources` names the inputs that it comes from."""
    high = once(magnitude.to(FLOAT32))
    ensure(fits_float32(high), f"the result's range, from {sources}, is too large for float32")
    return Range(sources, 0 - high, high)


def qint32_range(sources: str, step: Tensor) -> Range:
    return symmetric_range(sources, step * 2.0**31)


def _steps(dtype: DType) -> int:
    return int(2 ** (8 * dtype.itemsize)) - 1


def _ratio(count: int, width: Tensor) -> Tensor:
    return where(less(0, width), count / width, 0)
