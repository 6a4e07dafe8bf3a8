"""The random operators. An element depends only on its row-major position and on its node's key.

A model cannot give the key: `passes.random_keys` adds it, and reads the `seed`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from exact8.kernels.formula import random_numbers  # noqa: F401  Registers its operations.
from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import Array, DType, Shape
from exact8.plan.memory import check_shape

from ..registry import operator
from ..tracing.reductions import reduce
from ..tracing.tensor import BOOL, FLOAT32, INT32, INT64, Tensor, apply
from .dtypes import dtype_of
from .shape import scalar

RandomKey: TypeAlias = Tensor
"""Two uint64: the generator's key, and its counter for the first element."""

_FLOAT64 = np.dtype(np.float64)
_KEY = ("key",)


def _bits(key: RandomKey | None, shape: Shape) -> Tensor:
    """A vector, with one uint64 for each element of the shape."""
    assert key is not None
    check_shape(shape)
    secret, first = (key[[slice(at, at + 1)]].reshape(()) for at in range(2))
    return apply("threefry", (first.to(INT64) + Tensor.counting(math.prod(shape))).to(key.dtype), secret)


def _unit_interval(key: RandomKey | None, shape: Shape) -> Tensor:
    return apply("uniform_from_bits", _bits(key, shape), dtype=_FLOAT64)


def _floats(dtype: DType) -> DType:
    if dtype.kind != "f":
        raise TypeError(f"it is supported for floats, not for {dtype}")
    return dtype


def _normal(key: RandomKey | None, shape: Shape, dtype: DType, mean: float, scale: float) -> Tensor:
    standard = apply("normal_from_bits", _bits(key, shape), dtype=FLOAT32)
    return (standard.to(_floats(dtype)) * scale + mean).reshape(shape)


def _uniform(key: RandomKey | None, shape: Shape, dtype: DType, low: float, high: float) -> Tensor:
    values = (_unit_interval(key, shape) * (high - low) + low).to(_floats(dtype))
    if low < high:  # Rounding could reach the end that is excluded.
        values = apply("at_most", values, np.nextafter(dtype.type(high), dtype.type(low)))
    return values.reshape(shape)


@operator("RandomNormal", unsupported=_KEY)
def random_normal(
    key: RandomKey | None = None, *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:  # fmt: skip
    return _normal(key, tuple(shape), dtype_of(dtype), mean, scale)


@operator("RandomNormalLike", unsupported=_KEY)
def random_normal_like(
    like: Tensor, key: RandomKey | None = None, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:  # fmt: skip
    return _normal(key, like.shape, like.dtype if dtype is None else dtype_of(dtype), mean, scale)


@operator("RandomUniform", unsupported=_KEY)
def random_uniform(
    key: RandomKey | None = None, *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0,
    seed: float | None = None,
) -> Tensor:  # fmt: skip
    return _uniform(key, tuple(shape), dtype_of(dtype), low, high)


@operator("RandomUniformLike", unsupported=_KEY)
def random_uniform_like(
    like: Tensor, key: RandomKey | None = None, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0,
    seed: float | None = None,
) -> Tensor:  # fmt: skip
    return _uniform(key, like.shape, like.dtype if dtype is None else dtype_of(dtype), low, high)


@operator("Bernoulli", unsupported=_KEY)
def bernoulli(
    chances: Tensor, key: RandomKey | None = None, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    _floats(chances.dtype)
    draws = _unit_interval(key, chances.shape).reshape(chances.shape)
    is_one = apply("less", draws, chances.to(_FLOAT64), dtype=BOOL)
    return is_one.to(chances.dtype if dtype is None else dtype_of(dtype))


@operator("Multinomial", unsupported=_KEY)
def multinomial(
    logits: Tensor, key: RandomKey | None = None, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """A sample is the class whose logit is the largest once Gumbel noise is added."""
    _floats(logits.dtype)
    if dtype_of(dtype) not in (INT32, INT64):
        raise TypeError(f"its result must be int32 or int64, not {dtype_of(dtype)}")
    if logits.rank != 2 or logits.shape[1] < 1 or sample_size < 1:
        raise ValueError(f"it cannot draw {sample_size} samples from each row of logits of shape {logits.shape}")
    batch, classes = logits.shape
    shape, rows = (batch, sample_size, classes), logits.plain().reshape((batch, 1, classes))
    uniform = _unit_interval(key, shape)
    exponential = apply("log1p", (uniform / (1 - uniform)).to(FLOAT32))  # Accurate near 0, where the winners are.
    scores = (rows - reduce(rows, [2], Reduction.MAX)).to(FLOAT32) - apply("log", exponential).reshape(shape)
    scores.settle()
    is_best = apply("equal", scores, reduce(scores, [2], Reduction.MAX), dtype=BOOL)
    chosen = apply("where", is_best, Tensor.counting(classes), Tensor.constant(classes - 1, INT64), mixed=True)
    return reduce(chosen.to(dtype_of(dtype)), [2], Reduction.MIN).reshape(shape[:2])


@operator("Dropout", elementwise=True, when=lambda node: any(node.inputs[2:3]), unsupported=_KEY)
def dropout_with_mode(
    x: Tensor, ratio: Array | None, training_mode: Array, key: RandomKey | None = None, *, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    is_training = scalar("training_mode", training_mode)
    share = 0.0 if not is_training else 0.5 if ratio is None else scalar("ratio", ratio)
    if not share:
        return x, Tensor.constant(True).broadcast_to(x.shape)
    if not 0 < share < 1:
        raise ValueError(f"ratio is {share}, and must be from 0 to less than 1")
    is_kept = apply("greater", _unit_interval(key, x.shape), share, dtype=BOOL).reshape(x.shape)
    return x.plain() * is_kept.to(_floats(x.dtype)) * (1 / (1 - share)), is_kept
