"""The operators with which a decoder runs on contexts. No file can name them, as kernels trust their tables."""

from __future__ import annotations

from exact8.kernels.matmul.cached_attention import CacheSlot

from ..registry import operator
from ..tracing import movement
from ..tracing.cache import CachedPast
from ..tracing.tensor import BOOL, INT64, Tensor, apply
from .indexing import counting


@operator("exact8.CachedPast", is_stand_in=True)
def cached_past(
    positions: Tensor, past_extent: Tensor, spans: Tensor, pages: Tensor, *, heads: int, depth: int, offset: int
) -> Tensor:
    """`past_extent` is empty, and its first size is the past's length as the model sees it."""
    slot = CacheSlot(spans.dense(), pages.dense(), offset)
    return CachedPast((positions.shape[0], heads, past_extent.shape[0], depth), slot, positions)


@operator("exact8.PaddingMask")
def padding_mask(positions: Tensor, past_extent: Tensor) -> Tensor:
    """A sequence whose past is shorter than the extent is padded on the left."""
    past = past_extent.shape[0]
    first_real = Tensor.constant(past, INT64) - positions.along(1, slice(1))
    return apply("greater_equal", counting(past + positions.shape[1]), first_real, dtype=BOOL)


@operator("exact8.WantedRows")
def wanted_rows(x: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """From [batch, token, feature] to [1, row, feature]. What is the same for all tokens stays as it is."""
    if x.rank < 2:
        return x
    if x.shape[:-1] != positions.shape:
        raise ValueError(f"a tensor of shape {x.shape} has no row for each token")
    return movement.gather(x.reshape((1, positions.size, x.shape[2])), rows, 1)
