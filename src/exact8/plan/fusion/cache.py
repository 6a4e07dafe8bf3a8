"""Attention over a context's past and a run's new keys and values reads them from the cache."""

from __future__ import annotations

import math

from exact8.kernels.view import View
from exact8.sizes import same, same_shape

from ..operations import CachedAttention, CacheExtension, FusedAttention, PlanOperation
from .dataflow import Dataflow


def in_cache(fused: PlanOperation, flow: Dataflow) -> PlanOperation | None:
    if not isinstance(fused, FusedAttention) or len(fused.batch) not in (2, 3):
        return None
    rank = len(fused.keys.shape)
    keys = _extension(fused.keys.transpose([*range(rank - 2), rank - 1, rank - 2]), fused, flow)
    values = _extension(fused.values, fused, flow)
    if not keys or not values or not same_shape(keys.heads.new.shape[:3], values.heads.new.shape[:3]):
        return None
    (batch, _, tokens, depth), rows = keys.heads.new.shape, fused.stage.out.shape[:-1]
    queries = fused.queries.broadcast_to((*fused.batch, *fused.queries.shape[-2:]))
    by_head = queries.reshape((batch, math.prod(fused.batch[1:]), *queries.shape[-2:]))
    if not by_head or not same(rows[0], batch) or by_head.shape[2:] != (tokens, depth):
        return None
    return CachedAttention(
        by_head, keys.heads, values.heads, keys.whole.shape[2], keys.window, fused.scores, fused.probabilities,
        fused.key_factor, stage=fused.stage, origin=fused.origin, why_float=fused.why_float,
    )  # fmt: skip


def _extension(view: View, fused: FusedAttention, flow: Dataflow) -> CacheExtension | None:
    """The one whose heads these are, each repeated for a group of the queries' heads."""
    match flow.writers(view.ref):
        case [CacheExtension(whole=whole) as extension]:
            (batch, heads, *matrix), all_heads = whole.shape, math.prod(fused.batch[1:])
            if not same(fused.batch[0], batch) or all_heads % heads or not same_shape(view.shape[-2:], matrix):
                return None
            shape = (batch, heads, all_heads // heads, *matrix)
            repeated = View(whole.ref, whole.dtype, shape, (*whole.strides[:2], 0, *whole.strides[2:]))
            actual = view.broadcast_to((*fused.batch, *matrix)).reshape(shape)
            return extension if actual and actual.is_same(repeated) else None
    return None
