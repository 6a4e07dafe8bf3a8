"""Softmax and the normalisations."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from exact8.kernels.rows.reduction import Reduction

from ..registry import one_of, operator
from ..tracing import reductions
from ..tracing.tensor import BOOL, FLOAT32, Tensor, apply, broadcast_shapes, normalize_axis, require_floats
from .padding import surrounded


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
        mean, variance = _moments(x, range(axis, x.rank))
        results += [mean.to(FLOAT32), (1 / apply("sqrt", variance + epsilon)).to(FLOAT32)]
    return results


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    count = math.prod(x.shape[axis] for axis in axes)
    mean = reductions.reduce(x, axes, Reduction.SUM) / count
    centred = x - mean
    return mean, reductions.reduce(centred * centred, axes, Reduction.SUM) / count


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if broadcast_shapes([x.shape, scale.shape]) != x.shape:
        raise ValueError(f"its scale does not fit an input of shape {x.shape}")
    require_floats(scale)
    y = reductions.normalize(x, normalize_axis(axis, x.rank), epsilon, centre=False)
    return y.to(scale.dtype) * scale


def _per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    channels = x.shape[1] if x.rank > 1 else 1
    if wrong := [vector.shape for vector in vectors if vector.shape != (channels,)]:
        raise ValueError(f"a parameter of shape {wrong[0]} does not fit the channels of shape {x.shape}")
    return [vector.reshape((channels, *(1,) * (x.rank - 2))) for vector in vectors]


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5,
    momentum: float = 0.9, training_mode: int = 0,
) -> list[Tensor]:  # fmt: skip
    require_floats(x, scale, bias, mean, variance)
    scale, bias, *moments = _per_channel(x, *(vector.to(x.dtype) for vector in (scale, bias, mean, variance)))
    running = []
    if training_mode:
        x.settle()
        given, moments = moments, list(_moments(x, [0, *range(2, x.rank)]))
        running = [old * momentum + new * (1 - momentum) for old, new in zip(given, moments, strict=True)]
    factor = scale / apply("sqrt", moments[1] + epsilon)
    return [(x - moments[0]) * factor + bias, *(vector.to(mean.dtype).reshape(mean.shape) for vector in running)]


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    scale, bias = _per_channel(x, scale, bias)
    return reductions.normalize(x, normalize_axis(1, x.rank) + 1, epsilon) * scale + bias


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Tensor:
    if x.rank < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{num_groups} groups do not fit an input of shape {x.shape}")
    groups = x.reshape((x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    y = reductions.normalize(groups, 2, epsilon)
    # Before opset 21, there was a scale and a bias for each group.
    y = y if opset < 21 else y.reshape(x.shape)
    scale, bias = _per_channel(y, scale, bias)
    return (y * scale + bias).reshape(x.shape)


@operator("LpNormalization", checks=[one_of("p", (1, 2))])
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require_floats(x)
    x.settle()
    total = reductions.reduce(x * x if p == 2 else apply("absolute", x), [normalize_axis(axis, x.rank)], Reduction.SUM)
    norm = apply("sqrt", total) if p == 2 else total
    return apply("where", apply("equal", norm, 0, dtype=BOOL), 0, x / norm, mixed=True)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require_floats(x)
    if size < 1 or x.rank < 2:
        raise ValueError(f"a size of {size} does not fit an input of shape {x.shape}")
    x.settle()
    batch, channels, *rest = x.shape
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    squares = surrounded(x * x, (batch, before + channels + after, *rest), (0, before, *(0,) * len(rest)))
    shifted = [squares.along(1, slice(start, start + channels)) for start in range(before + after + 1)]
    return x * apply("power", sum(shifted[1:], shifted[0]) * (alpha / size) + bias, -beta)
