"""Discrete Fourier transforms of traced tensors, as products with constant matrices.

A short one is a single product. A long one is factored into stages (Cooley and Tukey), and one whose length has no
small factor becomes a convolution of a length that does (Bluestein).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exact8.kernels.rows.reduction import Reduction
from exact8.kernels.view import View
from exact8.numerics import Array, DType
from exact8.plan.memory import check_size

from .circle import cosine_and_sine
from .matmul import matmul
from .movement import concatenate
from .reductions import reduce
from .tensor import FLOAT32, INT64, Tensor, apply
from .trace import Trace

FORWARD, INVERSE = -1, 1
"""The sign of the exponent."""

_LARGEST_RADIX = 64
_LARGEST_FLOAT64_RADIX = 8
"""float64 has no matmul kernel, and needs memory for all of a stage's products at once."""


class _Complex(NamedTuple):
    real: Tensor
    imaginary: Tensor

    def times(self, other: _Complex) -> _Complex:
        for part in (*self, *other):
            part.settle()
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)


def transform(x: Tensor, sign: int, bins: int, *, longest_product: int = 2 * _LARGEST_RADIX) -> Tensor:
    """From [rows, length, 1 or 2] to the first bins, as [rows, bins, 2]. It does not divide by the length.

    Rows of up to `longest_product` float32 take one product, whose matrix the model then keeps.
    """
    rows, length, width = x.shape[0], int(x.shape[1]), int(x.shape[2])
    if x.dtype == FLOAT32 and length * width <= longest_product:
        matrix = _matrix(x.dtype, length, width, bins, sign, is_interleaved=True)
        return _product(x.reshape((rows, length * width)), matrix).reshape((rows, bins, 2))
    check_size(INT64, (64, length))  # For the constants, and for NumPy's work on them.
    parts = [x.along(2, slice(at, at + 1)).reshape((rows, length)) for at in range(width)]
    real, imaginary = (part.along(1, slice(bins)) for part in _by_stages(parts, sign))
    if width == 1:  # A phase would take its sign from the rounding errors.
        is_real = Tensor.constant(2 * np.arange(bins) % length == 0)
        imaginary = apply("where", is_real, 0, imaginary, mixed=True)
    out = Trace.current().allocate(x.dtype, (rows, bins, 2), range(3))
    for at, part in enumerate((real, imaginary)):
        part.store_in(View(out.ref + at * x.dtype.itemsize, x.dtype, (rows, bins), out.strides[:2]))
    return Tensor.of(out)


def _by_stages(parts: list[Tensor], sign: int) -> _Complex:
    """The parts are [rows, length]: the real one, and the imaginary one if there is any."""
    (rows, length), dtype = parts[0].shape, parts[0].dtype
    largest = _LARGEST_RADIX if dtype == FLOAT32 else _LARGEST_FLOAT64_RADIX
    if length <= largest:
        return _stage(parts, sign)
    radix = next((factor for factor in range(largest, 1, -1) if length % factor == 0), None)
    if radix is None:
        return _by_convolution(parts, sign)
    rest = length // radix
    first = _stage([part.reshape((rows, radix, rest)).transpose((0, 2, 1)) for part in parts], sign)
    turned = first.times(_rotations(dtype, sign * np.outer(np.arange(rest), np.arange(radix)), length))
    second = _by_stages([part.transpose((0, 2, 1)).reshape((rows * radix, rest)) for part in turned], sign)
    return _Complex(*(x.reshape((rows, radix, rest)).transpose((0, 2, 1)).reshape((rows, length)) for x in second))


def _stage(parts: list[Tensor], sign: int) -> _Complex:
    """The transform along the last axis."""
    axis, length = parts[0].rank - 1, parts[0].shape[-1]
    matrix = _matrix(parts[0].dtype, length, len(parts), length, sign, is_interleaved=False)
    both = _product(concatenate(parts, axis) if len(parts) > 1 else parts[0], matrix)
    return _Complex(both.along(axis, slice(length)), both.along(axis, slice(length, None)))


def _by_convolution(parts: list[Tensor], sign: int) -> _Complex:
    """Since `2jk = j^2 + k^2 - (k - j)^2`."""
    (rows, length), dtype = parts[0].shape, parts[0].dtype
    padded, zero = 1 << (2 * length - 2).bit_length(), Tensor.constant(0, dtype)
    chirp = _rotations(dtype, sign * np.arange(length) ** 2, 2 * length)
    signal = chirp.times(_Complex(parts[0], parts[1] if len(parts) > 1 else zero))
    padding = zero.broadcast_to((rows, padded - length))
    spectrum = _by_stages([concatenate([part, padding], 1) for part in signal], FORWARD)
    distances = np.minimum(np.arange(padded), padded - np.arange(padded))[None]
    response = _by_stages([*_rotations(dtype, -sign * distances**2, 2 * length)], FORWARD)
    convolved = _by_stages([*spectrum.times(response)], INVERSE)
    return chirp.times(_Complex(*(part.along(1, slice(length)) / padded for part in convolved)))


def _rotations(dtype: DType, steps: Array, period: int) -> _Complex:
    return _Complex(*(Tensor.constant(part, dtype) for part in cosine_and_sine(steps, period)))


def _matrix(dtype: DType, length: int, width: int, bins: int, sign: int, *, is_interleaved: bool) -> Tensor:
    """Along both axes, real and imaginary parts alternate, or else all the real ones come first."""
    key, kept = ("fourier", dtype, length, width, bins, sign, is_interleaved), Trace.current().resources.packed
    if key not in kept:
        cosine, sine = cosine_and_sine(sign * np.outer(np.arange(length), np.arange(bins)), length)
        blocks = np.array([[cosine, sine], [0.0 - sine, cosine]][:width], dtype)
        blocks = blocks.transpose((2, 0, 3, 1) if is_interleaved else (0, 2, 1, 3))
        # Its packed copy goes by its address, so a racing thread must not replace it.
        kept.setdefault(key, blocks.reshape(length * width, bins * 2))
    return Tensor.constant(kept[key], is_static=True)


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    if x.dtype == FLOAT32:
        return matmul(x, matrix)
    terms = Tensor.of((x.reshape((*x.shape, 1)) * matrix).dense())
    return reduce(terms, [x.rank - 1], Reduction.SUM).reshape((*x.shape[:-1], matrix.shape[1]))
