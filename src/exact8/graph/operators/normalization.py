"""Softmax and the normalisations."""

from __future__ import annotations

import functools
import math

from exact8.kernels.reduction import Reduction

from .. import reductions
from ..registry import operator
from ..tensor import Tensor, apply, broadcast_shapes, normalize_axis


def softmax(log: bool, x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    if opset >= 13:
        return reductions.softmax(x, normalize_axis(-1 if axis is None else axis, x.rank), log=log)
    # Before that, a row was everything from the axis on.
    axis = normalize_axis(1 if axis is None else axis, x.rank)
    rows = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    return reductions.softmax(rows, axis, log=log).reshape(x.shape)


operator("Softmax")(functools.partial(softmax, False))
operator("LogSoftmax")(functools.partial(softmax, True))


@operator("exact8.Normalize")
def normalize(x: Tensor, *, epsilon: float) -> Tensor:
    return reductions.normalize(x, normalize_axis(-1, x.rank), epsilon)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1, outputs: int = 1,
) -> list[Tensor]:  # fmt: skip
    axis = normalize_axis(axis, x.rank)
    if broadcast_shapes([x.shape, scale.shape, bias.shape if bias else ()]) != x.shape:
        raise ValueError(f"its scale or bias does not fit an input of shape {x.shape}")
    y = reductions.normalize(x, axis, epsilon) * scale
    results = [y if bias is None else y + bias]
    if outputs > 1:
        axes, count = range(axis, x.rank), math.prod(x.shape[axis:])
        mean = reductions.reduce(x, axes, Reduction.SUM) / count
        variance = reductions.reduce((x - mean) * (x - mean), axes, Reduction.SUM) / count
        results += [mean, 1 / apply("sqrt", variance + epsilon)]
    return results
