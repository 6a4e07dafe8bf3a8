"""From TensorFlow's min/max ranges to scales and zero points, and back."""

from __future__ import annotations

import math
import reprlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from exact8.layers import checks
from exact8.numerics import Array, DType

from .dtypes import to_float32

_BYTE_STEPS = 255


@dataclass(frozen=True, eq=False)
class Range:
    """The inputs `min_<tensor>` and `max_<tensor>`: float32 values, held in float64 for what follows."""

    tensor: str
    low: Array
    high: Array

    @staticmethod
    def of(tensor: str, low: ArrayLike, high: ArrayLike, channels: int | None = None) -> Range:
        """Each end is a scalar, or may be a vector if `channels` is given."""
        ends = ((f"min_{tensor}", low), (f"max_{tensor}", high))
        low, high = (to_float32(name, check_end(name, end, channels)).astype(np.float64) for name, end in ends)
        if low.shape != high.shape:
            raise ValueError(f"min_{tensor} has shape {low.shape}, but max_{tensor} has shape {high.shape}")
        if np.any(low > high):
            raise ValueError(f"min_{tensor} must not exceed max_{tensor}, but they are {_show(low)} and {_show(high)}")
        return Range(tensor, low, high)

    def __str__(self) -> str:
        return f"min_{self.tensor} and max_{self.tensor}"

    def symmetric_scale(self, dtype: DType) -> Array:
        """The step when code 0 is 0.0 and the highest code is the range's largest magnitude."""
        return self._usable(np.maximum(np.abs(self.low), np.abs(self.high)) / np.iinfo(dtype).max)

    def spanning_scale(self) -> Array:
        """The step when 8-bit codes run from one end to the other."""
        return self._usable((self.high - self.low) / _BYTE_STEPS)

    def zero_point(self) -> int:
        """The uint8 code nearest 0.0 under the spanning scale. It lies outside 0..255 if 0.0 is out of range."""
        fraction, whole = math.modf(-self.low * (_BYTE_STEPS / (self.high - self.low)))
        return int(whole) + int(2 * fraction)  # Half away from zero.

    def as_outputs(self) -> tuple[Array, Array]:
        return np.array(self.low, np.float32), np.array(self.high, np.float32)

    def _usable(self, scale: Array) -> Array:
        if np.any(scale < np.finfo(np.float32).smallest_subnormal):
            raise ValueError(f"{self} give a scale of zero: they are {_show(self.low)} and {_show(self.high)}")
        return scale


def check_end(name: str, value: ArrayLike, channels: int | None = None) -> Array:
    """The type and shape of one end of a range, whatever its values."""
    end = checks.as_array(name, value)
    if end.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}")
    if end.shape not in ([()] if channels is None else [(), (1,), (channels,)]):
        wanted = "a scalar" if channels is None else f"a scalar or {channels} values, one for each output channel"
        raise ValueError(f"{name} must be {wanted}, but has shape {end.shape}")
    return end


def qint32_range(sources: str, scale: Array) -> tuple[Array, Array]:
    """The range of a qint32 result with this step. `sources` names the inputs that it comes from."""
    high = to_float32(f"the result's range, from {sources},", scale * 2.0**31)
    return np.array(-high), np.array(high)


def _show(end: Array) -> str:
    return reprlib.repr(end.tolist())
