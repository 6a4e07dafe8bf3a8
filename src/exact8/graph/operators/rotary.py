"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..registry import needs, operator
from ..tracing import movement
from ..tracing.tensor import FLOAT32, INT64, Tensor, apply, broadcast_shapes, require
from ..tracing.trace import Trace
from .attention import by_head, heads_joined
from .elementwise import function
from .indexing import counting

_NEOX_BASE = 10000.0
_HEADS_INSIDE_POSITIONS = (0, 2, 1, 3)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor, cos_cache: Tensor, sin_cache: Tensor, position_ids: Tensor | None = None, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Tensor:  # fmt: skip
    """The caches are [positions, pairs], or [batch, sequence, pairs] without `position_ids`."""
    require(FLOAT32, x, cos_cache, sin_cache)
    heads, rank = by_head(x, num_heads), 2 if position_ids else 3
    batch, _, length, depth = heads.shape
    width = rotary_embedding_dim or depth
    if cos_cache.rank != rank or sin_cache.shape != cos_cache.shape or 2 * cos_cache.shape[-1] != width:
        raise ValueError(f"caches of shapes {cos_cache.shape} and {sin_cache.shape} cannot rotate {width} features")
    cos, sin = (movement.gather(cache, position_ids, 0) if position_ids else cache for cache in (cos_cache, sin_cache))
    if cos.rank != 3 or broadcast_shapes([cos.shape[:1], (batch,)]) != (batch,) or cos.shape[1] != length:
        raise ValueError(f"positions of shape {cos.shape[:-1]} do not fit {batch} sequences of length {length}")
    shape = (cos.shape[0], 1, *cos.shape[1:])
    y = _rotated(heads, cos.reshape(shape), sin.reshape(shape), interleaved, positions_first=x.rank == 3)
    return heads_joined(y) if x.rank == 3 else y


@operator("com.microsoft.RotaryEmbedding", checks=[needs("rotary_embedding_dim", "num_heads")])
def contrib_rotary_embedding(
    x: Tensor, position_ids: Tensor, cos_cache: Tensor, sin_cache: Tensor, *, interleaved: int = 0,
    is_packed_batching: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    """A single position is that of the first element. As in ONNX Runtime, `scale` has no effect."""
    require(INT64, position_ids)
    if x.rank not in (3, 4) or cos_cache.rank != 2 or not cos_cache.shape[1]:
        raise ValueError(f"a cache of shape {cos_cache.shape} does not fit an input of shape {x.shape}")
    if position_ids.rank < 2 and position_ids.size == 1:
        position_ids = position_ids.reshape((1, 1)) + counting(x.shape[-2])
    return rotary_embedding(
        x, cos_cache, sin_cache, position_ids, interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos_cache.shape[1]), rotary_embedding_dim=rotary_embedding_dim,
    )  # fmt: skip


def rotated_at(
    positions: Tensor, parts: Sequence[Tensor], cos_cache: Tensor, sin_cache: Tensor, interleaved: int
) -> list[Tensor]:
    """For [batch, heads, sequence, depth], by positions [batch, sequence] in caches of [positions, pairs]."""
    require(FLOAT32, cos_cache, sin_cache)
    if cos_cache.rank != 2 or sin_cache.shape != cos_cache.shape:
        raise ValueError(f"caches of shapes {cos_cache.shape} and {sin_cache.shape} must be matrices of one shape")
    cos, sin = (Trace.current().shared(_rows_at, cache, positions) for cache in (cos_cache, sin_cache))
    return [_rotated(x, cos, sin, interleaved, positions_first=False) for x in parts]


def _rows_at(cache: Tensor, positions: Tensor) -> Tensor:
    return movement.gather(cache, positions.reshape((positions.shape[0], 1, positions.shape[1])), 0)


def rotated_as_neox(queries: Tensor, keys: Tensor, first_position: int, width: int) -> list[Tensor]:
    """Pair `i` of the first `width` features turns by `position / 10000 ** (2 * i / width)`."""
    if width % 2 or not 0 < width <= queries.shape[3]:
        raise ValueError(f"cannot rotate {width} of {queries.shape[3]} features")
    frequencies = apply("power", _NEOX_BASE, Tensor.constant(-np.arange(0, width, 2) / width, FLOAT32))
    angles = (counting(queries.shape[2], 1) + first_position).to(FLOAT32) * frequencies
    cos, sin = function("cos", angles), function("sin", angles)
    return [_rotated(x, cos, sin, interleaved=0, positions_first=False) for x in (queries, keys)]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int, *, positions_first: bool) -> Tensor:
    """For [batch, heads, sequence, depth]. Features beyond the pairs stay as they are."""
    pairs, whole = cos.shape[-1], [slice(None)] * 3
    if 2 * pairs > x.shape[3]:
        raise ValueError(f"cannot rotate {2 * pairs} of {x.shape[3]} features")
    for reused in (cos, sin):
        reused.settle()
    real, imaginary = (
        [*whole, slice(part, 2 * pairs, 2) if interleaved else slice(part * pairs, (part + 1) * pairs)]
        for part in range(2)
    )
    rest = [*whole, slice(2 * pairs, None)]
    pieces = [
        (real, x[real] * cos - x[imaginary] * sin),
        (imaginary, x[real] * sin + x[imaginary] * cos),
        (rest, x[rest]),
    ]
    return movement.assemble(x.shape, pieces, _HEADS_INSIDE_POSITIONS if positions_first else range(4))
