"""ONNX's own Attention operator."""

from __future__ import annotations

import math

from exact8.kernels.rows.reduction import Reduction

from ..registry import one_of, operator, together
from ..tracing import movement, reductions
from ..tracing.matmul import matmul
from ..tracing.tensor import BOOL, FLOAT32, INT64, Tensor, apply, broadcast_shapes, require
from .elementwise import function
from .indexing import counting
from .padding import surrounded


@operator("Attention", checks=[together("past_key", "past_value"), one_of("qk_matmul_output_mode", range(4))])
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, past_key: Tensor | None = None,
    past_value: Tensor | None = None, key_lengths: Tensor | None = None, *, is_causal: int = 0, kv_num_heads: int = 0,
    left_window_size: int = -1, q_num_heads: int = 0, qk_matmul_output_mode: int = 0, right_window_size: int = -1,
    scale: float | None = None, softcap: float = 0.0, softmax_precision: int = 1, outputs: int,
) -> list[Tensor]:  # fmt: skip
    """The softmax is in float32. A query that may see no key gives zeros."""
    require(FLOAT32, query, key, value)
    if past_key and key_lengths:
        raise ValueError("it cannot have both past_key and nonpad_kv_seqlen")
    q, k, v = by_head(query, q_num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    if past_key and past_value:
        k, v = movement.concatenate([past_key, k], 2), movement.concatenate([past_value, v], 2)
    (batch, heads, queries, depth), (_, groups, keys, _) = q.shape, k.shape
    if k.shape != (batch, groups, keys, depth) or v.shape[:3] != k.shape[:3] or not groups * depth or heads % groups:
        raise ValueError(f"a query, key and value of shapes {query.shape}, {key.shape} and {value.shape} do not fit")

    raw = matmul(q, for_each_query_head(k, heads).transpose((0, 1, 3, 2)))
    raw *= 1 / math.sqrt(depth) if scale is None else scale
    capped = function("tanh", raw / softcap) * softcap if softcap > 0 else raw
    bias = None if mask is None else _mask_bias(mask, raw)
    position, limits = counting(queries, 1) + (past_key.shape[2] if past_key else 0), []
    if key_lengths:
        require(INT64, key_lengths)
        lengths = key_lengths.reshape((batch, 1, 1, 1))
        position += lengths - queries
        limits.append(("less", lengths))
    if is_causal or right_window_size >= 0:
        limits.append(("less_equal", position + (0 if is_causal else min(right_window_size, keys + queries))))
    if left_window_size >= 0:
        limits.append(("greater_equal", position - min(left_window_size, keys + queries)))
    allowed = [apply(comparison, counting(keys), limit, dtype=BOOL) for comparison, limit in limits]
    scores, may_see_nothing = capped, bool(mask or key_lengths) or left_window_size >= 0
    for is_allowed in allowed if may_see_nothing else ():
        bias = _excluding(is_allowed, bias)

    if not may_see_nothing:  # So no mask need be stored.
        for is_allowed in allowed:
            scores = apply("where", is_allowed, scores + 0.0, scores - math.inf, mixed=True)
    elif bias:
        bias.settle()
        scores += bias
    weights = reductions.softmax(scores, 3)
    if may_see_nothing and bias:
        sees_nothing = apply("equal", reductions.reduce(bias, [bias.rank - 1], Reduction.MAX), -math.inf, dtype=BOOL)
        weights = apply("where", sees_nothing, 0, weights, mixed=True)
    y = matmul(weights, for_each_query_head(v, heads))
    if query.rank == 3:
        y = heads_joined(y)
    return [y, k, v, (raw, capped, scores, weights)[qk_matmul_output_mode]][:outputs]


def by_head(x: Tensor, heads: int) -> Tensor:
    """As [batch, heads, sequence, depth]."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"cannot split shape {x.shape} into {heads} heads")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).transpose((0, 2, 1, 3))


def for_each_query_head(x: Tensor, heads: int) -> Tensor:
    """Repeats each head of keys or values for its group. Fused attention makes no copy."""
    batch, groups, *matrix = x.shape
    if groups == heads:
        return x
    repeated = x.reshape((batch, groups, 1, *matrix)).broadcast_to((batch, groups, heads // groups, *matrix))
    return repeated.reshape((batch, heads, *matrix))


def heads_joined(x: Tensor) -> Tensor:
    """From [batch, heads, sequence, depth] to [batch, sequence, features]."""
    batch, heads, length, depth = x.shape
    return x.transpose((0, 2, 1, 3)).reshape((batch, length, heads * depth))


def _excluding(is_allowed: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply("where", is_allowed, bias or Tensor.constant(0, FLOAT32), -math.inf, mixed=True)


def _mask_bias(mask: Tensor, scores: Tensor) -> Tensor:
    """Keys beyond the end of the mask are excluded."""
    shape = (*mask.shape[:-1], scores.shape[-1])
    if not mask.rank or mask.shape[-1] > shape[-1] or broadcast_shapes([shape, scores.shape]) != scores.shape:
        raise ValueError(f"a mask of shape {mask.shape} does not fit scores of shape {scores.shape}")
    bias = _excluding(mask) if mask.dtype == BOOL else mask.to(FLOAT32)
    return surrounded(bias, shape, (0,) * mask.rank, Tensor.constant(-math.inf, FLOAT32))
